"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from longctx.kernels.backend import Backend, inference_kernels, use_formula
from longctx.kernels.dtypes import accumulator_dtype


def rotate(x: Tensor, freqs_cis: Tensor, *, interleaved: bool, backend: Backend = "auto") -> Tensor:
    """Rotate pairs of features, each by its own angle.

    Args:
        x: [B, T, H, D].
        freqs_cis: cos + i sin of the angles, [B or 1, T, 1, D / 2].
        interleaved: pair j is features (2j, 2j + 1), as in YOCO; otherwise (j, j + D / 2), as in Llama.
    """
    if use_formula(backend, x):
        return _reference(x.to(accumulator_dtype(x)), freqs_cis, interleaved).to(x.dtype)
    if (cpu := inference_kernels(x)) and (out := cpu.rotate(x, freqs_cis, interleaved)) is not None:
        return out
    if not (x.is_cpu or interleaved or torch.is_grad_enabled()):
        return _rotate_halves_in_three_launches(x, freqs_cis.real, freqs_cis.imag)
    wide = x.to(accumulator_dtype(x))
    if interleaved:
        pairs = torch.view_as_complex(wide.contiguous().unflatten(-1, (-1, 2)))
        rotated = torch.view_as_real(pairs * freqs_cis).flatten(-2)
    else:
        rotated = _RotateHalves.apply(wide, freqs_cis.real.contiguous(), freqs_cis.imag.contiguous())
    return rotated.to(x.dtype)


def _reference(x: Tensor, freqs_cis: Tensor, interleaved: bool) -> Tensor:
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    rotated = (a * freqs_cis.real - b * freqs_cis.imag, a * freqs_cis.imag + b * freqs_cis.real)
    return torch.stack(rotated, -1 if interleaved else -2).flatten(-2)


def _rotate_halves_in_three_launches(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """A GPU that decodes waits for its launches. These widen and narrow as they go, so no cast needs one."""
    halves, rotated = x.unflatten(-1, (2, -1)), torch.empty_like(x)
    (a, b), (a_cos, b_cos) = halves.unbind(-2), (halves * cos.unsqueeze(-2)).unbind(-2)
    rotated_a, rotated_b = rotated.chunk(2, -1)
    torch.addcmul(a_cos, b, sin, value=-1, out=rotated_a)
    torch.addcmul(b_cos, a, sin, out=rotated_b)
    return rotated


class _RotateHalves(torch.autograd.Function):
    """Writes both halves into one result. The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        rotated = torch.empty_like(x)
        (a, b), (rotated_a, rotated_b) = x.chunk(2, -1), rotated.chunk(2, -1)
        torch.mul(a, cos, out=rotated_a).addcmul_(b, sin, value=-1)
        torch.mul(b, cos, out=rotated_b).addcmul_(a, sin)
        return rotated

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _RotateHalves.apply(grad, cos, -sin), None, None
