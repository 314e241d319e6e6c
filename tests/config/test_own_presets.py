from pathlib import Path

import pytest

from longctx.checkpoints.runs import Run
from longctx.config.compose import compose
from longctx.config.overrides import parse_overrides
from longctx.config.presets import using_config_dir
from longctx.errors import ConfigError

FOLDER = Path("my presets, é")
FILES = {
    "experiment/small": """# @package _global_
defaults:
  - /paths: home
  - override /model: llama_tiny
run_dir: ${paths.root}/lr-${optim.lr}-${optim.weight_decay}
""",
    "experiment/stops": """# @package _global_
logger: {_target_: lightning.pytorch.loggers.CSVLogger, name: log}
callbacks:
  stop: {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val_loss, min_delta: 10, patience: 1}
""",
    "experiment/broken": "# @package _global_\nrun_dir: ${nothing}",
    "experiment/orphan": "defaults:\n  - /model/absent",
    "experiment/unclosed": "a: [",
    "experiment/books": "",
    "paths/home": "root: home",
    "cluster/big": "# @package _global_\nseed: 7",
}


@pytest.fixture(autouse=True)
def _presets():
    for name, text in FILES.items():
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / f"{name}.yaml").write_text(text)


def composed(*arguments):
    with using_config_dir(FOLDER):
        return compose(parse_overrides(arguments))


def test_defaults_lists_own_groups_and_interpolation():
    experiment = composed("experiment=small", "cluster=big", "optim.lr=1e-3", "paths.root=there")
    assert (experiment.model["family"], experiment.seed, experiment.run_dir) == ("llama", 7, "there/lr-1e-3-0.1")


@pytest.mark.parametrize("text", ["${seed}", "???", "a\\${b", "${oc.env:HOME}"])
def test_the_command_line_stays_literal_even_where_a_preset_refers_to_it(text):
    experiment = composed("experiment=small", f"paths.root={text}", f"data.text_field={text}")
    assert (experiment.data.text_field, experiment.run_dir) == (text, f"{text}/lr-0.003-0.1")


@pytest.mark.parametrize(
    ("argument", "advice"),
    [
        ("experiment=broken", "'nothing' not found"),
        ("experiment=orphan", "model/absent"),
        ("experiment=unclosed", "unclosed.yaml"),
        ("experiment=books", "another name"),
        ("experiment=smal", "Did you mean experiment=small"),
        ("paths.rot=x", "Unknown setting paths.rot"),
    ],
)
def test_mistakes(argument, advice):
    with pytest.raises(ConfigError, match=advice):
        composed(argument)


def test_targets_are_constructed_and_a_callback_can_stop_the_run(cli, quick):
    train = ["train", "--config-dir", FOLDER, "experiment=stops", *quick, "trainer.val_every=1", "run_dir=run"]
    assert "is no Callback" in cli(*train, "callbacks.stop._target_=pathlib.Path").error
    assert cli(*train, "--json").json["step"] == 2
    assert Run(Path("run")).steps() == [2]
    assert "val_loss" in next(Path("run/log").rglob("metrics.csv")).read_text()
    assert "holds no presets" in cli("plan", "--config-dir", "absent").error
