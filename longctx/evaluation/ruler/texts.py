"""The texts that some tasks draw on: prose, and the questions of SQuAD and HotpotQA."""

import logging
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from longctx.data.sources import find_sources, python_help
from longctx.errors import DataError
from longctx.files import parse_json, read_text

log = logging.getLogger(__name__)

_MOST_CHARACTERS = 1 << 24  # no more is read, so that a sample does not depend on the other lengths of its run
_Schema = TypeVar("_Schema")


class Question(NamedTuple):
    text: str
    answers: list[str]  # any one is right
    paragraphs: list[str]  # those that it needs
    article: int | None = None  # the one that those are from


class QuestionSet(NamedTuple):
    questions: list[Question]
    paragraphs: list[str]  # all of the file's, once each
    articles: Sequence[list[str]] = ()  # the paragraphs of each


def read_prose(paths: Sequence[str]) -> list[str]:
    """The words of the files, or of Python's help topics."""
    sources = find_sources(paths, "valid") if paths else []
    pieces = (piece for source in sources for document in source.documents() for piece in chain(document, "\n"))
    characters = chain.from_iterable(pieces if paths else python_help())
    if not (words := "".join(islice(characters, _MOST_CHARACTERS)).split()):
        raise DataError(f"There is no text in {', '.join(paths)}. Give files that have some.")
    return words


class _SquadAnswer(BaseModel):
    text: str


class _SquadQuestion(BaseModel):
    question: str
    answers: list[_SquadAnswer]


class _SquadParagraph(BaseModel):
    context: str
    qas: list[_SquadQuestion]


class _SquadArticle(BaseModel):
    paragraphs: list[_SquadParagraph]


class _Squad(BaseModel):
    data: list[_SquadArticle]


class _HotpotQuestion(BaseModel):
    question: str
    answer: str
    context: list[tuple[str, list[str]]]  # titles and sentences


def read_squad(path: Path) -> QuestionSet:
    """A file such as dev-v2.0.json."""
    articles = [article.paragraphs for article in _read(path, _Squad, "SQuAD's dev-v2.0.json").data]
    questions = [
        Question(each.question, [answer.text for answer in each.answers], [paragraph.context], number)
        for number, article in enumerate(articles)
        for paragraph in article
        for each in paragraph.qas
    ]
    return _answerable(path, questions)._replace(articles=[[each.context for each in article] for article in articles])


def read_hotpotqa(path: Path) -> QuestionSet:
    """A file such as hotpot_dev_distractor_v1.json."""
    questions = [
        Question(each.question, [each.answer], [f"{title}\n{''.join(sentences)}" for title, sentences in each.context])
        for each in _read(path, list[_HotpotQuestion], "HotpotQA's hotpot_dev_distractor_v1.json")
    ]
    return _answerable(path, questions)


def _read(path: Path, schema: type[_Schema], example: str) -> _Schema:
    path = path.expanduser()
    try:
        return TypeAdapter(schema).validate_python(parse_json(read_text(path), path))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the top level"
        raise DataError(f"{path} is not laid out as {example} is. At {place}: {problem['msg']}.") from None


def _answerable(path: Path, questions: list[Question]) -> QuestionSet:
    """SQuAD 2.0 has questions without an answer, which RULER does not ask. A blank one would occur in any reply."""
    paragraphs = list(dict.fromkeys(paragraph for each in questions for paragraph in each.paragraphs))
    cleaned = (each._replace(answers=[answer for answer in each.answers if answer.strip()]) for each in questions)
    if not (answerable := [each for each in cleaned if each.answers and each.paragraphs]):
        raise DataError(f"{path} has no question with an answer and a paragraph. Give the development set.")
    if len(answerable) < len(questions):
        log.info("%d of the %d questions in %s have an answer, and are asked.", len(answerable), len(questions), path)
    return QuestionSet(answerable, paragraphs)
