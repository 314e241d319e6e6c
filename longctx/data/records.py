"""The records of a fine-tuning or evaluation set: texts, conversations and ready token ids."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from longctx.data.readers import (
    FIX_RECORD,
    TEXT_FIELDS,
    checked_text,
    excerpt,
    naming_place,
    read_plain_text,
    read_records,
    text_of,
)
from longctx.data.sources import Source
from longctx.errors import DataError
from longctx.kernels import IGNORE
from longctx.tokenizers.chat import Message

_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_CONVERSATION_FIELDS = ("conversations", "messages")
_PROMPT_FIELDS = ("prompt", "question", "input")
_ANSWER_FIELDS = ("answers", "answer", "completion", "output")


class Text(NamedTuple):
    text: str


class Conversation(NamedTuple):
    messages: list[Message]  # perhaps a system prompt, and then the user and the assistant in turn
    answers: list[str]  # every first reply that counts as right

    @property
    def question(self) -> list[Message]:
        return self.messages[: 2 if self.messages[0]["role"] == "system" else 1]


class Tokens(NamedTuple):
    input_ids: list[int]
    labels: list[int]  # each token again, or IGNORE


Record = Text | Conversation | Tokens


def records_of(source: Source, text_field: str | None = None) -> Iterator[tuple[str, Record]]:
    """Yield each record with its file and line. A text file is one record."""
    for path in source.files:
        if source.holds_records(path):
            yield from _records_in(path, text_field)
        else:
            yield str(path), Text("".join(read_plain_text(path)))


def _records_in(path: Path, text_field: str | None) -> Iterator[tuple[str, Record]]:
    for line, value in read_records(path):
        yield f"{path}:{line}", _parse(value, text_field, f"{path}:{line}")


def _parse(value: Any, text_field: str | None, place: str) -> Record:
    if text_field is not None or not isinstance(value, dict):
        return Text(text_of(value, (text_field,) if text_field else TEXT_FIELDS, place))
    with naming_place(place):
        fields = _fields(value)
    if "input_ids" not in fields and not fields.keys().isdisjoint(TEXT_FIELDS):
        return Text(text_of(fields, TEXT_FIELDS, place))
    with naming_place(place):
        if "input_ids" in fields:
            return _tokens(fields)
        if not fields.keys().isdisjoint([*_CONVERSATION_FIELDS, *_PROMPT_FIELDS, "instruction"]):
            return _conversation(fields)
        raise DataError(
            f"the record has no text, messages, conversations, prompt or input_ids; it has {list(fields)[:8]}. "
            "Fix it, or name its text with data.text_field=NAME."
        )


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    """A table that mixes kinds of record has null in the columns of the other kinds."""
    given = [name for name, item in value.items() if item is not None]
    fields = {name.strip().lower(): value[name] for name in given}
    if len(fields) < len(given):
        raise DataError(f"two of the fields {given[:8]} differ only in their letter case or spaces. {FIX_RECORD}")
    return fields


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _conversation(fields: dict[str, Any]) -> Conversation:
    given = _first(fields, _ANSWER_FIELDS)
    listed = [] if given is None else given if isinstance(given, list) else [given]
    answers = [
        checked_text(str(answer) if isinstance(answer, int | float) else answer, "an answer") for answer in listed
    ]
    turns = _first(fields, _CONVERSATION_FIELDS)
    if turns is None:
        given_parts = (fields.get("context"), fields.get("instruction"), _first(fields, _PROMPT_FIELDS))
        parts = (checked_text(part, "the prompt") for part in given_parts if part is not None)
        turns = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
    if not isinstance(turns, list):
        raise DataError(f"the conversation is {excerpt(turns)}, not a list of messages. {FIX_RECORD}")

    messages = [_message(turn) for turn in turns]
    if "system" in fields and fields["system"] and (not messages or messages[0]["role"] != "system"):
        messages.insert(0, {"role": "system", "content": checked_text(fields["system"], "the system prompt")})
    roles = [message["role"] for message in messages]
    spoken = roles[1:] if roles[:1] == ["system"] else roles
    if not spoken or spoken != (["user", "assistant"] * len(spoken))[: len(spoken)]:
        raise DataError(
            f"the roles are {roles[:12]}. After a system prompt, if any, they must be user and assistant in turn. "
            f"{FIX_RECORD}"
        )
    if len(spoken) == 1:
        messages += [{"role": "assistant", "content": answer} for answer in answers[:1]]
    elif not answers:
        answers = [messages[roles.index("assistant")]["content"]]
    return Conversation(messages, answers)


def _message(turn: Any) -> Message:
    fields = _fields(turn) if isinstance(turn, dict) else {}
    role, content = _first(fields, ("role", "from")), _first(fields, ("content", "value"))
    if str(role).lower() not in _ROLES:
        raise DataError(f"the message {excerpt(turn)} has no role of system, user or assistant. {FIX_RECORD}")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(checked_text(part.get("text"), "a part of a message") for part in content)
    return {"role": _ROLES[role.lower()], "content": checked_text(content, f"the content of a message from the {role}")}


def _tokens(fields: dict[str, Any]) -> Tokens:
    ids = fields["input_ids"]
    for name in ("input_ids", "labels", "attention_mask"):
        column = fields.get(name, ids)
        if not isinstance(column, list) or not all(isinstance(item, int) for item in column):
            raise DataError(f"{name} is {excerpt(column)}, not a list of whole numbers. {FIX_RECORD}")
        if len(column) != len(ids):
            raise DataError(f"there are {len(ids):,} input_ids and {len(column):,} {name}. {FIX_RECORD}")
    columns = zip(ids, fields.get("labels", ids), fields.get("attention_mask", [1] * len(ids)), strict=True)
    real = [(token, label) for token, label, shown in columns if shown]
    if any(label not in (token, IGNORE) for token, label in real):
        raise DataError(
            f"labels must repeat input_ids, unshifted, with {IGNORE} for tokens without a loss. {FIX_RECORD}"
        )
    return Tokens([token for token, _ in real], [label for _, label in real])
