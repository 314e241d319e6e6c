"""Gated retention: linear attention whose state decays by a gate per head and token.

S_t = exp(a_t) S_(t-1) + k_t' v_t        o_t = q_t S_t
"""

import torch
from torch import Tensor

from longctx.kernels.backend import Backend, choose, inference_kernels, triton_choice
from longctx.kernels.chunked_retention import ChunkedRetention
from longctx.kernels.dtypes import accumulator_dtype
from longctx.kernels.ops import retention_op
from longctx.kernels.reference import recurrent_retention

_LARGEST_RECURRENT_STATE = 128 * 128  # a larger one leaves the CPU's cache, and chunks are faster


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
    recurrent = one_token or k.shape[3] * v.shape[3] <= _LARGEST_RECURRENT_STATE
    cpu = inference_kernels(q) if chosen == "torch" and recurrent else None
    if cpu and (stepped := cpu.retention(q, k, v, log_gate, state)) is not None:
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
