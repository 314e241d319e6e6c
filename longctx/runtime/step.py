"""One pass over the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from longctx.cache import SequenceCache
from longctx.layout import Layout, Phase


@dataclass(frozen=True)
class Step:
    """New tokens for any sequences, of any lengths. A step owns nothing, so each can have other members."""

    sequences: Sequence[SequenceCache]
    ids: Tensor  # [N]: the tokens of one sequence after another
    counts: list[int]  # of each sequence; at least one
    phase: Phase
    upcoming: Sequence[int] = ()  # as in `Layout`
    first_targets: Tensor | None = None  # [N] on the host, as in `Layout`

    def layout(self) -> Layout:
        pasts = [sequence.length for sequence in self.sequences]
        layout = Layout.of_sequences(pasts, self.counts, self.phase, self.ids.device)
        if not self.upcoming and self.first_targets is None:
            return layout
        first_targets = None if self.first_targets is None else self.as_rows(self.first_targets, layout)
        return replace(layout, upcoming=self.upcoming, first_targets=first_targets)

    def caches(self) -> list[Any]:
        """Return, for each layer, its caches of all the sequences."""
        return [each[0].batch(each) for each in zip(*(sequence.layers for sequence in self.sequences), strict=True)]

    def as_rows(self, x: Tensor, layout: Layout) -> Tensor:
        """Shape x [N] as the model takes the tokens."""
        return x.view(1 if layout.is_packed else len(self.counts), -1)
