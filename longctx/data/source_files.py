"""The files of one source: their digests, and the documents that they hold."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from longctx.data.fields import said_of, warn_once
from longctx.data.readers import (
    RECORD_READERS,
    Document,
    format_of,
    is_unknown_table,
    read_plain_text,
    read_records_text,
)
from longctx.errors import DataError

log = logging.getLogger(__name__)

_MOST_FIELDS_NAMED = 1000  # some records are keyed by an id
_KNOWN_DIGESTS: ContextVar[dict[Path, str]] = ContextVar("known_digests")


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]
    weight: float = 1.0
    sharded: bool = False  # shards are JSON Lines under any name, unless it says that they are text
    draw: int | None = None  # the N of `source[N]`: how many of its samples to keep

    @cached_property
    def digests(self) -> list[str]:
        """The digest of each file's content. Sizes and times would be quicker, and would miss some edits."""
        known = _KNOWN_DIGESTS.get({})
        unknown = [path for path in self.files if path not in known]
        known.update(zip(unknown, _digests(unknown), strict=True))
        return [known[path] for path in self.files]

    def has_changed(self) -> bool:
        """Whether the files now differ from `digests`."""
        return _digests(self.files) != self.digests

    def holds_records(self, path: Path, text_field: str | None = None) -> bool:
        if format_of(path) in RECORD_READERS:
            return not is_unknown_table(path, text_field)
        return self.sharded and format_of(path) not in (".txt", ".md")

    def documents(self, text_field: str | None = None, files: Sequence[Path] | None = None) -> Iterator[Document]:
        for path in files or self.files:
            if self.holds_records(path, text_field):
                yield from read_records_text(path, text_field, self.report_unused)
            else:
                yield self.read_as_text(path)

    def read_as_text(self, path: Path) -> Iterator[str]:
        if format_of(path) in RECORD_READERS:
            warn_once(
                self._identity,
                f"{path} is read as plain text: its first row names no column such as text or prompt. "
                "Put the header first, or name the column with data.text_field=NAME.",
            )
        elif inner := [suffix for suffix in path.suffixes if suffix.lower() in RECORD_READERS]:
            warn_once(
                self._identity, f"{path} is read as plain text. If it holds records, end its name in {inner[-1]}."
            )
        return read_plain_text(path)

    def report_unused(self, fields: Iterable[str]) -> None:
        named = said_of(self._identity)
        if len(named) < _MOST_FIELDS_NAMED and (new := [field for field in fields if field not in named]):
            named.update(new)
            log.warning("%s: the records have fields that are not used: %s", self.name, ", ".join(map(repr, new)))

    @cached_property
    def _identity(self) -> str:
        return str(self.files[0].absolute())


@contextmanager
def known_digests(known: dict[Path, str]) -> Iterator[None]:
    """In this block, sources take their files' digests from `known`, and add to it those that they work out."""
    token = _KNOWN_DIGESTS.set(known)
    try:
        yield
    finally:
        _KNOWN_DIGESTS.reset(token)


def _digests(paths: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_digest, paths))


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
