"""Our modules in a stock Trainer."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

import longctx
from longctx.lit_modules import (
    BeaconModule,
    GPT2Module,
    LanguageModelModule,
    SparseOPTModule,
    TextDataModule,
    YocoModule,
)
from tests.helpers import assert_close, random_ids, saved, tiny_model
from tests.lit_modules.fitting import fit, text_data, trainer

DOCS = Path(__file__).parents[2] / "docs"
pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")


def test_the_script_in_the_docs(corpus_file, monkeypatch, cli):
    script = DOCS / "examples/own_trainer.py"
    assert script.read_text() in (DOCS / "lightning.md").read_text()
    assert len(script.read_text().splitlines()) < 15
    monkeypatch.setattr(sys, "argv", [str(script), str(corpus_file)])
    best = runpy.run_path(str(script))["callbacks"][0]
    assert best.best_model_score < 4  # it starts at ln 264
    assert cli("eval", "perplexity", "--checkpoint", "trained", "--data", corpus_file, "--json").json["loss"] < 4
    restored = YocoModule.load_from_checkpoint(best.best_model_path)
    assert_close(restored.model.state_dict(), longctx.load("trained").state_dict())


def test_accumulation_gives_the_losses_of_one_batch_and_of_the_command(corpus_file, cli, quick):
    whole, split = fit(corpus_file), fit(corpus_file, batch_size=1, accumulate_grad_batches=4)
    assert split["train_loss"] == pytest.approx(whole["train_loss"], abs=1e-5)
    assert split["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-4)
    assert len(set(whole["tokens"])) > 1
    same = ["model=llama_tiny", "data.packing=false", "trainer.max_steps=4", "optim.eps=1e-5", "--json"]
    assert cli("train", *quick, *same).json["val_loss"] == pytest.approx(whole["val_loss"][-1], abs=1e-5)


@pytest.mark.parametrize(("options", "norm"), [({"gradient_clip_val": 0.01}, 0.01), ({}, 0.02)])
def test_the_trainers_clipping_wins_over_the_recipes(corpus_file, options, norm):
    class Watched(LanguageModelModule):
        def optimizer_step(self, *arguments):
            super().optimizer_step(*arguments)
            norms.append(torch.nn.utils.get_total_norm([each.grad for each in self.parameters()]))

    norms = []
    trainer(max_steps=1, **options).fit(
        Watched(tiny_model("llama", vocab_size=264), clip_norm=0.02), text_data(corpus_file)
    )
    assert norms == [pytest.approx(norm, rel=1e-4)]


def test_validate_after_fit_scores_the_trained_weights(corpus_file):
    module, data, fitting = GPT2Module("gpt2_tiny", ["model.dim=32"]), text_data(corpus_file), trainer()
    before = fitting.validate(module, data, verbose=False)[0]["val_loss"]
    fitting.fit(module, data)
    last = fitting.callback_metrics["val_loss"].item()
    assert before > last == fitting.validate(module, data, verbose=False)[0]["val_loss"]


def test_a_fit_resumes_exactly_from_the_middle_of_an_epoch(corpus_file):
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"batch_size": 2, "accumulate_grad_batches": 2, "model": "gpt2_tiny"}  # which has dropout
    straight = fit(corpus_file, callbacks=[saving], enable_checkpointing=True, **options)
    resumed = fit(corpus_file, ckpt_path="step=2.ckpt", **options)
    assert resumed["train_loss"] == straight["train_loss"][2:]
    assert resumed["val_loss"] == straight["val_loss"]


def test_early_stopping(corpus_file):
    stopping = EarlyStopping("val_loss", min_delta=10, patience=1, check_on_train_epoch_end=False)
    assert len(fit(corpus_file, callbacks=[stopping], val_check_interval=1)["train_loss"]) == 2


def test_labels_from_any_loader_are_as_in_transformers():
    model, ids = tiny_model("llama").bfloat16(), random_ids(4, 9)
    labels = ids.masked_fill(torch.rand(ids.shape) < 0.3, -100)
    expected = torch.nn.functional.cross_entropy(model(ids)[:, :-1].mT, labels[:, 1:]).item()
    rows, fitting = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)], trainer(max_steps=1)
    fitting.fit(LanguageModelModule(model), DataLoader(rows, batch_size=4))
    assert fitting.callback_metrics["train_loss"].item() == pytest.approx(expected, rel=1e-5)
    assert model.head.weight.dtype == torch.float32
    with pytest.raises(longctx.LongctxError, match="position_ids"):
        trainer().fit(LanguageModelModule(model), DataLoader([rows[0] | {"position_ids": ids[0]}]))


@pytest.mark.parametrize(
    ("kind", "variant", "added"), [(BeaconModule, "llama", "beacon_"), (SparseOPTModule, "opt", "_router.")]
)
def test_a_method_is_added_to_a_frozen_model_and_the_result_decodes(corpus_file, kind, variant, added, recwarn):
    base = tiny_model(variant, vocab_size=264, eos_token_ids=[2])
    overrides = ["model.beacon.window=8", "model.beacon.ratio=4"] if kind is BeaconModule else []
    module = kind(saved(base, "base"), overrides)
    trainer().fit(module, text_data(corpus_file))
    learned = [name for name, parameter in module.model.named_parameters() if parameter.requires_grad]
    assert learned
    assert all(added in name for name in learned)
    longctx.save(module.model, "out")
    ids, loaded = random_ids(1, 20), longctx.load("out")
    assert loaded.generate(ids).equal(module.model.eval().generate(ids))
    assert loaded.head.weight.equal(base.head.weight)
    assert not [each for each in recwarn if "beacons" in str(each.message)]


@pytest.mark.parametrize("source", ["adapter", "four_bit_run"])
def test_save_merges_an_adapter_and_dequantizes(source, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.chdir(Path(__file__).parents[1] / "compatibility/format_1")
        model, ids = longctx.load(source, ["adapter.merge=false"]), random_ids(1, 9)
    longctx.save(model, "out")
    assert_close(longctx.load("out")(ids), model(ids))
    with pytest.raises(longctx.LongctxError, match="already exists"):
        longctx.save(model, "out")


def test_mistakes_are_named(corpus_file):
    with pytest.raises(longctx.LongctxError, match=r"Unknown setting optim\.warmup\. Did you mean"):
        YocoModule("yoco_tiny", warmup=3)
    with pytest.raises(longctx.LongctxError, match="accumulate_grad_batches"):
        TextDataModule(corpus_file, "bytes", micro_batch_size=1)
    with pytest.raises(longctx.LongctxError, match="Quantized weights cannot learn"):
        LanguageModelModule(tiny_model("llama", quantization="nf4")).configure_model()
