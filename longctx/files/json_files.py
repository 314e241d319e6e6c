"""Reading and writing JSON, and logs that grow a line at a time."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from longctx.errors import DataError
from longctx.files.text import read_settings_text
from longctx.files.writing import naming_full_disk, write_text

log = logging.getLogger(__name__)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return value


_DECODER, STRICT_DECODER = json.JSONDecoder(), json.JSONDecoder(object_pairs_hook=_without_repeats)


def parse_json(text: str, path: Path, line: int = 1, *, unique_keys: bool = False) -> Any:
    """Parse `text`, which starts on that `line` of the file."""
    try:
        return (STRICT_DECODER if unique_keys else _DECODER).decode(text)
    except (ValueError, RecursionError) as error:
        raise json_error(error, path, line) from None


def json_error(error: ValueError | RecursionError, path: Path, line: int) -> DataError:
    """What to tell the user of a decoder's error in a text that starts on that `line`."""
    if isinstance(error, RecursionError):
        return DataError(f"{path}:{line}: the JSON is nested too deeply. Flatten it.")
    line, cause = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
    return DataError(f"{path}:{line}: not valid JSON ({cause}). Fix or remove it.")


def read_json(path: Path) -> Any:
    return parse_json(read_settings_text(path), path)


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise DataError(f"{path} should hold a JSON object, not a {type(value).__name__}. Fix or replace the file.")
    return value


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(map(_line, records)))


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    with naming_full_disk(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(_line(record))


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Read what `append_line` wrote, less an unfinished last line and, with a warning, any damaged one."""
    records = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            records.append(dict(json.loads(line)))
        except (TypeError, ValueError):
            log.warning("%s:%d is damaged, and is left out.", path, number)
    return records


def _line(record: Mapping[str, Any]) -> str:
    return json.dumps(record, ensure_ascii=False, default=str) + "\n"
