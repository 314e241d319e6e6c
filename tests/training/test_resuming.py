"""Nothing loses a run, and nothing changes one in silence."""

import json
import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import torch

import longctx
from longctx.checkpoints.runs import Run
from longctx.cli import app
from longctx.models.base import LanguageModel
from longctx.tokenizers import open_tokenizer
from longctx.training import fit, run_folder
from tests.helpers import prose, tiny_model
from tests.training.test_train import assert_same_run

RUN = Run(Path("run"))


def write_texts():
    """Return the overrides that train on them."""
    Path("text").mkdir()
    for seed, name in enumerate(("text/a.txt", "text/b.txt", "held.txt")):
        Path(name).write_text(prose(60, seed))
    return ["data.path=text", "data.val_path=held.txt", "run_dir=run"]


@pytest.fixture
def train(cli, quick):
    return partial(cli, "train", *quick, *write_texts())


@pytest.fixture(scope="module")
def straight(tmp_path_factory, quick):
    """The folder of a run that was never stopped."""
    with chdir(folder := tmp_path_factory.mktemp("straight")):
        app(["train", *quick, *write_texts()], standalone_mode=False)
    return folder / "run"


@pytest.fixture
def resume(cli, train):
    assert train("trainer.stop_at=3", "trainer.save_every=1").status == 0
    return lambda *more: cli("train", "--resume", "run", *more)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.safetensors", flip_a_bit),
        ("resume/__0_0.distcp", flip_a_bit),
        ("resume/.metadata", Path.unlink),
        ("config.json", lambda path: path.write_text("{")),
        ("checksums.json", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_goes_on(cli, straight, resume, file, damage):
    damage(RUN.checkpoint(3) / file)
    error = resume().error
    assert ("step-0000003 is damaged" in error, file in error) == (True, True)
    assert cli(*error.split("`")[1].split()[1:]).status == 0  # the command that it offers
    assert Path("run/checkpoints/damaged-1-step-0000003").is_dir()
    assert_same_run(straight, "run")


def test_other_commands_name_the_checkpoint_before_a_damaged_one(cli, resume):
    assert "newest whole checkpoint, of step 3" in cli("train", "--resume", RUN.checkpoint(2)).error
    (RUN.checkpoint(3) / "model.safetensors").write_bytes(b"cut")
    error = cli("eval", "perplexity", "--checkpoint", "run").error
    assert ("step-0000003/model.safetensors" in error, "before it is run/checkpoints/step-0000002" in error) == (1, 1)
    for step in (1, 2):
        flip_a_bit(RUN.checkpoint(step) / "model.safetensors")
    assert "No earlier one is whole" in resume().error


def test_a_line_of_the_log_that_a_power_cut_spoiled_stops_nothing(resume):
    with RUN.metrics.open("a") as file:
        file.write('\0\0\0\n{"step": 4, "train_')
    outcome = resume()
    assert (outcome.status, "metrics.jsonl:5 is damaged" in outcome.err) == (0, True)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda: Path("text/b.txt").write_text(prose(60, 9)), "text/b.txt was edited"),
        (lambda: Path("text/c.txt").write_text("more"), "text/c.txt is new"),
        (lambda: Path("text/a.txt").unlink(), "text/a.txt is gone"),
        (lambda: Path("text/a.txt").rename("text/z.txt"), "the order"),
        (lambda: Path("held.txt").write_text("other text"), "held.txt was edited"),
        (lambda: open_tokenizer("bytes", pad_to_multiple=128).save(RUN.tokenizer), "vocab_size was 264 and is 384"),
        (lambda: edit_config("dim: 32", "dim: 64"), "model.dim was 32 and is 64"),
        (lambda: edit_config("seq_len: 32", "seq_len: 16"), "data.seq_len was 32 and is 16"),
    ],
    ids=range(8),
)
def test_changed_files_are_refused_with_the_difference(resume, change, difference):
    change()
    assert difference in resume().error
    assert RUN.steps() == [1, 2, 3]


def edit_config(old, new):
    RUN.config.write_text(RUN.config.read_text().replace(old, new))


def test_changed_settings_are_refused_with_the_difference(resume):
    assert "model.n_layers was 2 and is 4" in resume("model.n_layers=4").error
    assert "model.family was yoco and is gpt" in resume("model=gpt2_tiny").error
    assert "tokenizer.path was bytes and is None" in resume("tokenizer=sentencepiece").error
    assert "optim.lr was 0.003 and is 1.0" in resume("optim.lr=1").error
    assert "experiment cannot be set" in resume("experiment=books").error


def test_the_data_and_the_run_may_move(cli, straight, resume):
    Path("text").rename("moved")
    assert "No file or folder matches" in resume().error
    RUN.folder.rename("elsewhere")
    assert cli("train", "--resume", "elsewhere", "data.path=moved").status == 0
    assert_same_run(straight, "elsewhere")


def test_a_run_that_dies_before_saving_starts_again_from_the_same_weights(cli, resume, corpus_file):
    start = ["train", "checkpoint=run", f"data.path={corpus_file}", "data.seq_len=16", "trainer.max_steps=1"]
    for name in ("straight", "again"):
        assert cli(*start, f"run_dir={name}").status == 0
    shutil.rmtree("again/checkpoints")
    assert resume("trainer.stop_at=4").status == 0  # its base moves on
    assert cli("train", "--resume", "again").status == 0
    assert_same_run("straight", "again")


def test_two_runs_cannot_write_one_folder(cli, train, resume):
    assert "--resume run" in train().error
    assert "not a run folder" in cli("train", "--resume", "text").error
    with run_folder.claim(RUN):
        assert "Another process" in resume().error
        assert "Another process" in train("--force").error
        assert "Another process" in cli("init", "--out", "run", "tokenizer=bytes", "--force").error
    assert RUN.steps() == [1, 2, 3]


def test_runs_that_start_together_get_a_folder_each():
    assert len({run_folder._reserve_name() for _ in range(20)}) == 20


@pytest.mark.parametrize("failing_call", [2, 5], ids=["before any checkpoint", "between checkpoints"])
@pytest.mark.parametrize("name", ["train_loss", "grad_norm"])
def test_divergence_stops_the_run_and_a_resume_redoes_the_lost_steps(
    cli, train, straight, monkeypatch, name, failing_call
):
    loss, calls = LanguageModel.loss, iter(range(1, 9))

    def spoiled(*args, **batch):
        total, count = loss(*args, **batch)
        if next(calls) < failing_call:
            return total, count
        total.register_hook(lambda gradient: gradient * torch.nan)
        return total + (torch.nan if name == "train_loss" else 0), count

    with monkeypatch.context() as patch:
        patch.setattr(LanguageModel, "loss", spoiled)
        assert f"{name} is nan at step {failing_call}" in train("trainer.save_every=3").error
    assert RUN.steps() == [3] * (failing_call > 3)
    assert cli("train", "--resume", "run").status == 0
    assert_same_run(straight, "run")


@pytest.mark.parametrize(
    ("rate", "last", "message", "kept"),
    [
        (1e39, 6, "a weight is nan at step 3", [2]),
        (1e37, 6, "is nan at step 4", [2, 3]),
        (1e37, 3, "val_loss is nan at step 3", [2, 3]),
    ],
)
def test_a_step_that_ruins_the_weights_never_replaces_the_good_ones(cli, train, monkeypatch, rate, last, message, kept):
    monkeypatch.setattr("longctx.lit_modules.language_model.learning_rate", lambda _, step, __: (1e-3, rate)[step == 2])
    settings = ["model=gpt2_tiny", "trainer.save_every=1", "trainer.keep_last=1", f"trainer.max_steps={last}"]
    assert message in train(*settings).error
    assert RUN.steps() == kept
    assert longctx.load(RUN.checkpoint(2))(torch.arange(9)[None]).isfinite().all()
    for command in (["generate", "--prompt", "a", "--max-new-tokens", 2], ["eval", "perplexity"]) if 3 in kept else ():
        assert "not finite" in cli(*command, "--checkpoint", "run").error


def test_the_disk_is_checked_before_the_run_has_a_folder(cli, train, quick, monkeypatch):
    size = cli("plan", *quick, "model=yoco_tiny", "model.dim=128", "--json").json["checkpoint_bytes"]
    monkeypatch.setattr("longctx.planning.disk.free_disk", lambda _: 4 * 2**20 + 3 * size)
    error = train("model.dim=128", "trainer.save_every=1").error
    assert ("4 checkpoints" in error, "trainer.keep_last=2" in error, RUN.folder.exists()) == (True, True, False)
    assert train("model.dim=128", "trainer.save_every=1", "trainer.keep_last=2").status == 0
    written = sum(path.stat().st_size for path in RUN.checkpoint(6).rglob("*"))
    assert size < written < 1.05 * size


def test_markup_and_variables_in_a_path_arrive_as_typed(cli, train):
    name = "[red] ${x} bücher [red]"
    Path("text").rename(f"[{name}]")
    outcome = train(f"data.path=[{name}]", f"run_dir={name}", "trainer.stop_at=1", "logger=tensorboard")
    assert (outcome.status, name in outcome.out, f"--resume '{name}'" in outcome.err) == (0, True, True)
    assert Run(Path(name)).experiment().data.path == [str(Path(f"[{name}]").absolute())]
    assert cli("train", "--resume", name, "--json").json["run_dir"] == name
    assert json.loads(cli("eval", "perplexity", "--checkpoint", name, "--json").out)["model"].startswith(name)


def test_a_last_checkpoint_that_nothing_has_tried_replaces_no_other(cli, quick):
    settings = ["data.val_fraction=0", "trainer.save_every=1", "trainer.keep_last=1"]
    assert cli("train", *quick, *settings, "run_dir=run").status == 0
    assert RUN.steps() == [5, 6]


def test_the_summary_has_no_earlier_steps_validation(cli, train):
    assert train("trainer.val_every=2").status == 0
    RUN.metrics.write_text("".join(RUN.metrics.read_text().splitlines(keepends=True)[:-1]))  # as a kill would leave it
    assert cli("train", "--resume", "run", "--json").json["val_loss"] is None


STAGES = "stages=[{share: 1, seq_len: 16}, {share: 1, seq_len: 32}]"


def test_stages_move_only_while_the_run_is_before_them(cli, quick):
    settings = [setting for setting in quick if "seq_len" not in setting]
    assert cli("train", *settings, STAGES, "trainer.stop_at=1", "run_dir=run").status == 0
    assert cli("train", "--resume", "run", "trainer.max_steps=10", "trainer.stop_at=4").status == 0
    edit_config("max_steps: 10", "max_steps: 6")
    assert "Keep it at 10" in cli("train", "--resume", "run").error
    edit_config("max_steps: 6", "max_steps: 10")
    assert cli("train", "--resume", "run").status == 0


def test_data_edited_between_stages_stops_the_run(train, monkeypatch):
    def edit(*_, real=fit.fit):
        Path("text/a.txt").write_text(prose(90))
        return real(*_)

    monkeypatch.setattr(fit, "fit", edit)
    assert "text/a.txt was edited" in train(STAGES).error
    assert RUN.steps() == [3]


def test_a_run_inside_its_data_folder_resumes(cli, train):
    assert train("run_dir=text/run", "trainer.stop_at=1").status == 0
    assert cli("train", "--resume", "text/run").status == 0


def test_a_wrong_override_is_not_stored(resume):
    assert "tensorbord" in resume("logger=tensorbord").error
    assert resume().status == 0


def test_force_spares_all_that_the_command_reads(cli, resume, train, corpus_file):
    tune = ["train", f"data.path={corpus_file}", "data.seq_len=16", "trainer.max_steps=1"]
    assert cli(*tune, "task=lora", "checkpoint=run", "run_dir=lora").status == 0
    Path("settings").mkdir()
    Path("settings/mine.yaml").write_text("seed: 1")
    for outcome in (
        cli(*tune, "task=finetune", "checkpoint=lora", "run_dir=run", "--force"),
        cli("convert", "hf-to-native", "lora", "run", "--force"),
        cli("convert", "hf-to-native", "run", "lora", "adapter.path=lora", "--force"),
        train("data.path=t*/*.txt", "run_dir=text", "--force"),
        train("--config", "settings/mine.yaml", "run_dir=settings", "--force"),
    ):
        assert "which would be lost" in outcome.error
    Path("settings/thesis").mkdir()
    Path("settings/config.json").write_text("{}")
    assert "holds other folders" in train("run_dir=settings", "--force").error


@pytest.mark.parametrize("then", [False, True], ids=["fp32", "bf16"])
def test_a_run_keeps_the_precision_that_auto_became(cli, train, monkeypatch, then):
    monkeypatch.setattr("longctx.system.hardware.has_fast_bf16", lambda _: then)
    for settings in (["run_dir=straight"], ["trainer.stop_at=2"]):
        assert train("trainer.precision=auto", *settings).status == 0
    monkeypatch.setattr("longctx.system.hardware.has_fast_bf16", lambda _: not then)
    assert cli("train", "--resume", "run", "trainer.stop_at=4").status == 0
    assert cli("train", "--resume", "run", "trainer.precision=auto").status == 0  # as a sweep asks
    assert_same_run("straight", "run")


def test_a_run_that_auto_moves_to_another_kind_of_device_says_so(resume):
    RUN.manifest.write_text(RUN.manifest.read_text().replace('"accelerator": "cpu"', '"accelerator": "cuda"'))
    assert "has trained on cuda, and goes on on cpu" in resume().err


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight"])
def test_an_adapters_run_refuses_a_base_with_one_changed_weight(cli, corpus_file, name):
    base, tokenizer = tiny_model("llama", vocab_size=264), open_tokenizer("bytes")
    longctx.save(base, "base", tokenizer)
    settings = [f"data.path={corpus_file}", "data.seq_len=16", "trainer.max_steps=2", "trainer.stop_at=1"]
    assert cli("train", "task=lora", "checkpoint=base", *settings, "run_dir=run").status == 0
    base.get_parameter(name).data.view(-1)[-1] += 1e-3
    Path("base").rename("original")
    longctx.save(base, "base", tokenizer)
    assert "base have changed since run began" in cli("train", "--resume", "run").error
    shutil.rmtree("base")
    Path("original").rename("base")
    assert cli("train", "--resume", "run").status == 0
    flip_a_bit(RUN.checkpoint(2) / "adapter_model.safetensors")
    with pytest.raises(longctx.LongctxError, match="fails its checksum"):
        longctx.load("run")


def test_a_logger_that_cannot_start_is_refused_before_there_is_a_folder(train, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.loggers.mlflow._MLFLOW_AVAILABLE", False)
    assert "logger=mlflow needs a package" in train("logger=mlflow").error
    assert "refused its arguments" in train("logger=csv", "logger.args.colour=red").error
    assert not RUN.folder.exists()
