"""The `longctx::` operators, each of which is one node to `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from longctx.kernels import chunked_retention
from longctx.kernels.chunked_retention import Gradients


@torch.library.custom_op("longctx::gated_retention", mutates_args=())
def retention_op(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor, triton: bool, choice: int | None
) -> tuple[Tensor, Tensor]:
    """One node to `torch.compile`: the Triton kernels in configuration `choice`, or the chunks in PyTorch."""
    if triton:
        from longctx.kernels.triton import retention

        return retention.forward(q, k, v, log_gate, state, choice)
    with torch.autocast(q.device.type, enabled=False):
        out, state = chunked_retention.forward(q, k, v, log_gate, state)
    return out.contiguous(), state


@torch.library.custom_op("longctx::gated_retention_backward", mutates_args=())
def _backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_gate: Tensor,
    state: Tensor,
    grad_out: Tensor,
    grad_state: Tensor,
    triton: bool,
    choice: int | None,
) -> Gradients:
    if triton:
        from longctx.kernels.triton import retention

        # The gradient of a sum is an expanded scalar, and other strides would compile other, slower kernels.
        return retention.backward(q, k, v, log_gate, state, grad_out.contiguous(), grad_state.contiguous(), choice)
    with torch.autocast(q.device.type, enabled=False):
        q, k, v, log_gate, state = chunked_retention.backward(q, k, v, log_gate, state, grad_out, grad_state)
    return q.contiguous(), k.contiguous(), v.contiguous(), log_gate.contiguous(), state


@retention_op.register_fake
def _output_shapes(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), state.new_empty(state.shape)


@_backward_op.register_fake
def _gradient_shapes(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[:5])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, grad_out: Tensor, grad_state: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_op(*ctx.saved_tensors, grad_out, grad_state, *ctx.options), None, None


retention_op.register_autograd(_differentiate, setup_context=_save_inputs)


@torch.library.custom_op("longctx::selected_mlp", mutates_args=())
def mlp_op(
    x: Tensor, fc1_weight: Tensor, fc1_bias: Tensor, fc2_weight: Tensor, neurons: Tensor, choice: int | None
) -> Tensor:
    from longctx.kernels.triton import sparse

    return sparse.selected_mlp(x, fc1_weight, fc1_bias, fc2_weight, neurons, choice)


@torch.library.custom_op("longctx::selected_attention", mutates_args=())
def attention_op(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, heads: Tensor, choice: int | None) -> Tensor:
    from longctx.kernels.triton import sparse

    return sparse.selected_attention(q, k, v, spans, heads, choice)


@mlp_op.register_fake
@attention_op.register_fake
def _shaped_as_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)
