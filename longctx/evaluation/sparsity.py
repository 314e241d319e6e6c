"""What sparsity costs and what it buys: perplexity and decoding speed, over a range of densities."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.display.plots import plot_tradeoff
from longctx.errors import ConfigError, suggest
from longctx.evaluation.perplexity import PerplexityConfig, Text, score
from longctx.files import plot_path
from longctx.inference import NativeEngine
from longctx.loading import build
from longctx.models.base import LanguageModel
from longctx.models.registry import meta_model
from longctx.models.sparse.activity import observe, routed_layers
from longctx.models.sparse.calibration import RouterStats
from longctx.models.sparse.config import share_of
from longctx.planning.inference import check_cache_fits
from longctx.system.hardware import describe, pick_device

log = logging.getLogger(__name__)

_SWEPT = {"heads": ("attn_topk",), "neurons": ("mlp_density",), "both": ("attn_topk", "mlp_density")}
_DENSITIES = (1.0, 0.75, 0.5, 0.25)
_TIMED_STEPS = 24


@dataclass(frozen=True)
class Point:
    setting: str
    perplexity: float
    tokens_per_second: float  # of decoding
    speedup: float
    neuron_density: float | None = None  # this and the next two: means over the layers, in a batch of one
    neuron_recall: float | None = None
    fixed_density: float | None = None  # that the best fixed set of neurons needs for that recall


@dataclass(frozen=True)
class Sweep:
    model: str
    data: list[str]
    hardware: str
    approximations: list[str]  # besides the sparsity
    scored_tokens: int
    window: int
    batch_size: int
    plot: Path
    points: list[Point]


def sweep(
    chosen: Checkpoint,
    data: Sequence[str],
    protocol: PerplexityConfig,
    *,
    vary: str | None,
    densities: Sequence[float] | None,
    batch_size: int,
    plot: Path | None,
    device: str,
    force: bool,
) -> Sweep:
    """The dense model, the sparse one as it is set, and then one point for each density."""
    where, variants = pick_device(device, allow_mps=False), _variants(chosen, vary, densities)
    plot = plot_path(plot, "sparsity.png", force=force)
    text = Text(chosen, data, protocol)
    check_cache_fits(chosen.config, text.window, batch_size, where)
    layer_stats = _router_stats(build(chosen, where), text)
    points: list[Point] = []
    for name, variant in variants.items():
        log.info("Measuring %s", name)
        model = build(variant, where)
        scored, speed = score(NativeEngine(model), model.config, text), _decoding_speed(model, text, batch_size)
        speedup = speed / points[0].tokens_per_second if points else 1.0
        points.append(Point(name, scored.perplexity, speed, speedup, *_neuron_figures(model, layer_stats)))
        del model
    plot_tradeoff({point.setting: (point.tokens_per_second, point.perplexity) for point in points}, plot)
    measured = describe(where), variants["dense"].config.approximations, scored.scored_tokens, text.window, batch_size
    return Sweep(chosen.name, text.paths, *measured, plot, points)


def _variants(chosen: Checkpoint, vary: str | None, densities: Sequence[float] | None) -> dict[str, Checkpoint]:
    if not chosen.config.decodes_sparsely:
        raise ConfigError(
            f"{chosen.name} has no routers. Train them with `longctx train task=routers checkpoint=MODEL`."
        )
    chosen.config.check_decodable()
    heads = next((layer.mha_router.units for layer in routed_layers(meta_model(chosen.config)) if layer.mha_router), 0)
    vary = vary or ("heads" if heads else "neurons")
    if vary not in _SWEPT:
        raise ConfigError(f"Unknown --vary {vary}. {suggest(vary, _SWEPT)}")
    variants = {"dense": chosen.with_settings({"sparse": None}), "as set": chosen}
    for density in densities or [each for each in _DENSITIES if vary == "neurons" or share_of(heads, each)]:
        changes: dict[str, Any] = dict.fromkeys(_SWEPT[vary], density)
        variants[f"{vary} {density:g}"] = chosen.with_settings({"sparse": changes})
    return variants


def _router_stats(model: LanguageModel, text: Text) -> list[RouterStats]:
    model.check_length(text.window)
    layer_stats = [RouterStats(layer) for layer in routed_layers(model) if layer.mlp_router]
    if not layer_stats:
        return []
    for window in text.windows():
        ids = torch.tensor([window.tokens[:-1]], device=model.device)
        for stats, activity in zip(layer_stats, observe(model, ids, torch.ones_like(ids).bool()), strict=True):
            stats.add(activity)
    return layer_stats


def _neuron_figures(model: LanguageModel, layer_stats: list[RouterStats]) -> list[float]:
    routers = [layer.mlp_router for layer in routed_layers(model) if layer.mlp_router]
    if not routers or routers[0].config.mlp_rule != "topk":
        return []
    counts = [router.count(1) or router.units for router in routers]
    reports = [stats.report(0, k) for stats, k in zip(layer_stats, counts, strict=True)]
    return [fmean(getattr(report, name) for report in reports) for name in ("density", "recall", "fixed_density")]


@torch.no_grad()
def _decoding_speed(model: LanguageModel, text: Text, batch_size: int) -> float:
    """Decoded tokens a second at the end of a window, by the median step."""
    length = max(text.window, 2)
    stream = cycle(chain.from_iterable(window.tokens[:-1] for window in text.windows()))
    ids = torch.tensor(list(islice(stream, batch_size * length)), device=model.device).view(batch_size, length)
    cache, prompt, seconds = model.new_cache(length), max(length - _TIMED_STEPS, 1), []
    model.prefill(ids[:, :prompt], cache=cache)
    for token in ids[:, prompt:].split(1, 1):
        began = time.perf_counter()
        model(token, cache=cache).argmax(-1).tolist()
        seconds.append(time.perf_counter() - began)
    return batch_size / median(seconds)
