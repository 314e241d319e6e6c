"""Linear maps whose weights may be stored in a narrower dtype than the arithmetic uses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.backend import (
    Backend,
    decoding_kernels,
    inference_kernels,
    runs_in_triton,
    use_reference,
    widened_for_decoding,
)
from longctx.kernels.dtypes import matmul_dtype
from longctx.kernels.quantized import QuantizedMatrix, QuantizedStack


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: Backend = "auto") -> Tensor:
    """x @ weight.T + bias, computed in the dtype of `x`."""
    cpu = None if use_reference(backend, x) else decoding_kernels(wide := widened_for_decoding(x))
    if cpu and (out := cpu.linear(wide, weight, bias)) is not None:
        return out if wide is x else out.to(x.dtype)
    dtype = matmul_dtype(x)  # under autocast, a weight that is narrow already is not copied
    return F.linear(x, weight.to(dtype), None if bias is None else bias.to(dtype))


def quantized_linear(
    x: Tensor, weight: QuantizedMatrix, bias: Tensor | None = None, backend: Backend = "auto"
) -> Tensor:
    """`linear` for a quantized matrix.

    On a CPU and without gradients, `x` is rounded to 8 bits and the matmul is in integers.
    """
    if runs_in_triton("quantized linear", backend, x, ()):
        rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
        out = quantized_grouped_linear(rows, QuantizedStack(weight, (1, *weight.shape)), [len(rows)], backend)
        return (out if bias is None else out + bias.to(out.dtype)).view(*x.shape[:-1], weight.shape[0])
    if x.is_cpu and not torch.is_grad_enabled() and not use_reference(backend, x):
        cpu = inference_kernels(wide := x.float())
        if cpu and (out := cpu.linear(wide, weight, bias)) is not None:
            return out.to(x.dtype)
    return dequantized_linear(x, weight.dequantize, bias)


def dequantized_linear(x: Tensor, dequantize: Callable[[torch.dtype], Tensor], bias: Tensor | None = None) -> Tensor:
    """`linear` for a matrix that is dequantized for the call, and again for the backward pass."""
    out = _DequantizedMatmul.apply(x.to(matmul_dtype(x)), dequantize, F.linear)
    return out if bias is None else out + bias.to(out.dtype)


def grouped_linear(x: Tensor, weights: Tensor, counts: Sequence[int], backend: Backend = "auto") -> Tensor:
    """`linear` of x [N, K], in which matrix e of `weights` [E, M, K] takes the next counts[e] rows."""
    groups = zip(x.split(list(counts)), weights.unbind(), strict=True)
    return torch.cat([linear(rows, weight, None, backend) for rows, weight in groups if len(rows)])


def quantized_grouped_linear(x: Tensor, weights: QuantizedStack, counts: Sequence[int], backend: Backend) -> Tensor:
    """`grouped_linear` for quantized matrices."""
    if not runs_in_triton("quantized linear", backend, x, ()):
        return dequantized_grouped_linear(x, weights.dequantize, counts)
    from longctx.kernels.triton import quantized

    return quantized.grouped_linear(x.to(matmul_dtype(x)), weights, counts, 0)


def dequantized_grouped_linear(x: Tensor, dequantize: Callable[[torch.dtype], Tensor], counts: Sequence[int]) -> Tensor:
    """`grouped_linear` for matrices that are dequantized for the call, and again for the backward pass."""
    product = partial(grouped_linear, counts=counts, backend="reference")
    return _DequantizedMatmul.apply(x.to(matmul_dtype(x)), dequantize, product)


class _DequantizedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dequantize: Callable[[torch.dtype], Tensor], product: Callable[..., Tensor]
    ) -> Tensor:
        ctx.dequantize, ctx.product = dequantize, product
        return product(x, dequantize(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.product(grad, ctx.dequantize(grad.dtype).mT), None, None


def quantized_embedding(ids: Tensor, weight: QuantizedMatrix) -> Tensor:
    """The rows that `ids` name, in fp32."""
    cpu = inference_kernels(torch.empty(1, device=ids.device))
    found = cpu.matrix_rows(weight, ids) if cpu else None
    return weight.rows(ids) if found is None else found
