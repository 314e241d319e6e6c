"""A setting that ruins a model ruins its scores too, and is named beside them."""

import json
from functools import cache
from itertools import product
from pathlib import Path

import pytest
import torch
import yaml

from longctx.tokenizers import open_tokenizer
from tests.helpers import saved, tiny_model
from tests.tuning import write_records

BYTES = open_tokenizer("bytes")
# Only the first letter of a line tells how it ends.
LINES = {f"{first} is followed, after a while, by": f" {first}{first}" for first in "xyz"}
_FILLED = {"split": 1, "tail": 2, "sinks": 0}
_WINDOWED = {"full_heads": [[], [], []], "window": 5, "sinks": 0}
_SPARSE = {"trained": True, "attn_topk": 0.25, "mlp_density": 0.1}
# By the approximation's name: the model, and the settings that are stored with it or else the override.
RUINS = {
    "filled layers from 1": ("llama", {"compression": _FILLED}),
    "heads with a window of 5": ("llama", {"compression": _WINDOWED}),
    "beacons": ("llama", {"beacon": {"window": 8, "ratio": 8, "trained_ratios": [8]}}),
    "sparse decoding": ("opt", {"sparse": _SPARSE}),
    "attention to the top 1 keys": ("yoco", "model.attend_top_k=1"),
    "int4 cache": ("llama", "model.cache_dtype=int4"),
    "int4 weights": ("llama", "model.quantization=int4"),
}
FILLED = next(iter(RUINS))


def _model(variant, **settings):
    sizes = {"n_layers": 3} if variant == "llama" else {}
    return tiny_model(variant, vocab_size=BYTES.vocab_size, eos_token_ids=[BYTES.eos_id], **sizes, **settings)


@cache
def _knowing_the_lines(variant):
    model = _model(variant)
    ids = torch.tensor([[*BYTES.encode_prompt(start + end), BYTES.eos_id] for start, end in LINES.items()])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        model.loss(ids[:, :-1], ids[:, 1:])[0].backward()
        optimizer.step()
    # Outliers that change no result, until they are rounded together with their neighbours.
    for layer in model.requires_grad_(False).layers_in_order() if variant == "llama" else ():
        attention, mlp = layer.self_attn, layer.mlp
        attention.v_proj.weight[::8] *= 256
        attention.o_proj.weight[:, ::8] /= 256
        mlp.up_proj.weight[::8] /= 256
        mlp.down_proj.weight[:, ::8] *= 256
    return model


def sound_and_ruined(name):
    """Save the models and the lines, and return the arguments that choose each model."""
    variant, ruin = RUINS[name]
    saved(sound := _knowing_the_lines(variant), "sound", BYTES)
    write_records("texts.jsonl", [{"text": start + end} for start, end in LINES.items()])
    write_records("qa.jsonl", [{"question": start, "answer": end} for start, end in LINES.items()])
    if isinstance(ruin, str):
        return ["--checkpoint", "sound", "--json"], ["--checkpoint", "sound", ruin, "--json"]
    (ruined := _model(variant, **ruin)).load_state_dict(sound.state_dict(), strict=False)
    saved(ruined, "ruined", BYTES)
    return ["--checkpoint", "sound", "--json"], ["--checkpoint", "ruined", "--json"]


def perplexity(cli, model):
    result = cli("eval", "perplexity", "--data", "texts.jsonl", *model).json
    return result["loss"], result["approximations"]


def record_losses(cli, model):
    result = cli("eval", "generation", "--method", "perplexity", "--data", "texts.jsonl", *model).json
    return result["metrics"]["loss"], result["approximations"]


def wrong_answers(cli, model):
    result = cli("eval", "generation", "--data", "qa.jsonl", "--metric", "f1", "--max-new-tokens", 4, *model).json
    return 1 - result["metrics"]["f1"], result["approximations"]


def harness(cli, model):
    data = {"data_files": {"test": "texts.jsonl"}, "cache_dir": "datasets"}
    task = {"task": "roll", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": ""}
    task |= {"output_type": "loglikelihood_rolling", "doc_to_target": "text"}
    Path("roll.yaml").write_text(yaml.safe_dump(task | {"metric_list": [{"metric": "bits_per_byte"}]}))
    result = cli("eval", "harness", "--tasks", "roll.yaml", *model).json
    return result["scores"][0]["value"], result["approximations"]


@pytest.mark.parametrize(
    ("name", "badness"),
    [
        *product(RUINS, [perplexity, record_losses]),
        *product([name for name in RUINS if "top 1" not in name], [wrong_answers]),  # one key is enough for these
        (FILLED, harness),
        *(pytest.param(name, harness, marks=pytest.mark.slow) for name in RUINS if name != FILLED),
    ],
)
def test_a_ruined_model_scores_worse(cli, monkeypatch, name, badness):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    (before, none), (after, named) = (badness(cli, model) for model in sound_and_ruined(name))
    assert (none, named) == ([], [name])
    assert after > 1.05 * before


def test_needle_and_ruler_get_the_ruined_replies(cli):
    """No tiny model finds a needle, so its replies stand for its score."""
    replies = []
    for model, named in zip(sound_and_ruined(FILLED), ([], [FILLED]), strict=True):
        needle = cli("eval", "needle", *model, "--length", 400, "--depth", 0.5, "--trials", 1).json
        (ruler,) = cli("eval", "ruler", *model, "--length", 400, "--task", "vt", "--samples", 1).json["models"]
        assert needle["approximations"] == ruler["approximations"] == named
        logs = (Path(folder, "trials.jsonl").read_text() for folder in (needle["out"], ruler["trials"]))
        replies.append([json.loads(log)["reply"] for log in logs])
    assert all(before != after for before, after in zip(*replies, strict=True))
