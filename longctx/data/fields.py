"""The names of a record's fields, and the checks that all kinds of record share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from longctx.errors import DataError

TEXT_FIELDS = ("text", "content", "raw_content_lines")
CONVERSATION_FIELDS = ("conversations", "messages")
PROMPT_FIELDS = ("prompt", "question", "input", "instruction")
RECORD_FIELDS = (*TEXT_FIELDS, *CONVERSATION_FIELDS, *PROMPT_FIELDS, "input_ids")  # a record has one of these
FIX_RECORD = "Fix or remove the record."


class Fields:
    """A record's fields in any letter case. Whatever is never taken stays in `unused`."""

    def __init__(self, value: dict[str, Any]) -> None:
        # A table that mixes kinds of record has null in the columns of the other kinds.
        given = [name for name, item in value.items() if item is not None]
        self.unused = {name.strip().lower(): value[name] for name in given}
        if len(self.unused) < len(given):
            raise DataError(f"two of the fields {given[:8]} differ only in their letter case or spaces. {FIX_RECORD}")

    def has(self, *names: str) -> bool:
        return not self.unused.keys().isdisjoint(names)

    def filled(self, *names: str) -> bool:
        return any(self.unused.get(name, "") != "" for name in names)

    def take(self, *names: str) -> Any:
        """The first of these fields that is not an empty string, or else one that is, or else None."""
        empty = [self.unused.pop(name) for name in names if self.unused.get(name) == ""]
        return next((self.unused.pop(name) for name in names if name in self.unused), "" if empty else None)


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
