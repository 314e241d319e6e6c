"""JSON: parsing it, the headers of our formats, and logs that grow a line at a time."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longctx.errors import CheckpointError, CodeError, ConfigError, DataError, LongctxError, abridge
from longctx.files.text import read_settings_text
from longctx.files.writing import naming_full_disk, write_text

log = logging.getLogger(__name__)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return value


_DECODER, STRICT_DECODER = json.JSONDecoder(), json.JSONDecoder(object_pairs_hook=_without_repeats)


def parse_json(text: str, path: Path, line: int = 1, *, unique_keys: bool = False) -> Any:
    """`text` starts on that `line` of the file."""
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


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read the JSON header of one of our formats, less its `format_version`."""
    header = read_json_object(path)
    check_version(path, header.pop("format_version", None), newest)
    return header


def check_version(path: Path, version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{path} is damaged: its format_version is {version!r}. Copy it again.")
    if version > newest:
        raise CheckpointError(
            f"{path} has format version {version}, and this longctx reads up to version {newest}. Upgrade longctx."
        )


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Blame the file for a setting that is refused in the block. Any other error is ours, and passes."""
    try:
        yield
    except CodeError:
        raise
    except ConfigError as error:
        raise CheckpointError(f"{path}: {error}") from None


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """For taking out values that no schema has checked. It would hide a bug, so the block does nothing else."""
    with naming_file(path):
        try:
            yield
        except LongctxError:
            raise
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            cause = f"is damaged, or holds what longctx does not expect ({type(error).__name__}: {error})"
            raise CheckpointError(f"{path} {cause}. Fetch or copy it again.") from error


def plain_names(names: Iterable[str], index: Path) -> list[str]:
    """The files that an index or a manifest lists, all of which must lie beside it."""
    names = list(names)
    if outside := [name for name in names if name in ("", "..") or Path(name).name != name]:
        raise CheckpointError(f"{index} points outside its folder, to {abridge(outside)}. Keep its files beside it.")
    return names


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(map(_line, records)))


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    with naming_full_disk(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(_line(record))


def read_lines(path: Path) -> list[dict[str, Any]]:
    """What `append_line` wrote. A kill may have left half a line at the end, and a power cut a damaged one."""
    records = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            records.append(dict(json.loads(line)))
        except (TypeError, ValueError):
            log.warning("%s:%d is damaged, and is left out.", path, number)
    return records


def _line(record: Mapping[str, Any]) -> str:
    return json.dumps(record, ensure_ascii=False, default=str) + "\n"
