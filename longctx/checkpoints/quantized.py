"""The weights of a native checkpoint in 8 or 4 bits. A matrix is two tensors, its codes and its scales."""

from functools import lru_cache, partial
from typing import cast

import torch
from torch import Tensor

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.key_tables import Shapes
from longctx.checkpoints.weights import LazyTensor, Weights
from longctx.errors import CheckpointError
from longctx.kernels.quantized import QuantizedMatrix
from longctx.models.quantization.integer import Integer

_CODES, _SCALES = ".codes", ".scales"


def pack_weights(checkpoint: Checkpoint) -> Weights:
    formats = checkpoint.quantized_weights()

    @lru_cache(maxsize=1)
    def matrix(name: str) -> QuantizedMatrix:
        lazy, quantizer = checkpoint.weights[name], formats[name]
        assert isinstance(quantizer, Integer)
        stored = lazy.read_quantized and lazy.read_quantized(torch.device("cpu"))
        return stored if stored and stored.bits == quantizer.bits else quantizer.pack(lazy.read())

    def read(name: str, part: int) -> Tensor:
        return cast(Tensor, matrix(name)[part]).view(torch.uint8)

    packed = {name: lazy for name, lazy in checkpoint.weights.items() if name not in formats}
    for name, quantizer in formats.items():
        assert isinstance(quantizer, Integer)
        # Both are bytes, so that the writer takes one after the other and each matrix is quantized once.
        for part, (ending, shape) in enumerate(_shapes(checkpoint.weights[name].shape, quantizer.bits).items()):
            packed[name + ending] = LazyTensor(shape, torch.uint8, partial(read, name, part))
    return packed


def unpack_weights(stored: Weights, shapes: Shapes, source: object) -> Weights:
    """Plain weights, which are dequantized as they are read. A quantized model takes their integers instead."""

    def matrix(name: str, device: torch.device) -> QuantizedMatrix:
        codes, scales = (stored[name + ending].read().to(device, copy=True) for ending in (_CODES, _SCALES))
        return QuantizedMatrix(codes, scales.view(torch.bfloat16), cast(tuple[int, int], shapes[name]))

    def dequantized(name: str) -> Tensor:
        return matrix(name, torch.device("cpu")).dequantize()

    weights = dict(stored)
    for name, shape in shapes.items():
        if name + _CODES in stored:
            found = {ending: weights.pop(name + ending, None) for ending in (_CODES, _SCALES)}
            sizes = {ending: lazy and lazy.dtype == torch.uint8 and lazy.shape for ending, lazy in found.items()}
            if len(shape) != 2 or sizes not in (_shapes(shape, 8), _shapes(shape, 4)):
                raise CheckpointError(
                    f"The quantized {name} of {source} does not fit its config. Copy the model again."
                )
            weights[name] = LazyTensor(shape, torch.float32, partial(dequantized, name), partial(matrix, name))
    return weights


def _shapes(shape: tuple[int, ...], bits: int) -> dict[str, tuple[int, ...]]:
    codes, scales = QuantizedMatrix.stored_shapes(shape, bits)
    return {_CODES: codes, _SCALES: (*scales[:-1], 2 * scales[-1])}
