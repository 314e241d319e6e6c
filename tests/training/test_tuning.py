import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import longctx
from longctx.config.compose import compose
from longctx.config.overrides import parse_overrides
from longctx.planning import fitting
from tests.helpers import assert_close, prose
from tests.tuning import QUICK, base_model, chats, curve, logits_of, newest, read_lines, write_records

FOUR_BIT = "model.load_in_4_bit=true"


@pytest.fixture
def tune(cli):
    data = write_records("chats.jsonl", chats())
    return lambda *overrides: cli("train", *QUICK, "checkpoint=base", f"data.path={data}", *overrides, "--json")


@pytest.mark.parametrize("task", [["task=finetune"], ["task=lora"], ["task=lora", FOUR_BIT]], ids=" ".join)
@pytest.mark.parametrize("variant", ["yoco", "fairseq", "mistral"])
def test_tuning_lowers_the_held_out_loss_and_the_result_loads_as_it_was_trained(cli, tune, variant, task):
    base_model(variant)
    result = tune(*task, "trainer.max_steps=8", "run_dir=run").json
    score = ["eval", "generation", "--method", "perplexity", "--data", "run/validation_records.jsonl", "--json"]
    before, after = (cli(*score, "--checkpoint", model).json["metrics"] for model in ("base", "run"))
    assert after["loss"] < before["loss"] - 0.3
    assert after == pytest.approx({"loss": result["val_loss"]} | result["validation"], rel=1e-4)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("gpt2", ["task.lora.dropout=0.2", "task.lora.extra_params=[embed_tokens,fc1]", "model.dtype=bf16"]),
        ("llama", [FOUR_BIT, "model.activation_checkpointing=true", "data.path=chats.jsonl[9]"]),
        ("yoco", ["trainer.precision=bf16", "data.chat_template=llama-3", "data.seq_len=128"]),
    ],
)
def test_a_resumed_adapter_equals_one_that_never_stopped(cli, tune, variant, settings, monkeypatch):
    base_model(variant)
    assert tune("task=lora", *settings, "run_dir=straight").status == 0
    assert tune("task=lora", *settings, "run_dir=stopped", "trainer.stop_at=1").json["step"] == 1
    assert cli("train", "--resume", "stopped", "trainer.stop_at=2", "--json").json["step"] == 2
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert cli("train", "--resume", "../stopped", "--json").json["step"] == 3
    runs = "../straight", "../stopped"
    assert curve(runs[0], "train_loss") == curve(runs[1], "train_loss")
    torch.testing.assert_close(*(load_file(newest(run) / "adapter_model.safetensors") for run in runs), atol=0, rtol=0)


def test_only_the_adapter_has_gradients_and_optimizer_state_and_plan_knows(cli, tune):
    base_model()
    settings = ["task=lora", "task.lora.rank=2", "task.lora.extra_params=model.norm"]
    assert tune(*settings, "run_dir=run").status == 0
    model = longctx.load("run", ["adapter.merge=false"])
    model.loss(*torch.randint(99, (2, 1, 5)))[0].backward()
    learning = {name: each.numel() for name, each in model.named_parameters() if each.grad is not None}
    assert {name.split(".")[-3] for name in learning} == {"lora_A", "lora_B", "model"}
    state = dcp.FileSystemReader(newest("run") / "resume").read_metadata().state_dict_metadata
    assert {name.rpartition(".")[0] for name in state} == set(learning)

    full, lora, small = (
        cli("plan", "checkpoint=base", "trainer.precision=fp32", *more, "--json").json
        for more in (["task=finetune"], settings, [*settings, FOUR_BIT])
    )
    assert (
        lora["trained_parameters"]
        == sum(learning.values())
        == cli("plan", "--checkpoint", "run", "--json").json["trained_parameters"]
    )
    assert lora["train_memory_bytes_for"]["optimizer"] == 8 * lora["trained_parameters"]
    assert lora["train_flops_per_token"] < 0.9 * full["train_flops_per_token"]
    held = longctx.load("run", [FOUR_BIT]).state_dict().values()
    assert small["train_memory_bytes_for"]["weights"] == pytest.approx(sum(each.nbytes for each in held), rel=0.01)


def test_a_run_that_would_not_fit_is_told_of_lora_and_four_bits(monkeypatch):
    monkeypatch.setattr(fitting, "available_memory", lambda _: 3 * 2**30)
    sizes = ["model=llama_bench", "model.dim=4096", "model.n_layers=8", "data.seq_len=256", "trainer.precision=fp32"]
    with pytest.raises(longctx.LongctxError, match=r"task=lora model\.quantization=nf4"):
        fitting.check_training_fits(compose(parse_overrides(["task=finetune", *sizes])))


def test_every_command_takes_a_lora_run(cli, tune):
    base_model()
    assert tune("task=lora", FOUR_BIT, "run_dir=runs/lora").status == 0
    expected = logits_of(longctx.load("runs/lora"))
    assert cli("generate", "--chat", "--prompt", "cow?", "--max-new-tokens", 3).status == 0
    assert cli("eval", "perplexity", "--json").json["documents"] == 4
    assert cli("eval", "generation", "--max-new-tokens", 3, "--json").json["counts"]["kept"] == 4
    assert cli("shard", "--world-size", 2, "--out", "shards").status == 0
    assert cli("init", "--out", "copy", "checkpoint=runs/lora").status == 0
    assert cli("convert", "native-to-hf", "runs/lora", "hf").status == 0
    for source in ("shards", "copy", "hf"):
        assert_close(logits_of(longctx.load(source)), expected)

    # A second adapter starts from the first one, merged.
    assert tune("task=lora", "checkpoint=runs/lora", "optim.lr=1e-9", "run_dir=second").status == 0
    assert_close(logits_of(longctx.load("second")), expected)
    assert "model.device_map=auto" in cli("generate", "--prompt", "a", "--world-size", 2).error
    shutil.rmtree("base")
    assert "its base cannot be opened" in cli("train", "--resume", "runs/lora", "trainer.max_steps=4").error


def test_a_book_is_tuned_on_as_a_stream(tune):
    base_model()
    Path("book.txt").write_text(prose(900))
    assert tune("task=lora", "data.path=book.txt", "run_dir=run").status == 0
    assert max(curve("run", "tokens")) == 4 * 64


def test_a_named_template_stays_with_the_tuned_model(cli, tune):
    base_model()
    assert tune("task=lora", "data.chat_template=llama-3", "data.seq_len=128", "run_dir=run").status == 0
    tokenizer = longctx.load_tokenizer("run")
    assert tokenizer.render_chat([{"role": "user", "content": "a"}]).startswith("<|start_header_id|>")
    assert longctx.load("run").config.eos_token_ids[1:] == tuple(tokenizer.encode("<|eot_id|>", parse_special=True))


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ("task=lora checkpoint=null", "checkpoint=MODEL"),
        ("task=lora task.lora.targets=[q_proj,o_proj]", "Did you mean out_proj?"),
        ("task=lora task.lora.targets=proj", "no projection"),
        ("task=lora task.lora.targets=lm_head", "no projection"),
        ("task=lora task.lora.extra_params=embed_token", "Did you mean embed_tokens?"),
        ("task=lora task.lora.extra_params=q_proj", "both adapted and trained in full"),
        ("task=lora task.lora.targets=q_proj task.lora.extra_params=k_proj", "fuses several projections"),
        ("task=lora strategy=tp model.quantization=int8", "strategy=ddp, fsdp or cp"),
        ("task=lora model.device_map=auto", "strategy=fsdp"),
        ("task=finetune task.lora.rank=4", "Use task=lora"),
        (f"task=finetune {FOUR_BIT}", "Use task=lora"),
        ("task=finetune eval.top_p=0.5", "eval.method=generation"),
        ("task=finetune eval.method=generation data.val_fraction=0", "no held-out records"),
        ("task=finetune data.path=long.jsonl", "table of 512 positions"),
        ("task=finetune logger=tensorbaord", "Did you mean logger=tensorboard?"),
        ("task=finetune logger=pathlib.Path", "is no Logger"),
        ("task=finetune logger=comet logger.args.api_key=x", "environment variable"),
    ],
)
def test_a_mistake_is_named_before_there_is_a_run(tune, overrides, advice):
    base_model("gpt2")
    write_records("long.jsonl", [{"input_ids": [9] * 600}])
    assert advice in tune(*overrides.split(), "run_dir=run").error
    assert not Path("run").exists()


def test_an_adapter_on_another_model_brings_only_the_settings_that_its_run_changed(cli):
    write_records("chats.jsonl", chats())
    tune = ["train", *QUICK, "task=lora", f"checkpoint={base_model(folder='own')}", "data.path=chats.jsonl"]
    assert cli(*tune, "model.norm_eps=1e-3", "data.seq_len=4096", "run_dir=run").status == 0
    config = longctx.load(base_model(folder="sibling", rope_theta=5e5), ["adapter.path=run"]).config
    assert (config.rope_theta, config.norm_eps) == (5e5, 1e-3)
    assert config.max_position_embeddings == 512  # no sample was longer
    assert longctx.load_tokenizer("run").encode("<|im_end|>", parse_special=True)[0] in config.eos_token_ids


def test_a_run_does_not_prune_the_base_of_an_adapter(cli):
    common = ["train", *QUICK, f"data.path={write_records('chats.jsonl', chats())}"]
    paused = ["trainer.stop_at=1", "trainer.save_every=1", "trainer.keep_last=1", "run_dir=full"]
    assert cli(*common, "task=finetune", f"checkpoint={base_model(folder='own')}", *paused).status == 0
    assert cli(*common, "task=lora", "checkpoint=full", "run_dir=adapter").status == 0
    before = logits_of(longctx.load("adapter"))
    assert cli("train", "--resume", "full").status == 0
    assert logits_of(longctx.load("adapter")).equal(before)
    assert sorted(path.name[-1] for path in Path("full/checkpoints").iterdir()) == ["1", "3"]


def test_sampled_replies_each_have_their_own_noise(cli):
    ask = ["eval", "generation", "--checkpoint", base_model(folder="own"), "--temperature", 1, "--max-new-tokens", 6]
    data = ["--data", write_records("same.jsonl", chats(1) * 4), "--batch-size", 4, "--result-dir", "out"]
    assert cli(*ask, *data).status == 0
    assert len({line["prediction"] for line in read_lines("out/same.result.jsonl")}) == 4
    assert "Is a directory" in cli(*ask, "--data", "missing", "--log-path", "out").error


@pytest.mark.parametrize(
    "argument", ["settings.api_key=x", "apiKey=x", "tracking_uri=https://user:word@example.invalid"]
)
def test_a_loggers_secret_is_never_stored(cli, argument):
    assert "would be stored" in cli("train", "logger=csv", f"logger.args.{argument}").error
