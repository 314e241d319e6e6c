"""The cache of the Python API: one sequence for each row of a batch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from longctx.cache.layer import Parts, below
from longctx.cache.sequence import SequenceCache, SequenceState
from longctx.errors import ConfigError, abridge
from longctx.kernels.pages import join_slots
from longctx.layout import Layout

# These say how to decode or where to stop, and any cache suits that.
_NOT_IN_A_CACHE = {"sparse", "bos_token_id", "eos_token_ids", "pad_token_id"}


class _Config(Protocol):
    @property
    def resolved_eviction(self) -> object: ...

    def stored(self) -> dict[str, Any]: ...


class Cache:
    """The first call decides the number of rows. A row keeps only its open document, as nothing sees an earlier one."""

    def __init__(self, empty: SequenceCache, capacity: int | None, config: _Config) -> None:
        if capacity is not None and capacity < 1:
            raise ConfigError(f"A cache's capacity is a number of tokens, at least 1, not {capacity}.")
        self.capacity, self._empty, self._config = capacity, empty, config
        self.sequences: list[SequenceCache] = []
        self.documents: list[int] = []  # each row's open document, if ids were given
        self._closed: list[int] = []  # each row's tokens before that document
        self._writes, self._interrupted, self._room = 0, False, 0

    @classmethod
    def around(cls, sequences: Sequence[SequenceCache], config: _Config) -> "Cache":
        """Return a cache whose rows are these `sequences` themselves, for a call that begins no document."""
        cache = cls(SequenceCache(()), None, config)
        cache.sequences, cache._closed = list(sequences), [0] * len(sequences)
        return cache

    @property
    def lengths(self) -> list[int]:
        """The real tokens that each row has read."""
        return [closed + each.length for closed, each in zip(self._closed, self.sequences, strict=True)]

    @property
    def nbytes(self) -> int:
        """The bytes allocated, which may be more than those in use, and may be shared with a fork."""
        return sum(sequence.nbytes for sequence in self.sequences)

    def fork(self) -> "Cache":
        """Return a cache that shares this one's pages, and goes on by itself. `copy.copy` does the same."""
        self._check_whole()
        forked = Cache(self._empty, self.capacity, self._config)
        forked.sequences = [sequence.fork() for sequence in self.sequences]
        forked.documents, forked._closed = list(self.documents), list(self._closed)
        return forked

    __copy__ = fork

    def reserve(self, room: int) -> None:
        """Have the next call allocate `room` for more tokens than it brings."""
        self._room = room

    def lengths_after(self, counts: Sequence[int]) -> list[int]:
        """Return the rows' lengths after counts[b] more tokens, and refuse `counts` that do not fit."""
        if self.sequences and len(counts) != len(self.sequences):
            raise ConfigError(
                f"The cache holds {len(self.sequences)} rows and the input {len(counts)}. Use a new cache."
            )
        lengths = [old + new for old, new in zip(self.lengths or [0] * len(counts), counts, strict=True)]
        if self.capacity is not None and max(lengths) > self.capacity:
            raise ConfigError(
                f"{max(lengths):,} tokens do not fit a cache of capacity {self.capacity:,}. "
                "Give new_cache a larger capacity, or none to let it grow."
            )
        return lengths

    @contextmanager
    def used_by(self, config: _Config) -> Iterator[None]:
        """Enclose a call of the model of this `config`. If that fails after `begin`, the cache is spoilt."""
        self._check_whole()
        if self._config is not config:
            ours, theirs = (each.stored() | {"eviction": each.resolved_eviction} for each in (self._config, config))
            if differing := {name for name in ours | theirs if ours.get(name) != theirs.get(name)} - _NOT_IN_A_CACHE:
                raise ConfigError(
                    f"This cache is another model's: the two differ in {abridge(differing)}. Use its own new_cache()."
                )
            self._config = config
        before = self._writes
        try:
            yield
        except BaseException:
            self._interrupted |= self._writes != before
            raise

    def begin(self, layout: Layout, document_ids: Tensor | None) -> list[list[SequenceCache]]:
        """Return the sequence of each document of each row in `layout`, for a runner to advance.

        Every check of the call must have passed. `document_ids` are on the host.
        """
        lengths, self._writes = self.lengths_after(layout.counts), self._writes + 1
        if not self.sequences:
            self.sequences, self._closed = [self._empty.fork() for _ in lengths], [0] * len(lengths)
        rows = []
        for row, (sizes, past) in enumerate(zip(layout.documents, layout.pasts, strict=True)):
            continued = [self.sequences[row]] if sizes and past == self.sequences[row].length else []
            rows.append(continued + [self._empty.fork() for _ in sizes[len(continued) :]])
            if len(sizes) > len(continued):
                self.sequences[row], self._closed[row] = rows[-1][-1], lengths[row] - sizes[-1]
            if self.capacity or self._room:
                self.sequences[row].reserve((self.capacity or lengths[row] + self._room) - self._closed[row])
        self._room = 0
        if document_ids is not None:
            names, before = layout.arrange(document_ids), self.documents or [0] * len(lengths)
            self.documents = [int(names[b, n - 1]) if n else before[b] for b, n in enumerate(layout.counts)]
        return rows

    def parts(self) -> Parts:
        """Return the whole state by name, as views."""
        self._check_whole()
        positions = [sequence.length for sequence in self.sequences]
        counters = {"lengths": self.lengths, "positions": positions, "documents": self.documents}
        parts: dict[str, Sequence[Tensor]] = {name: [torch.tensor(each).long()] for name, each in counters.items()}
        for row, sequence in enumerate(self.sequences):
            parts |= {
                f"rows.{row}.{name}": x for name, x in (*sequence.history().items(), *sequence.snapshot().items())
            }
        return parts

    def state_dict(self) -> dict[str, Tensor]:
        """Return copies of the tensors that hold the state, by name."""
        return {name: join_slots(part) if part[1:] else part[0].clone() for name, part in self.parts().items()}

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        """Fill an empty cache with copies, on `device`, of a `state` that `state_dict` gave."""
        lengths, positions = state["lengths"].tolist(), state["positions"].tolist()
        if lengths:
            self.lengths_after(lengths)
        self.documents, self.sequences = state["documents"].tolist(), [self._empty.fork() for _ in lengths]
        self._closed = [length - position for length, position in zip(lengths, positions, strict=True)]
        for row, (sequence, position) in enumerate(zip(self.sequences, positions, strict=True)):
            parts = {name: [x.to(device, copy=True).contiguous()] for name, x in below(state, f"rows.{row}.").items()}
            sequence.load(SequenceState(position, {}, parts))

    def _check_whole(self) -> None:
        if self._interrupted:
            raise ConfigError(
                "A call with this cache was interrupted, so it holds only a part of that call's tokens. "
                "Read the text again into a new cache."
            )
