"""How a paged KV cache lies in memory.

An entry is one head's key or value for one token: `head_dim` floats, or the bytes that `pack_entries` gives. A page
is PAGE consecutive slots of one KV head. Pages are allocated in slabs [2, heads, slots, entry], which hold keys and
then values, head by head, so that a CPU reads a head in order.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

PAGE = 64
SLOTS = 2  # the axis of a slab


class HeadGroup(NamedTuple):
    """KV heads of one layer whose queries see the same keys."""

    heads: tuple[int, ...]
    window: int | None = None  # the keys that a query sees, its own included; None is all
    sinks: int = 0  # a document's first keys, which every query sees as well. At most a page


class PageTable:
    """The slabs that hold the slots from `start` on. A table never changes, so a view of a cache can keep it.

    `start` is at a page's edge, and every slab but the last holds whole pages. If the first page has been dropped,
    `sinks` is what remains of it.
    """

    def __init__(self, slabs: Sequence[Tensor] = (), start: int = 0, sinks: Tensor | None = None) -> None:
        self.slabs, self.start, self.sinks = tuple(slabs), start, sinks
        self.addresses: Any = None  # the CPU kernels' form of the table, which they make on first use

    def __reduce__(self) -> tuple[Any, ...]:
        # Sending a tensor to another process moves its memory, which would leave every table's addresses stale.
        sinks = None if self.sinks is None else self.sinks.clone()
        return PageTable, ([slab.clone() for slab in self.slabs], self.start, sinks)

    def between(self, start: int, stop: int) -> list[Tensor]:
        """Return views of the slots [start, stop), one for each slab that has any."""
        return slots_between(self.slabs, start - self.start, stop - self.start)

    def take(self, slots: Tensor) -> Tensor:
        """Return a slab with a copy of these slots, which are in ascending order."""
        if len(self.slabs) == 1:
            return self.slabs[0].index_select(SLOTS, slots - self.start)
        starts = list(accumulate((slab.shape[SLOTS] for slab in self.slabs), initial=self.start))
        cuts = pairwise(torch.searchsorted(slots, slots.new_tensor(starts)).tolist())
        parts = zip(self.slabs, starts, cuts, strict=False)
        return join_slots([slab.index_select(SLOTS, slots[a:b] - start) for slab, start, (a, b) in parts if a < b])

    def first_slots(self, count: int) -> Tensor:
        """Return the entries of the first `count` sinks."""
        return (self.slabs[0] if self.sinks is None else self.sinks)[:, :, :count]


class Sketches:
    """What sparse attention keeps of the pages after the first; see `sketches`. Like a table, it never changes.

    Args:
        means: [2, heads, pages, entry], the mean keys and values, stored as the cache's entries are.
        parts: consecutive runs of pages, as `pack_sketches` gives them. Forks share one until they join it to more.
        threshold: the share of a query's attention from which a key is read.
    """

    def __init__(self, means: Tensor, parts: Sequence[Tensor], threshold: float) -> None:
        self.means, self.parts, self.threshold = means, tuple(parts), threshold
        self.addresses: Any = None  # the CPU kernels' form of it, which they make on first use

    def __reduce__(self) -> tuple[Any, ...]:
        return Sketches, (self.means.clone(), [part.clone() for part in self.parts], self.threshold)

    @property
    def pages(self) -> int:
        return self.means.shape[SLOTS]

    @property
    def nbytes(self) -> int:
        return self.means.nbytes + sum(part.nbytes for part in self.parts)

    def followed_by(self, later: Self) -> "Sketches":
        """Parts of like sizes are joined. Many small ones would keep the allocator from reusing what lies between.

        On a GPU all are, since its kernel reads one.
        """
        parts = [*self.parts, *later.parts]
        while len(parts) > 1 and (parts[-2].shape[1] <= parts[-1].shape[1] or not self.means.is_cpu):
            parts[-2:] = [torch.cat(parts[-2:], 1)]
        return Sketches(torch.cat([self.means, later.means], SLOTS), parts, self.threshold)

    def to(self, device: torch.device) -> "Sketches":
        return Sketches(self.means.to(device), [part.to(device) for part in self.parts], self.threshold)


class PagedKV(NamedTuple):
    """The keys and values of one group of heads of one sequence. The last query sits on the last of them."""

    table: PageTable
    length: int
    group: HeadGroup
    sketches: Sketches | None = None  # under sparse attention, once the sequence is long enough

    def gather(self, queries: int) -> tuple[Tensor, Tensor]:
        """Return the keys and values [1, slots, heads, entry] that the last `queries` tokens see.

        They are views if one slab has them all. Leaving out the slots between the sinks and the window moves no key
        into a query's window, or out of it.
        """
        start = max(self.length - queries + 1 - (self.group.window or self.length), 0)
        parts = self.table.between(start, self.length)
        if sinks := min(self.group.sinks, start):
            parts.insert(0, self.table.first_slots(sinks))
        keys, values = join_slots(parts).transpose(1, 2).split(1)
        return keys, values

    def to(self, device: torch.device) -> "PagedKV":
        table = self.table
        if table.slabs[0].device == device:
            return self
        slabs, sinks = table.between(table.start, self.length), None if table.sinks is None else table.sinks.to(device)
        moved = PageTable([slab.to(device) for slab in slabs], table.start, sinks)
        return self._replace(table=moved, sketches=self.sketches and self.sketches.to(device))


def page_start(slot: int) -> int:
    return slot - slot % PAGE


def page_stop(slots: int) -> int:
    """Round a number of slots up to whole pages."""
    return slots + -slots % PAGE


def slots_between(slabs: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    """Return views of the slots [start, stop) of consecutive slabs."""
    parts, end = [], 0
    for slab in slabs:
        first, end = end, end + slab.shape[SLOTS]
        if start <= first and end <= stop:
            parts.append(slab)
        elif max(start, first) < min(stop, end):
            parts.append(slab[:, :, max(start - first, 0) : stop - first])
    return parts


def join_slots(slabs: Sequence[Tensor]) -> Tensor:
    return slabs[0] if len(slabs) == 1 else torch.cat(list(slabs), SLOTS)
