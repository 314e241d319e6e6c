"""All that a model keeps of one sequence."""

import copy
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from longctx.cache.eviction import OpenBlock
from longctx.cache.layer import LayerCache, Parts
from longctx.errors import ConfigError
from longctx.kernels.pages import slots_between


class SequenceState(NamedTuple):
    """A sequence's cache as views, which stay as they are whatever happens to the cache."""

    length: int
    history: Parts  # with a slot for each of the `length` tokens
    snapshot: Parts  # taken at `length`

    def to(self, device: torch.device) -> "SequenceState":
        return SequenceState(self.length, moved(self.history, device), moved(self.snapshot, device))


class SequenceCache:
    """The cache of one document. A runner advances it. If its layers evict, it has a `block`."""

    def __init__(self, layers: Sequence[LayerCache], block: OpenBlock | None = None) -> None:
        self.layers, self.block, self.length = list(layers), block, 0

    def history(self) -> Parts:
        return _by_layer(layer.history() for layer in self.layers)

    def snapshot(self) -> Parts:
        """Return what `truncate` needs to come back to this length. It is empty if the history is all the state."""
        return _by_layer(layer.snapshot() for layer in self._with_block)

    def state(self) -> SequenceState:
        return SequenceState(self.length, self.history(), self.snapshot())

    def load(self, state: SequenceState) -> None:
        """Go on from `state`, whose pages it shares."""
        by_layer: list[dict[str, Sequence[torch.Tensor]]] = [{} for _ in self._with_block]
        for name, part in (*state.history.items(), *state.snapshot.items()):
            _, index, key = name.split(".", 2)
            by_layer[int(index)][key] = part
        for layer, parts in zip(self._with_block, by_layer, strict=True):
            layer.load(parts, state.length)
        self.length = state.length

    def fork(self) -> "SequenceCache":
        """Return a cache that shares this one's pages, and goes on by itself."""
        forked = SequenceCache([copy.copy(layer) for layer in self.layers], copy.copy(self.block))
        forked.load(self.state())
        for layer, original in zip(forked.layers, self.layers, strict=True):
            layer.inherit(original)
        return forked

    def truncate(self, length: int, snapshot: Parts | None = None) -> None:
        """Forget all but the first `length` tokens. `snapshot` is the one that was taken at that length."""
        if not 0 <= length <= self.length:
            raise ConfigError(
                f"A cache of {self.length:,} tokens cannot be cut to {length:,}. Give 0 up to its length."
            )
        if length == self.length:
            return
        if length and snapshot is None and self.snapshot():
            raise ConfigError(
                "This model evicts, or keeps a window or a recurrent state, which cannot be rewound. "
                f"Pass the snapshot that was taken at {length:,} tokens."
            )
        before = [copy.copy(layer) for layer in self.layers]
        self.load(SequenceState(length, cut(self.history(), 0, length), snapshot or {}))
        for layer, original in zip(self.layers, before, strict=True):
            layer.inherit(original)

    def take_back(self, count: int) -> None:
        """`truncate` by a few tokens of the last step, whose slots are then written again.

        It copies nothing. So the history must be all the state, and must not have been handed out since that step.
        """
        for layer in self.layers:
            layer.take_back(count)
        self.length -= count

    def reserve(self, length: int) -> None:
        """Expect to reach this `length`, so that the layers which keep every token allocate once."""
        for layer in self._with_block:
            layer.reserve(length)

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._with_block)

    @property
    def _with_block(self) -> list[LayerCache]:
        return [*self.layers, self.block] if self.block else self.layers


def cut(history: Parts, start: int, stop: int) -> Parts:
    """Return views of the slots [start, stop) of a history."""
    return {name: slots_between(slabs, start, stop) for name, slabs in history.items()}


def moved(parts: Parts, device: torch.device) -> Parts:
    return {name: [x.to(device) for x in part] for name, part in parts.items()}


def _by_layer(layers: Iterable[Parts]) -> Parts:
    return {f"layers.{n}.{name}": part for n, parts in enumerate(layers) for name, part in parts.items() if part}
