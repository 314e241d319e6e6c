"""Checksums of files and of tensors. A changed bit in a weight would otherwise go unnoticed."""

import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from torch import Tensor

from longctx.checkpoints.weights import Weights, tensor_bytes, write_weights
from longctx.errors import CheckpointError, abridge
from longctx.files import read_json_object, write_json

CHECKSUMS_FILE = "checksums.json"


def write_checksums(folder: Path) -> None:
    write_json(folder / CHECKSUMS_FILE, _checksums(folder))


def check_checksums(folder: Path) -> None:
    """Refuse a folder in which a file is missing or has changed. Files that were added later do not count."""
    then, now = read_json_object(folder / CHECKSUMS_FILE), _checksums(folder)
    if missing := then.keys() - now.keys():
        raise CheckpointError(f"It lacks {abridge(missing)}.")
    if changed := [name for name in then if then[name] != now[name]]:
        raise CheckpointError(f"The checksum of {abridge(changed)} has changed.")


def _checksums(folder: Path) -> dict[str, int]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor() as pool:
        return {str(path.relative_to(folder)): crc for path, crc in zip(files, pool.map(_crc, files), strict=True)}


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def write_with_checksums(path: Path, weights: Weights, metadata: Mapping[str, str] | None = None) -> dict[str, int]:
    """Write safetensors, and return a CRC-32 of each tensor, so that a reader can check just what it reads."""
    checksums = {}

    def noting(name: str) -> Tensor:
        tensor = weights[name].read().contiguous()
        checksums[name] = zlib.crc32(tensor_bytes(tensor))
        return tensor

    write_weights(path, {name: lazy._replace(read=partial(noting, name)) for name, lazy in weights.items()}, metadata)
    return checksums


def checked_on_reading(weights: Weights, checksums: Mapping[str, int], path: Path) -> Weights:
    def checked(name: str) -> Tensor:
        tensor = weights[name].read()
        if zlib.crc32(tensor_bytes(tensor)) != checksums.get(name):
            raise CheckpointError(
                f"{path} is damaged, or from another model: {name} fails its checksum. Copy it again."
            )
        return tensor

    return {name: lazy._replace(read=partial(checked, name)) for name, lazy in weights.items()}
