"""Attention of one query a row to the best few of its keys. Only those keys' values are read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longctx.kernels.backend import Backend, decoding_kernels, use_reference, widened_for_decoding
from longctx.kernels.dtypes import accumulator_dtype, int32_like
from longctx.kernels.quantized import unpack_entries
from longctx.kernels.rows import Row, step_spans


def top_k_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: Sequence[Row] | None, top_k: int, backend: Backend = "auto"
) -> Tensor:
    """`attention` for q [B, 1, H, D], with each head's softmax over its `top_k` highest scores."""
    spans, count = step_spans(k, rows), min(top_k, k.shape[1])
    cpu = None if use_reference(backend, q) else decoding_kernels(wide := widened_for_decoding(q))
    if cpu and (out := cpu.top_k_attention(wide, k, v, spans, count)) is not None:
        return out.to(q.dtype)
    scores, slots = _best_keys(q, k, spans, count)
    batch, _, heads, head_dim = q.shape
    row, head = torch.arange(batch, device=q.device), torch.arange(heads, device=q.device) // (heads // k.shape[2])
    values = unpack_entries(v[row[:, None, None], slots, head[:, None]], head_dim, scores.dtype)
    weights = scores.softmax(-1).masked_fill(scores == -torch.inf, 0)  # a row of padding has no key at all
    return (weights[:, :, None] @ values).transpose(1, 2).to(q.dtype)


def _best_keys(q: Tensor, k: Tensor, spans: Sequence[tuple[int, int]], count: int) -> tuple[Tensor, Tensor]:
    keys, head_dim = unpack_entries(k, q.shape[3], q.dtype), q.shape[3]
    scores = torch.einsum("bhgd,bthd->bhgt", q[:, 0].unflatten(1, (k.shape[2], -1)), keys).flatten(1, 2)
    slots, (starts, stops) = torch.arange(k.shape[1], device=q.device), int32_like(q, list(spans)).T[..., None, None]
    hidden = (slots < starts) | (slots >= stops)
    best = (scores.to(accumulator_dtype(q)) * head_dim**-0.5).masked_fill(hidden, -torch.inf).topk(count, sorted=False)
    return best.values, best.indices
