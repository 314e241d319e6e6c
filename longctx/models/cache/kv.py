"""The KV cache of one attention layer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longctx import kernels
from longctx.kernels import Backend, Row
from longctx.kernels.attention import span_attention
from longctx.kernels.dtypes import int32_like
from longctx.kernels.quantized import unpack_entries
from longctx.kernels.reference import mask_heads
from longctx.kernels.sparse import selected_attention
from longctx.kernels.top_k import top_k_attention
from longctx.models.attention_spec import AttentionSpec
from longctx.models.cache.layer import CacheSize, LayerCache, NextSlots, RowSlots, RowState
from longctx.models.cache.storage import pack, packed_bytes
from longctx.models.config import CacheDtype
from longctx.models.layout import DeviceSlots, Layout


class KVView(NamedTuple):
    """The keys and values [B, Tk, Hkv, D] that the queries of one call may see."""

    keys: Tensor
    values: Tensor
    rows: list[Row] | None
    window: int | None = None
    spans: Tensor | None = None  # [B, 2], in place of `rows` and `window` in a step that a CUDA graph repeats

    @classmethod
    def after_writing(cls, keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: DeviceSlots) -> "KVView":
        """Put one token a row, k and v [B, 1, Hkv, D], into a cache's whole buffers."""
        index = slots.new[:, None, None, None].expand_as(k)
        return cls(keys.scatter_(1, index, k), values.scatter_(1, index, v), None, spans=slots.spans)

    def attend(self, q: Tensor, backend: Backend, dropout: float = 0.0) -> Tensor:
        """From queries [B, T, H, D] to outputs of that shape."""
        if self.spans is not None:
            return span_attention(q, self.keys, self.values, self.spans)
        return kernels.attention(q, *self[:3], window=self.window, dropout=dropout, backend=backend)

    def attend_heads(self, q: Tensor, heads: Tensor, backend: Backend, autotune: bool) -> Tensor:
        """`attend` for one query a row, with zeros for the heads that `heads` [B, K] does not list."""
        if self.keys.dtype == torch.uint8 and not q.is_cpu:
            return mask_heads(self.attend(q, backend), heads)
        return selected_attention(q, *self[:3], heads, backend, autotune)

    def attend_top_k(self, q: Tensor, top_k: int, backend: Backend) -> Tensor:
        """`attend` for one query a row, in which each head reads the values of its `top_k` best keys alone."""
        return top_k_attention(q, *self[:3], top_k, backend)


class StepSlots(NamedTuple):
    """For each row and KV head: the addresses of its keys and values, the slots to read, and the one to write."""

    heads: list[tuple[int, int, int, int, int]]
    like: Tensor  # has the dtype and the last axis of an entry


class KVCache(LayerCache):
    """Keys and values of real tokens only: row b fills slots [0, lengths[b]), so padding takes no room."""

    def __init__(self, spec: AttentionSpec, dtype: CacheDtype = "auto") -> None:
        self.spec, self.window, self.dtype = spec, spec.window, dtype
        self._lengths: list[int] = []
        self._reserved = 0
        # [2, B, slots, H, D or an entry's bytes], stored head by head: decoding reads a head from end to end.
        self._buffer: Tensor | None = None

    def reserve(self, length: int) -> None:
        self._reserved = max(self._reserved, length if self.window is None else min(length, 2 * self.window))

    def update(self, k: Tensor, v: Tensor, layout: Layout) -> KVView:
        """Add the real tokens of k and v [B, T, Hkv, D], and return all that this call's queries may see."""
        if layout.slots is not None:
            assert self._buffer is not None
            return KVView.after_writing(self._buffer[0], self._buffer[1], k, v, layout.slots[self])
        keys, values, starts = self._append(self._pack(k), self._pack(v), layout.counts)
        return KVView(keys, values, layout.rows(starts), self.window)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, backend: Backend = "auto", dropout: float = 0.0
    ) -> Tensor:
        """Add k and v, and attend with q [B, T, H, D] to them and to the past."""
        return self.update(k, v, layout).attend(q, backend, dropout)

    def next_step(self, layout: Layout) -> StepSlots | None:
        """Where a fused kernel finds the past and puts one more token a row. None if that token needs `update`."""
        if (buffer := self._buffer) is None or not buffer.is_cpu or not self._has_room_for_a_token:
            return None
        keys, item, (to_values, row_stride, _, head_stride, _) = buffer.data_ptr(), buffer.itemsize, buffer.stride()
        heads = []
        for row, slots in enumerate(self._row_slots(layout.pasts)):
            for head in range(buffer.shape[3]):
                first = keys + (row * row_stride + head * head_stride) * item
                heads.append((first, first + to_values * item, *slots))
        return StepSlots(heads, buffer)

    def next_slots(self, pasts: Sequence[int], dtype: torch.dtype) -> NextSlots | None:
        usable = self._buffer is not None and self._buffer.dtype == dtype and self._has_room_for_a_token
        return {self: self._row_slots(pasts)} if usable else None

    def finish_step(self) -> None:
        self._lengths = [length + 1 for length in self._lengths]

    def read(self, rows: Sequence[int], count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The first `count` keys and values of these rows."""
        assert self._buffer is not None
        held = self._buffer[:, :, :count]
        if len(rows) < len(self._lengths):
            held = held[:, int32_like(held, list(rows))]
        keys, values = unpack_entries(held, self.spec.head_dim, dtype)
        return keys, values

    def write(self, rows: Sequence[int], keys: Tensor, values: Tensor, batch: int) -> None:
        """Replace all that these rows hold."""
        count, keys, values = keys.shape[1], self._pack(keys), self._pack(values)
        buffer = self._with_room(keys[:1].expand(batch, -1, -1, -1), count)
        index = int32_like(buffer, list(rows))
        buffer[0, index, :count], buffer[1, index, :count] = keys, values
        self._lengths = [count if row in rows else length for row, length in enumerate(self._lengths or [0] * batch)]

    def pad_with_noise(self, length: int) -> None:
        assert self._buffer is not None
        batch, _, heads, _ = self._buffer.shape[1:]
        for start in range(1, length, 4096):  # in chunks, so that making it is not the benchmark's peak of memory
            noise = self._pack(torch.randn(min(4096, length - start), 1, self.spec.head_dim)).to(self._buffer)
            noise = noise.expand(batch, -1, heads, -1)
            self._append(noise, noise, [noise.shape[1]] * batch)

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        entry = 2 * self.spec.n_kv_heads * packed_bytes(self.spec.head_dim, self.dtype, dtype)
        return CacheSize(entry) if self.window is None else CacheSize(in_windows=entry * min(2 * self.window, context))

    def state_dict(self) -> dict[str, Tensor]:
        if self._buffer is None:
            return {}
        keys, values = self._buffer[:, :, : max(self._lengths)]
        return {"keys": keys, "values": values, "lengths": torch.tensor(self._lengths)}

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        keys, self._lengths = state["keys"], state["lengths"].tolist()
        buffer = self._with_room(keys[:, :0].to(device), keys.shape[1])
        buffer[0, :, : keys.shape[1]], buffer[1, :, : keys.shape[1]] = keys, state["values"]

    def history(self, row: int) -> dict[str, Tensor]:
        return {"entries": self._entries(row)} if self._keeps_every_token else {}

    def snapshot(self, row: int) -> dict[str, Tensor]:
        return {} if self._keeps_every_token else {"entries": self._entries(row)[-(self.window or 0) :]}

    def load_rows(self, rows: Sequence[RowState], device: torch.device) -> None:
        held = [[part["entries"] for part in (*row.history, row.snapshot) if part] for row in rows]
        self._lengths = [sum(map(len, parts)) for parts in held]
        like = held[0][0]
        buffer = self._with_room(like.new_empty(len(rows), 0, *like.shape[2:], device=device), max(self._lengths))
        for row, parts in enumerate(held):
            slots = buffer[:, row, : self._lengths[row]].transpose(0, 1)
            for place, part in zip(slots.split([len(part) for part in parts]), parts, strict=True):
                place.copy_(part)

    @property
    def nbytes(self) -> int:
        return 0 if self._buffer is None else self._buffer.nbytes

    @property
    def _keeps_every_token(self) -> bool:
        return self.window is None

    @property
    def _has_room_for_a_token(self) -> bool:
        """Whether the next step leaves the buffer where it is."""
        buffer, needed = self._buffer, max(self._lengths, default=0) + 1
        return buffer is not None and needed <= buffer.shape[2] and not (self.window and needed >= 2 * self.window)

    def _row_slots(self, pasts: Sequence[int]) -> RowSlots:
        seen = pasts if self.window is None else (min(past, self.window - 1) for past in pasts)
        return [(slot - count, slot + 1, slot) for slot, count in zip(self._lengths, seen, strict=True)]

    def _entries(self, row: int) -> Tensor:
        """[slots in use, 2, H, D]."""
        assert self._buffer is not None
        return self._buffer[:, row, : self._lengths[row]].transpose(0, 1)

    def _pack(self, x: Tensor) -> Tensor:
        return pack(x, self.dtype)

    def _append(self, k: Tensor, v: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor, list[int]]:
        """Add the first counts[b] tokens of row b. Return all keys and values, and each row's first new slot."""
        starts = self._lengths or [0] * len(counts)
        self._lengths = stops = [start + count for start, count in zip(starts, counts, strict=True)]
        used = max(stops)
        keys, values = self._with_room(k, used).unbind()
        if min(starts) == max(starts) and min(counts) == k.shape[1]:
            keys[:, starts[0] : used], values[:, starts[0] : used] = k, v
        elif min(counts) == k.shape[1] == 1 and not k.is_cpu:  # a launch for each row would be most of a step's
            rows, slots = int32_like(k, list(enumerate(starts))).unbind(1)
            keys[rows, slots], values[rows, slots] = k[:, 0], v[:, 0]
        else:
            for row, (start, stop) in enumerate(zip(starts, stops, strict=True)):
                keys[row, start:stop], values[row, start:stop] = k[row, : stop - start], v[row, : stop - start]
        if self.window is not None and used >= 2 * self.window:
            self._keep_last(self.window, k)
        return keys[:, :used], values[:, :used], starts

    def _with_room(self, like: Tensor, needed: int) -> Tensor:
        old = self._buffer
        if old is not None and old.shape[2] >= needed:
            return old
        held = 0 if old is None else old.shape[2]
        # Growing by a share keeps the copying linear when no length was announced.
        slots = self._reserved if self._reserved >= needed else max(needed, held + held // 4)
        self._buffer = _allocate(like, slots)
        if old is not None:
            self._buffer[:, :, :held] = old
        return self._buffer

    def _keep_last(self, count: int, like: Tensor) -> None:
        assert self._buffer is not None
        old, self._buffer = self._buffer, _allocate(like, 2 * count)
        for row, length in enumerate(self._lengths):
            self._buffer[:, row, : min(length, count)] = old[:, row, max(length - count, 0) : length]
        self._lengths = [min(length, count) for length in self._lengths]


def _allocate(like: Tensor, slots: int) -> Tensor:
    batch, _, heads, width = like.shape
    return like.new_zeros(2, batch, heads, slots, width).transpose(2, 3)
