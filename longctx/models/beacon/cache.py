"""The memory of a model with beacons."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from longctx.cache import KVBatch, KVCache, LayerCache, Parts
from longctx.cache.pages import pack
from longctx.kernels.pages import join_slots
from longctx.kernels.quantized import unpack_entries
from longctx.models.beacon.windows import Cursor


class BeaconCache(KVCache):
    """One layer's sink, memory and open window, end to end. A slot is no token's, so all of it is snapshot."""

    def batch(self, caches: Sequence[Self]) -> "BeaconBatch":
        return BeaconBatch(caches)

    def history(self) -> Parts:
        return {}

    def snapshot(self) -> Parts:
        return {"memory": self.pages[0].slabs()}

    def load(self, parts: Parts, length: int) -> None:
        self.pages = self._no_pages()
        self.pages[0].load(parts.get("memory", ()))

    def reserve(self, length: int) -> None:
        """Do nothing, as a length does not say how many slots it will take."""


class BeaconBatch(KVBatch):
    def read(self, rows: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the keys and values [rows, slots, Hkv, D] of sequences that hold equally many."""
        held = torch.stack([join_slots(self.caches[row].pages[0].slabs()) for row in rows], 1).transpose(2, 3)
        keys, values = unpack_entries(held, self.caches[0].head_dim, dtype)
        return keys, values

    def replace(self, rows: Sequence[int], keys: Tensor, values: Tensor) -> None:
        """Replace all that these sequences hold."""
        entries = pack(torch.stack([keys, values], 1), self.caches[0].dtype).transpose(2, 3)
        for row, held in zip(rows, entries, strict=True):
            self.caches[row].load({}, 0)
            self.caches[row].pages[0].append(held, keys)

    def rounded(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `read` would give after `replace`."""
        cache = self.caches[0]
        keys, values = (unpack_entries(pack(x, cache.dtype), cache.head_dim, x.dtype) for x in (keys, values))
        return keys, values


class CursorCache(LayerCache):
    """A sequence's `Cursor`, kept in its cache as one more layer."""

    cursor = Cursor()

    def batch(self, caches: Sequence[Self]) -> Sequence[Self]:
        return caches

    def snapshot(self) -> Parts:
        return {} if self.cursor == Cursor() else {"cursor": [torch.tensor(self.cursor)]}

    def load(self, parts: Parts, length: int) -> None:
        self.cursor = Cursor(*parts["cursor"][0].tolist()) if parts else Cursor()
