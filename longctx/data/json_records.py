"""The records of JSON Lines or of a JSON array, one at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from longctx.data.fields import field_name, record_fields
from longctx.errors import DataError
from longctx.files import open_text, parse_json
from longctx.files.json_files import STRICT_DECODER, json_error

MAX_RECORD_CHARS = 1 << 28
_READ_CHARS = 1 << 18
_LONGEST_TOKEN = len(r"\ud83e\udd88")  # but for strings and numbers
_NOT_SPACE = re.compile(r"\S")


def read_json_records(path: Path, text_field: str | None = None) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with the line on which it starts."""
    with open_text(path) as file:
        number = 1
        while (first := file.read(1)).isspace() or first == "\ufeff":
            number += first == "\n"
        if first == "[":
            yield from _Array(file, path, number)
            return
        line = first + file.readline(MAX_RECORD_CHARS)
        if line.strip() == "{":  # one object over many lines
            line += file.read(MAX_RECORD_CHARS + 1 - len(line))
        while line:
            if len(line) > MAX_RECORD_CHARS:
                raise _too_long(path, number)
            line = line.removeprefix("\ufeff").rstrip("\n")  # files joined with `cat` keep their byte-order marks
            if _NOT_SPACE.search(line):
                value, line = parse_json(line, path, number, unique_keys=True), ""  # so that it is held only once
                for record in _rows_of_frame(value, text_field) or [value]:
                    yield number, record
            line, number = file.readline(MAX_RECORD_CHARS + 1), number + 1


def _rows_of_frame(value: Any, text_field: str | None) -> list[Any]:
    """The rows, if pandas has written a whole table as this one object, in any `orient`."""
    match value:
        case {"schema": {"fields": list()}, "data": list(rows)} if len(value) == 2:
            return rows
        case {"columns": list(names), "data": list(rows)} if value.keys() <= {"columns", "index", "data"}:
            if all(isinstance(row, list) and len(row) == len(names) for row in rows):
                return [dict(zip(map(str, names), row, strict=True)) for row in rows]
        case dict() if value and all(isinstance(each, dict) for each in value.values()):
            fields, labels = record_fields(text_field), next(iter(value.values())).keys()
            if fields.isdisjoint(map(field_name, value)):
                return [] if fields.isdisjoint(map(field_name, labels)) else list(value.values())
            if all(column.keys() == labels for column in value.values()) and all(map(str.isdigit, labels)):
                return [{name: column[label] for name, column in value.items()} for label in labels]
    return []


class _Array:
    """The items after an opening bracket. They go through the decoder of JSON Lines, which also takes pandas' NaN."""

    def __init__(self, file: TextIO, path: Path, line: int) -> None:
        self._file, self._path, self._line = file, path, line
        self._text, self._start = "", 0

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        mark = self._take() if self._peek() == "]" else ","
        while mark == ",":
            self._peek()
            yield self._line, self._item()
            mark = self._take()
        if mark != "]" or self._peek():
            cause = "Additional data" if mark == "]" else "Expecting ',' or ']'"
            raise DataError(f"{self._path}:{self._line}: not valid JSON ({cause}). Fix or remove it.")

    def _item(self) -> Any:
        while True:  # whatever happens near the end of what has been read may be due to that end
            try:
                item, end = STRICT_DECODER.raw_decode(self._text, self._start)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._text)
                if not (cut and self._read_more()):
                    raise json_error(error, self._path, self._line - self._text.count("\n", 0, self._start)) from error
            except (ValueError, RecursionError) as error:
                raise json_error(error, self._path, self._line) from None
            else:
                if end + _LONGEST_TOKEN <= len(self._text) or not self._read_more():
                    self._move_to(end)
                    return item

    def _peek(self) -> str:
        """Skip white space, and give the next character, if there is one."""
        while not (found := _NOT_SPACE.search(self._text, self._start)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def _take(self) -> str:
        mark = self._peek()
        self._start += len(mark)
        return mark

    def _move_to(self, position: int) -> None:
        self._line, self._start = self._line + self._text.count("\n", self._start, position), position

    def _read_more(self) -> bool:
        """Double the text of the current item, so that a long one is decoded only a few times."""
        if (held := len(self._text) - self._start) > MAX_RECORD_CHARS + _LONGEST_TOKEN:
            raise _too_long(self._path, self._line)
        if more := self._file.read(max(_READ_CHARS, min(held, MAX_RECORD_CHARS - held))):
            self._text, self._start = self._text[self._start :] + more, 0
        return bool(more)


def _too_long(path: Path, line: int) -> DataError:
    return DataError(f"{path}:{line}: over {MAX_RECORD_CHARS:,} characters of JSON in one record. Split it.")
