"""`attention` through flash-attn 2, whose conventions are ours: [B, T, H, D], and the last query on the last key."""

from collections.abc import Sequence
from functools import partial

import torch
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor

from longctx.kernels.rows import Row, by_document
from longctx.kernels.transfer import int32_like
from longctx.kernels.varlen import flash_operands, needs_varlen, varlen_attention


def attention(
    q: Tensor, k: Tensor, v: Tensor, rows: Sequence[Row] | None, window: int | None, dropout: float
) -> Tensor:
    q, k, v = flash_operands(q, k, v)
    # Its window counts the keys on either side of the query's own.
    mask = {"causal": True, "window_size": (-1, -1) if window is None else (window - 1, 0)}
    if rows and needs_varlen(rows, q.shape[1]):
        return varlen_attention(partial(flash_attn_varlen_func, dropout_p=dropout, **mask), q, k, v, rows)
    if rows and len(set(rows)) > 1 and not torch.is_grad_enabled() and not dropout:  # this call has neither
        starts, stops = int32_like(q, [row.key_start for row in rows]), int32_like(q, [row.key_stop for row in rows])
        return flash_attn_with_kvcache(q, k, v, cache_leftpad=starts, cache_seqlens=stops, **mask)
    return by_document(partial(flash_attn_func, dropout_p=dropout, **mask), q, k, v, rows)
