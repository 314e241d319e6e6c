"""Loss by the amount of context before a token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class PositionBucket:
    """The mean loss of the tokens that had this much context, both ends included."""

    least_context: int
    most_context: int
    loss: float
    scored_tokens: int


class LossByPosition:
    """Sums the losses in buckets that double in length."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.starts = np.array([0, *(2**n for n in range(4, (window - 1).bit_length()))])
        self.sums = np.zeros((2, len(self.starts)))

    def add(self, losses: NDArray[np.float64], scored: int) -> None:
        """Add the last `scored` of a window's losses."""
        places = np.arange(len(losses) - scored, len(losses))
        bucket = np.searchsorted(self.starts, places, "right") - 1
        self.sums += [np.bincount(bucket, weights, len(self.starts)) for weights in (losses[places], None)]


def position_buckets(parts: Sequence[LossByPosition]) -> list[PositionBucket]:
    starts, (totals, counts) = parts[0].starts.tolist(), np.sum([part.sums for part in parts], 0).tolist()
    rows = zip(starts, [*starts[1:], parts[0].window], totals, counts, strict=True)
    return [PositionBucket(start + 1, stop, total / count, int(count)) for start, stop, total, count in rows if count]
