"""Results appear whole or not at all."""

import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file

import longctx
from longctx.errors import CheckpointError
from longctx.files import new_folder
from tests.helpers import prose
from tests.processes import run_command

COMMANDS = {
    "convert": ["convert", "native-to-hf", "model", "out"],
    "quantize": ["convert", "quantize", "model", "out", "model.quantization=int8"],
    "shard": ["shard", "--world-size", 2, "--checkpoint", "model", "--out", "out"],
    "prepare": ["prepare", "data.path=book.txt", "tokenizer=bytes", "data.cache_dir=out", "--json"],
}


@pytest.fixture
def inputs(cli):
    Path("book.txt").write_text(prose(20_000))
    assert cli("init", "--out", "model", "model=llama_tiny", "model.dim=16", "tokenizer=bytes").status == 0


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.endswith(".lock"))
    return {path.relative_to(folder): path.read_bytes() for path in files}


@contextmanager
def files_of_at_most(size):
    """Stands in for a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def kill_at_call(number):
    """Kill this process on reaching that call of fsync or rename, the steps that publish files."""
    calls = iter(range(10**6))
    for name in ("fsync", "rename", "replace"):
        real = getattr(os, name)
        setattr(os, name, lambda *x, real=real: signal.raise_signal(9) if next(calls) == number else real(*x))


def killed_command(number, *arguments):
    kill_at_call(number)
    run_command(*arguments)


def killed_at_call(number, work):
    """Whether a forked `work` got as far as that call."""
    if (child := os.fork()) == 0:
        kill_at_call(number)
        try:
            work()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_killed_at_any_point_leaves_its_whole_result_or_none(cli, inputs, name):
    assert cli(*COMMANDS[name]).status == 0
    expected, results = contents(Path("out").rename("expected")), "out/tokens/[!.]*/" if name == "prepare" else "out"
    number = 0
    while not any(Path().glob(results)):
        assert killed_at_call(number, lambda: cli(*COMMANDS[name]))
        number += 1
        for left in Path().rglob(".*partial"):
            with pytest.raises(CheckpointError, match=r"has no config\.json"):
                longctx.load(left)
    assert number > 3
    assert contents("out") == expected
    assert [path for path in Path().rglob(".*partial") if (path / "new").exists()] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_a_full_disk_is_named_and_spares_what_was_there(cli, inputs, name):
    Path("out").mkdir()
    Path("out/model.safetensors").write_text("precious")
    with files_of_at_most(5_000 if name == "quantize" else 50_000):
        outcome = cli(*COMMANDS[name], *["--force"] * (name != "prepare"))
    assert "Cannot write out" in outcome.error
    assert (contents("out"), list(Path().rglob(".*partial"))) == ({Path("model.safetensors"): b"precious"}, [])


def test_a_result_that_cannot_fit_is_refused_at_once(cli, inputs, monkeypatch):
    monkeypatch.setattr("longctx.conversion.free_disk", lambda _: 1000)
    assert "1,000 B is free" in cli(*COMMANDS["shard"]).error


def test_a_quantized_result_needs_only_its_own_room(cli, inputs, monkeypatch):
    monkeypatch.setattr("longctx.conversion.free_disk", lambda _: 0.7 * Path("model/model.safetensors").stat().st_size)
    assert "is free" in cli(*COMMANDS["convert"]).error
    stored = cli(*COMMANDS["quantize"], "--json").json["bytes"]
    assert stored == sum(each.nbytes for each in load_file("out/model.safetensors").values())


def test_of_two_writers_the_slower_neither_replaces_nor_disturbs_the_other():
    def race():
        with new_folder(Path("out")) as slow:
            (slow / "name").write_text("slow")
            with new_folder(Path("out")) as quick:
                (quick / "name").write_text("quick")
            assert (slow / "name").exists()

    with pytest.raises(CheckpointError, match="already exists"):
        race()
    assert contents(".") == {Path("out/name"): b"quick"}
