"""Any two features together give what the plain model does, or are refused by name before any work."""

import random
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import longctx
from longctx import conversion
from longctx.checkpoints.peft_folder import write_adapter
from longctx.checkpoints.weights import LazyTensor
from longctx.loading import build
from longctx.loading.distributed import build_on_ranks
from longctx.loading.sources import open_checkpoint, open_with
from longctx.tokenizers import open_tokenizer
from tests.features import PAIRS, refusal, table
from tests.helpers import WITH_EXTRA_PARTS, saved, tiny_model
from tests.models.test_adapted import adapted
from tests.processes import on_ranks

DRAWN = random.Random(0).sample(PAIRS, 40)  # the rest are slow
WORKING = [pair for pair in PAIRS if not refusal(*pair)]
IDS = torch.randint(4, 260, (2, 27), generator=torch.Generator().manual_seed(0))
PROMPT, SHORT_PROMPT = 21, 9  # the tokens after them are decoded

_WINDOWED = {"full_heads": [[1], [0]], "window": 5, "sinks": 2}
_FILLED = {"sinks": 2, "split": 1, "tail": 3}
_COMPRESSIONS = {"windowed": _WINDOWED, "filled": _FILLED, "windowed_and_filled": _WINDOWED | _FILLED}
_EVICTION = {"keep": 0.5, "block_size": 6, "window": 2, "sinks": 1}
# The rows of a batch share their neurons, so only the heads are routed.
_SPARSE = {"sparse": {"trained": True, "attn_topk": 0.5, "mlp_router": False}}


def name_of(pair):
    return "+".join(map(str, pair))


class Case(NamedTuple):
    features: dict[str, str]
    folder: Path
    overrides: list[str]


def prepare(pair, *, compressed=True):
    """Write the files that a user would have."""
    features, root = {feature.axis: feature.value for feature in pair}, Path(name_of(pair).replace("=", "-"))
    variant = features.get("architecture", "llama")
    variant, settings = ("opt", _SPARSE) if variant == "sparse" else (variant, {})

    def save(name, **more):
        return saved(tiny_model(variant, vocab_size=264, **settings, **more), root / name, open_tokenizer("bytes"))

    folder, overrides = save("plain"), []
    if "adapter" in features:
        torch.manual_seed(0)
        (root / "adapter").mkdir()
        write_adapter(adapted(open_checkpoint(folder), targets=["all-linear"]), root / "adapter")
        overrides += [f"adapter.path={root / 'adapter'}", *["adapter.merge=false"] * (features["adapter"] == "apart")]
    if "compression" in features and compressed:
        folder = save("compressed", compression=_COMPRESSIONS[features["compression"]])
    if features.get("weights") == "stored_int4":
        folder = conversion.quantize(
            str(folder), conversion.Target(root / "int4", ["model.quantization=int4"], False)
        ).path
    elif "weights" in features:
        overrides.append(f"model.quantization={features['weights']}")
    if "cache" in features:
        overrides.append(f"model.cache_dtype={features['cache']}")
    if "eviction" in features:
        overrides += [f"model.eviction.{key}={x}" for key, x in (_EVICTION | {"method": features["eviction"]}).items()]
    return Case(features, folder, overrides)


class ByToken(longctx.Eviction):
    """Stands in for KVzip where activations are rounded, which would tip some of KVzip's choices."""

    def score(self, layer):
        return (torch.tensor(layer.ids) * (torch.arange(len(layer.keys))[:, None] + layer.index + 1.0)).sin()


def evicts_by_token(case, backend):
    return "eviction" in case.features and rounds_activations(case, backend)


def prompt_lengths(case):
    return [PROMPT, SHORT_PROMPT if "padding" in case.features else PROMPT]


@torch.no_grad()
def actual_logits(case, backend):
    """Those [B, steps, V] of a batch that is read in chunks, and then decoded."""
    checkpoint = open_with(case.folder, [*case.overrides, f"model.backend={backend}"])
    assert checkpoint.config.is_quantized == ("weights" in case.features)
    model = build_on_ranks(checkpoint, "cpu", tp_size=2 if "ranks" in case.features else 1)
    if evicts_by_token(case, backend):
        model.eviction_method = ByToken()
    model.prefill_chunk_size, cache = 8, model.new_cache()
    mask = torch.arange(PROMPT) >= PROMPT - torch.tensor(prompt_lengths(case))[:, None]
    logits = [model.prefill(IDS[:, :PROMPT], mask if "padding" in case.features else None, cache=cache)]
    if "saved_cache" in case.features:
        longctx.save_cache(model, cache, "cache", force=True)
        model = build_on_ranks(checkpoint, "cpu")
        cache = longctx.load_cache(model, "cache")
    return torch.stack(logits + [model(token, cache=cache)[:, 0] for token in IDS[:, PROMPT:].split(1, 1)], 1)


def plain_model(case):
    """The reference formulas on fp32 weights, which have the format's rounding and the adapter's product in them."""
    checkpoint = open_with(case.folder, [*case.overrides, "model.backend=reference"])
    weights = {name: lazy.read() for name, lazy in checkpoint.weights.items()}
    if case.features.get("weights") != "stored_int4":
        weights |= {name: each.round_trip(weights[name]) for name, each in checkpoint.quantized_weights().items()}
    if "adapter" in case.features:
        for name, (a, b, alpha) in checkpoint.adapter.factors.items():
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + alpha / a.shape[0] * b.read() @ a.read()
    config, lazy = checkpoint.config.replace(quantization="none"), {n: LazyTensor.of(x) for n, x in weights.items()}
    return build(replace(checkpoint, config=config, weights=lazy, adapter=None), torch.device("cpu"))


@torch.no_grad()
def expected_logits(case, backend):
    """Each row alone. It has no cache either, unless a feature says what a cache keeps or how a token is decoded."""
    model, rows = plain_model(case), []
    if evicts_by_token(case, backend):
        model.eviction_method = ByToken()
    for ids, length in zip(IDS[:, None], prompt_lengths(case), strict=True):
        prompt, rest = ids[:, PROMPT - length : PROMPT], ids[:, PROMPT:]
        if {"cache", "eviction"} & case.features.keys() or model.exact_tail or model.config.decodes_sparsely:
            first = model.prefill(prompt, cache=(cache := model.new_cache()))
            rows.append(torch.cat([first, *(model(token, cache=cache)[0] for token in rest.split(1, 1))]))
        else:
            rows.append(model(torch.cat([prompt, rest], 1))[0, length - 1 :])
    return torch.stack(rows)


def rounds_activations(case, backend):
    return "int" in case.features.get("weights", "") and backend == "auto"


def tolerance(case, backend):
    """Of the relative error. The reference backend has no rounding of its own, and is held closely in every pair."""
    cache = case.features.get("cache")
    if rounds_activations(case, backend):  # a cache then differs too
        return 0.15 if cache == "int4" else 0.05
    return {None: 1e-4, "int4": 2e-2}.get(cache, 2e-3)  # an entry that lies on a tie may round either way


def both_backends(cases):
    return [{backend: actual_logits(case, backend) for backend in ("reference", "auto")} for case in cases]


@pytest.fixture(scope="module")
def on_two_ranks(request, tmp_path_factory):
    """One launch for all the pairs that pytest has selected."""
    folder, selected = tmp_path_factory.mktemp("ranks"), " ".join(item.name for item in request.session.items)
    pairs = [pair for pair in WORKING if "ranks" in name_of(pair) and f"[{name_of(pair)}]" in selected]
    with chdir(folder):
        return dict(zip(pairs, on_ranks(2, both_backends, list(map(prepare, pairs))), strict=True))


@pytest.mark.parametrize(
    "pair", [pytest.param(pair, id=name_of(pair), marks=[pytest.mark.slow] * (pair not in DRAWN)) for pair in WORKING]
)
def test_a_pair_equals_its_plain_reference(pair, request):
    case = prepare(pair)
    results = request.getfixturevalue("on_two_ranks")[pair] if "ranks" in case.features else both_backends([case])[0]
    for backend, actual in results.items():
        expected = expected_logits(case, backend)
        error = (actual - expected).norm() / expected.norm()
        if rounds_activations(case, backend) and case.features.get("architecture") in WITH_EXTRA_PARTS:
            # For a few tokens, rounding changes an expert, or the key that sharp attention picks.
            error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
        assert error < tolerance(case, backend), backend


@pytest.mark.parametrize("pair", [pair for pair in PAIRS if pair not in WORKING], ids=name_of)
def test_a_pair_is_refused_by_name_before_any_work(pair, cli, monkeypatch):
    compresses = pair[1].axis == "compression"  # the command is to do it
    case = prepare(pair, compressed=not compresses)
    command = ["generate", "--checkpoint", case.folder, "--prompt", "a", "--world-size", 2]
    command += ["--save-cache", "out"] * ("saved_cache" in case.features)
    if compresses:
        command = ["compress", case.folder, "out"]
    for work in ("longctx.loading.modules.materialize", "longctx.sharding.ranks.launch"):
        monkeypatch.delattr(work)
    assert refusal(*pair) in cli(*command, *case.overrides).error
    assert not Path("out").exists()


def test_the_manual_has_the_table(pytestconfig):
    assert table() in (pytestconfig.rootpath / "docs/feature-pairs.md").read_text()
