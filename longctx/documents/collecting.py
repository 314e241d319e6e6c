"""From paths to documents. A file that is named has to be readable, and one that is found is skipped if it is not."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from longctx.documents.document import Document
from longctx.documents.formats import is_pdf, read_document
from longctx.documents.walking import files_in, is_glob
from longctx.errors import DataError

log = logging.getLogger(__name__)


def read_documents(paths: Sequence[Path], limit: int) -> list[Document]:
    """Read files, folders and globs, of at most `limit` characters together. A file is read once."""
    reader, names = _Reader(limit), Counter(path.name for path in set(paths))
    for path in (Path(os.path.expanduser(each)) for each in paths):  # noqa: PTH111  (Path's raises at ~$a.txt)
        if path.is_dir() or is_glob(path):
            reader.add_all(path)
        else:
            reader.add_named(path, path.name if names[path.name] == 1 else str(path))
    return list(reader.documents.values())


class _Reader:
    def __init__(self, limit: int) -> None:
        self.documents: dict[Path, Document] = {}
        self._limit = self._left = limit

    def add_named(self, path: Path, name: str) -> None:
        if (document := read_document(path, _printable(name), self._left)).is_empty:
            raise DataError(f"{path} has no text. Name another file.")
        self._keep(path, document)

    def add_all(self, path: Path) -> None:
        outcomes = Counter(self._add_found(file) for file in dict.fromkeys(files_in(path)))
        read = outcomes.pop("read", 0)
        skipped = ", ".join(f"{count:,} {cause}" for cause, count in sorted(outcomes.items()))
        if not read and not skipped:
            cause = "matches no file" if is_glob(path) else "has no text: it has no files"
            raise DataError(f"{path} {cause}, apart from any that git ignores. Check the path, or name the files.")
        if not read:
            raise DataError(f"{path} has no text. Its files: {skipped}. Give text, PDF or HTML files.")
        log.info("%s: %s read%s.", path, f"{read:,} file{'s' * (read > 1)}", skipped and f". Skipped: {skipped}")

    def _add_found(self, path: Path) -> str:
        """Return what has become of the file."""
        if not (os.access(path, os.R_OK) and path.is_file()):  # to open a pipe would wait for a writer
            return "unreadable"
        try:
            document = read_document(path, _printable(str(path)), self._left)
        except DataError as error:
            if not is_pdf(path):
                return "binary or not UTF-8"
            log.warning("%s", error)
            return "unreadable"
        if document.is_empty:
            return "empty"
        self._keep(path, document)
        return "read"

    def _keep(self, path: Path, document: Document) -> None:
        if path.resolve() not in self.documents:
            self.documents[path.resolve()] = document
            self._left -= document.size
        if self._left < 0:
            raise DataError(f"With {path}, the files have over {self._limit:,} characters. Give fewer or smaller ones.")


def _printable(name: str) -> str:
    """A file's name may be any bytes, and goes to the tokenizer and the terminal."""
    return "".join(each if each.isprintable() else "?" for each in name)
