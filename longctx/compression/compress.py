"""From a model to a compressed checkpoint with its report."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import torch

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.native import write_native
from longctx.checkpoints.quantized import packed_bytes
from longctx.checkpoints.runs import REPORT_FILE
from longctx.checkpoints.weights import LazyTensor
from longctx.compression.calibration import Calibration, Choice
from longctx.compression.quality import kept_shares, speeds
from longctx.compression.samples import read_tokens
from longctx.compression.search import Search, candidate_sizes, candidate_splits
from longctx.compression.settings import CompressSettings
from longctx.compression.teacher import Teacher
from longctx.conversion import save_checkpoint
from longctx.display.plots import plot_compression
from longctx.display.units import format_bytes
from longctx.errors import ConfigError, DataError, ResourceError
from longctx.files import check_writable, write_json
from longctx.loading import build
from longctx.loading.sources import open_with, paths_read
from longctx.models.base import LanguageModel
from longctx.models.llama import Llama, LlamaConfig
from longctx.models.quantization import is_storable
from longctx.models.registry import meta_model
from longctx.planning.compression import compression_memory
from longctx.planning.work import cache_bytes
from longctx.system.hardware import available_memory, describe, pick_device

log = logging.getLogger(__name__)


PLOT_FILE = "report.png"
_UNQUANTIZED = {"model": "the same, with unquantized weights"}


@dataclass(frozen=True)
class Compressed:
    path: Path
    source: str
    keep: float | None
    full_heads: int | None
    window: int | None
    split: int | None
    cache_dtype: str
    length: int  # of the held-out samples that the figures are from
    hardware: str
    results: list[dict[str, Any]]  # of the source, of the result and, if that is quantized, of it before the rounding


def compress(
    source: str, destination: Path, data: Sequence[str], overrides: Sequence[str], device: str, *, force: bool
) -> Compressed:
    settings, others = CompressSettings.split_off(overrides)
    check_writable(destination, force=force, inputs=[*paths_read(source, others), *data])
    checkpoint, where = open_with(source, others).merged(), pick_device(device, allow_mps=False)
    config, tokenizer = _compressible(checkpoint), checkpoint.tokenizer()
    length = settings.length_for(config)
    splits, sizes = candidate_splits(config, settings), candidate_sizes(config, settings, length)
    if sizes[0].keep:
        config.replace(compression={"keep": sizes[0].keep})  # which refuses a model that cannot evict
    if data and len(tokens := read_tokens(data, tokenizer)) < 4 * length:
        raise DataError(
            f"The data has {len(tokens):,} tokens, and needs {4 * length:,}. Give more, or lower compress.length."
        )
    if splits and settings.tail > length // 4:
        raise ConfigError(
            f"Samples of {length} tokens cannot test a tail of {settings.tail}. Lower compress.tail to {length // 4}."
        )
    if settings.window and settings.window > length // 4:  # it would reach the planted codes
        raise ConfigError(
            f"Samples of {length} tokens cannot test a window of {settings.window}. "
            f"Lower compress.window to {length // 4}, or raise compress.length to {4 * settings.window}."
        )
    _check_memory(checkpoint, settings, where)

    teacher = Teacher(checkpoint, where, length, settings.seed)
    tokens = tokens if data else teacher.prose()
    model = cast(Llama, build(checkpoint.with_settings({"quantization": "none"}), where)).requires_grad_(False)
    calibration = Calibration(model, teacher, tokens, settings, splits)
    search = Search(calibration, sizes, splits)
    if not calibration.quality(None, "held-out").found:
        log.warning("%s finds none of the planted codes, so only the KL divergence guides the choice.", checkpoint.name)
    choice = search.choose()

    chosen = calibration.settings_for(choice)
    added = {name: LazyTensor.of(x) for name, x in calibration.parameters_for(choice).items()}
    compressed = checkpoint.with_config(config.replace(compression=chosen), added)
    rows = [_figures("source", calibration, None), _figures("compressed", calibration, choice)]
    if config.is_quantized:
        rows[1:] = [_figures("compressed", calibration, choice, build(compressed, where)), rows[1] | _UNQUANTIZED]
    result = Compressed(destination, checkpoint.name, *choice, settings.cache_dtype, length, describe(where), rows)
    shares = kept_shares(calibration.model_for(choice), calibration.samples_of("held-out")[0])

    def write(compressed: Checkpoint, folder: Path) -> None:
        write_native(compressed, folder, quantized=is_storable(config))
        tried = [
            {**each._asdict(), "cache_bytes": search.cache_bytes(each), **asdict(own)}
            for each, own in search.tried.items()
        ]
        write_json(
            folder / REPORT_FILE,
            asdict(result) | {"path": str(destination), "settings": settings.to_dict(), "tried": tried},
        )
        points = [(each["cache_bytes"] / 2**20, each["kl"], each["retrieval"]) for each in tried]
        plot_compression(
            shares, choice.split, points, (search.cache_bytes(choice) / 2**20, rows[1]["kl"]), folder / PLOT_FILE
        )

    save_checkpoint(compressed, destination, force=force, write=write, nbytes=packed_bytes(compressed))
    return result


def _compressible(checkpoint: Checkpoint) -> LlamaConfig:
    config = checkpoint.config
    if not isinstance(config, LlamaConfig):
        raise ConfigError(f"compress is for Llama-style models, and {checkpoint.name} is a {config.family} model.")
    if config.extra_parts:
        raise ConfigError(
            f"compress does not work on a model with {config.extra_parts[0]}, as {checkpoint.name} has. "
            "model.cache_dtype=int8 makes any model's KV cache smaller."
        )
    if config.beacon or config.compression:
        name = "beacon" if config.beacon else "compression"
        raise ConfigError(
            f"{checkpoint.name} compresses its cache already. To start from its base, add model.{name}=null."
        )
    if config.is_quantized and not is_storable(config):
        raise ConfigError(f"model.quantization={config.quantization} cannot be stored. Give none, int8 or int4.")
    if config.cache_dtype != "auto" or config.device_map != "none" or config.eviction:
        raise ConfigError(
            "Drop model.cache_dtype, model.eviction and model.device_map. compress.cache_dtype and compress.keep "
            "choose the cache."
        )
    return config


def _check_memory(checkpoint: Checkpoint, settings: CompressSettings, device: torch.device) -> None:
    memory = compression_memory(meta_model(checkpoint.config), checkpoint.dtype, settings, device)
    assert memory is not None
    quantized = packed_bytes(checkpoint) if checkpoint.config.is_quantized else 0
    needed, available = sum(memory.values()) + quantized, available_memory(device)
    log.info("Compressing needs about %s of memory", format_bytes(needed))
    if needed > available:
        raise ResourceError(
            f"Compressing needs about {format_bytes(needed)} of memory, and {format_bytes(available)} is available on "
            f"{device}. Lower compress.length, or use a larger device."
        )


def _figures(
    name: str, calibration: Calibration, choice: Choice | None, quantized: LanguageModel | None = None
) -> dict[str, Any]:
    model = calibration.model if choice is None else quantized or calibration.model_for(choice)
    quality = calibration.quality(choice, "held-out", quantized)
    prefill, decoding = speeds(model, calibration.samples_of("held-out")[0])
    return {
        "model": name,
        "cache_bytes_per_token": cache_bytes(model, calibration.length, model.compute_dtype) // calibration.length,
        "prefill_tokens_per_second": prefill,
        "decode_tokens_per_second": decoding,
        **{name: value for name, value in asdict(quality).items() if name != "kept"},
        "approximations": model.config.approximations,
    }
