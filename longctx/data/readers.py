"""The documents of one file, which is read as its name says. A fault is an error with its file and line."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from longctx.data.arrow_records import read_arrow, read_parquet
from longctx.data.csv_records import read_csv
from longctx.data.csv_rows import read_header
from longctx.data.fields import (
    CONVERSATION_FIELDS,
    PROMPT_FIELDS,
    TEXT_FIELDS,
    checked_text,
    field_name,
    is_null,
    naming_place,
    record_fields,
)
from longctx.data.json_records import read_json_records
from longctx.errors import DataError
from longctx.files import open_text
from longctx.files.text import uncompressed_name

log = logging.getLogger(__name__)

# A document comes in chunks of text, so that none has to fit in memory.
Document = Iterable[str]

CHUNK_CHARS = 1 << 18
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
RECORD_READERS: dict[str, Callable[[Path, str | None], Iterator[tuple[int, Any]]]] = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".jsonlines"), read_json_records),
    **dict.fromkeys((".arrow", ".feather"), read_arrow),
    ".parquet": read_parquet,
    **{suffix: partial(read_csv, delimiter=delimiter) for suffix, delimiter in _DELIMITERS.items()},
}


def format_of(path: Path) -> str:
    """The suffix in lower case, before any of compression."""
    return Path(uncompressed_name(path)).suffix.lower()


def is_unknown_table(path: Path, text_field: str | None) -> bool:
    """Whether the file is CSV or TSV with no column of which a record could be made."""
    if (delimiter := _DELIMITERS.get(format_of(path))) is None:
        return False
    return record_fields(text_field).isdisjoint(map(field_name, read_header(path, delimiter, text_field).names))


def read_records(path: Path, text_field: str | None = None) -> Iterator[tuple[int, Any]]:
    """Yield each record with the line on which it starts, or with its number in a binary table."""
    return RECORD_READERS.get(format_of(path), read_json_records)(path, text_field)


def read_records_text(
    path: Path, text_field: str | None, report_unused: Callable[[Iterable[str]], None]
) -> Iterator[Document]:
    """Each record is one document."""
    empty = 0
    for line, record in read_records(path, text_field):
        text, unused = text_of(record, (text_field,) if text_field else TEXT_FIELDS, f"{path}:{line}")
        report_unused(unused)
        if text:
            yield (text[start : start + CHUNK_CHARS] for start in range(0, len(text), CHUNK_CHARS))
        else:
            empty += 1
    if empty:
        log.warning("%s: left out %d records whose text is empty", path, empty)


def text_of(record: Any, fields: tuple[str, ...], place: str) -> tuple[str, list[str]]:
    """The record's text, and the names of its other fields."""
    if not isinstance(record, dict):
        raise DataError(f'{place}: the record is a {type(record).__name__}, not an object. Write {{"text": "..."}}.')
    name = _find_field(record, fields, place)
    text = "" if is_null(record[name]) else record[name]
    if isinstance(text, list) and all(isinstance(line, str) for line in text):
        text = "\n".join(text)
    with naming_place(place):
        return checked_text(text, repr(name)), [key for key in record if key != name and not is_null(record[key])]


def _find_field(record: dict[str, Any], fields: tuple[str, ...], place: str) -> str:
    """Return the first of `fields` that is not empty, since a table has all columns in every row."""
    present = [name for field in fields for name in record if field_name(name) == field_name(field)]
    if filled := [name for name in present if not is_null(record[name]) and record[name] != ""]:
        spellings = [name for name in filled if field_name(name) == field_name(filled[0])]
        if len(spellings) > 1 and not (spellings := [name for name in spellings if name in fields]):
            raise DataError(f"{place}: both {' and '.join(filled[:2])} could be the text. Name one in data.text_field.")
        return spellings[0]
    if present:
        return present[0]
    if set(map(field_name, record)) & {*CONVERSATION_FIELDS, *PROMPT_FIELDS, "input_ids"}:
        raise DataError(
            f"{place}: the record is a conversation or ready ids, not text. Train on it with task=finetune, task=lora "
            "or data.samples=records, and score it with `longctx eval generation --method perplexity`. "
            f"To read one of {list(record)[:8]} as text, name it with data.text_field=NAME."
        )
    raise DataError(
        f"{place}: the record has no {' or '.join(fields)} field; it has {list(record)[:8]}. "
        "Fix it, or name the field with data.text_field=NAME."
    )


def read_plain_text(path: Path) -> Iterator[str]:
    """A text file is one document."""
    with open_text(path) as file:
        line, empty = 1, True
        while chunk := file.read(CHUNK_CHARS):
            if "\0" in chunk:
                line += chunk.count("\n", 0, chunk.index("\0"))
                raise DataError(f"{path}:{line}: a NUL character, so this is not text. Leave it out with a glob.")
            line, empty = line + chunk.count("\n"), False
            yield chunk
        if empty:
            log.warning("%s: left out, as it is empty", path)
