"""Samples of one record each, within length limits."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from longctx.data.record_cache import Kind, RecordCache
from longctx.data.samples import Ids, Sample
from longctx.errors import DataError
from longctx.kernels import IGNORE
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)


class Limits(NamedTuple):
    """Limits on a sample's tokens, with the names of their settings for messages."""

    least: int
    most: int
    least_name: str
    most_name: str


@dataclass(frozen=True)
class Counts:
    """What the limits did to a source. Every record is kept, or dropped for one of three reasons."""

    records: int
    kept: int
    too_short: int
    too_long: int
    no_targets: int = 0
    cut: int = 0
    tokens_cut: int = 0
    kept_too_long: int = 0

    def report(self, name: str, limits: Limits, *, may_be_empty: bool = False) -> None:
        least, most = f"{limits.least_name}={limits.least}", f"{limits.most_name}={limits.most}"
        events = {
            f"dropped {self.too_short:,} shorter than {least}": self.too_short,
            f"dropped {self.too_long:,} longer than {most}": self.too_long,
            f"dropped {self.no_targets:,} with nothing to predict": self.no_targets,
            f"cut {self.tokens_cut:,} tokens from {self.cut:,} texts longer than {most}": self.cut,
            f"kept {self.kept_too_long:,} input_ids whole that are longer than {most}": self.kept_too_long,
        }
        happened = "".join(f"; {event}" for event, count in events.items() if count)
        message = f"{name}: kept {self.kept:,} of {self.records:,} records{happened}"
        if not self.kept and not may_be_empty:
            raise DataError(f"{message}. Widen those limits, or give other data.")
        log.log(logging.WARNING if happened else logging.INFO, "%s", message)


@dataclass(frozen=True, eq=False)
class RecordSamples:
    cache: RecordCache
    numbers: Ids  # of the records, in their source
    lengths: Ids  # in tokens, which is one more than the inputs; to know them, no token is read
    eos_id: int

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def n_tokens(self) -> int:
        return int(self.lengths.sum())

    def __getitem__(self, index: int) -> Sample:
        start, stop = self.cache.offsets[self.numbers[index] :][:2]
        stop = min(stop, start + self.lengths[index])
        tokens, scored = np.full(self.lengths[index], self.eos_id), np.ones(self.lengths[index], np.bool_)
        tokens[: stop - start], scored[: stop - start] = self.cache.tokens[start:stop], self.cache.scored[start:stop]
        return Sample(tokens[:-1], np.where(scored[1:], tokens[1:], IGNORE), np.zeros_like(tokens[1:]))

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def documents(self) -> Iterator[list[int]]:
        offsets = self.cache.offsets
        for number, length in zip(self.numbers, self.lengths, strict=True):
            yield self.cache.tokens[offsets[number] : offsets[number + 1]][:length].tolist()

    def only(self, places: Ids | slice) -> Self:
        return replace(self, numbers=self.numbers[places], lengths=self.lengths[places])

    def drawn(self, count: int, seed: int) -> Self:
        """Draw `count` samples at random, or all if there are fewer."""
        content = int.from_bytes(hashlib.sha256(self.cache.folder.name.encode()).digest()[:8])
        order = np.random.PCG64([seed, content]).random_raw(len(self)).argsort(kind="stable")
        return self.only(np.sort(order[:count]))


def within_limits(
    cache: RecordCache, records: range, limits: Limits, tokenizer: Tokenizer
) -> tuple[RecordSamples, Counts]:
    """A long text is cut, and any other ends in EOS. A long conversation is dropped. Ready ids know no limits."""
    if (eos_id := tokenizer.eos_id) is None:
        raise DataError("The tokenizer has no end-of-text token to end a record with. Use one that has.")
    numbers = np.arange(records.start, records.stop)
    ends, entries = cache.offsets[numbers + 1], cache.entries[numbers]
    sizes, text, ready = ends - cache.offsets[numbers], entries["kind"] == Kind.TEXT, entries["kind"] == Kind.TOKENS
    gets_eos = text & (sizes > 0) & (cache.tokens[ends - 1] != eos_id)
    lengths = np.where(text, np.minimum(sizes + gets_eos, limits.most), sizes)

    long = sizes > limits.most
    too_short = ~ready & (sizes < limits.least)
    too_long = ~ready & ~text & ~too_short & long
    no_targets = ~too_short & ~too_long & np.where(text, lengths < 2, entries["targets"] == 0)
    kept = ~(too_short | too_long | no_targets)
    cut = kept & text & long
    sums = (kept, too_short, too_long, no_targets, cut, (sizes - lengths)[cut], kept & ready & long)
    counts = Counts(len(numbers), *(int(each.sum()) for each in sums))
    return RecordSamples(cache, numbers[kept], lengths[kept], eos_id), counts


class Concatenation:
    """Several sources as one, of which an epoch gives every sample once."""

    def __init__(self, parts: Sequence[RecordSamples]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self.lengths = np.concatenate([part.lengths for part in parts])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Sample:
        part = int(np.searchsorted(self._starts, index, "right")) - 1
        return self._parts[part][index - int(self._starts[part])]
