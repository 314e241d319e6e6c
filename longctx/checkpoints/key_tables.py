"""Renaming, stacking and transposing weights by a family's key table, in either direction."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from longctx.checkpoints.weights import LazyTensor, Weights, check_weights
from longctx.models.keys import Key, KeyTable

Shapes = Mapping[str, tuple[int, ...]]


def import_weights(foreign: Weights, table: KeyTable, shapes: Shapes, layers: int, source: object) -> Weights:
    """Return the native tensors of `shapes`. A foreign tensor that is missing or left over is an error."""
    keys = keys_of_tensors(table, shapes, layers)
    check_weights(foreign, {key.foreign: _foreign_shape(key, shapes) for key in keys}, source)

    def read_part(key: Key, index: int) -> Tensor:
        stacked = foreign[key.foreign].read()
        return (stacked.T if key.transposed else stacked).split([shapes[name][0] for name in key.native])[index]

    return {
        name: LazyTensor(shapes[name], foreign[key.foreign].dtype, partial(read_part, key, index))
        for key in keys
        for index, name in enumerate(key.native)
    }


def export_weights(native: Weights, table: KeyTable, layers: int) -> Weights:
    shapes = {name: lazy.shape for name, lazy in native.items()}

    def read_stacked(key: Key) -> Tensor:
        parts = [native[name].read() for name in key.native]
        stacked = torch.cat(parts) if len(parts) > 1 else parts[0]
        return stacked.T if key.transposed else stacked

    return {
        key.foreign: LazyTensor(_foreign_shape(key, shapes), native[key.native[0]].dtype, partial(read_stacked, key))
        for key in keys_of_tensors(table, shapes, layers)
    }


def foreign_names(table: KeyTable, shapes: Shapes, layers: int) -> dict[str, str]:
    """The foreign tensor that holds each native one."""
    return {name: key.foreign for key in keys_of_tensors(table, shapes, layers) for name in key.native}


def keys_of_tensors(table: KeyTable, shapes: Shapes, layers: int) -> list[Key]:
    """Expand the table to one key for each foreign tensor."""
    spelled: dict[str, Key] = {}
    for key in table.keys:
        for layer in range(layers if "{i}" in key.foreign else 1):
            for end in ("",) if key.of_tensors else (".weight", ".bias"):
                native = tuple(module.format(i=layer) + end for module in key.native)
                of_tensor = Key(key.foreign.format(i=layer) + end, native, key.transposed and end == ".weight")
                spelled |= dict.fromkeys(native, of_tensor)
    return list(dict.fromkeys(spelled.get(name, Key(name, (name,))) for name in shapes))


def _foreign_shape(key: Key, shapes: Shapes) -> tuple[int, ...]:
    shape = (sum(shapes[name][0] for name in key.native), *shapes[key.native[0]][1:])
    return shape[::-1] if key.transposed else shape
