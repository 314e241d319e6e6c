"""The records of a fine-tuning or evaluation set: texts, conversations and ready token ids."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from longctx.data.conversations import Conversation, parse_conversation
from longctx.data.fields import (
    ANSWER_FIELDS,
    CONVERSATION_FIELDS,
    FIX_RECORD,
    PROMPT_FIELDS,
    RECORD_FIELDS,
    TEXT_FIELDS,
    Fields,
    as_list,
    excerpt,
    field_name,
    naming_place,
)
from longctx.data.readers import read_records, text_of
from longctx.data.source_files import Source
from longctx.errors import DataError
from longctx.kernels import IGNORE


class Text(NamedTuple):
    text: str


class Tokens(NamedTuple):
    input_ids: list[int]
    labels: list[int]  # each token again, or IGNORE


Record = Text | Conversation | Tokens


def records_of(source: Source, text_field: str | None = None) -> Iterator[tuple[str, Record]]:
    """Yield each record with its file and line. A text file is one record."""
    for path in source.files:
        if not source.holds_records(path, text_field):
            yield str(path), Text("".join(source.read_as_text(path)))
            continue
        for line, value in read_records(path, text_field):
            record, unused = _parse(value, text_field, f"{path}:{line}")
            source.report_unused(unused)
            yield f"{path}:{line}", record


def _parse(value: Any, text_field: str | None, place: str) -> tuple[Record, Iterable[str]]:
    """The record, and the fields that had no part in it."""
    if text_field is not None or not isinstance(value, dict):
        text, unused = text_of(value, (text_field,) if text_field else TEXT_FIELDS, place)
        return Text(text), unused
    with naming_place(place):
        fields, names = Fields(value), set(map(field_name, value))
        if fields.filled("input_ids"):
            return _tokens(fields), fields.unused
        if names.isdisjoint(RECORD_FIELDS):
            raise DataError(
                f"the record has no text, messages, conversations, prompt or input_ids; it has {list(value)[:8]}. "
                "Fix it, or name its text with data.text_field=NAME."
            )
        # An empty field is a missing one, since a CSV file cannot tell them apart.
        if not fields.filled(*TEXT_FIELDS):
            fields.take(*TEXT_FIELDS)
            # Beside an answer, a context is the whole prompt.
            if fields.filled(*CONVERSATION_FIELDS, *PROMPT_FIELDS) or (
                fields.filled("context") and fields.filled(*ANSWER_FIELDS)
            ):
                return parse_conversation(fields), fields.unused
            return Text(""), fields.unused.keys() - {*RECORD_FIELDS, *ANSWER_FIELDS}  # to be dropped and counted
    text, unused = text_of(value, TEXT_FIELDS, place)
    return Text(text), unused


def _tokens(given: Fields) -> Tokens:
    names = ("input_ids", "labels", "attention_mask")
    fields = {name: as_list(given.take(name)) for name in names if given.filled(name)}
    ids = fields["input_ids"]
    for name in names:
        column = fields.get(name, ids)
        if not isinstance(column, list) or not all(isinstance(item, int) for item in column):
            raise DataError(f"{name} is {excerpt(column)}, not a list of whole numbers. {FIX_RECORD}")
        if len(column) != len(ids):
            raise DataError(f"there are {len(ids):,} input_ids and {len(column):,} {name}. {FIX_RECORD}")
    columns = zip(ids, fields.get("labels", ids), fields.get("attention_mask", [1] * len(ids)), strict=True)
    real = [(token, label) for token, label, shown in columns if shown]
    if any(label not in (token, IGNORE) for token, label in real):
        raise DataError(
            f"labels must repeat input_ids, unshifted, with {IGNORE} for tokens without a loss. {FIX_RECORD}"
        )
    return Tokens([token for token, _ in real], [label for _, label in real])
