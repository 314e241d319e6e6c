"""The state of a recurrent mixer."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from longctx.cache.layer import CacheSize, LayerCache, Parts
from longctx.layout import Layout

# From inputs [B, T, ...] and then each state [B, ...] or None, to the outputs and then each new state.
Recurrence = Callable[..., tuple[Tensor, ...]]


class RecurrentState(LayerCache):
    """One sequence's tensors of these names and shapes, in fp32. One that has been handed out is never written to."""

    def __init__(self, **shapes: tuple[int, ...]) -> None:
        self.shapes, self._is_shared = shapes, False
        self.tensors: Sequence[Tensor] = ()  # before the first token, there are none

    def batch(self, caches: Sequence[Self]) -> "StateBatch":
        return StateBatch(caches)

    def replace(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self._is_shared = tensors, True

    def writable(self) -> Sequence[Tensor]:
        """Return the tensors on a CPU, for a kernel to advance in place."""
        if not self.tensors:
            self.tensors = [torch.zeros(shape, dtype=torch.float32, device="cpu") for shape in self.shapes.values()]
        elif self._is_shared:
            self.tensors = [x.to(torch.float32, copy=True).contiguous() for x in self.tensors]
        self._is_shared = False
        return self.tensors

    def snapshot(self) -> Parts:
        # A view would keep the states of its whole batch alive.
        self.replace([x.clone() if x.untyped_storage().nbytes() > x.nbytes else x for x in self.tensors])
        return {name: [x] for name, x in zip(self.shapes, self.tensors, strict=False)}

    def load(self, parts: Parts, length: int) -> None:
        self.replace([x for name in self.shapes for x in parts.get(name, ())])

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        return CacheSize(in_states=4 * sum(map(math.prod, self.shapes.values())))

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors)


class StateBatch:
    """One layer's recurrent states of the sequences in a step."""

    def __init__(self, caches: Sequence[RecurrentState]) -> None:
        self.caches = caches

    def scan(self, recurrence: Recurrence, layout: Layout, *inputs: Tensor) -> Tensor:
        """Run the recurrence from each sequence's state, which it advances, and return the outputs."""
        if layout.is_packed or len({len(cache.tensors) for cache in self.caches}) > 1:
            parts = zip(*(x.flatten(0, 1)[None].split(layout.counts, 1) for x in inputs), strict=True)
            alone = (StateBatch([cache]) for cache in self.caches)
            outputs = [batch._scan(recurrence, part) for batch, part in zip(alone, parts, strict=True)]
            return torch.cat(outputs, 1)[0].unflatten(0, inputs[0].shape[:2])
        return self._scan(recurrence, inputs)

    def stacked(self) -> list[Tensor]:
        """Return each state of all the sequences, [B, ...]."""
        states = zip(*(cache.tensors for cache in self.caches), strict=True)
        return [torch.stack(each) if each[1:] else each[0][None] for each in states]

    def replace(self, stacked: Sequence[Tensor]) -> None:
        for row, cache in enumerate(self.caches):
            cache.replace([x[row] for x in stacked])

    def writable(self) -> list[Sequence[Tensor]]:
        return [cache.writable() for cache in self.caches]

    def _scan(self, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        before: Sequence[Tensor | None] = self.stacked()
        out, *states = recurrence(*inputs, *(before or [None] * len(self.caches[0].shapes)))
        self.replace(states)
        return out
