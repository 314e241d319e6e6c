"""The pages of one group of KV heads of one sequence.

PyTorch's allocator is the pool, and a tensor's reference count is that of its pages. A slot is written only by the
cache that allocated its slab, and never once it is shared. Whoever goes on from a shared page copies it, if not full.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from longctx.cache.layer import CacheSize
from longctx.kernels import Backend
from longctx.kernels.backend import inference_kernels, use_reference
from longctx.kernels.pages import PAGE, SLOTS, HeadGroup, PagedKV, PageTable, Sketches, page_start, page_stop
from longctx.kernels.quantized import entry_bytes, pack_entries
from longctx.kernels.sketches import FIRST_SPARSE, first_slot, sketch_bytes, sketched_pages
from longctx.kernels.sparse_attention import sketch_pages
from longctx.system.hardware import DTYPES

CacheDtype = Literal["auto", "fp32", "bf16", "int8", "int4"]

_BITS = {"int8": 8, "int4": 4}
_LEAST_ROOM_ON_A_GPU = 256


class Pages:
    """Slot n is that of the sequence's token n. Pages that have left the window are dropped.

    With a `threshold`, a group that has no window also keeps the `Sketches` of sparse attention.
    """

    def __init__(
        self,
        group: HeadGroup,
        head_dim: int,
        dtype: CacheDtype,
        backend: Backend = "auto",
        threshold: float | None = None,
    ) -> None:
        self.group, self.head_dim, self.dtype, self._backend = group, head_dim, dtype, backend
        self._threshold = threshold if group.window is None else None
        self.sketches: Sketches | None = None
        self.table, self.length, self.expected_length = PageTable(), 0, 0
        self._writable = 0  # the slots from `length` to here are allocated, and are this cache's to write

    def load(self, slabs: Sequence[Tensor], length: int | None = None, sinks: Tensor | None = None) -> None:
        """Share `slabs`, which end at slot `length`, or else begin at slot 0."""
        slots = sum(slab.shape[SLOTS] for slab in slabs)
        self.length = self._writable = slots if length is None else length
        self.table = PageTable(slabs, self.length - slots, sinks)

    def extend(self, count: int, like: Tensor) -> PagedKV:
        """Take `count` more slots, for the caller to write.

        `like` has the device and the dtype of the arithmetic.
        """
        self.drop_unseen()
        if self.length + count > self._writable:
            self._grow(self.length + count, like)
        self.length += count
        return self._view(written=self.length - count)

    def append(self, entries: Tensor, like: Tensor) -> PagedKV:
        """Add entries [2, heads, T, entry], as `pack` gives them, and return all that their queries see."""
        start, view = self.length, self.extend(entries.shape[SLOTS], like)
        places = self.table.between(start, self.length)
        for place, part in zip(places, entries.split([each.shape[SLOTS] for each in places], SLOTS), strict=True):
            place.copy_(part)
        self.drop_unseen()
        return view if self._threshold is None else self._view(written=self.length)

    @property
    def room(self) -> int:
        """How many slots could be taken with the same table and sketches, by adding to `length` alone."""
        free = self._writable - self.length
        return free if self._threshold is None else min(free, max(-self.length % PAGE, FIRST_SPARSE - self.length))

    def slabs(self) -> list[Tensor]:
        """Return views of the slots in use."""
        return self.table.between(self.table.start, self.length)

    def drop_unseen(self) -> None:
        """Free the slabs that the next query no longer sees."""
        if (window := self.group.window) is None or not (slabs := self.table.slabs):
            return
        start, unseen = self.table.start, 0
        while unseen < len(slabs) and start + page_stop(slabs[unseen].shape[SLOTS]) <= self._first_seen():
            start, unseen = start + slabs[unseen].shape[SLOTS], unseen + 1
        if unseen:
            self.table = self._table_from(start, slabs[unseen:])
        elif not slabs[0].is_cpu and self.length - start > 2 * window + _LEAST_ROOM_ON_A_GPU:
            self._grow(self.length, slabs[0])

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        (heads, window, sinks), (stored, width) = self.group, self._entry(dtype)
        slot = 2 * len(heads) * width * stored.itemsize
        if window is None:
            index = 0 if self._threshold is None else (slot + len(heads) * sketch_bytes(self.head_dim)) // PAGE
            return CacheSize(per_token=slot + index)
        return CacheSize(in_windows=slot * min(page_stop(context) + sinks, page_stop(window - 1) + PAGE + sinks))

    @property
    def nbytes(self) -> int:
        held = [*self.table.slabs, *([] if self.table.sinks is None else [self.table.sinks])]
        return sum(slab.untyped_storage().nbytes() for slab in held) + (self.sketches.nbytes if self.sketches else 0)

    def _view(self, written: int) -> PagedKV:
        """Return all slots, with the sketches that the last query needs if the `written` ones are enough for those."""
        built, needed = self.sketches.pages if self.sketches else 0, sketched_pages(self.length - 1)
        if self._threshold is not None and built < needed and first_slot(needed) <= written:
            new = sketch_pages(self.table, self.head_dim, range(built, needed), self._threshold, self._backend)
            self.sketches = self.sketches.followed_by(new) if self.sketches else new
        return PagedKV(self.table, self.length, self.group, self.sketches)

    def _first_seen(self) -> int:
        """Return the first slot that the next query sees, apart from the sinks."""
        return max(self.length + 1 - (self.group.window or self.length + 1), 0)

    def _grow(self, needed: int, like: Tensor) -> None:
        announced = self.group.window is None and self.expected_length >= needed
        if not like.is_cpu:  # SDPA reads one tensor. Growing it by a share keeps the copying linear
            start = page_start(self._first_seen())
            room = max((needed - start) // 4, _LEAST_ROOM_ON_A_GPU)
            stop = self.expected_length if announced else page_stop(needed + room)
        else:
            start = page_start(self.length) if self._writable % PAGE else self._writable
            stop = self.expected_length if announced else page_stop(needed)
        by_page = like.is_cpu and self.group.window is not None  # so that each can be freed by itself
        dtype, width = self._entry(like.dtype)
        sizes = [PAGE] * ((stop - start) // PAGE) if by_page else [stop - start]
        like = self.table.slabs[0] if self.table.slabs else like.new_empty(0, dtype=dtype)
        added = [like.new_empty(2, len(self.group.heads), size, width) for size in sizes]
        slot = 0
        for part in self.table.between(start, self.length):
            added[0][:, :, slot : slot + part.shape[SLOTS]], slot = part, slot + part.shape[SLOTS]
        kept = self.table.between(self.table.start, start) if like.is_cpu else []
        self.table = self._table_from(self.table.start if kept else start, [*kept, *added])
        self._writable = stop

    def _table_from(self, start: int, slabs: Sequence[Tensor]) -> PageTable:
        sinks = self.table.sinks
        if start and self.group.sinks and sinks is None:
            sinks = self.table.first_slots(self.group.sinks).clone(memory_format=torch.contiguous_format)
        return PageTable(slabs, start, sinks)

    def _entry(self, compute_dtype: torch.dtype) -> tuple[torch.dtype, int]:
        if self.dtype in _BITS:
            return torch.uint8, entry_bytes(self.head_dim, _BITS[self.dtype])
        return DTYPES.get(self.dtype, compute_dtype), self.head_dim


def pack(x: Tensor, dtype: CacheDtype, backend: Backend = "reference") -> Tensor:
    """Return keys or values [..., head_dim] as a cache of this dtype stores them."""
    if dtype not in _BITS:
        return x.to(DTYPES.get(dtype, x.dtype))
    cpu = None if use_reference(backend, x) else inference_kernels(x)
    return (cpu.pack_entries if cpu else pack_entries)(x, _BITS[dtype])
