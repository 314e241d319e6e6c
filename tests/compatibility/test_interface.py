"""Every command, flag, setting and preset of a release is in every later one."""

import json
from pathlib import Path

import typer

from longctx.cli import app
from longctx.config.presets import presets
from longctx.config.schema import Experiment
from longctx.models.registry import FAMILIES

RELEASED = json.loads((Path(__file__).parent / "format_1" / "interface.json").read_text())


def test_commands_and_flags():
    root = typer.main.get_command(app)
    for name, flags in RELEASED["commands"].items():
        command = root
        for word in name.split():
            command = command.commands[word]
        assert set(flags) <= {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}, name


def test_settings():
    assert set(RELEASED["settings"]) <= set(Experiment.keys_below())
    for family, keys in RELEASED["model_settings"].items():
        assert set(keys) <= set(FAMILIES[family].config.keys_below())


def test_presets():
    for group, names in RELEASED["presets"].items():
        assert set(names) <= set(presets(group))
