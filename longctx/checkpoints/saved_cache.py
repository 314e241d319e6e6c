"""A cache in a safetensors file, which knows the model that made it."""

import json
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from longctx.checkpoints.weights import LazyTensor, read_metadata, write_weights
from longctx.errors import CheckpointError, ConfigError, abridge
from longctx.files import FileKind, check_kind, check_version, interpreting, new_file, parse_json
from longctx.models.base import LanguageModel
from longctx.models.cache import Cache
from longctx.models.lora import lora_modules
from longctx.models.quantization import QuantizedModule
from longctx.models.registry import parse_model_config
from longctx.system.hardware import DTYPE_NAMES

FORMAT_VERSION = 1
_HEADER = "longctx_cache"
CACHE_FILE = FileKind("a saved cache", rb".*longctx_cache")
_NOT_SETTINGS = ("compute_dtype", "cache_dtype", "weights")
_NOT_ALWAYS_KEPT = ("nf4_scales", "lora_alpha")  # by the first release
_SUMMED_TOGETHER = 256  # a sum of 8-byte words that wraps, so one changed bit always shows


def save_cache(
    model: LanguageModel,
    cache: Cache,
    path: str | os.PathLike[str],
    *,
    notes: Mapping[str, Any] | None = None,
    force: bool = False,
) -> None:
    """Write a cache to a file, which appears whole or not at all.

    Args:
        model: the model that filled the cache. No other will open the file.
        cache: the cache, which is left as it is.
        path: the file to write.
        notes: JSON values to keep in its header.
        force: replace a saved cache that is there.
    """
    check_kind(Path(path), CACHE_FILE)
    tensors = {name: tensor.cpu().contiguous() for name, tensor in cache.state_dict().items()}
    header = {"format_version": FORMAT_VERSION, "model": identity(model), "checksum": checksum(tensors), "notes": notes}
    header["header_checksum"] = _header_checksum(tensors, notes)
    with new_file(Path(path), force=force) as partial:
        write_weights(partial, {name: LazyTensor.of(x) for name, x in tensors.items()}, {_HEADER: json.dumps(header)})


def load_cache(model: LanguageModel, path: str | os.PathLike[str], capacity: int | None = None) -> Cache:
    """Read a cache to go on from. Each call gives a fresh one, and the file never changes.

    Args:
        model: the model that filled the cache.
        path: a file that `save_cache` wrote.
        capacity: the most tokens that a row will hold, to allocate once. By default the cache grows.
    """
    header = read_header(Path(path))
    # model.sparse says how to decode, and any cache suits that.
    if differing := set(differences(header["model"], identity(model))) - {"sparse"}:
        raise CheckpointError(
            f"{path} was made by another model: the two differ in {abridge(differing)}. "
            "Use that model with the same settings, or read the text again with this one."
        )
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    header_checksums = None, _header_checksum(tensors, header["notes"])  # the first release kept none
    if checksum(tensors) != header["checksum"] or header["header_checksum"] not in header_checksums:
        raise CheckpointError(f"{path} is damaged: it fails its checksum. Copy it again, or read the text again.")
    cache = model.new_cache(capacity)
    cache.load_state_dict(tensors, model.device)
    return cache


def read_header(path: Path) -> dict[str, Any]:
    if (text := read_metadata(path).get(_HEADER)) is None:
        raise CheckpointError(f"{path} is not a saved cache. Make one with `longctx generate --save-cache`.")
    header = parse_json(text, path)
    with interpreting(path):
        check_version(path, header.get("format_version"), FORMAT_VERSION)
        known = {"model": dict(header["model"]), "checksum": header["checksum"], "notes": header["notes"]}
        return known | {"header_checksum": header.get("header_checksum")}


def identity(model: LanguageModel) -> dict[str, Any]:
    """All that a model's results depend on. It reads the weights once, on their own device."""
    settings = {name: value for name, value in model.config.stored().items() if value is not None}
    if model.config.cache_dtype != "auto":
        settings["cache_dtype"] = model.config.cache_dtype
    weights = model.state_dict()
    quantized = {name: module for name, module in model.named_modules() if isinstance(module, QuantizedModule)}
    apart = [f"{name}.{buffer}" for name, module in quantized.items() for buffer in module.checksummed_apart]
    if scales := {name: weights.pop(name) for name in apart}:
        settings["nf4_scales"] = checksum(scales)
    if scaling := [module.scaling["default"] for module in lora_modules(model).values()]:
        settings["lora_alpha"] = zlib.crc32(json.dumps(scaling).encode())
    return settings | {"compute_dtype": DTYPE_NAMES[model.compute_dtype], "weights": checksum(weights)}


def differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The entries in which two identities differ. A setting that is newer than `stored` counts as its default."""
    settings = {name: value for name, value in stored.items() if name not in (*_NOT_SETTINGS, *_NOT_ALWAYS_KEPT)}
    now = {name: value for name, value in now.items() if name in stored or name not in _NOT_ALWAYS_KEPT}
    with suppress(ConfigError):  # then it is another model, and the comparison says how
        stored = parse_model_config(settings).stored() | {name: stored[name] for name in stored.keys() - settings}
    return sorted(name for name in now.keys() | stored.keys() if now.get(name) != stored.get(name))


def layout_of(tensors: Mapping[str, Tensor]) -> list[tuple[str, str, list[int]]]:
    """What `checksum` leaves out: the names, dtypes and shapes."""
    return sorted((name, str(x.dtype), list(x.shape)) for name, x in tensors.items())


def _header_checksum(tensors: Mapping[str, Tensor], notes: object) -> int:
    return zlib.crc32(json.dumps([layout_of(tensors), notes]).encode())


def checksum(tensors: Mapping[str, Tensor]) -> int:
    """A CRC of short sums, which is bound by reading memory as a CRC of every byte is not."""
    digest = 0
    for _, tensor in sorted(tensors.items()):
        data = tensor.contiguous().view(-1).view(torch.uint8)
        whole = len(data) - len(data) % (8 * _SUMMED_TOGETHER)
        body = data[:whole].clone() if data.storage_offset() % 8 else data[:whole]
        for part in (body.view(torch.int64).view(-1, _SUMMED_TOGETHER).sum(1), data[whole:]):
            digest = zlib.crc32(part.cpu().numpy().data, digest)
    return digest
