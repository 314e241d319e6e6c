"""Gated activations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.backend import Backend, inference_kernels, use_formula
from longctx.kernels.blocks import Activation


def gated_activation(gate: Tensor, value: Tensor, activation: Activation, backend: Backend = "auto") -> Tensor:
    """activation(gate) * value."""
    if not use_formula(backend, gate):
        if (cpu := inference_kernels(gate)) and (out := cpu.gated_activation(gate, value, activation)) is not None:
            return out
        if activation == "silu":
            return _SwiGlu.apply(gate, value) if torch.is_grad_enabled() else F.silu(gate).mul_(value)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * value


def swiglu(gate: Tensor, value: Tensor, backend: Backend = "auto") -> Tensor:
    return gated_activation(gate, value, "silu", backend)


class _SwiGlu(torch.autograd.Function):
    """Recomputes silu(gate) in the backward pass: it would be a quarter of an MLP's stored activations."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(gate, value)
        return F.silu(gate).mul_(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, value = ctx.saved_tensors
        grad_gate = grad * value
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, F.silu(gate).mul_(grad)
