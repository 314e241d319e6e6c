"""`eval perplexity` for one model or several, with their losses by position in one plot."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from longctx.display.plots import plot_comparison
from longctx.evaluation.held_out import warn_of_other_validation
from longctx.evaluation.perplexity import Perplexity, PerplexityConfig, Text, evaluate
from longctx.files import plot_path
from longctx.inference import EngineConfig
from longctx.models.registry import meta_model
from longctx.planning.work import cache_bytes
from longctx.sharding import ranks
from longctx.system.hardware import DTYPES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    model: str
    window: int
    perplexity: float
    bits_per_byte: float
    scored_bytes: int
    sparse: bool | None
    approximations: list[str]
    cache_bytes: int  # at the end of a window
    tokens_per_second: float  # of scoring
    replies_perplexity: float | None


@dataclass(frozen=True)
class Comparison:
    data: list[str]
    plot: Path
    models: list[Entry]
    by_position: list[dict[str, object]] | None
    scored: str


class Outputs(NamedTuple):
    """What is asked for besides the scores."""

    by_position: bool
    plot: Path | None
    log_path: str | None
    force: bool


def compare(
    checkpoints: Sequence[str | None],
    overrides: Sequence[str],
    data: Sequence[str],
    protocol: PerplexityConfig,
    engine_config: EngineConfig,
    outputs: Outputs,
) -> Perplexity | Comparison:
    """All models read the same text: without `data`, the first one's validation text."""
    by_position, plot, log_path, force = outputs
    chosen = [engine_config.select(checkpoint, overrides) for checkpoint in checkpoints]
    if plot is None and not by_position and len(chosen) == 1:
        return replace(evaluate(chosen[0], data, protocol, engine_config, log_path), by_position=None)
    plot = plot_path(plot, "perplexity.png", force=force)
    if not data:
        data = Text(chosen[0], data, protocol).paths
        warn_of_other_validation([each.name for each in chosen], lambda run: run.validation_text)
    for each in chosen:  # a mistake in the last need not wait for the first
        Text(each, data, protocol)
    results = [evaluate(each, data, protocol, engine_config, log_path) for each in chosen]
    windows = [result.protocol["window"] for result in results]
    entries = [
        Entry(
            name or result.model,
            window,
            result.perplexity,
            result.bits_per_byte,
            result.scored_bytes,
            each.config.decodes_sparsely or None,
            result.approximations,
            cache_bytes(meta_model(each.config), window, DTYPES.get(result.dtype, DTYPES["bf16"])),
            result.tokens_per_second,
            result.replies.perplexity if result.replies else None,
        )
        for name, each, window, result in zip(checkpoints, chosen, windows, results, strict=True)
    ]
    if protocol.max_tokens and max(sizes := [entry.scored_bytes for entry in entries]) > 1.01 * min(sizes):
        log.warning("--max-tokens gives these tokenizers different amounts of text. To compare them, shorten the file.")
    if ranks.rank() == 0:
        bars = {
            "bits per byte": [entry.bits_per_byte for entry in entries],
            "cache (MiB)": [entry.cache_bytes / 2**20 for entry in entries],
            "tokens scored a second": [entry.tokens_per_second for entry in entries],
        }
        curves = [(entry.model, _curve(result)) for entry, result in zip(entries, results, strict=True)]
        plot_comparison(curves, bars if len(entries) > 1 else {}, plot)
    if len(results) == 1:
        return replace(results[0], plot=plot)
    rows = [
        {"model": entry.model, **vars(bucket)}
        for entry, result in zip(entries, results, strict=True)
        for bucket in result.by_position or ()
    ]
    return Comparison(list(data), plot, entries, rows if by_position else None, results[0].scored)


def _curve(result: Perplexity) -> list[tuple[float, float]]:
    """The loss by position in bits per byte, so that models with other tokenizers compare."""
    buckets = result.by_position or []
    mean = sum(bucket.loss * bucket.scored_tokens for bucket in buckets) / result.scored_tokens
    return [(bucket.most_context, bucket.loss / (mean or 1) * result.bits_per_byte) for bucket in buckets]
