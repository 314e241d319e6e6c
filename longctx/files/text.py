"""Reading text as people save it."""

import bz2
import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longctx.errors import DataError

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_CHARS = 1 << 16
MAX_SETTINGS_CHARS = 1 << 27


def _open_zstd(raw: io.BufferedReader) -> Any:
    import pyarrow  # the standard library has it from Python 3.14

    return pyarrow.CompressedInputStream(raw, "zstd")


_DECOMPRESSORS: dict[str, Callable[[io.BufferedReader], Any]] = {
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def uncompressed_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in (".gz", *_DECOMPRESSORS) else path.name


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open a text file, compressed or not, in UTF-8 or an encoding that its byte-order mark names. Lines end in LF."""
    try:
        with open_bytes(path) as raw:
            encoding = json.detect_encoding(head := raw.peek(4)[:4])
            if b"\0" in head and encoding not in ("utf-16", "utf-32"):  # which are those with a byte-order mark
                raise UnicodeError
            yield io.TextIOWrapper(raw, encoding)
    except UnicodeError as error:
        raise DataError(f"{path} is not valid UTF-8 text. Save it as UTF-8, or leave it out.") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file, compressed or not."""
    try:
        raw = path.open("rb")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    try:
        with raw:
            decompress = gzip.open if raw.peek(2).startswith(_GZIP_MAGIC) else _DECOMPRESSORS.get(path.suffix.lower())
            yield raw if decompress is None else io.BufferedReader(decompress(raw))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the system's, where a decompressor's has no number
            raise
        kind = path.suffix[1:] if path.suffix.lower() in _DECOMPRESSORS else "gzip"
        raise DataError(f"{path} is a damaged {kind} file ({error}). Fetch or compress it again.") from error


def read_text(path: Path, limit: int = sys.maxsize) -> str:
    """The text, or its first `limit` characters."""
    chunks, left = list[str](), limit
    with open_text(path) as file:
        while chunk := file.read(min(left, _CHUNK_CHARS)):
            if "\0" in chunk:
                raise DataError(
                    f"{path} holds a NUL character, as archives and UTF-16 without a byte-order mark do. "
                    "Unpack it, or save its text as UTF-8."
                )
            chunks.append(chunk)
            left -= len(chunk)
    return "".join(chunks)


def read_settings_text(path: Path) -> str:
    """Read a config, a manifest or an index. It may come from anyone, so its size is limited."""
    with open_text(path) as file:
        text = file.read(MAX_SETTINGS_CHARS + 1)
    if len(text) > MAX_SETTINGS_CHARS:
        raise DataError(f"{path} has over {MAX_SETTINGS_CHARS:,} characters, so it holds no settings. Check the path.")
    return text
