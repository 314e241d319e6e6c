"""`--fast` is the overrides that it announces."""

import re
from pathlib import Path

import pytest
import torch

from longctx.loading import fast
from longctx.tasks.selection import select
from tests.helpers import prose
from tests.test_cli import COMMANDS
from tests.tuning import base_model

WEIGHTS, CACHE = "model.quantization=int8", "model.cache_dtype=int8"


def announced(outcome):
    return re.search(r"^--fast sets (.*)\. --exact", outcome.err, re.MULTILINE)[1].split()


def test_every_command_that_runs_a_model_has_the_flag_and_only_chat_has_it_on():
    defaults = {" ".join(name): p.default for name, each in COMMANDS.items() for p in each.params if p.name == "fast"}
    evaluations = {" ".join(name) for name in COMMANDS if name[0] == "eval"}
    assert set(defaults) == {"generate", "chat", "serve", "bench prefill", "bench decode", *evaluations}
    assert [name for name, default in defaults.items() if default] == ["chat"]


def test_a_score_is_that_of_the_announced_overrides(cli):
    Path("a.txt").write_text(prose(20))
    command = "eval", "perplexity", "--checkpoint", base_model(), "--data", "a.txt", "--json"
    quick = cli(*command, "--fast")
    assert {WEIGHTS, CACHE} <= set(announced(quick))
    spelled, exact = cli(*command, *announced(quick)).json, cli(*command, "--exact").json
    assert quick.json["perplexity"] == spelled["perplexity"] != exact["perplexity"]
    assert (quick.json["approximations"], exact["approximations"]) == (spelled["approximations"], [])


def test_a_saved_cache_is_read_with_the_settings_that_filled_it(cli):
    model = "--checkpoint", base_model(), "--fast"
    cli("generate", *model, "--prompt", prose(9), "--save-cache", "a.cache")
    asked = "generate", "--cache", "a.cache", "--prompt", "Who?", "--max-new-tokens", 4
    alone, named = cli(*asked), cli(*asked, *model)
    assert (alone.status, named.status, alone.out) == (0, 0, named.out)


def test_it_adds_nothing_that_a_saved_cache_was_filled_without(cli):
    cli("generate", "--checkpoint", base_model(), WEIGHTS, "--prompt", prose(9), "--save-cache", "a.cache")
    quick = cli("generate", "--cache", "a.cache", "--prompt", "Who?", "--max-new-tokens", 4, "--fast")
    assert (quick.status, announced(quick)) == (0, [fast.SPECULATION])


@pytest.mark.parametrize(
    ("overrides", "world_size", "expected"),
    [
        ([], 1, ("int8", "int8")),
        ([], 2, ("none", "int8")),
        (["model.quantization=none"], 1, ("none", "int8")),
        (["model.quantization=int4", "model.cache_dtype=auto"], 1, ("int4", "auto")),
        (["model.dtype=bf16", "model.cache_dtype=int4"], 1, ("none", "int4")),
    ],
)
def test_overrides_win(overrides, world_size, expected):
    config = select(base_model(), overrides, fast=True, device="cpu", world_size=world_size).config
    assert (config.quantization, config.cache_dtype) == expected


def test_stored_rounding_and_a_gpu_are_left_alone(cli, monkeypatch):
    cli("convert", "quantize", base_model(), "small", "model.quantization=int4")
    assert select("small", [], fast=True, device="cpu").config.quantization == "int4"
    monkeypatch.setattr(fast, "pick_device", torch.device)
    assert select("base", [], fast=True, device="cuda").config == select("base", []).config
