"""A token cache with one entry a record, and its labels. No length limit is in it, so one cache serves them all."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cached_property
from itertools import islice, repeat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from longctx.data.chat_labels import ChatLabeller
from longctx.data.conversations import Conversation
from longctx.data.fields import naming_place
from longctx.data.records import Record, Text, Tokens, records_of
from longctx.data.source_files import Source
from longctx.data.token_cache import Encoded, TokenCache, content_of, filled, on_threads, token_dtype
from longctx.errors import DataError
from longctx.kernels import IGNORE
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import TextChunk, long_text_chunks

_ITEMS_IN_A_JOB = 32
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
        """Each record's `kind` and, unless it is a text, which may still be cut, its number of `targets`."""
        return np.memmap(self.folder / "entries.bin", _ENTRY, "r")


def cached_records(
    source: Source, tokenizer: Tokenizer, root: Path, text_field: str | None, parse_special: bool
) -> RecordCache:
    identity = ["records", content_of(source, text_field), tokenizer.fingerprint, text_field, parse_special]
    encoded = _Encoder(tokenizer, parse_special).encode(records_of(source, text_field))
    return RecordCache(filled(root, identity, source, tokenizer, encoded))


# A text comes in chunks, and then None, so that its tokens are never all in memory.
_Item = Conversation | Tokens | TextChunk | None


class _Encoder:
    def __init__(self, tokenizer: Tokenizer, parse_special: bool) -> None:
        self._tokenizer, self._parse_special = tokenizer, parse_special
        self._labeller = ChatLabeller(tokenizer.with_fixed_date())  # the date is no part of a cache's name

    def encode(self, records: Iterable[tuple[str, Record]]) -> Iterator[Encoded]:
        items = self._items(records)
        return on_threads(self._encode_job, iter(lambda: list(islice(items, _ITEMS_IN_A_JOB)), []))

    def _items(self, records: Iterable[tuple[str, Record]]) -> Iterator[tuple[str, _Item]]:
        for place, record in records:
            if isinstance(record, Text):
                with naming_place(place):
                    yield from zip(repeat(place), long_text_chunks(record.text, self._tokenizer, self._parse_special))
            yield place, None if isinstance(record, Text) else record

    def _encode_job(self, items: list[tuple[str, _Item]]) -> Encoded:
        tokens, scored, ends, entries = [], [], [], []
        for place, item in items:
            with naming_place(place):
                kind, ids, labels = self._encode_item(item)
            tokens.append(np.array(ids, token_dtype(self._tokenizer)))
            scored.append(np.full(len(ids), labels, np.bool_))
            if not isinstance(item, TextChunk):
                ends.append(sum(map(len, tokens)))
                entries.append((kind, scored[-1][1:].sum()))
        others = {"scored.bin": np.concatenate(scored), "entries.bin": np.array(entries, _ENTRY)}
        return Encoded(np.concatenate(tokens), ends, others)

    def _encode_item(self, item: _Item) -> tuple[Kind, list[int], list[bool] | bool]:
        tokenizer, parse_special = self._tokenizer, self._parse_special
        if isinstance(item, Conversation):
            return Kind.CONVERSATION, *self._labeller.encode(item.messages, item.tools, parse_special=parse_special)
        if isinstance(item, Tokens):
            if outside := [token for token in item.input_ids if not 0 <= token < tokenizer.vocab_size]:
                raise DataError(
                    f"input_ids holds {outside[0]}, outside the vocabulary of {tokenizer.vocab_size:,}. "
                    "Tokenize the data with this model's tokenizer."
                )
            return Kind.TOKENS, item.input_ids, [label != IGNORE for label in item.labels]
        if item is None or not item.text:
            return Kind.TEXT, [], True
        if item.context:
            return Kind.TEXT, item.encode(tokenizer, parse_special), True
        return Kind.TEXT, tokenizer.encode_prompt(item.text, parse_special=parse_special), True
