"""Eviction methods side by side: what each costs in quality, for the bytes that it leaves."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.weights import LazyTensor
from longctx.compression.measurements import shown
from longctx.compression.quality import predict, quality_of
from longctx.compression.samples import calibration_text, judged_sample, read_tokens
from longctx.compression.settings import CompressSettings
from longctx.compression.teacher import Teacher
from longctx.display.plots import plot_against_bytes
from longctx.errors import ConfigError, DataError
from longctx.files import plot_path
from longctx.loading import build
from longctx.models.eviction.config import BUILT_IN, KVZIP, LEARNED, EvictionConfig
from longctx.models.eviction.methods import method_for
from longctx.models.llama import LlamaConfig
from longctx.models.llama.compression_config import CompressionConfig
from longctx.models.registry import meta_model
from longctx.system.hardware import pick_device

log = logging.getLogger(__name__)

_KEEPS = (0.125, 0.25, 0.5)


@dataclass(frozen=True)
class Row:
    method: str
    keep: float
    cache_bytes: int  # allocated after a prompt
    kl: float
    perplexity: float
    retrieval: float
    retrieval_error: float
    found: int


@dataclass(frozen=True)
class Comparison:
    model: str
    length: int
    asked: int
    plot: Path
    results: list[Row]


def compare_methods(
    checkpoint: Checkpoint,
    methods: Sequence[str],
    keeps: Sequence[float],
    data: Sequence[str],
    settings: CompressSettings,
    *,
    plot: Path | None,
    device: str,
    force: bool,
) -> Comparison:
    """Compare `methods` and the built-in ones with the model that evicts nothing, on the same samples."""
    plot, where = plot_path(plot, "eviction.png", force=force), pick_device(device, allow_mps=False)
    given, tokenizer = checkpoint.config.eviction or EvictionConfig(keep=1), checkpoint.tokenizer()
    keeps = sorted({*keeps, *({given.schedule.keep} - {1})}) or _KEEPS
    methods = list(dict.fromkeys([*BUILT_IN, *methods, *filter(None, [given.method])]))
    config = checkpoint.config.replace(eviction=given.replace(method=KVZIP))  # which refuses a model that cannot evict
    assert isinstance(config, LlamaConfig)
    assert config.resolved_eviction is not None
    if config.extra_parts:
        log.warning("`learned` is left out, as compress does not work on a model with %s.", config.extra_parts[0])
        methods.remove(LEARNED)
    block_size = config.resolved_eviction.schedule.block_size
    tried = [given.replace(method=method, keep=keep, block_size=block_size) for method in methods for keep in keeps]
    if (length := settings.length_for(config)) < 4 * block_size:
        raise ConfigError(
            f"Samples of {length:,} tokens hold too few blocks of {block_size} to show eviction. "
            "Raise --length, or lower model.eviction.block_size."
        )
    meta_model(config).check_length(length)
    for eviction in tried:
        method_for(eviction)  # so that a mistake shows before the work
    teacher = Teacher(checkpoint, where, settings.replace(length=None).length_for(config), settings.seed)
    tokens = read_tokens(data, tokenizer) if data else calibration_text(teacher.prose())["held-out"]
    if len(tokens) < length:
        raise DataError(f"The text has {len(tokens):,} tokens, and a sample {length:,}. Give more as --data.")
    samples = [judged_sample(tokens, tokenizer, length, f"{settings.seed}:{n}") for n in range(settings.samples)]

    dense = checkpoint.with_settings({"eviction": {"method": None, "keep": 1}})
    variants = [("dense", 1.0, dense)]
    with_scorer = _with_scorer(dense, teacher, settings) if LEARNED in methods else dense
    for eviction in tried:
        own = with_scorer if eviction.method == LEARNED else dense
        variants.append((str(eviction.method), eviction.schedule.keep, own.with_settings({"eviction": eviction})))
    rows, expected = list[Row](), None
    for name, keep, variant in variants:
        model = build(variant, where)
        actual = [predict(model, each) for each in shown(f"{name}, {keep:.0%}", samples)]
        quality, size = quality_of(actual, expected := expected or actual), fmean(x.cache_bytes for x in actual)
        figures = quality.kl, quality.perplexity, quality.retrieval, quality.retrieval_error, quality.found
        rows.append(Row(name, keep, round(size), *figures))
    panels = {
        label: [
            (name, [(x.cache_bytes, getattr(x, field)) for x in rows if x.method == name])
            for name in ("dense", *methods)
        ]
        for label, field in (("KL divergence (nats a token)", "kl"), ("probability of a planted code", "retrieval"))
    }
    plot_against_bytes(panels, plot)
    return Comparison(checkpoint.name, length, quality.asked, plot, rows)


def _with_scorer(checkpoint: Checkpoint, teacher: Teacher, settings: CompressSettings) -> Checkpoint:
    """A model that `compress` has not given a scorer gets the one that it would."""
    config = checkpoint.config
    assert isinstance(config, LlamaConfig)
    if (compression := config.compression or CompressionConfig()).keep:
        return checkpoint
    scorer = teacher.scorer(calibration_text(teacher.prose())["search"], settings.scorer_tokens)
    added = {name: LazyTensor.of(x) for name, x in scorer.items()}
    return checkpoint.with_config(config.replace(compression=compression.replace(keep=1)), added)
