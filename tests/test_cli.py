import subprocess
import sys

import pytest
import typer

from longctx.cli import app


def commands(command, path=()):
    if not hasattr(command, "commands"):
        return {path: command}
    return {key: each for name, own in command.commands.items() for key, each in commands(own, (*path, name)).items()}


COMMANDS = commands(typer.main.get_command(app))


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "longctx", "--help"], capture_output=True, text=True
    )
    assert (result.returncode, "train" in result.stdout) == (0, True)
    assert "typer" in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_every_command_has_an_example(cli, command):
    assert f"Example: longctx {' '.join(command)}" in cli(*command, "--help").out


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("eval perplexity", "--checkpoint"),
        ("shard --world-size 4", "--checkpoint"),
        ("convert hf-to-native", "Hugging Face id or its folder"),
        ("generate --prompt a --checkpoint ./[red]", "./[red] does not exist"),
        ("train data.path=missing", "No file or folder matches missing"),
        ("train model=gpt2_tiny model.max_position_embeddings=8", "table of 8 positions"),
        ("train model.dtype=bf16", "trainer.precision=bf16"),
        ("init --out . tokenizer=bytes --force", "working directory"),
        ("plan trainer.devices=2", "uses one device"),
    ],
)
def test_a_mistake_gets_status_2_and_the_way_out(cli, command, advice):
    assert advice in cli(*command.split()).error
