"""The names of a record's fields, and the checks that all kinds of record share."""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from longctx.data.printed_values import parse_printed
from longctx.errors import DataError

log = logging.getLogger(__name__)

TEXT_FIELDS = ("text", "content", "raw_content_lines")
CONVERSATION_FIELDS = ("conversations", "messages")
PROMPT_FIELDS = ("prompt", "question", "input", "instruction")
ANSWER_FIELDS = ("answers", "answer", "completion", "output", "response")
RECORD_FIELDS = (*TEXT_FIELDS, *CONVERSATION_FIELDS, *PROMPT_FIELDS, "input_ids")  # a record has one of these
KNOWN_FIELDS = frozenset((*RECORD_FIELDS, *ANSWER_FIELDS, "context", "system", "history", "tools", "earlier_replies"))
FIX_RECORD = "Fix or remove the record."


class Fields:
    """A record's fields in any letter case. Whatever is never taken stays in `unused`."""

    def __init__(self, value: dict[str, Any]) -> None:
        self.unused: dict[str, Any] = {}
        self._ambiguous: set[str] = set()
        for name, item in zip(map(field_name, value), value.values(), strict=True):
            if is_null(item):  # a table that mixes kinds of record has null in the columns of the other kinds
                continue
            if not self.filled(name):
                self.unused[name] = item
            elif item != "":
                self._ambiguous.add(name)

    def filled(self, *names: str) -> bool:
        return any(self.unused.get(name, "") != "" for name in names)

    def peek(self, *names: str) -> Any:
        """The first of these fields that is not an empty string, or else one that is, or else None."""
        given = [self.unused[name] for name in names if name in self.unused]
        return next((value for value in given if value != ""), "" if given else None)

    def take(self, *names: str) -> Any:
        """As `peek`, and that field and the empty ones count as used."""
        value = self.peek(*names)
        for name in [name for name in names if self.unused.get(name) == ""] + [*filter(self.filled, names)][:1]:
            if name in self._ambiguous:
                raise DataError(f"two fields are named {name}, but for their letter case or spaces. {FIX_RECORD}")
            del self.unused[name]
        return value


def field_name(name: object) -> str:
    return str(name).strip().lower()


def record_fields(text_field: str | None) -> frozenset[str]:
    """The fields of which a record needs one."""
    return frozenset([field_name(text_field)] if text_field else RECORD_FIELDS)


def is_null(value: Any) -> bool:
    """pandas has NaN where a value is missing."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def check_columns(names: list[str], text_field: str | None, path: Path) -> None:
    used = record_fields(text_field) if text_field else KNOWN_FIELDS
    if repeated := [name for name, count in Counter(names).items() if count > 1 and field_name(name) in used]:
        raise DataError(f"{path} has two columns named {repeated[0]}. Rename or remove one.")


def as_list(value: Any) -> Any:
    """Undo what tables do to a list: print it, print its objects, or make a dict of lists of those."""
    value = parse_printed(value) if isinstance(value, str) else value
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        if len(set(map(len, value.values()))) == 1:
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    elif isinstance(value, list):
        return [parse_printed(item) if isinstance(item, str) else item for item in value]
    return value


def are_messages(value: Any) -> bool:
    if not (value and isinstance(value, list | dict) and isinstance(turns := as_list(value), list) and turns):
        return False
    return all(isinstance(turn, dict) and Fields(turn).filled("role", "from") for turn in turns)


@cache
def said_of(source: str) -> set[str]:
    """Return the warnings that have been given about a source, which one command may read several times."""
    return set()


def warn_once(source: str, message: str) -> None:
    if message not in (said := said_of(source)):
        said.add(message)
        log.warning("%s", message)


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"{what} is {excerpt(value)}, not text. {FIX_RECORD}")
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError:
        raise DataError(f"{what} holds half of a surrogate pair. {FIX_RECORD}") from None
    return value


def excerpt(value: Any) -> str:
    return json.dumps(value, default=repr)[:60]  # an Arrow file holds more types than JSON does


@contextmanager
def naming_place(place: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}") from None
    except RecursionError:
        raise DataError(f"{place}: the record is nested too deeply. Flatten it.") from None
