"""Reading text as people save it, and writing results that appear whole or not at all."""

import codecs
import gzip
import io
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from longctx.errors import CheckpointError, DataError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_MARKS_OF_A_RESULT = ("config.json", "run.json", "manifest.json")
_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file, gzipped or not, in UTF-8 or an encoding that its byte-order mark names. Lines end in LF."""
    try:
        with _open_bytes(path) as raw:
            head = raw.peek(4)[:4]
            encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
            if encoding is None and b"\0" in head:
                raise DataError(f"{path} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
            try:
                yield io.TextIOWrapper(raw, encoding=encoding or "utf-8-sig")
            except UnicodeError as error:
                place = f"{path}:{_first_line_not_utf8(path)}" if encoding is None else path
                raise DataError(f"{place}: not valid {encoding or 'UTF-8'} text. Save the file as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is a damaged gzip file ({error}). Fetch or compress it again.") from error


def _open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    try:
        raw = path.open("rb")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if not raw.peek(2).startswith(_GZIP_MAGIC):
        return raw
    raw.close()
    return gzip.open(path)


def _first_line_not_utf8(path: Path) -> int:
    decoder, number = codecs.getincrementaldecoder("utf-8")(), 1
    with _open_bytes(path) as raw:
        while line := raw.readline(1 << 20):
            try:
                decoder.decode(line)
            except UnicodeDecodeError:
                break
            number += line.endswith(b"\n")
    return number


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}:{error.lineno}: not valid JSON ({error.msg}). Mend or replace the file.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise DataError(f"{path} should hold a JSON object, not a {type(value).__name__}. Mend or replace the file.")
    return value


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read the JSON header of one of our formats, less its `format_version`."""
    header = read_json_object(path)
    check_version(path, header.pop("format_version", None), newest)
    return header


def check_version(path: Path, version: object, newest: int) -> None:
    if type(version) is not int or not 1 <= version <= newest:
        raise CheckpointError(
            f"{path} has format version {version}, and this longctx reads up to version {newest}. Upgrade longctx."
        )


@contextmanager
def new_file(path: Path, *, force: bool = False) -> Iterator[Path]:
    """Yield a hidden sibling of `path`, which takes its place if the block ends without an error."""
    check_new_file(path, force=force)
    partial = _partial_name(path)
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace a small file in one step."""
    with new_file(path, force=True) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def check_writable(destination: Path, *, force: bool, inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse to replace anything without `force`. Even with it, spare the command's inputs and folders of folders."""
    target = destination.expanduser().resolve()
    if Path.cwd().is_relative_to(target):
        raise CheckpointError(f"{destination} holds the working directory. Name a folder of its own for the result.")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    for source in filter(None, inputs):
        if Path(source).expanduser().resolve().is_relative_to(target):
            raise CheckpointError(f"{destination} holds the source {source}, which would be lost. Name another folder.")
    is_result = any((target / name).is_file() for name in _MARKS_OF_A_RESULT)
    if target.is_dir() and not is_result and any(entry.is_dir() for entry in target.iterdir()):
        raise CheckpointError(
            f"{destination} holds other folders, and is not one model or run. Name a folder inside it."
        )
    if not force:
        raise CheckpointError(f"{destination} already exists. Name another folder, or pass --force to replace it.")


def check_new_file(path: Path, *, force: bool) -> None:
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise CheckpointError(f"Cannot write {path}: {cause}. Name another file.")
    if path.exists() and not force:
        raise CheckpointError(f"{path} already exists. Name another file, or pass --force to replace it.")


@contextmanager
def new_folder(destination: Path, *, force: bool = False) -> Iterator[Path]:
    """Yield a hidden sibling of `destination`, which takes its place if the block ends without an error."""
    check_writable(destination, force=force)
    destination = destination.expanduser().resolve()
    partial = _partial_name(destination)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish(partial, destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def exclusive(folder: Path, refusal: str) -> Iterator[None]:
    """Keep other processes out of a folder. The system lifts the lock when this one dies."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise CheckpointError(refusal) from None
    try:
        yield
    finally:
        lock.release()


def publish(partial: Path, destination: Path) -> None:
    """Put a finished folder on disk and give it its name. What had the name is removed only afterwards."""
    for path in partial.rglob("*"):
        if path.is_file():
            _flush(path)
    replaced = destination.rename(_partial_name(destination)) if destination.exists() else None
    partial.rename(destination)
    if replaced is not None:
        remove(replaced)


def remove(path: Path) -> None:
    """Delete a file or folder such that an interruption leaves no part of it under its name."""
    if path.is_dir():
        shutil.rmtree(path.rename(_partial_name(path)))
    else:
        path.unlink()


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name.lstrip('.')[:100]}.{uuid.uuid4().hex[:8]}.partial")


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
