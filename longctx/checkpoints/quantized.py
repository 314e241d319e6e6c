"""The weights of a native checkpoint that is quantized. A matrix is stored as the parts that its format packs."""

from collections import defaultdict
from functools import lru_cache, partial

import torch
from torch import Tensor

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.key_tables import Shapes
from longctx.checkpoints.weights import LazyTensor, Packed, Weights
from longctx.errors import CheckpointError
from longctx.models.quantization import QUANTIZERS
from longctx.models.quantization.integer import WITH_OUTLIERS

_STORED_FORMATS = (*QUANTIZERS.values(), WITH_OUTLIERS)


def pack_weights(checkpoint: Checkpoint) -> Weights:
    formats = checkpoint.quantized_weights()

    @lru_cache(maxsize=1)  # the parts are all bytes, so the writer takes them one after the other
    def pack(name: str) -> dict[str, Tensor]:
        return formats[name].pack(checkpoint.weights[name].read())

    def read(name: str, part: str) -> Tensor:
        return pack(name)[part]

    stored = {name: lazy for name, lazy in checkpoint.weights.items() if name not in formats}
    for name, quantizer in formats.items():
        lazy = checkpoint.weights[name]
        if lazy.packed and lazy.packed.format == quantizer:
            parts = lazy.packed.parts
        else:
            shapes = quantizer.packed_shapes(lazy.shape).items()
            parts = {part: LazyTensor(shape, torch.uint8, partial(read, name, part)) for part, shape in shapes}
        stored |= {f"{name}.{part}": each for part, each in parts.items()}
    return stored


def packed_bytes(checkpoint: Checkpoint) -> int:
    return sum(lazy.nbytes for lazy in pack_weights(checkpoint).values())


def unpack_weights(stored: Weights, shapes: Shapes, source: object) -> Weights:
    """Plain weights, which are dequantized as they are read. A model of the same format takes their parts instead."""
    weights, parts_of = Weights(), defaultdict[str, Weights](dict)
    for key, lazy in stored.items():
        name, _, part = key.rpartition(".")
        if name in shapes:
            parts_of[name][part] = lazy
        else:
            weights[key] = lazy
    for name, parts in parts_of.items():
        shape, sizes = shapes[name], {part: lazy.dtype == torch.uint8 and lazy.shape for part, lazy in parts.items()}
        fitting = (each for each in _STORED_FORMATS if len(shape) in (2, 3) and each.packed_shapes(shape) == sizes)
        if (quantizer := next(fitting, None)) is None:
            raise CheckpointError(f"The quantized {name} of {source} does not fit its config. Copy the model again.")
        packed = Packed(quantizer, parts)
        weights[name] = LazyTensor(shape, torch.float32, partial(_dequantized, packed, shape), packed)
    return weights


def _dequantized(packed: Packed, shape: tuple[int, ...]) -> Tensor:
    return packed.format.unpack(packed.read(torch.device("cpu")), shape)
