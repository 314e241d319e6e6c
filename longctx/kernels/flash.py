"""`attention` through flash-attn 2, whose conventions are ours: [B, T, H, D], and the last query on the last key."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor

from longctx.kernels.dtypes import int32_like, matmul_dtype
from longctx.kernels.rows import Row, by_document


def attention(
    q: Tensor, k: Tensor, v: Tensor, rows: Sequence[Row] | None, window: int | None, dropout: float
) -> Tensor:
    dtype, length = matmul_dtype(q), q.shape[1]  # autocast does not know flash-attn
    q, k, v = (x.to(dtype) if x.stride(-1) == 1 else x.to(dtype).contiguous() for x in (q, k, v))
    # Its window counts the keys on either side of the query's own.
    mask = {"causal": True, "window_size": (-1, -1) if window is None else (window - 1, 0)}
    if rows is None:
        return flash_attn_func(q, k, v, dropout_p=dropout, **mask)
    if all(row.documents == (length,) for row in rows):
        starts, stops = [row.key_start for row in rows], [row.key_stop for row in rows]
        if min(starts) == max(starts) and min(stops) == max(stops):
            return flash_attn_func(q, k[:, starts[0] : stops[0]], v[:, starts[0] : stops[0]], dropout_p=dropout, **mask)
        if not torch.is_grad_enabled() and not dropout:  # this call reads in place, but has neither
            ends = {"cache_leftpad": int32_like(q, starts), "cache_seqlens": int32_like(q, stops)}
            return flash_attn_with_kvcache(q, k, v, **ends, **mask)
        # The slices of context parallelism. Packing their keys would keep a copy for each layer's backward pass.
        return by_document(partial(flash_attn_func, dropout_p=dropout, **mask), q, k, v, rows)
    return _packed(q, k, v, rows, dropout_p=dropout, **mask)


def _packed(q: Tensor, k: Tensor, v: Tensor, rows: Sequence[Row], **options: Any) -> Tensor:
    """All documents of all rows, end to end in one call."""
    queries = [size for row in rows for size in row.documents]
    if not queries:
        return torch.zeros_like(q)
    keys: list[int] = []
    for row in rows:
        if row.documents:
            keys += [row.key_stop - row.key_start - sum(row.documents[1:]), *row.documents[1:]]
    counts, spans = [sum(row.documents) for row in rows], [row.visible(None) for row in rows]
    out = flash_attn_varlen_func(
        _pack(q, [(0, count) for count in counts]),
        _pack(k, spans),
        _pack(v, spans),
        cu_seqlens_q=int32_like(q, [0, *accumulate(queries)]),
        cu_seqlens_k=int32_like(q, [0, *accumulate(keys)]),
        max_seqlen_q=max(queries),
        max_seqlen_k=max(keys),
        **options,
    )
    if min(counts) == q.shape[1]:
        return out.unflatten(0, q.shape[:2])
    return torch.stack([F.pad(row, (0, 0, 0, 0, 0, q.shape[1] - len(row))) for row in out.split(counts)])


def _pack(x: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor:
    if all(span == (0, x.shape[1]) for span in spans):
        return x.flatten(0, 1)
    return torch.cat([row[start:stop] for row, (start, stop) in zip(x.unbind(), spans, strict=True)])
