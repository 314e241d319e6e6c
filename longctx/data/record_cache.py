"""A token cache with one entry a record, and its labels. No length limit is in it, so one cache serves them all."""

from collections.abc import Iterable
from enum import IntEnum
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from longctx.data.chat_labels import ChatLabeller
from longctx.data.readers import naming_place
from longctx.data.records import Conversation, Record, Text, records_of
from longctx.data.sources import Source
from longctx.data.token_cache import TokenCache, content_of, filled, on_threads, token_dtype
from longctx.display.progress import progress_bar
from longctx.errors import DataError
from longctx.kernels import IGNORE
from longctx.tokenizers import Tokenizer

_RECORDS_IN_A_JOB = 16
_ENTRY = np.dtype([("kind", "u1"), ("targets", "<i8")])


class Kind(IntEnum):
    TEXT = 0
    CONVERSATION = 1
    TOKENS = 2


class RecordCache(TokenCache):
    """Record r is tokens[offsets[r] : offsets[r + 1]]. A text has no EOS yet, as it may still be cut."""

    @cached_property
    def scored(self) -> NDArray[np.bool_]:
        """Which tokens are targets."""
        return np.memmap(self.folder / "scored.bin", np.bool_, "r")

    @cached_property
    def entries(self) -> NDArray[np.void]:
        """Each record's `kind`, and its number of `targets`."""
        return np.memmap(self.folder / "entries.bin", _ENTRY, "r")


def cached_records(
    source: Source, tokenizer: Tokenizer, root: Path, *, text_field: str | None = None, parse_special: bool = False
) -> RecordCache:
    identity = ["records", content_of(source), tokenizer.fingerprint, text_field, parse_special]
    encoder = _Encoder(tokenizer, parse_special)
    return RecordCache(filled(root, identity, source, tokenizer, lambda into: _fill(into, source, encoder, text_field)))


_Encoded = tuple[Kind, NDArray[np.unsignedinteger], NDArray[np.bool_]]


class _Encoder:
    def __init__(self, tokenizer: Tokenizer, parse_special: bool) -> None:
        self._tokenizer, self._parse_special = tokenizer, parse_special
        self._labeller = ChatLabeller(tokenizer)

    def __call__(self, records: list[tuple[str, Record]]) -> list[_Encoded]:
        encoded = []
        for place, record in records:
            with naming_place(place):
                kind, ids, scored = self._encode(record)
            encoded.append((kind, np.array(ids, token_dtype(self._tokenizer)), np.array(scored, np.bool_)))
        return encoded

    def _encode(self, record: Record) -> tuple[Kind, list[int], list[bool]]:
        tokenizer = self._tokenizer
        if isinstance(record, Conversation):
            return Kind.CONVERSATION, *self._labeller.encode(record.messages, parse_special=self._parse_special)
        if isinstance(record, Text):
            ids = tokenizer.encode_prompt(record.text, parse_special=self._parse_special) if record.text else []
            return Kind.TEXT, ids, [True] * len(ids)
        if outside := [token for token in record.input_ids if not 0 <= token < tokenizer.vocab_size]:
            raise DataError(
                f"input_ids holds {outside[0]}, outside the vocabulary of {tokenizer.vocab_size:,}. "
                "Tokenize the data with this model's tokenizer."
            )
        return Kind.TOKENS, record.input_ids, [label != IGNORE for label in record.labels]


def _fill(folder: Path, source: Source, encoder: _Encoder, text_field: str | None) -> None:
    records = records_of(source, text_field)
    jobs: Iterable[list[tuple[str, Record]]] = iter(lambda: list(islice(records, _RECORDS_IN_A_JOB)), [])
    total = 0
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "offsets.bin").open("wb") as offsets,
        (folder / "scored.bin").open("wb") as labels,
        (folder / "entries.bin").open("wb") as entries,
        progress_bar("Tokenizing", unit="tokens") as advance,
    ):
        offsets.write(bytes(8))
        for kind, ids, scored in (record for job in on_threads(encoder, jobs) for record in job):
            total += len(ids)
            tokens.write(ids.tobytes())
            offsets.write(total.to_bytes(8, "little"))
            labels.write(scored.tobytes())
            entries.write(np.array((kind, scored[1:].sum()), _ENTRY).tobytes())
            advance(len(ids))
    if total == 0:
        raise DataError(f"There is no text in {source.name}. Give files that have some.")
