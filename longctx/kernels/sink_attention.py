"""Causal attention over a document's first tokens, its sinks, and a window of recent ones."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from longctx.kernels.attention import cpu_attention, masked_attention
from longctx.kernels.backend import Backend, use_reference
from longctx.kernels.quantized import unpack_entries
from longctx.kernels.rows import Row, by_document

_QUERY_BLOCK = 512


def sink_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: Sequence[Row] | None, window: int, sinks: int, backend: Backend = "auto"
) -> Tensor:
    """As `attention` with a window, but every query also sees the first `sinks` keys of its document."""
    if not use_reference(backend, q) and (out := cpu_attention(q, k, v, rows, window, sinks)) is not None:
        return out
    k, v = (unpack_entries(x, q.shape[3], q.dtype) for x in (k, v))
    return by_document(partial(_in_blocks, window=window, sinks=sinks), q, k, v, rows)


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, window: int, sinks: int) -> Tensor:
    """Each block of queries takes only the keys that it can see, so the cost is linear in the length."""
    outputs, past, arange = [], k.shape[1] - q.shape[1], partial(torch.arange, device=q.device)
    for first in range(past, k.shape[1], _QUERY_BLOCK):
        stop = min(first + _QUERY_BLOCK, k.shape[1])
        start = max(first - window + 1, 0)
        keys, queries = torch.cat([arange(min(sinks, start)), arange(start, stop)]), arange(first, stop)[:, None]
        visible = (keys <= queries) & ((keys < sinks) | (keys > queries - window))
        outputs.append(masked_attention(q[:, first - past : stop - past], k[:, keys], v[:, keys], visible))
    return torch.cat(outputs, 1)
