"""The records of JSON Lines or of a JSON array, one at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import ijson

from longctx.errors import DataError
from longctx.files import open_text, parse_json

MAX_RECORD_CHARS = 1 << 28
_READ_CHARS = 1 << 18
_NOT_SPACE = re.compile(r"\S")
_IJSON = ijson.get_backend("python")  # the compiled one turns half a surrogate pair into "?" in silence
_DEPTHS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def read_json_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with the line on which it starts."""
    with open_text(path) as file:
        number = 1
        while (first := file.read(1)).isspace() or first == "\ufeff":
            number += first == "\n"
        if first == "[":
            yield from _array_items(file, path, number)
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


class _Object(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            raise ijson.JSONError(f"the key {key!r} is given twice")
        super().__setitem__(key, value)


def _array_items(file: TextIO, path: Path, line: int) -> Iterator[tuple[int, Any]]:
    """Read on from an array's opening bracket. The parser gets a line at a time, so that each item has its line."""
    events, text = ijson.sendable_list(), "["
    parser, builder = _IJSON.basic_parse_coro(events, use_float=True), ijson.ObjectBuilder(_Object)
    depth, first_line, size = 0, line, 0
    try:
        while text:
            for piece in filter(None, text.encode().rpartition(b"},")):  # it frees its buffer only between tokens
                parser.send(piece)
            if (size := size + len(text)) > MAX_RECORD_CHARS + _READ_CHARS:
                raise _too_long(path, first_line if depth > 1 else line)
            for event, value in events:
                before, depth = depth, depth + _DEPTHS.get(event, 0)
                first_line = line if before == 1 else first_line
                if before and depth:
                    builder.event(event, value)
                    if depth == 1:
                        item, builder, size = builder.value, ijson.ObjectBuilder(_Object), 0
                        yield first_line, dict(item) if isinstance(item, dict) else item
            events.clear()
            line, text = line + text.endswith("\n"), file.readline(_READ_CHARS)
        parser.close()
    except (ijson.JSONError, json.JSONDecodeError) as error:
        raise DataError(f"{path}:{line}: not valid JSON ({error}). Fix or remove it.") from error
    finally:
        with suppress(ijson.JSONError, json.JSONDecodeError):  # left open, it prints a traceback when it is collected
            parser.close()


def _too_long(path: Path, line: int) -> DataError:
    return DataError(f"{path}:{line}: over {MAX_RECORD_CHARS:,} characters of JSON in one record. Split it.")
