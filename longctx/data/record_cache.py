"""A token cache with one entry a record, and its labels. No length limit is in it, so one cache serves them all."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from longctx.data.chat_labels import ChatLabeller
from longctx.data.conversations import Conversation
from longctx.data.fields import naming_place
from longctx.data.readers import CHUNK_CHARS
from longctx.data.records import Record, Text, records_of
from longctx.data.sources import Source
from longctx.data.token_cache import TokenCache, content_of, filled, on_threads, token_dtype
from longctx.display.progress import progress_bar
from longctx.errors import DataError
from longctx.kernels import IGNORE
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import encode_in_chunks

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
    identity = ["records", content_of(source, text_field), tokenizer.fingerprint, text_field, parse_special]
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
                encoded.append(self._encode(record))
        return encoded

    def _encode(self, record: Record) -> _Encoded:
        tokenizer, dtype, parse_special = self._tokenizer, token_dtype(self._tokenizer), self._parse_special
        if isinstance(record, Conversation):
            ids, scored = self._labeller.encode(record.messages, record.tools, parse_special=parse_special)
            return Kind.CONVERSATION, np.array(ids, dtype), np.array(scored, np.bool_)
        if isinstance(record, Text):
            chunks = encode_in_chunks(tokenizer, record.text, parse_special=parse_special, as_prompt=bool(record.text))
            tokens = np.fromiter(chain.from_iterable(chunks), dtype)
            return Kind.TEXT, tokens, np.ones(len(tokens), np.bool_)
        if outside := [token for token in record.input_ids if not 0 <= token < tokenizer.vocab_size]:
            raise DataError(
                f"input_ids holds {outside[0]}, outside the vocabulary of {tokenizer.vocab_size:,}. "
                "Tokenize the data with this model's tokenizer."
            )
        return Kind.TOKENS, np.array(record.input_ids, dtype), np.array(record.labels) != IGNORE


def _jobs(records: Iterable[tuple[str, Record]]) -> Iterator[list[tuple[str, Record]]]:
    job = []
    for place, record in records:
        job.append((place, record))
        if len(job) == _RECORDS_IN_A_JOB or (isinstance(record, Text) and len(record.text) > CHUNK_CHARS):
            yield job
            job = []
    yield job


def _fill(folder: Path, source: Source, encoder: _Encoder, text_field: str | None) -> None:
    jobs, total = _jobs(records_of(source, text_field)), 0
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
            tokens.write(ids.data)
            offsets.write(total.to_bytes(8, "little"))
            labels.write(scored.data)
            entries.write(np.array((kind, scored[1:].sum()), _ENTRY).tobytes())
            advance(len(ids))
    if total == 0:
        raise DataError(f"There is no text in {source.name}. Give files that have some.")
