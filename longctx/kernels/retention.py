"""Gated retention: linear attention whose state decays by a gate per head and token.

S_t = exp(a_t) S_(t-1) + k_t' v_t        o_t = q_t S_t
"""

from typing import Any

import torch
from torch import Tensor

from longctx.kernels import chunked_retention
from longctx.kernels.backend import Backend, accumulator_dtype, choose, decoding_kernels, triton_choice
from longctx.kernels.chunked_retention import ChunkedRetention, Gradients


def gated_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_gate: Tensor,
    state: Tensor | None = None,
    backend: Backend = "auto",
    autotune: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the outputs [B, T, H, Dv] and the state after the last token.

    Args:
        q, k: [B, T, H, Dk], already scaled.
        v: [B, T, H, Dv].
        log_gate: [B, T, H], at most 0. -inf empties the state, as at the start of a document. A token with
            log_gate 0 and k 0 leaves the state untouched, as padding must.
        state: [B, H, Dk, Dv], or None for zeros. It is kept in fp32, because bf16 rounds slow decays to 1.
        autotune: whether Triton's kernels time their stored configurations, or take the first.
    """
    wide, dtype = accumulator_dtype(q), v.dtype
    if state is None:
        state = q.new_zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3], dtype=wide)
    chosen = choose("gated retention", backend, q, dtype, (k.shape[3], v.shape[3]), autotune=autotune)
    if chosen == "triton":
        return retention_op(q.to(dtype), k.to(dtype), v, log_gate.float(), state.float(), True, triton_choice(autotune))
    one_token = q.shape[1] == 1
    cpu = decoding_kernels(q) if one_token and chosen == "torch" else None
    if cpu and (stepped := cpu.retention_step(q, k, v, log_gate, state)) is not None:
        return stepped
    inputs = q.to(wide), k.to(wide), v.to(wide), log_gate.to(wide), state
    with torch.autocast(q.device.type, enabled=False):
        if chosen == "reference" or one_token:
            out, state = recurrent_retention(*inputs)
        elif torch.compiler.is_compiling():  # tracing would unroll the loop over chunks
            out, state = retention_op(*inputs, False, None)
        else:
            out, state = ChunkedRetention.apply(*inputs)
    return out.to(dtype), state


def recurrent_retention(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The definition, a token at a time."""
    outputs = []
    for q_t, k_t, v_t, gate in zip(q.unbind(1), k.unbind(1), v.unbind(1), log_gate.exp().unbind(1), strict=True):
        state = torch.addcmul(gate[..., None, None] * state, k_t[..., :, None], v_t[..., None, :])
        outputs.append((q_t[..., None, :] @ state).squeeze(-2))
    return torch.stack(outputs, 1), state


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
