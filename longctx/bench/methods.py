"""The ways to a long context side by side, at one shape: what each holds, and how fast it reads and decodes."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from longctx.bench.limits import timed
from longctx.bench.sides import benchmarked_model
from longctx.display.plots import plot_against_length
from longctx.files import plot_path
from longctx.loading import build
from longctx.models.base import LanguageModel
from longctx.planning.work import cache_bytes
from longctx.system.hardware import describe, pick_device

log = logging.getLogger(__name__)

_OPT = ("model=opt_tiny", "model.dim=256", "model.n_layers=8", "model.hidden_dim=1152", "model.vocab_size=50264")
_ROUTERS = ("model.sparse.attn_topk=0.25", "model.sparse.mlp_density=0.15", "model.sparse.mlp_low_rank_dim=32")
_METHODS = {
    "dense Llama": ("model=llama_bench",),
    "Beacon": ("model=llama_bench", "model.beacon.ratio=8"),
    "YOCO": ("model=yoco_bench",),
    "dense OPT": _OPT,
    "sparse OPT": (*_OPT, *_ROUTERS),
}
_LENGTHS = (1024, 4096, 16384, 32768)
_STEPS = 32


@dataclass(frozen=True)
class Row:
    method: str
    length: int
    cache_bytes: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


@dataclass(frozen=True)
class Methods:
    hardware: str
    weights: str
    plot: Path
    results: list[Row]


def compare_methods(
    overrides: Sequence[str], lengths: Sequence[int] | None, plot: Path | None, device: str, *, force: bool
) -> Methods:
    plot = plot_path(plot, "methods.png", force=force)
    lengths, where, rows = sorted(set(lengths or _LENGTHS)), pick_device(device, allow_mps=False), []
    chosen = {name: benchmarked_model(None, [*own, *overrides], lengths[-1] + _STEPS) for name, own in _METHODS.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The beacons are untrained")
        for name, checkpoint in chosen.items():
            log.info("Timing %s", name)
            model = build(checkpoint, where)
            _measure(name, model, lengths[0])  # to warm up
            rows += [_measure(name, model, length) for length in lengths]

    def curves(field: str, unit: float = 1) -> list[tuple[str, list[tuple[float, float]]]]:
        return [
            (name, [(row.length, getattr(row, field) / unit) for row in rows if row.method == name]) for name in chosen
        ]

    panels = {
        "cache (MiB)": curves("cache_bytes", 2**20),
        "prompt tokens read a second": curves("prefill_tokens_per_second"),
        "tokens decoded a second": curves("decode_tokens_per_second"),
    }
    plot_against_length(panels, plot)
    return Methods(describe(where), "random", plot, rows)


@torch.inference_mode()
def _measure(name: str, model: LanguageModel, length: int) -> Row:
    """One prefill, and the mean of the steps after it, of which some make beacons."""
    ids = torch.randint(model.config.vocab, (1, length + _STEPS), device=model.device)
    cache = model.new_cache(length + _STEPS)
    reading = timed(lambda: model.prefill(ids[:, :length], cache=cache), model.device)
    decoding = timed(lambda: [model(token, cache=cache) for token in ids[:, length:].split(1, 1)], model.device)
    peak = cache_bytes(model, length + _STEPS, model.compute_dtype)  # Beacon holds less once its window has closed
    return Row(name, length, peak, length / reading, _STEPS / decoding)
