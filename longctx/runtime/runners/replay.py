"""Decoding steps on a CPU that call no module, much as a CUDA graph replays them on a GPU.

After a step, the weights have pushed Python out of the CPU's caches, and each call of PyTorch takes tens of
microseconds. Those around the fused kernel would be a third of a small model's step.
"""

from collections.abc import Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from longctx.cache import SequenceCache
from longctx.cache.pages import Pages
from longctx.layout import Layout, Phase
from longctx.runtime.interface import CausalModel

_MOST_STEPS = 256  # whose rotations are computed at once


class Replay:
    """Repeats a step of one token a sequence, while its pages have room. It keeps no cache alive.

    Args:
        ends, program, arguments: the kernel's forms of the model, and of the step that `sequences` have just taken.
    """

    def __init__(
        self, model: CausalModel, ends: Any, program: Any, arguments: Any, sequences: Sequence[SequenceCache]
    ) -> None:
        self._model, self._ends, self._program, self._arguments = model, ends, program, arguments
        self._rotations: Any = None
        pages, self._taken = _pages_of(sequences), 0
        self._places, self._steps = self._places_of(pages), min(_MOST_STEPS, *(each.room for each in pages))

    def run(self, sequences: Sequence[SequenceCache], ids: Tensor) -> Tensor | None:
        """Return the head's input [B, D], or None if the sequences are not as the last step left them."""
        if self._taken == self._steps or self._places_of(pages := _pages_of(sequences)) != self._places:
            return None
        lengths = [sequence.length for sequence in sequences]
        self._model.check_positions(max(lengths) + 1)
        if self._rotations is None:
            layout = Layout.of_sequences(lengths, [self._steps] * len(lengths), Phase.DECODE, ids.device)
            rotations = self._model.rotations(layout, torch.empty(0))  # type: ignore[attr-defined]
            self._rotations = self._program.rotations_by_step(rotations)
        hidden = self._program.run_next(self._ends, ids.tolist(), self._rotations, self._taken, self._arguments)
        self._taken += 1
        for each in pages:
            each.length += 1
        for sequence in sequences:
            sequence.length += 1
        return hidden

    def _places_of(self, pages: Sequence[Pages]) -> list[tuple[object, int]]:
        return [(ref(each.table), each.length - self._taken) for each in pages]


def _pages_of(sequences: Sequence[Any]) -> list[Pages]:
    return [pages for sequence in sequences for layer in sequence.layers for pages in layer.pages]
