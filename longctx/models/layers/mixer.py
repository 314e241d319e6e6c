"""The base of a user's own mixer, which asks for one method and does the rest."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from itertools import pairwise

import torch
from torch import Tensor

from longctx.cache import CacheDtype, RecurrentState, StateBatch
from longctx.errors import ConfigError
from longctx.kernels.dtypes import accumulator_dtype
from longctx.layout import Layout
from longctx.models.layers.part import Part
from longctx.models.layers.rope import Rotations
from longctx.models.layers.slices import Slices


class Mixer(Part, ABC):
    """A causal mixer with a state of fixed size. `model.self_mixer` names a subclass, which is built with the config.

    Args:
        state: the name and the shape of each tensor that one sequence keeps. They start as zeros, in fp32.
    """

    def __init__(self, **state: tuple[int, ...]) -> None:
        super().__init__()
        self.state_shapes = state

    @abstractmethod
    def mix(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """Return the output [B, T, dim] for x [B, T, dim], and then each tensor [B, ...] of the state after it.

        Each row is a piece of one document. The result must not depend on where that is cut, and the given state must
        be left as it is, since other sequences may share it.
        """

    def forward(
        self, x: Tensor, layout: Layout, rotations: Rotations, cache: StateBatch | Slices | None = None
    ) -> Tensor:
        if cache is None:
            return self._mix_documents(x, layout.documents) if layout.has_documents else self._mix_from(x)[0]
        if not isinstance(cache, Slices):
            return cache.scan(self._mix_from, layout, x)
        # Nothing is known about the recurrence, so each rank runs it from the start of the sequence.
        if not layout.has_documents:
            return cache.own(self._mix_from(cache.whole(x))[0])
        documents = _documents_at(cache.whole(layout.positions.expand(x.shape[:2])))
        return cache.own(self._mix_documents(cache.whole(x), documents))

    def new_cache(self, dtype: CacheDtype) -> RecurrentState:
        return RecurrentState(**self.state_shapes)

    def _mix_documents(self, x: Tensor, documents: list[tuple[int, ...]]) -> Tensor:
        rows = []
        for row, sizes in zip(x.split(1), documents, strict=True):
            parts = row.split([*sizes, row.shape[1] - sum(sizes)], 1)  # the last is the padding
            rows.append(torch.cat([self._mix_from(part)[0] for part in parts if part.shape[1]], 1))
        return torch.cat(rows)

    def _mix_from(self, x: Tensor, *given: Tensor | None) -> tuple[Tensor, ...]:
        wide, shapes = accumulator_dtype(x), self.state_shapes.values()
        state = [each for each in given if each is not None] or [x.new_zeros(len(x), *n, dtype=wide) for n in shapes]
        # PyTorch's own layers refuse an input of another dtype than their weights'.
        narrow = next((each.dtype for each in (*self.parameters(), x) if each.itemsize == 2), None)
        with torch.autocast(x.device.type, narrow) if narrow else nullcontext():
            out, *after = self.mix(x, *state)
        if (found := [each.shape for each in (out, *after)]) != (wanted := [each.shape for each in (x, *state)]):
            raise ConfigError(
                f"{type(self).__name__}.mix returned the shapes {list(map(list, found))}. "
                f"Return the output and then the state, as a tuple of {list(map(list, wanted))}."
            )
        return out.to(x.dtype), *(each.to(wide).contiguous() for each in after)


def _documents_at(positions: Tensor) -> list[tuple[int, ...]]:
    starts = ([*(row == 0).nonzero().flatten().tolist(), len(row)] for row in positions.cpu())
    return [tuple(stop - start for start, stop in pairwise(edges)) for edges in starts]
