"""Matrices that were quantized on loading, kept for the next time.

A file is named by the digest of the matrix that it was made from, so it is never stale, wherever a model came from.
"""

import logging
import os
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from longctx import files
from longctx.checkpoints.identity import digest
from longctx.checkpoints.weights import LazyTensor, Packed, read_metadata, read_weights, write_weights
from longctx.display.units import format_bytes
from longctx.errors import LongctxError
from longctx.files.cache_folder import kept_files
from longctx.models.quantization import Quantizer

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_FEWEST_WEIGHTS = 2**18  # a smaller matrix is quantized about as fast as it is opened
_MOST_BYTES, _LEAST_FREE_BYTES = 32 * 2**30, 8 * 2**30


def packed_once(quantizer: Quantizer, weight: Tensor) -> dict[str, Tensor]:
    """Return `quantizer.pack(weight)`, on the CPU."""
    if weight.numel() < _FEWEST_WEIGHTS:
        return quantizer.pack(weight)
    path = _folder() / f"{digest([('weight', weight)], [_FORMAT_VERSION, repr(quantizer)])}.safetensors"
    with suppress(LongctxError, OSError):  # it is missing or damaged, and is made again
        parts = Packed(quantizer, read_weights(path)).read(torch.device("cpu"))
        if read_metadata(path).get("digest") == digest(sorted(parts.items())):
            with suppress(OSError):  # the folder may be read-only
                os.utime(path)
            return parts
    parts = quantizer.pack(weight)
    try:
        _store(path, parts)
    except (LongctxError, OSError) as error:
        _warn_once(error.strerror if isinstance(error, OSError) else str(error.__cause__ or error))
    return parts


def _folder() -> Path:
    return files.cache_root() / "quantized"


def _store(path: Path, parts: dict[str, Tensor]) -> None:
    """Make room by deleting the files that were used longest ago."""
    files.make_private_folder(path.parent)
    if shutil.disk_usage(path.parent).free < _LEAST_FREE_BYTES:
        _warn_once(f"Less than {format_bytes(_LEAST_FREE_BYTES)} are free")
        return
    kept = sorted((stat.st_mtime, stat.st_size, each) for each in kept_files("quantized") for stat in [each.stat()])
    excess = sum(size for _, size, _ in kept) + sum(part.nbytes for part in parts.values()) - _MOST_BYTES
    for _, size, each in kept:
        if excess <= 0:
            break
        each.unlink(missing_ok=True)
        excess -= size
    with files.new_file(path, force=True) as new:
        write_weights(
            new, {name: LazyTensor.of(part) for name, part in parts.items()}, {"digest": digest(sorted(parts.items()))}
        )


@cache
def _warn_once(cause: str) -> None:
    log.warning("The quantized weights are not kept in %s for a quicker start: %s.", _folder(), cause)
