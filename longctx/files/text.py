"""Reading text as people save it."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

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


def read_settings_text(path: Path) -> str:
    """A config, a manifest or an index, which may come from anyone."""
    with open_text(path) as file:
        text = file.read(MAX_SETTINGS_CHARS + 1)
    if len(text) > MAX_SETTINGS_CHARS:
        raise DataError(f"{path} has over {MAX_SETTINGS_CHARS:,} characters, so it holds no settings. Check the path.")
    return text
