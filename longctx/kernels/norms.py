"""Root-mean-square normalisation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.backend import Backend, inference_kernels, use_formula
from longctx.kernels.dtypes import accumulator_dtype, without_autocast


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, backend: Backend = "auto") -> Tensor:
    """x / sqrt(mean(x^2) + eps) over the last axis, computed in at least fp32, times `weight`."""
    if use_formula(backend, x):
        return _reference(x, weight, eps)
    if (cpu := inference_kernels(x)) and (out := cpu.rms_norm(x, weight, eps)) is not None:
        return out
    if weight is not None:
        weight = weight.to(x.dtype)
    if x.is_cpu and x.dtype == accumulator_dtype(x):
        return _RmsNorm.apply(x, weight, eps)
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _reference(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    wide = x.to(accumulator_dtype(x))
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    return normed if weight is None else normed * weight.to(x.dtype)


class _RmsNorm(torch.autograd.Function):
    """On a CPU, `F.rms_norm` is a chain of elementwise steps that autograd stores. This stores only the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        normed = x * scale
        return normed if weight is None else normed.mul_(weight)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        product = grad * x
        if weight is None:
            grad_weight, along_x, grad_x = None, product.sum(-1), grad * scale
        else:
            grad_weight = scale.flatten() @ product.reshape(-1, x.shape[-1]) if ctx.needs_input_grad[1] else None
            along_x = product @ weight
            grad_x = torch.mul(grad, weight, out=product).mul_(scale)
        return grad_x.addcmul_(x, along_x.unsqueeze(-1) * scale**3, value=-1 / x.shape[-1]), grad_weight, None
