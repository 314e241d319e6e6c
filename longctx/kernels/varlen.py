"""Attention over all documents of all rows, end to end in one call of a variable-length flash kernel."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.kernels.dtypes import matmul_dtype
from longctx.kernels.rows import Row
from longctx.kernels.transfer import int32_like


def needs_varlen(rows: Sequence[Row], queries: int) -> bool:
    """Whether any row has padding or several documents.

    Rows that differ only in their keys are the slices of context parallelism. Packing those would keep a copy of the
    keys for each layer's backward pass.
    """
    return any(row.documents != (queries,) for row in rows)


def flash_operands(*tensors: Tensor) -> list[Tensor]:
    """Cast as autocast would, which does not know the flash kernels, and make the last dimension contiguous."""
    dtype = matmul_dtype(tensors[0])
    return [x.to(dtype) if x.stride(-1) == 1 else x.to(dtype).contiguous() for x in tensors]


def varlen_attention(kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, rows: Sequence[Row]) -> Tensor:
    """Call `kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)` on the tokens [N, H, D]."""
    queries = [size for row in rows for size in row.documents]
    if not queries:
        return torch.zeros_like(q)
    keys: list[int] = []
    for row in rows:
        if row.documents:
            keys += [row.key_stop - row.key_start - sum(row.documents[1:]), *row.documents[1:]]
    counts, spans = [sum(row.documents) for row in rows], [row.visible(None) for row in rows]
    tokens = _pack(q, [(0, count) for count in counts]), _pack(k, spans), _pack(v, spans)
    edges = (int32_like(q, [0, *accumulate(sizes)]) for sizes in (queries, keys))
    out = kernel(*tokens, *edges, max(queries), max(keys))
    if min(counts) == q.shape[1]:
        return out.unflatten(0, q.shape[:2])
    return torch.stack([F.pad(row, (0, 0, 0, 0, 0, q.shape[1] - len(row))) for row in out.split(counts)])


def _pack(x: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor:
    if all(span == (0, x.shape[1]) for span in spans):
        return x.flatten(0, 1)
    return torch.cat([row[start:stop] for row, (start, stop) in zip(x.unbind(), spans, strict=True)])
