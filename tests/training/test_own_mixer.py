"""A mixer of the user's own runs everywhere, and is imported only if the user has named it or trusts who does."""

import runpy
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import longctx
from longctx.cli import app
from longctx.errors import ConfigError
from longctx.lit_modules import YocoModule
from longctx.system import imports
from tests.helpers import assert_close
from tests.lit_modules.fitting import text_data, trainer

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLE, MODULE = DOCS / "examples/running_mean.py", "running_mean"
MINE = "model.self_mixer=running_mean.RunningMean"
SMALL = ["model.dim=32", "model.n_layers=2"]
GENERATE = ["generate", "--prompt", "the sea", "--max-new-tokens", "3"]
pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, quick):
    with chdir(folder := tmp_path_factory.mktemp("own")), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE.parent)
        app(["train", *quick, MINE, "trainer.stop_at=2", "run_dir=run"], standalone_mode=False)
    return folder / "run"


@pytest.fixture(autouse=True)
def _nothing_is_imported_yet(trained, monkeypatch):
    shutil.copytree(trained, "run")
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLE.parent), prepend=":")
    forget()


def forget():
    sys.modules.pop(MODULE, None)
    imports._imported.clear()


def assert_needs_trust(cli, *command):
    forget()
    assert "add --trust-code" in cli(*command).error
    assert MODULE not in sys.modules
    assert (outcome := cli(*command, "--trust-code")).status == 0, outcome.err


def test_the_example_in_the_docs_trains_and_runs_the_needle_test(monkeypatch, corpus_file):
    assert EXAMPLE.read_text() in (DOCS / "yoco.md").read_text()
    assert len(EXAMPLE.read_text().splitlines()) < 40
    small = ["model.dim=24", "model.n_layers=2", "stages=[{seq_len: 112}]", "trainer.max_steps=2"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *small, f"data.path={corpus_file}"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert len(next(Path("needle").glob("*/trials.jsonl")).read_text().splitlines()) >= 8
    assert type(longctx.load("mine", trust_code=True).self_decoder.layers[0].mixer).__name__ == "RunningMean"


def test_a_runs_own_files_do_not_name_it(cli, corpus_file):
    assert_needs_trust(cli, *GENERATE, "--checkpoint", "run")
    assert_needs_trust(cli, "eval", "perplexity", "--checkpoint", "run", "--data", corpus_file)
    assert_needs_trust(cli, "eval", "ruler", "--checkpoint", "run", *("--length", 512, "--samples", 1, "--task", "vt"))
    assert_needs_trust(cli, "plan", "--checkpoint", "run")
    assert_needs_trust(cli, "train", "--resume", "run")
    forget()
    assert cli("runs", "run").status == 0
    with pytest.raises(ConfigError, match="trust_code=True"):
        longctx.load("run")
    assert MODULE not in sys.modules
    assert_close(longctx.load("run", [MINE]).state_dict(), longctx.load("run", trust_code=True).state_dict())


def test_neither_do_shards_an_adapter_or_a_saved_cache(cli, corpus_file):
    assert_needs_trust(cli, "shard", "--checkpoint", "run", "--world-size", 2, "--out", "shards")
    assert_needs_trust(cli, *GENERATE, "--checkpoint", "shards")
    tuning = ["task=lora", "checkpoint=run", f"data.path={corpus_file}", "data.seq_len=32", "trainer.max_steps=1"]
    assert_needs_trust(cli, "train", *tuning, "run_dir=adapter")
    assert_needs_trust(cli, *GENERATE, "--checkpoint", "adapter")
    assert cli(*GENERATE, "--checkpoint", "run", MINE, "--save-cache", "read.cache").status == 0
    assert_needs_trust(cli, *GENERATE, "--cache", "read.cache")
    untrained = ["model=yoco_tiny", "tokenizer=bytes", *SMALL, MINE]
    assert cli(*GENERATE, *untrained, "--save-cache", "preset.cache").status == 0
    assert_needs_trust(cli, *GENERATE, "--cache", "preset.cache")


def test_a_config_file_and_a_chosen_preset_name_it(cli, quick):
    Path("presets/experiment").mkdir(parents=True)
    Path("presets/experiment/mine.yaml").write_text(f"# @package _global_\nmodel:\n  self_mixer: {MINE[17:]}\n")
    assert cli("init", "--out", "a", *quick, "--config-dir", "presets", "experiment=mine").status == 0
    sweep = ["train", "-m", *quick, "trainer.max_steps=1", "run_dir=sweep"]
    assert cli(*sweep, "--config", "presets/experiment/mine.yaml").status == 0
    assert_needs_trust(cli, *GENERATE, "--checkpoint", "run", "--config-dir", "presets")
    chosen = ["--config-dir", "presets", "experiment=mine", "tokenizer=bytes"]
    assert cli(*GENERATE, *chosen, "--save-cache", "chosen.cache").status == 0
    assert_needs_trust(cli, *GENERATE, "--config-dir", "presets", "--cache", "chosen.cache")
    assert_needs_trust(cli, "plan", "--config", "run/config.yaml")
    assert cli("plan", "--config", "presets/experiment/mine.yaml", f"run_dir=runs/{MINE[17:]}").status == 0
    Path("other.yaml").write_text(f"checkpoint: run\nrun_dir: {MINE[17:]}\n")  # only a model's settings name a class
    assert_needs_trust(cli, "plan", "--config", "other.yaml")


def test_a_lightning_modules_arguments_name_it_and_its_checkpoint_does_not(corpus_file):
    with pytest.raises(ConfigError, match="trust_code=True"):
        YocoModule("run").configure_model()
    YocoModule("run", trust_code=True).configure_model()
    forget()
    (fitted := trainer(max_steps=1)).fit(module := YocoModule("yoco_tiny", [*SMALL, MINE]), text_data(corpus_file))
    fitted.save_checkpoint("last.ckpt")
    stored = torch.load("last.ckpt")
    stored["hyper_parameters"] |= {"overrides": [MINE], "trust_code": True}
    torch.save(stored, "last.ckpt")
    forget()
    with pytest.raises(ConfigError, match="trust_code=True"):
        YocoModule.load_from_checkpoint("last.ckpt")
    assert MODULE not in sys.modules
    assert_close(YocoModule.load_from_checkpoint("last.ckpt", trust_code=True).state_dict(), module.state_dict())


def test_its_weights_start_as_its_constructor_draws_them_from_the_seed(cli, quick):
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        assert cli("init", "--out", name, *quick, MINE, f"seed={seed}").status == 0
    a, b, c = (longctx.load(name, [MINE]).self_decoder.layers[0].mixer.in_proj.bias for name in "abc")
    assert a.equal(b)
    assert not a.equal(c)
    assert 0 < a.abs().max() <= 32**-0.5


def test_the_export_refuses_it_by_name(cli):
    assert MINE in cli("convert", "native-to-hf", "run", "hf", "--trust-code").error


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("    mix = longctx.Mixer.mix", "has no method mix"),
        ("    def __init__(self): ...", r"Define __init__\(self, config\)"),
        ("    def __init__(self, c): super().__init__(c); self.register_buffer('b', torch.ones(1))", "the buffer b"),
        ("    def mix(self, x, mean): return x", "Return the output and then the state"),
    ],
)
def test_a_mixer_that_breaks_the_contract_is_told_how(monkeypatch, body, message):
    Path("broken.py").write_text(f"from running_mean import *\nclass Broken(RunningMean):\n{body}\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "broken", raising=False)
    with pytest.raises(ConfigError, match=message):
        longctx.load("run", ["model.self_mixer=broken.Broken"], trust_code=True)(torch.zeros(1, 3, dtype=torch.long))


@pytest.mark.slow
def test_bench_workers_and_spawned_ranks_import_it(cli, quick, monkeypatch):
    assert_needs_trust(cli, "bench", "decode", "--checkpoint", "run", "--length", 32, "--batch-size", 1, "--no-peer")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    command = ["train", *quick, MINE, "strategy=cp", "trainer.devices=2", "run_dir=two"]
    subprocess.run([sys.executable, "-m", "longctx", *command], check=True)
