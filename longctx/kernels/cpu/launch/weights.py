"""Weights as the loops' records. One of a shape or a layout that the loops cannot read raises `Unreadable`."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from longctx.kernels.blocks import FusedNorm
from longctx.kernels.cpu import elementwise, matmul, simd
from longctx.kernels.cpu.elementwise import Norm
from longctx.kernels.cpu.matmul import Projection
from longctx.kernels.cpu.records import Address, address
from longctx.kernels.quantized import QuantizedMatrix

_P = ParamSpec("_P")
_R = TypeVar("_R")
QUANTIZED = {8: simd.IN_INT8, 4: simd.IN_INT4}
STORAGE = {torch.float32: simd.IN_FP32, torch.bfloat16: simd.IN_BF16, torch.float16: simd.IN_FP16}
ACTIVATIONS = {"silu": int(elementwise.SILU), "gelu_tanh": int(elementwise.GELU)}


class Unreadable(Exception): ...


def or_none(launcher: Callable[_P, _R]) -> Callable[_P, _R | None]:
    """Have a launcher return None for weights that it cannot read, so that its caller takes another way."""

    @wraps(launcher)
    def launch(*arguments: _P.args, **options: _P.kwargs) -> _R | None:
        try:
            return launcher(*arguments, **options)
        except Unreadable:
            return None

    return launch


def dense(weight: Tensor | None, *shape: int) -> tuple[Address, int]:
    """Return the address and the storage of a plain tensor in plain memory, which no shard of a DTensor is."""
    if weight is None:
        return 0, 0
    is_plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.is_cpu and weight.is_contiguous()
    if not (is_plain and weight.shape == shape and weight.dtype in STORAGE):
        raise Unreadable
    return address(weight), STORAGE[weight.dtype]


def projection(weight: Tensor | QuantizedMatrix, bias: Tensor | None, width: int) -> Projection:
    """Return the record for `matmul.project` of a weight that takes inputs of this width."""
    size = weight.shape[0]
    if isinstance(weight, Tensor):
        start, storage = dense(weight, size, width)
        return Projection(start, 0, matmul.products_for(storage), *dense(bias, size), size)
    codes, shapes = weight.codes, weight.stored_shapes((size, width), weight.bits)
    scales, storage = dense(weight.scales, *shapes[1])
    fits = weight.shape[1] == width and codes.shape == shapes[0] and storage == simd.IN_BF16
    if not (fits and codes.is_cpu and codes.is_contiguous()):
        raise Unreadable
    return Projection(address(codes), scales, matmul.products_for(QUANTIZED[weight.bits]), *dense(bias, size), size)


def norm_record(norm: FusedNorm | None, width: int) -> Norm:
    return Norm() if norm is None else Norm(1, *dense(norm.weight, width), norm.offset, norm.eps)
