"""Finding the passages that a question is about, by the BM25 of SQLite's FTS5."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from longctx.documents.document import Document

# Where a passage may end, the best first: a paragraph, a sentence, a line, a word.
_BREAKS = tuple(map(re.compile, (r"\n\s*\n", r"""[.!?]["'\u201d\u2019]?\s|\u3002""", r"\n", r"\s")))
# Kana and Han have no spaces between words, so each character counts as one. Their pairs are then phrases.
_UNSPACED = "[\u3040-\u30ff\u3400-\u9fff]"
# Documents seldom ask, so BM25 would take these for rare and telling words.
_ASKING = frozenset(["what", "which", "who", "whom", "whose", "when", "where", "why", "how", "do", "does", "did"])
_MAX_TERMS = 256


class Passage(NamedTuple):
    name: str
    place: str
    text: str

    @property
    def source(self) -> str:
        return f"{self.name}, {self.place}"

    def for_prompt(self) -> str:
        return f"{self.source}:\n{self.text}\n\n"


class Index:
    """The passages of some documents, each of at most `size` characters. It is held in memory alone."""

    def __init__(self, documents: Sequence[Document], size: int) -> None:
        self.passages = [passage for document in documents for passage in _passages(document, size)]
        self._database = sqlite3.connect(":memory:")
        self._database.execute("CREATE VIRTUAL TABLE passages USING fts5(source, text, content='', tokenize=porter)")
        rows = ((row, _spaced(each.source), _spaced(each.text)) for row, each in enumerate(self.passages))
        self._database.executemany("INSERT INTO passages (rowid, source, text) VALUES (?, ?, ?)", rows)

    def search(self, question: str, count: int) -> list[Passage]:
        """Return the best passages, the best first. Each has a word of the question."""
        words = re.findall(r"[^\W_]+", _spaced(question.lower()))
        pairs = [f"{a} {b}" for a, b in pairwise(words) if not _ASKING & {a, b}]
        terms = list(dict.fromkeys([*(word for word in words if word not in _ASKING), *pairs]))[:_MAX_TERMS]
        query = " OR ".join(f'"{term}"' for term in terms) or '""'  # in quotes, no word is an operator
        found = "SELECT rowid FROM passages WHERE passages MATCH ? ORDER BY rank LIMIT ?"
        return [self.passages[row] for (row,) in self._database.execute(found, (query, count))]

    def close(self) -> None:
        self._database.close()


def _spaced(text: str) -> str:
    return re.sub(_UNSPACED, r" \g<0> ", text)


def _passages(document: Document, size: int) -> Iterator[Passage]:
    for number, page in enumerate(document.pages, 1):
        line = 1
        for part, piece in enumerate(_pieces(page, size), 1):
            first, last = line + piece.count("\n") - piece.lstrip().count("\n"), line + piece.rstrip().count("\n")
            line += piece.count("\n")
            lines = f"lines {first}-{last}" if first < last else f"line {first}"
            place = f"page {number}" if document.is_paged else lines if document.has_lines else f"part {part}"
            if piece.strip():
                yield Passage(document.name, place, piece.strip("\n").rstrip())


def _pieces(text: str, size: int) -> Iterator[str]:
    """Cut the text, each time at the best break in the second half of `size` characters."""
    start = 0
    while len(text) - start > size:
        ends = ([found.end() for found in each.finditer(text, start + size // 2, start + size)] for each in _BREAKS)
        stop = next(filter(None, ends), [start + size])[-1]
        yield text[start:stop]
        start = stop
    yield text[start:]
