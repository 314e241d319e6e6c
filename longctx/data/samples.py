"""Cutting a stretch of the token cache into samples. Every token after a BOS is a target exactly once."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from longctx.config.arithmetic import ceil_div
from longctx.data.token_cache import TokenCache
from longctx.kernels import IGNORE

Ids = NDArray[np.int64]


class Sample(NamedTuple):
    input_ids: Ids
    targets: Ids
    document_ids: Ids


class SampleSource(Protocol):
    def __getitem__(self, index: int) -> Sample: ...


class SampleList(SampleSource, Protocol):
    def __len__(self) -> int: ...


class SourceTokens(Protocol):
    @property
    def n_tokens(self) -> int: ...

    def documents(self) -> Iterator[list[int]]: ...


@dataclass(frozen=True)
class Span:
    """tokens[start:stop] of a cache."""

    cache: TokenCache
    start: int
    stop: int

    @classmethod
    def whole(cls, cache: TokenCache) -> "Span":
        return cls(cache, 0, len(cache.tokens))

    def __len__(self) -> int:
        return self.stop - self.start

    n_tokens = property(__len__)

    def head(self, tokens: int) -> "Span":
        return Span(self.cache, self.start, min(self.start + tokens, self.stop))

    def hold_out(self, tokens: int) -> tuple["Span", "Span"]:
        """Split off at most `tokens` from the end: whole documents, unless they would be under half of that."""
        if not 1 < tokens < len(self) - 1:  # one of the two would have no target
            return self, self.head(0)
        cut = self.stop - tokens
        next_document = int(self.cache.offsets[np.searchsorted(self.cache.offsets, cut)])
        if 2 * (self.stop - next_document) >= tokens:
            cut = next_document
        return Span(self.cache, self.start, cut), Span(self.cache, cut, self.stop)

    def edges(self) -> Ids:
        """The span's two ends, and the starts of documents between them."""
        offsets = self.cache.offsets
        inner = offsets[np.searchsorted(offsets, self.start, "right") : np.searchsorted(offsets, self.stop)]
        return np.concatenate([[self.start], inner, [self.stop]])

    def documents(self) -> Iterator[list[int]]:
        return (self.cache.tokens[start:stop].tolist() for start, stop in pairwise(self.edges()))


class Samples:
    """Windows of up to `seq_len` inputs. Each begins on the last target of the one before it.

    Packed, they run across documents. Otherwise each document starts a window, and a long one takes several.
    """

    def __init__(self, span: Span, seq_len: int, *, packed: bool) -> None:
        self._cache, self._seq_len = span.cache, seq_len
        self._edges = np.array([span.start, span.stop]) if packed else span.edges()
        targets = np.maximum(np.diff(self._edges) - 1, 0)
        self._first_sample = np.concatenate([[0], np.cumsum(ceil_div(targets, seq_len))])

    def __len__(self) -> int:
        return int(self._first_sample[-1])

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < len(self):
            raise IndexError(index)
        stretch = np.searchsorted(self._first_sample, index, "right") - 1
        start = self._edges[stretch] + (index - self._first_sample[stretch]) * self._seq_len
        stop = min(start + self._seq_len + 1, self._edges[stretch + 1])
        tokens = np.array(self._cache.tokens[start:stop], np.int64)
        documents = np.searchsorted(self._cache.offsets, np.arange(start, stop), "right")
        # The BOS after an EOS is certain, and with documents kept apart nothing could predict it.
        return Sample(tokens[:-1], np.where(documents[1:] == documents[:-1], tokens[1:], IGNORE), documents[:-1])
