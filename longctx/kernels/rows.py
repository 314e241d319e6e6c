"""Where the queries and keys of each row of a batch are, so that attention needs no mask."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Row(NamedTuple):
    """Where one row's queries and keys are. Queries past the last document are padding, and give zeros."""

    documents: tuple[int, ...]  # how many queries each document has
    key_start: int  # the first key that the first document sees
    key_stop: int  # one past the key of the last real query

    def visible(self, window: int | None) -> tuple[int, int]:
        """The keys from the first document's start, or from the edge of the last query's window, to the end."""
        if not self.documents:
            return 0, 0
        return self.key_start if window is None else max(self.key_start, self.key_stop - window), self.key_stop


def step_spans(k: Tensor, rows: Sequence[Row] | None, window: int | None = None) -> list[tuple[int, int]]:
    """The keys that each row's one query sees."""
    return [row.visible(window) for row in rows or [Row((1,), 0, k.shape[1])] * k.shape[0]]


def key_ranges(rows: Sequence[Row] | None, batch: int, queries: int, keys: int) -> Tensor:
    """Return [2, B, Tq] on the host: the first key that each query sees, and its own. Padding sees the first key."""
    ranges = torch.zeros(2, batch, queries, dtype=torch.long, device="cpu")
    for index, row in enumerate(rows or [Row((queries,), 0, keys)] * batch):
        before, query = row.key_stop - sum(row.documents), 0
        for size in row.documents:
            ranges[0, index, query : query + size] = before + query if query else row.key_start
            query += size
        ranges[1, index, :query] = torch.arange(before, row.key_stop, device="cpu")
    return ranges


def by_document(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, rows: Sequence[Row] | None) -> Tensor:
    """Call `attend(q, k, v)`, whose last query sits on its last key, on each document of each row."""
    if rows is None:
        return attend(q, k, v)
    if len(set(rows)) == 1:
        return _one_row(attend, q, k, v, rows[0])
    parts = zip(q.split(1), k.split(1), v.split(1), rows, strict=True)
    return torch.cat([_one_row(attend, *part) for part in parts])


def _one_row(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, row: Row) -> Tensor:
    if not row.documents:
        return torch.zeros_like(q)
    k, v = k[:, row.key_start : row.key_stop], v[:, row.key_start : row.key_stop]
    if row.documents == (q.shape[1],):
        return attend(q, k, v)
    # One split, because the backward pass of every slice would fill a whole tensor with zeros.
    *queries, padding = q.split([*row.documents, q.shape[1] - sum(row.documents)], 1)
    key_counts = [k.shape[1] - sum(row.documents[1:]), *row.documents[1:]]
    outputs = [attend(*part) for part in zip(queries, k.split(key_counts, 1), v.split(key_counts, 1), strict=True)]
    return torch.cat([*outputs, outputs[0].new_zeros(padding.shape)], 1)
