"""Sliding a window over a stream of tokens, so that every token but the first is scored exactly once."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Window(NamedTuple):
    document: int
    tokens: list[int]  # the inputs, and one more: input t predicts tokens[t + 1]
    scored: int  # how many of the last targets no earlier window scored


def slide(chunks: Iterable[list[int]], document: int, window: int, stride: int) -> Iterator[Window]:
    """Windows start at 0, stride, 2 * stride and so on, until one reaches the last token."""
    held: list[int] = []
    covered = 0  # targets in `held` that are scored already
    for chunk in chunks:
        held += chunk
        start = 0
        while len(held) - start > window:
            yield Window(document, held[start : start + window + 1], window - covered)
            start, covered = start + stride, window - stride
        del held[:start]
    if len(held) - 1 > covered:
        yield Window(document, held, len(held) - 1 - covered)
