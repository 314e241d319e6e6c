"""Measurements that are kept on disk, so that a killed or a repeated command goes on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from safetensors.torch import load_file
from torch import Tensor

from longctx.checkpoints.identity import digest
from longctx.checkpoints.weights import LazyTensor, read_metadata, write_weights
from longctx.display.progress import progress_bar
from longctx.errors import CheckpointError
from longctx.files import cache_root, make_private_folder, new_file

FORMAT_VERSION = 2
_Item = TypeVar("_Item")


def folder() -> Path:
    return cache_root() / "compress"


def stored(measure: Callable[[], dict[str, Tensor]], *key: object) -> dict[str, Tensor]:
    """Return what `measure` gives. `key` is all that it depends on. A file that is damaged is made again."""
    path = folder() / f"{digest((), [FORMAT_VERSION, *key])}.safetensors"
    with suppress(CheckpointError):
        noted, tensors = read_metadata(path).get("checksum"), load_file(path)
        if noted == digest(sorted(tensors.items())):
            return tensors
    tensors = measure()
    make_private_folder(path.parent)
    with new_file(path, force=True) as partial:
        weights = {name: LazyTensor.of(x) for name, x in tensors.items()}
        write_weights(partial, weights, {"checksum": digest(sorted(tensors.items()))})
    return tensors


def shown(description: str, items: Sequence[_Item], unit: str = "samples") -> Iterator[_Item]:
    with progress_bar(description, len(items), unit=unit) as advance:
        for item in items:
            yield item
            advance(1)
