"""Someone else's run resumes without running any code of their choice."""

import io
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from longctx.checkpoints.checksums import write_checksums
from longctx.checkpoints.optimizer_state import read_metadata
from longctx.checkpoints.runs import Run
from longctx.training.own_classes import note_own_classes
from tests.compatibility.test_formats import FORMAT_1

RAN = Path("ran")
MODULE = """
import pathlib, lightning
pathlib.Path("ran").mkdir()
class Callback(lightning.Callback): pass
"""


class MakesAFolder:
    def __reduce__(self):
        return RAN.mkdir, ()


@pytest.fixture
def checkpoint():
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    return max(Path("run/checkpoints").iterdir())


def in_the_metadata(folder, metadata):
    metadata.planner_data = MakesAFolder()


def in_a_tensor(folder, metadata):
    torch.save(MakesAFolder(), content := io.BytesIO())
    (folder / "other.distcp").write_bytes(content.getvalue())
    index, place = next(iter(metadata.storage_data.items()))
    place.relative_path, place.offset, place.length = "other.distcp", 0, content.tell()
    return index, place


def as_bytes(folder, metadata):
    index, place = in_a_tensor(folder, metadata)
    metadata.state_dict_metadata[index.fqn] = dcp.BytesStorageMetadata()
    metadata.storage_data[type(index)(index.fqn)] = place


def outside_the_folder(folder, metadata):
    next(iter(metadata.storage_data.values())).relative_path = "../model.safetensors"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (in_the_metadata, "it would call builtins.getattr"),
        (in_a_tensor, "more than tensors"),
        (as_bytes, "BytesStorageMetadata"),
        (outside_the_folder, "points outside its folder"),
    ],
)
def test_a_pickle_among_the_optimizers_files_is_refused(cli, checkpoint, change, cause):
    metadata = read_metadata(folder := checkpoint / "resume")
    change(folder, metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    (checkpoint / "checksums.json").unlink()
    write_checksums(checkpoint)
    assert cause in cli("train", "--resume", "run").error
    assert not RAN.exists()


@pytest.fixture
def config(checkpoint, monkeypatch):
    """The run's config.yaml, beside a module that nothing has imported or trusted yet."""
    monkeypatch.setenv("LONGCTX_CACHE", "cache")
    monkeypatch.syspath_prepend(Path.cwd())
    Path("theirs.py").write_text(MODULE)
    yield Path("run/config.yaml")
    sys.modules.pop("theirs", None)


def test_a_class_is_imported_only_once_the_user_has_named_it(cli, config):
    settings = config.read_text()

    config.write_text(settings.replace("name: none", "name: theirs.Logger"))
    assert "logger.name=theirs.Logger" in cli("train", "--resume", "run").error
    config.write_text(settings + "callbacks: {own: {_target_: theirs.Callback}}\n")
    offered = cli("train", "--resume", "run").error.split("`")[1].split()[1:]
    assert not RAN.exists()
    assert cli(*offered, "trainer.stop_at=3", "--json").json["step"] == 3
    assert RAN.exists()
    assert cli("train", "--resume", "run", "--json").json["step"] == 4


def test_a_new_run_from_its_config_imports_none_either(cli, config):
    config.write_text(config.read_text() + "callbacks: {own: {_target_: theirs.Callback}}\n")
    train = ["train", "--config", config, "trainer.stop_at=1"]
    assert "theirs.Callback" in cli(*train, "--multirun", "run_dir=sweep").error
    offered = cli(*train, "run_dir=new").error.split("`")[1]
    assert not RAN.exists()
    assert cli(*train, "run_dir=new", offered).status == cli(*train, "run_dir=trusted").status == 0
    assert RAN.exists()


def test_the_users_own_preset_needs_no_consent_beside_its_config(cli, config):
    Path("mine/logger").mkdir(parents=True)
    Path("mine/logger/quiet.yaml").write_text("name: lightning.pytorch.loggers.logger.DummyLogger\n")
    outcome = cli(
        "train", "--config", config, "--config-dir", "mine", "logger=quiet", "trainer.stop_at=1", "run_dir=new"
    )
    assert outcome.status == 0


def test_lightnings_classes_that_load_files_need_the_users_own_arguments(cli, checkpoint):
    config, name = Path("run/config.yaml"), "lightning.pytorch.callbacks.OnExceptionCheckpoint"
    settings = config.read_text()
    config.write_text(settings + f"callbacks: {{own: {{_target_: {name}, dirpath: mine}}}}\n")
    note_own_classes(Run(Path("run")).experiment())
    config.write_text(config.read_text().replace("mine", "theirs"))
    assert f"callbacks.own._target_={name}" in cli("train", "--resume", "run", "callbacks.own.filename=a").error
    config.write_text(
        settings.replace("name: none", "name: wandb\n  args: {project: theirs}").replace("  args: {}\n", "")
    )
    assert "logger.name=wandb" in cli("train", "--resume", "run").error
