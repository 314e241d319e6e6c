"""The KV cache of heads that see only sinks and a window. It has one size at every length."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longctx.kernels import Backend, Row, attention
from longctx.kernels.sink_attention import sink_attention
from longctx.kernels.transfer import to_device
from longctx.models.attention_spec import AttentionSpec
from longctx.models.cache.kv import KVView, StepSlots
from longctx.models.cache.layer import CacheSize, FixedSizeCache, NextSlots, RowSlots
from longctx.models.cache.storage import pack, packed_bytes
from longctx.models.config import CacheDtype
from longctx.models.layout import Layout


class RingCache(FixedSizeCache):
    """The token at position p has slot p if it is a sink, and otherwise takes the place of the one a window before."""

    key = "ring"  # [B, 2, H, sinks + window, D or an entry's bytes]

    def __init__(self, spec: AttentionSpec, dtype: CacheDtype, window: int, sinks: int) -> None:
        self.spec, self.dtype, self.window, self.sinks = spec, dtype, window, sinks

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, backend: Backend) -> Tensor:
        """Attend with q [B, T, H, D] to the past and to k and v, and then add those."""
        if layout.slots is not None:
            keys, values = self._held(k).transpose(2, 3).unbind(1)
            return KVView.after_writing(keys, values, k, v, layout.slots[self]).attend(q, backend)
        new, outputs = self._entries(k, v), []
        if q.shape[1] == min(layout.counts) == 1 and not torch.is_grad_enabled():
            return self._step(q, new, layout.pasts, backend)
        for row, (past, sizes) in enumerate(zip(layout.pasts, layout.documents, strict=True)):
            # Leaving out the tokens between the sinks and the window moves no key into a query's window, or out of it.
            held = self._held(new)[row][:, :, to_device(self._slots(self._kept(0, past)), q.device)]
            keys, values = torch.cat([held, new[row, :, :, : sum(sizes)]], 2)[:, None].transpose(2, 3)
            rows = [Row(sizes, 0, keys.shape[1])]
            outputs.append(sink_attention(q[row, None], keys, values, rows, self.window, self.sinks, backend))
        self._add(new, layout)
        return torch.cat(outputs)

    def update(self, k: Tensor, v: Tensor, layout: Layout) -> None:
        self._add(self._entries(k, v), layout)

    def next_step(self, layout: Layout) -> StepSlots | None:
        if (buffer := self._buffer) is None or not buffer.is_cpu:
            return None
        first, heads, head_bytes = buffer.data_ptr(), buffer.shape[2], buffer.stride(2) * buffer.itemsize
        slots = []
        for row, own in enumerate(self._row_slots(layout.pasts)):
            for head in range(2 * row * heads, (2 * row + 1) * heads):
                slots.append((first + head * head_bytes, first + (head + heads) * head_bytes, *own))
        return StepSlots(slots, buffer)

    def next_slots(self, pasts: Sequence[int], dtype: torch.dtype) -> NextSlots | None:
        return {self: self._row_slots(pasts)} if self._buffer is not None and self._buffer.dtype == dtype else None

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        entry = 2 * self.spec.n_kv_heads * packed_bytes(self.spec.head_dim, self.dtype, dtype)
        return CacheSize(in_windows=entry * (self.sinks + self.window))

    def _step(self, q: Tensor, new: Tensor, pasts: Sequence[int], backend: Backend) -> Tensor:
        """Once it holds the new token, the ring is just what that token sees, and it is read in place."""
        buffer = self._held(new)
        _, stops, taken = zip(*self._row_slots(pasts), strict=True)
        rows, slots = to_device(torch.tensor([range(len(pasts)), taken]), q.device)
        buffer[rows, :, :, slots] = new[:, :, :, 0]
        keys, values = buffer.transpose(2, 3).unbind(1)
        return attention(q, keys, values, [Row((1,), 0, stop) for stop in stops], backend=backend)

    def _row_slots(self, pasts: Sequence[int]) -> RowSlots:
        sinks, window = self.sinks, self.window
        return [(0, min(past + 1, sinks + window), min(past, sinks) + max(past - sinks, 0) % window) for past in pasts]

    def _entries(self, k: Tensor, v: Tensor) -> Tensor:
        return pack(torch.stack([k, v], 1).transpose(2, 3), self.dtype)

    def _held(self, like: Tensor) -> Tensor:
        if self._buffer is None:
            self._buffer = like.new_zeros(*like.shape[:3], self.sinks + self.window, like.shape[4])
        return self._buffer

    def _add(self, new: Tensor, layout: Layout) -> None:
        buffer = self._held(new)
        for row, (sizes, stop) in enumerate(zip(layout.documents, layout.reached, strict=True)):
            if sizes:
                kept = self._kept(stop - sizes[-1], stop)
                slots, columns = to_device(torch.stack([self._slots(kept), kept + sum(sizes) - stop]), new.device)
                buffer[row][:, :, slots] = new[row][:, :, columns]

    def _kept(self, start: int, stop: int) -> Tensor:
        """Those of these positions that are held once the last of them has been added, in order."""
        sinks = torch.arange(min(start, self.sinks), min(stop, self.sinks))
        return torch.cat([sinks, torch.arange(min(max(start, self.sinks, stop - self.window), stop), stop)])

    def _slots(self, positions: Tensor) -> Tensor:
        return positions.where(positions < self.sinks, self.sinks + (positions - self.sinks) % self.window)
