"""The state of a recurrent mixer."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from longctx.cache.layer import CacheSize, LayerCache, Parts
from longctx.layout import Layout

# From inputs [B, T, ...] and, last, a state [B, ...] or None, to the outputs and a new state.
Recurrence = Callable[..., tuple[Tensor, Tensor]]


class RecurrentState(LayerCache):
    """One sequence's state, of `entries` numbers in fp32. A step replaces the tensor, and never writes to it."""

    def __init__(self, entries: int) -> None:
        self.state: Tensor | None = None
        self._entries = entries

    def batch(self, caches: Sequence[Self]) -> "StateBatch":
        return StateBatch(caches)

    def snapshot(self) -> Parts:
        if self.state is not None and self.state.untyped_storage().nbytes() > self.state.nbytes:
            self.state = self.state.clone()  # a view would keep the states of its whole batch alive
        return {"state": [] if self.state is None else [self.state]}

    def load(self, parts: Parts, length: int) -> None:
        self.state = next(iter(parts.get("state", ())), None)

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        return CacheSize(in_states=4 * self._entries)

    @property
    def nbytes(self) -> int:
        return 0 if self.state is None else self.state.nbytes


class StateBatch:
    """One layer's recurrent states of the sequences in a step."""

    def __init__(self, caches: Sequence[RecurrentState]) -> None:
        self.caches = caches

    def scan(self, recurrence: Recurrence, layout: Layout, *inputs: Tensor) -> Tensor:
        """Run the recurrence from each sequence's state, which it advances, and return the outputs."""
        states = [cache.state for cache in self.caches if cache.state is not None]
        if layout.is_packed or 0 < len(states) < len(self.caches):
            parts = zip(*(x.flatten(0, 1)[None].split(layout.counts, 1) for x in inputs), strict=True)
            outputs = [_scan(recurrence, [cache], part) for cache, part in zip(self.caches, parts, strict=True)]
            return torch.cat(outputs, 1)[0].unflatten(0, inputs[0].shape[:2])
        return _scan(recurrence, self.caches, inputs)


def _scan(recurrence: Recurrence, caches: Sequence[RecurrentState], inputs: Sequence[Tensor]) -> Tensor:
    states = [cache.state for cache in caches if cache.state is not None]
    out, after = recurrence(*inputs, (torch.stack(states) if states[1:] else states[0][None]) if states else None)
    for cache, state in zip(caches, after, strict=True):
        cache.state = state
    return out
