"""The rows of CSV and TSV files, as the records that JSON Lines would hold. A cell is text, unless it cannot be."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from longctx.data.csv_rows import read_header, read_rows, tsv_is_quoted
from longctx.data.fields import (
    ANSWER_FIELDS,
    CONVERSATION_FIELDS,
    TEXT_FIELDS,
    are_messages,
    as_list,
    field_name,
    warn_once,
)
from longctx.data.printed_values import parse_printed

_WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d*)\.0")
_NOT_JSON = "?"
_MAY_VARY_IN_TYPE = {*TEXT_FIELDS, *ANSWER_FIELDS, "prompt", "question"}


def read_csv(path: Path, text_field: str | None, delimiter: str) -> Iterator[tuple[int, Any]]:
    """Yield each row below the header with the line on which it starts."""
    header = read_header(path, delimiter, text_field)
    quoted = not delimiter == header.delimiter == "\t" or tsv_is_quoted(path, header)
    rows, warn = partial(read_rows, path, header, text_field, quoted=quoted), partial(warn_once, str(path.absolute()))
    wanted = {field_name(text_field)} if text_field else _MAY_VARY_IN_TYPE

    @cache
    def reader_of(name: str) -> Callable[[str], Any]:
        column = (row[name] for _, row in rows() if row and name in row)
        if field_name(name) in CONVERSATION_FIELDS and not text_field:
            return _with_decoded_contents if _encoding_of(chain.from_iterable(map(_contents, column)), name) else str
        if field_name(name) not in wanted:
            return str
        if how := _encoding_of(column, field_name(name)):
            warn(f"{path}: the column {name!r} is read as {how}. To keep its text as it is, save it as Parquet.")
            return lambda cell: json.loads(cell) if cell else None
        return partial(_value_of, name=field_name(name), warn=lambda message: warn(f"{path}: {message}"))

    for line, row in rows():
        if row is None:
            warn(f"{path}:{line} is read as a header, as of a file that was joined to this one.")
        else:
            yield line, {name: reader_of(name)(cell) for name, cell in row.items()}


def _encoding_of(column: Iterable[str], name: str) -> str | None:
    """Describe how pandas or `datasets` encoded a column, or return None as soon as a cell is plain text."""
    kinds: set[str] = set()
    for cell in column:
        try:
            kinds.add("whole" if _WHOLE_FLOAT.fullmatch(cell) else type(json.loads(cell)).__name__ if cell else "blank")
        except (ValueError, RecursionError):
            return None
    if kinds == {"whole", "blank"} and name in ANSWER_FIELDS:
        return "whole numbers, which pandas writes as 4.0 beside a blank"
    if "str" in kinds and kinds - {"str", "blank"}:
        return "JSON, which `datasets` writes for values of several types"
    return None


def _contents(cell: str) -> list[str]:
    turns = as_list(cell) if cell else []
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return [_NOT_JSON]
    return [text if isinstance(text := turn.get("content") or "", str) else _NOT_JSON for turn in turns]


def _with_decoded_contents(cell: str) -> Any:
    """`datasets` stores the content of every message as JSON if some messages have it in parts."""
    return [turn | {"content": json.loads(turn.get("content") or "null")} for turn in as_list(cell or [])] or None


def _value_of(cell: str, name: str, warn: Callable[[str], None]) -> Any:
    """Return the cell as a list or a struct where its column can hold one. A reply that spells a list stays text."""
    value = parse_printed(cell)
    if name in ("prompt", "completion") and are_messages(value):
        return value
    if name == "answer" and isinstance(value, dict) and value.keys() == {"text", "answer_start"}:
        return value
    if name in ("answers", "prompt", "question") or not isinstance(value, list):
        return cell
    if not all(isinstance(item, str) for item in value):
        return cell
    if name == "answer" or name not in ANSWER_FIELDS:
        if name != "raw_content_lines":
            warn(f"a list of strings under {name!r} is read as a list. To keep it as text, save the file as Parquet.")
        return value
    warn(f"a list of strings under {name!r} is read as text. If it lists several answers, name the column answers.")
    return cell
