"""The one stored form of what a model has read. A saved cache is such a file, and so is an entry of the prefix cache.

It is a safetensors file, whose keys and values have the layout of a slab in memory. Its header has the format's
version, the model's identity, the writer's notes, and a checksum of all that and of the tensors.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from longctx.cache import Parts
from longctx.checkpoints.identity import Identity, digest
from longctx.checkpoints.weights import LazyTensor, read_metadata, write_weights
from longctx.errors import CheckpointError
from longctx.files import FileKind, check_version, interpreting, new_file, parse_json
from longctx.kernels.pages import SLOTS

FORMAT_VERSION = 2
HEADER = "longctx_cache"
OWNER_ONLY = 0o600  # the text can be read from a cache
CACHE_FILE = FileKind("a saved cache", rb".*longctx_cache")


class Header(NamedTuple):
    format_version: int
    model: Identity
    notes: Mapping[str, Any] | None
    checksum: object


def write_cache_file(path: Path, model: Identity, parts: Parts, notes: Mapping[str, Any] | None, force: bool) -> None:
    """Write a file that appears whole or not at all. Only one layer's slabs are joined at a time."""
    tensors = {
        name: LazyTensor(_joined_shape(each), each[0].dtype, partial(_joined, each)) for name, each in parts.items()
    }
    notes = json.loads(json.dumps(notes))  # as a reader gets them
    checksum = digest(((name, tensors[name].read()) for name in sorted(tensors)), [model, notes])
    header = json.dumps(Header(FORMAT_VERSION, model, notes, checksum)._asdict())
    with new_file(path, force=force) as unfinished:
        unfinished.touch(OWNER_ONLY)
        write_weights(unfinished, tensors, {HEADER: header})


def read_header(path: Path) -> Header:
    if (text := read_metadata(path).get(HEADER)) is None:
        raise CheckpointError(f"{path} is not a saved cache. Make one with `longctx generate --save-cache`.")
    values = parse_json(text, path)
    with interpreting(path):
        check_version(path, values.get("format_version"), FORMAT_VERSION)
        return Header(values["format_version"], dict(values["model"]), values["notes"], values["checksum"])


def read_tensors(path: Path, header: Header) -> dict[str, Tensor]:
    """Return views of the mapped file. To keep one, copy it: the file may be overwritten."""
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in sorted(file.keys())}
    if digest(tensors.items(), [header.model, header.notes]) != header.checksum:
        raise damaged(path)
    return tensors


def damaged(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: it fails its checksum. Copy it again, or read the text again.")


def _joined_shape(parts: Sequence[Tensor]) -> tuple[int, ...]:
    shape = parts[0].shape
    return (*shape[:SLOTS], sum(x.shape[SLOTS] for x in parts), *shape[SLOTS + 1 :]) if parts[1:] else tuple(shape)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Join slabs with NumPy, since in a writer's thread PyTorch would start a second pool of threads."""
    if not parts[1:] and parts[0].is_contiguous():
        return parts[0]
    joined = np.concatenate([x.cpu().view(torch.uint8).numpy() for x in parts], SLOTS)
    return torch.from_numpy(np.ascontiguousarray(joined)).view(parts[0].dtype)
