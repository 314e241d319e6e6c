"""The definitions of the operations that have GPU kernels. Every faster path is checked against these."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.dtypes import accumulator_dtype, matmul_dtype
from longctx.kernels.rows import Row, by_document


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: Sequence[Row] | None, *, window: int | None = None, dropout: float = 0.0
) -> Tensor:
    """`attention` with all scores in memory."""
    return by_document(partial(_causal_attention, window=window, dropout=dropout), q, k, v, rows)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    positions = torch.arange(k.shape[1], device=q.device)
    distance = positions[-q.shape[1] :, None] - positions
    hidden = (distance < 0) | (distance >= (window or k.shape[1]))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k).to(accumulator_dtype(q)) * q.shape[-1] ** -0.5
    weights = F.dropout(scores.masked_fill(hidden, -torch.inf).softmax(-1), dropout)
    return torch.einsum("bhqk,bkhd->bqhd", weights.to(v.dtype), v)


def recurrent_retention(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The definition, a token at a time."""
    outputs = []
    for q_t, k_t, v_t, gate in zip(q.unbind(1), k.unbind(1), v.unbind(1), log_gate.exp().unbind(1), strict=True):
        state = torch.addcmul(gate[..., None, None] * state, k_t[..., :, None], v_t[..., None, :])
        outputs.append((q_t[..., None, :] @ state).squeeze(-2))
    return torch.stack(outputs, 1), state


def as_mask(indices: Tensor, size: int) -> Tensor:
    """From indices [..., K] to booleans [..., size]."""
    mask = torch.zeros(*indices.shape[:-1], size + 1, dtype=torch.bool, device=indices.device)
    return mask.scatter_(-1, indices + 1, True)[..., 1:]


def reference_selected_mlp(
    x: Tensor, fc1_weight: Tensor, fc1_bias: Tensor, fc2_weight: Tensor, neurons: Tensor | None
) -> Tensor:
    """`selected_mlp` that computes all neurons and masks the others."""
    dtype = matmul_dtype(x)
    hidden = F.relu(F.linear(x, fc1_weight.to(dtype), fc1_bias.to(dtype)))
    return F.linear(hidden if neurons is None else hidden * as_mask(neurons, len(fc1_weight)), fc2_weight.to(dtype))


def mask_heads(out: Tensor, heads: Tensor) -> Tensor:
    """Zero the heads of `out` [B, 1, H, D] that `heads` [B, K] does not list."""
    return out * as_mask(heads, out.shape[2])[:, None, :, None]
