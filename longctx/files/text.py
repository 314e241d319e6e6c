"""Reading text as people save it."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from longctx.errors import DataError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_GZIP_MAGIC = b"\x1f\x8b"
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
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file, compressed or not, in UTF-8 or an encoding that its byte-order mark names. Lines end in LF."""
    try:
        with _open_bytes(path) as raw:
            head = raw.peek()
            encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
            if encoding is None and b"\0" in head[:4]:
                raise DataError(f"{path} is not text, or is UTF-16 without a byte-order mark. If so, save it as UTF-8.")
            try:
                yield io.TextIOWrapper(raw, encoding=encoding or "utf-8-sig")
            except UnicodeError as error:
                if encoding is None and b"\0" in head:
                    raise DataError(f"{path} is not text. Leave it out with a glob, or unpack it.") from error
                place = f"{path}:{_first_line_not_utf8(path)}" if encoding is None else path
                raise DataError(f"{place}: not valid {encoding or 'UTF-8'} text. Save the file as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the system's, where a decompressor's has no number
            raise
        kind = path.suffix[1:] if path.suffix.lower() in _DECOMPRESSORS else "gzip"
        raise DataError(f"{path} is a damaged {kind} file ({error}). Fetch or compress it again.") from error


@contextmanager
def _open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    try:
        raw = path.open("rb")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    with raw:
        decompress = gzip.open if raw.peek(2).startswith(_GZIP_MAGIC) else _DECOMPRESSORS.get(path.suffix.lower())
        yield raw if decompress is None else io.BufferedReader(decompress(raw))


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


def read_settings_text(path: Path) -> str:
    """A config, a manifest or an index, which may come from anyone."""
    with open_text(path) as file:
        text = file.read(MAX_SETTINGS_CHARS + 1)
    if len(text) > MAX_SETTINGS_CHARS:
        raise DataError(f"{path} has over {MAX_SETTINGS_CHARS:,} characters, so it holds no settings. Check the path.")
    return text
