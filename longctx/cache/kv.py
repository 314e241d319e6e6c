"""The KV cache of one attention layer."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from longctx.cache.layer import CacheSize, LayerCache, Parts
from longctx.cache.pages import CacheDtype, Pages, pack
from longctx.kernels import Backend
from longctx.kernels.kv import KVView, PagedKVView, take_heads
from longctx.kernels.pages import HeadGroup, PagedKV
from longctx.kernels.sketches import first_slot
from longctx.layout import Layout


class KVCache(LayerCache):
    """One sequence's keys and values. One group of its heads may keep every token, and one a window."""

    def __init__(self, groups: Sequence[HeadGroup], head_dim: int, dtype: CacheDtype = "auto") -> None:
        self.groups, self.head_dim, self.dtype = groups, head_dim, dtype
        self.configure("auto", None)

    def configure(self, backend: Backend, threshold: float | None) -> None:
        """Choose an empty cache's kernels. With a `threshold`, its queries attend through sketches of its keys."""
        self.backend, self._threshold = backend, threshold
        self.pages = self._no_pages()

    def inherit(self, original: Self) -> None:
        for pages, theirs in zip(self.pages, original.pages, strict=True):
            if theirs.sketches and first_slot(theirs.sketches.pages) <= pages.length:
                pages.sketches = theirs.sketches

    def take_back(self, count: int) -> None:
        for pages in self.pages:
            pages.length -= count

    def batch(self, caches: Sequence[Self]) -> "KVBatch":
        return KVBatch(caches)

    def history(self) -> Parts:
        return next(({"entries": pages.slabs()} for pages in self.pages if pages.group.window is None), {})

    def snapshot(self) -> Parts:
        parts: dict[str, list[Tensor]] = {}
        for pages in self.pages:
            if pages.group.window is not None:
                parts |= {"window": pages.slabs(), "sinks": [] if pages.table.sinks is None else [pages.table.sinks]}
        return parts

    def load(self, parts: Parts, length: int) -> None:
        self.pages = self._no_pages()
        for pages in self.pages:
            if pages.group.window is None:
                pages.load(parts.get("entries", ()), length)
            else:
                pages.load(parts.get("window", ()), length, *parts.get("sinks", ()))

    def reserve(self, length: int) -> None:
        for pages in self.pages:
            pages.expected_length = max(pages.expected_length, length)

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        return CacheSize.sum_of(pages.size(context, dtype) for pages in self.pages)

    @property
    def nbytes(self) -> int:
        return sum(pages.nbytes for pages in self.pages)

    def _no_pages(self) -> list[Pages]:
        return [Pages(group, self.head_dim, self.dtype, self.backend, self._threshold) for group in self.groups]


class KVBatch:
    """One layer's KV caches of the sequences in a step."""

    def __init__(self, caches: Sequence[KVCache]) -> None:
        self.caches = caches

    def update(self, k: Tensor, v: Tensor, layout: Layout) -> KVView:
        """Add k and v [B, T, Hkv, D], and return all that the step's queries may see."""
        first = self.caches[0]
        groups, entries = first.groups, pack(torch.stack([k, v]).flatten(1, 2), first.dtype, first.backend)
        by_group = [entries] if len(groups) == 1 else [take_heads(entries, group.heads) for group in groups]
        by_sequence = zip(*(each.transpose(1, 2).split(layout.counts, 2) for each in by_group), strict=True)
        views = [
            [pages.append(part, k) for pages, part in zip(cache.pages, parts, strict=True)]
            for cache, parts in zip(self.caches, by_sequence, strict=True)
        ]
        return PagedKVView(views, layout.counts)

    def extend(self, counts: Sequence[int], like: Tensor) -> list[list[PagedKV]]:
        """Take counts[n] more slots of each sequence, for a kernel to write."""
        sequences = zip(self.caches, counts, strict=True)
        return [[pages.extend(count, like) for pages in cache.pages] for cache, count in sequences]


class SharedKV:
    """In one call, the keys and values that a layer computes and that later layers read as well."""

    def __init__(self, cache: KVBatch | None, view: KVView | None = None) -> None:
        self.cache, self.view = cache, view  # there is no view until that layer has run

    def extend(self, counts: Sequence[int], like: Tensor) -> Sequence[Sequence[PagedKV]]:
        """`KVBatch.extend` for that layer. The later ones get the same pages."""
        if self.view is None and self.cache is not None:
            self.view = PagedKVView(self.cache.extend(counts, like), counts)
        assert isinstance(self.view, PagedKVView)
        return self.view.sequences
