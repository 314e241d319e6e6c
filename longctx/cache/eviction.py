"""KV caches whose heads each keep only some of the tokens.

A sequence is cut into blocks at fixed positions. Once a block is whole, its tokens are scored, and those that lose are
evicted, but for a window of recent ones, which go with the next block. So a cache depends on its tokens alone.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from longctx.cache.kv import KVCache
from longctx.cache.layer import CacheSize, LayerCache, Parts, below
from longctx.cache.pages import CacheDtype, Pages
from longctx.kernels.pages import PAGE, SLOTS, HeadGroup, join_slots, page_start

DECODING_ROOM = 512  # the most slots that decoding allocates ahead


class Schedule(NamedTuple):
    keep: float
    block_size: int
    window: int


class EvictingCache(KVCache):
    """Each head has pages of its own, with no gaps. A slot is no longer a position, so all of it is snapshot."""

    def __init__(self, heads: Sequence[int], head_dim: int, dtype: CacheDtype, schedule: Schedule) -> None:
        super().__init__([HeadGroup((head,)) for head in heads], head_dim, dtype)
        self.schedule, self._expected_length = schedule, 0
        self._chosen: list[Tensor] = []  # [heads, window]: which tokens of the last block's window stay
        self._begin_block(0)

    def history(self) -> Parts:
        return {}

    def snapshot(self) -> Parts:
        return {f"head{index}": pages.slabs() for index, pages in enumerate(self.pages)} | {"chosen": self._chosen}

    def load(self, parts: Parts, length: int) -> None:
        self.pages, self._chosen, self._expected_length = self._no_pages(), list(parts.get("chosen", ())), 0
        for index, pages in enumerate(self.pages):
            pages.load(parts.get(f"head{index}", ()))
        self._begin_block(length)

    def inherit(self, original: Self) -> None:
        if original._block_end == self._block_end:  # in a later block, the same slots hold other tokens
            super().inherit(original)

    def reserve(self, length: int) -> None:
        """Allocate no further than the block's end."""
        self._expected_length = max(self._expected_length, length)
        for pages, evicted in zip(self.pages, self._evicted, strict=True):
            pages.expected_length = min(self._expected_length, self._block_end) - evicted

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        """The budget may be shared with other layers, so this holds for their mean."""
        (keep, block_size, window), slot = self.schedule, super().size(context, dtype).per_token
        whole = (1 - keep) * min(context, window) + min(block_size, context + DECODING_ROOM) + PAGE
        return CacheSize(per_token=round(keep * slot), in_windows=round(whole * slot))

    def first(self, count: int) -> Tensor:
        """Return the entries [2, heads, count, entry] in the first slots."""
        return torch.cat([join_slots(pages.table.between(0, count)) for pages in self.pages], 1)

    def last(self, count: int) -> Tensor:
        """Return the entries [2, heads, count, entry] of the last tokens, of which none has been evicted."""
        return torch.cat([join_slots(each.table.between(each.length - count, each.length)) for each in self.pages], 1)

    def forget_block(self) -> None:
        """Go back to the start of a block that is whole, and has not been evicted from."""
        for pages in self.pages:
            pages.load(pages.table.between(0, pages.length - self.schedule.block_size))

    def evict(self, chosen: Tensor) -> None:
        """End the block. `chosen` [heads, block_size], on the host, is true for the tokens that stay."""
        due = self.schedule.block_size - self.schedule.window
        decided = torch.cat([*(each.cpu().bool() for each in self._chosen), chosen[:, :due]], 1)
        old, self.pages = self.pages, self._no_pages()
        for before, pages, stays in zip(old, self.pages, decided, strict=True):
            pages.load(_compacted(before, stays, self.schedule.window))
        self._chosen = [chosen[:, due:].byte()] if self.schedule.window else []
        self._begin_block(self._block_end)

    def _begin_block(self, length: int) -> None:
        self._evicted = [length - pages.length for pages in self.pages]
        self._block_end = length - length % self.schedule.block_size + self.schedule.block_size
        self.reserve(length)


def _compacted(pages: Pages, stays: Tensor, window: int) -> list[Tensor]:
    """Return the slabs of a head without those of the slots before the last `window` for which `stays` is false.

    The whole pages that are final get a slab of their own, so that the next block frees all that comes after it.
    """
    start = page_start(first := pages.length - window - len(stays))
    kept = torch.cat([stays.new_ones(first - start), stays, stays.new_ones(window)]).nonzero()[:, 0]
    entries, slabs = join_slots(pages.table.between(start, pages.length)), pages.table.between(0, start)
    kept, final = kept.to(entries.device), page_start(len(kept) - window)
    if final:
        slabs.append(entries.index_select(SLOTS, kept[:final]))
        while len(slabs) > 1 and slabs[-2].shape[SLOTS] < 2 * slabs[-1].shape[SLOTS]:  # this keeps them few
            slabs[-2:] = [join_slots(slabs[-2:])]
    return [*slabs, entries.index_select(SLOTS, kept[final:])] if final < len(kept) else slabs


class OpenBlock(LayerCache):
    """What it takes to read a sequence's unfinished block again: its tokens, and the other layers' state before it."""

    def __init__(self) -> None:
        self.ids: tuple[int, ...] = ()
        self.before: Parts = {}
        self.expected_length = 0

    def batch(self, caches: Sequence[Self]) -> None:
        """No layer gets it."""

    def snapshot(self) -> Parts:
        before = {f"before.{name}": part for name, part in self.before.items()}
        return before | {"ids": [torch.tensor(self.ids)] if self.ids else []}

    def load(self, parts: Parts, length: int) -> None:
        self.ids = tuple(token for each in parts.get("ids", ()) for token in each.tolist())
        self.before, self.expected_length = below(parts, "before."), 0

    def reserve(self, length: int) -> None:
        self.expected_length = max(self.expected_length, length)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for part in self.before.values() for x in part)
