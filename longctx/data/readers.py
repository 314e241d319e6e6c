"""The documents of one file. A record that cannot be read is an error with its file and line."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longctx.errors import DataError
from longctx.files import open_text, parse_json
from longctx.system.extras import import_extra

log = logging.getLogger(__name__)

# A document comes in chunks of text, so that none has to fit in memory.
Document = Iterable[str]

CHUNK_CHARS = 1 << 18
MAX_RECORD_CHARS = 1 << 28
TEXT_FIELDS = ("text", "content", "raw_content_lines")
FIX_RECORD = "Fix or remove the record."
_SPACE = re.compile(r"\s*")


def read_records_text(path: Path, text_field: str | None = None) -> Iterator[Document]:
    """In JSON Lines, or a JSON array, each record is one document."""
    empty = 0
    for line, record in read_records(path):
        if text := text_of(record, (text_field,) if text_field else TEXT_FIELDS, f"{path}:{line}"):
            yield (text[start : start + CHUNK_CHARS] for start in range(0, len(text), CHUNK_CHARS))
        else:
            empty += 1
    if empty:
        log.warning("%s: left out %d records whose text is empty", path, empty)


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with the line on which it starts, or each row of an Arrow file with its number."""
    return _read_arrow(path) if path.suffix.lower() == ".arrow" else _read_json(path)


def _read_json(path: Path) -> Iterator[tuple[int, Any]]:
    with open_text(path) as file:
        first = True
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
            line = line.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks
            if line.isspace() or not line:
                continue
            whole_file = first and (line.lstrip().startswith("[") or line.strip() == "{")
            if whole_file:
                line += file.read(MAX_RECORD_CHARS + 1 - len(line))
            if len(line) > MAX_RECORD_CHARS:
                raise DataError(
                    f"{path}:{number}: over {MAX_RECORD_CHARS:,} characters of JSON. Use shorter JSON Lines."
                )
            value = parse_json(line.rstrip("\n"), path, number, unique_keys=True)
            yield from _items_of(value, line, number) if whole_file and isinstance(value, list) else [(number, value)]
            first = False


def _read_arrow(path: Path) -> Iterator[tuple[int, Any]]:
    """One file of a folder that the `datasets` library saved."""
    pyarrow = import_extra("pyarrow", "finetune", f"Reading {path}")
    try:
        with pyarrow.memory_map(str(path)) as file:
            yield from enumerate((row for batch in pyarrow.ipc.open_stream(file) for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is not an Arrow stream ({error}). Save the data set again.") from error


def _items_of(array: list[Any], text: str, line: int) -> Iterator[tuple[int, Any]]:
    decoder, counted, end = json.JSONDecoder(), 0, 0
    for item in array:  # decoded a second time, to learn where each one starts
        start = _skip_space(text, _skip_space(text, end) + 1)
        line, counted = line + text.count("\n", counted, start), start
        end = decoder.raw_decode(text, start)[1]
        yield line, item


def _skip_space(text: str, position: int) -> int:
    found = _SPACE.match(text, position)
    assert found is not None
    return found.end()


def text_of(record: Any, fields: tuple[str, ...], place: str) -> str:
    if not isinstance(record, dict):
        raise DataError(f'{place}: the record is a {type(record).__name__}, not an object. Write {{"text": "..."}}.')
    name = _find_field(record, fields, place)
    text = record[name]
    if isinstance(text, list) and all(isinstance(line, str) for line in text):
        text = "\n".join(text)
    with naming_place(place):
        return checked_text(text, repr(name))


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"{what} is {excerpt(value)}, not text. {FIX_RECORD}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise DataError(f"{what} holds half of a surrogate pair. {FIX_RECORD}") from None
    return value


def excerpt(value: Any) -> str:
    return json.dumps(value, default=repr)[:60]  # an Arrow file holds more types than JSON does


@contextmanager
def naming_place(place: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}") from None


def _find_field(record: dict[str, Any], fields: tuple[str, ...], place: str) -> str:
    for field in fields:
        if field in record:
            return field
        spellings = [name for name in record if name.strip().lower() == field.strip().lower()]
        if len(spellings) > 1:
            raise DataError(f"{place}: both {' and '.join(spellings)} could be the text. Name one in data.text_field.")
        if spellings:
            return spellings[0]
    if record.keys() & {"messages", "conversations", "input_ids"}:
        raise DataError(
            f"{place}: the record is a conversation or ready ids, not text. Train on it with task=finetune, task=lora "
            "or data.samples=records, and score it with `longctx eval generation --method perplexity`."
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
