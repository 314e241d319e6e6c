"""The records of JSON Lines or of a JSON array, one at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from longctx.errors import DataError
from longctx.files import open_text, parse_json

MAX_RECORD_CHARS = 1 << 28
_READ_CHARS = 1 << 18
_LONGEST_LITERAL = 32  # a decoder that fails this near the end of its input may only have run out of text
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def read_json_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with the line on which it starts."""
    with open_text(path) as file:
        number = 1
        while (first := file.read(1)).isspace() or first == "\ufeff":
            number += first == "\n"
        if first == "[":
            yield from _ArrayReader(file, path, number).items()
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
                yield number, value
            line, number = file.readline(MAX_RECORD_CHARS + 1), number + 1


class _ArrayReader:
    """Reads on from an array's opening bracket, and holds little more than one item."""

    def __init__(self, file: TextIO, path: Path, line: int) -> None:
        self._file, self._path, self._line = file, path, line
        self._text, self._position = "", 0

    def items(self) -> Iterator[tuple[int, Any]]:
        more = self._next_character() != "]"
        while more:
            line = self._line
            yield line, parse_json(self._take(self._end_of_value()), self._path, line, unique_keys=True)
            if more := self._next_character() == ",":
                self._take(self._position + 1)
                self._next_character()
        if self._next_character() != "]":
            raise self._invalid("Expecting ',' or ']'")
        self._take(self._position + 1)
        if self._next_character():
            raise self._invalid("Extra data")

    def _next_character(self) -> str:
        """Skip white space, and look at what follows. At the end of the file, that is nothing."""
        while (found := _NOT_SPACE.search(self._text, self._position)) is None:
            self._take(len(self._text))
            if not self._read_more():
                return ""
        self._take(found.start())
        return found[0]

    def _end_of_value(self) -> int:
        """Where the next value ends. For a faulty one, a place after the fault, which `parse_json` then names."""
        while True:
            try:
                end = _DECODER.raw_decode(self._text, self._position)[1]
                complete = end < len(self._text)
            except json.JSONDecodeError as error:
                end = len(self._text)
                complete = error.pos < end - _LONGEST_LITERAL and not error.msg.startswith("Unterminated string")
            except (RecursionError, ValueError):
                return len(self._text)
            if not complete and end - self._position > MAX_RECORD_CHARS:
                raise _too_long(self._path, self._line)
            if complete or not self._read_more():
                return end

    def _read_more(self) -> bool:
        """Double what is held, so that a long item is decoded only a few times."""
        held = len(self._text) - self._position
        if more := self._file.read(max(min(held, MAX_RECORD_CHARS + 1 - held), _READ_CHARS)):
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _take(self, end: int) -> str:
        taken, self._position = self._text[self._position : end], end
        self._line += taken.count("\n")
        return taken

    def _invalid(self, cause: str) -> DataError:
        return DataError(f"{self._path}:{self._line}: not valid JSON ({cause}). Fix or remove it.")


def _too_long(path: Path, line: int) -> DataError:
    return DataError(f"{path}:{line}: over {MAX_RECORD_CHARS:,} characters of JSON in one record. Split it.")
