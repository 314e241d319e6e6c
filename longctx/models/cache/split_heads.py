"""The cache of a layer in which some KV heads keep every token, and the others only sinks and a window."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longctx.kernels import Backend
from longctx.kernels.dtypes import int32_like
from longctx.models.attention_spec import AttentionSpec
from longctx.models.cache.kv import KVCache, StepSlots
from longctx.models.cache.layer import CacheSize, LayerCache, NextSlots, RowState
from longctx.models.cache.ring import RingCache
from longctx.models.config import CacheDtype
from longctx.models.layout import Layout

_Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class HeadSplit(NamedTuple):
    full: list[int]
    windowed: list[int]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, full: _Attend, windowed: _Attend) -> Tensor:
        """Give each of the two functions its own KV heads, with their query heads."""
        if not (self.full and self.windowed):
            return (full if self.full else windowed)(q, k, v).to(q.dtype)
        grouped, outputs = q.unflatten(2, (k.shape[2], -1)), dict[int, Tensor]()
        for heads, attend in ((self.full, full), (self.windowed, windowed)):
            own_q, own_k, own_v = (torch.stack([x[:, :, head] for head in heads], 2) for x in (grouped, k, v))
            outputs |= zip(heads, attend(own_q.flatten(2, 3), own_k, own_v).chunk(len(heads), 2), strict=True)
        return torch.cat([outputs[head] for head in sorted(outputs)], 2).to(q.dtype)


class SplitHeadCache(LayerCache):
    def __init__(self, spec: AttentionSpec, dtype: CacheDtype, heads: HeadSplit, window: int, sinks: int) -> None:
        self._heads, self._order = heads, [[*heads.full, *heads.windowed].index(n) for n in range(sum(map(len, heads)))]
        self._full = KVCache(replace(spec, n_kv_heads=len(heads.full)), dtype)
        self._ring = RingCache(replace(spec, n_kv_heads=len(heads.windowed)), dtype, window, sinks)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, backend: Backend = "auto", dropout: float = 0.0
    ) -> Tensor:
        full, windowed = (partial(each.attend, layout=layout, backend=backend) for each in (self._full, self._ring))
        return self._heads.attend(q, k, v, full, windowed)

    def update(self, k: Tensor, v: Tensor, layout: Layout) -> None:
        full, windowed = (int32_like(k, heads) for heads in self._heads)
        if len(full):
            self._full.update(k[:, :, full], v[:, :, full], layout)
        self._ring.update(k[:, :, windowed], v[:, :, windowed], layout)

    def next_step(self, layout: Layout) -> StepSlots | None:
        ring, count, others = self._ring.next_step(layout), *map(len, self._heads)
        if ring is None or not count:
            return ring
        if (full := self._full.next_step(layout)) is None:
            return None
        rows = (
            full.heads[row * count :][:count] + ring.heads[row * others :][:others] for row in range(len(layout.pasts))
        )
        return StepSlots([own[place] for own in rows for place in self._order], ring.like)

    def next_slots(self, pasts: Sequence[int], dtype: torch.dtype) -> NextSlots | None:
        full, ring = (
            self._full.next_slots(pasts, dtype) if self._heads.full else {},
            self._ring.next_slots(pasts, dtype),
        )
        return None if full is None or ring is None else full | ring

    def finish_step(self) -> None:
        self._full.finish_step()

    def pad_with_noise(self, length: int) -> None:
        if self._heads.full:
            self._full.pad_with_noise(length)

    def reserve(self, length: int) -> None:
        self._full.reserve(length)

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        return self._ring.size(context, dtype)._replace(per_token=self._full.size(context, dtype).per_token)

    def state_dict(self) -> dict[str, Tensor]:
        return self._full.state_dict() | self._ring.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        if self._heads.full:
            self._full.load_state_dict(state, device)
        self._ring.load_state_dict(state, device)

    def history(self, row: int) -> dict[str, Tensor]:
        return self._full.history(row) if self._heads.full else {}

    def snapshot(self, row: int) -> dict[str, Tensor]:
        return self._ring.snapshot(row)

    def load_rows(self, rows: Sequence[RowState], device: torch.device) -> None:
        if self._heads.full:
            self._full.load_rows([row._replace(snapshot={}) for row in rows], device)
        self._ring.load_rows(rows, device)

    @property
    def nbytes(self) -> int:
        return self._full.nbytes + self._ring.nbytes
