"""Finding the passages that a question is about, by the BM25 of SQLite's FTS5."""

import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from longctx.documents.document import Document

# An abbreviation such as "Dr." does not end a sentence.
_SENTENCE_END = re.compile(r"""(?<=[^\sA-Z]{3})[.!?]["'\u201d\u2019]?\s|\u3002|\n\s*\n""")
_BREAKS = (re.compile(r"\n\s*\n"), _SENTENCE_END, re.compile(r"\n"), re.compile(r"\s"))  # of passages, the best first
# Kana and Han have no spaces between words, so each character counts as one.
_UNSPACED = "[\u3040-\u30ff\u3400-\u9fff]"
# Documents seldom ask, so BM25 would take these for rare and telling words.
_ASKING = frozenset(["what", "which", "who", "whom", "whose", "when", "where", "why", "how", "do", "does", "did"])
_MAX_WORDS = 256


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
    """The passages of some documents, each of at most `size` characters. It is held in memory alone.

    A passage's score is its own plus that of its best sentence. By the first alone, a passage that keeps repeating a
    name from the question would beat the one that states the fact.
    """

    def __init__(self, documents: Sequence[Document], size: int) -> None:
        self.passages = [passage for document in documents for passage in _passages(document, size)]
        self._database = sqlite3.connect(":memory:")
        sentences = [(row, text) for row, each in enumerate(self.passages) for text in _SENTENCE_END.split(each.text)]
        self._passage_of = [row for row, _ in sentences]
        self._fill("passages", (each.for_prompt() for each in self.passages))
        self._fill("sentences", (text for _, text in sentences))

    def search(self, question: str, count: int) -> list[Passage]:
        """Return the best passages, the best first. Each has a word of the question."""
        words = dict.fromkeys(word for word in re.findall(r"[^\W_]+", _spaced(question.lower())) if word not in _ASKING)
        query = " OR ".join(f'"{word}"' for word in islice(words, _MAX_WORDS)) or '""'  # quoted, none is an operator
        scores = Counter(dict(self._scores("passages", query)))
        # The best of a passage's sentences comes last, and so stays.
        scores.update({self._passage_of[row]: score for row, score in self._scores("sentences", query)})
        return [self.passages[row] for row, _ in scores.most_common(count)]

    def _fill(self, table: str, texts: Iterable[str]) -> None:
        self._database.execute(f"CREATE VIRTUAL TABLE {table} USING fts5(text, content='', tokenize=porter)")
        self._database.executemany(f"INSERT INTO {table} (rowid, text) VALUES (?, ?)", enumerate(map(_spaced, texts)))

    def _scores(self, table: str, query: str) -> sqlite3.Cursor:
        """The rows that match and their scores, the lowest first."""
        return self._database.execute(f"SELECT rowid, -rank FROM {table}(?) ORDER BY rank DESC", (query,))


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
