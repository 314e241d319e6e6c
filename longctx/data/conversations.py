"""Conversations, from the many ways in which data sets write them."""

import json
import re
from itertools import pairwise
from typing import Any, NamedTuple

from longctx.data.fields import (
    ANSWER_FIELDS,
    CONVERSATION_FIELDS,
    FIX_RECORD,
    Fields,
    are_messages,
    as_list,
    checked_text,
    excerpt,
    is_null,
)
from longctx.data.printed_values import parse_printed
from longctx.errors import DataError
from longctx.tokenizers.chat import REASONING_FIELDS, Message, Tool

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user", "gpt": "assistant"}
_MAY_FOLLOW = {"system": {"user"}, "user": {"assistant"}, "assistant": {"user", "tool"}, "tool": {"tool", "assistant"}}


class Conversation(NamedTuple):
    """Its fields are also those of a JSON record that reads back the same."""

    messages: list[Message]  # a reply whose "weight" is 0 is context, and no target
    answers: list[str]  # every reply to the question that counts as right
    tools: list[Tool] | None = None
    earlier_replies: int = 0  # how many replies belong to the question

    @property
    def question(self) -> list[Message]:
        replies = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        return self.messages[: next(iter(replies[self.earlier_replies :]), None)]


def parse_conversation(fields: Fields) -> Conversation:
    """Take a conversation out of `fields`. The unused fields of its messages are added to those of the record."""
    messages = _messages(fields)
    answers = _answers(fields)
    opening = [messages.pop(0)] if messages and messages[0]["role"] == "system" else []
    if not opening and (system := fields.take("system")):
        opening = [{"role": "system", "content": checked_text(system, "the system prompt")}]
    history = _history(fields.take("history") or [])
    messages = [*opening, *history, *messages]
    _check_roles([message["role"] for message in messages])

    replies = [message for message in messages if message["role"] == "assistant"]
    if (given := fields.take("earlier_replies")) not in (None, ""):
        if not (count := re.fullmatch(r"\s*(\d{1,9})(\.0*)?\s*", str(given))):
            raise DataError(f"earlier_replies is {excerpt(given)}, not a number of replies. {FIX_RECORD}")
        earlier = int(count[1])
    else:
        targets = (index for index, reply in enumerate(replies) if reply.get("weight", 1))
        earlier = next((index for index in targets if index >= len(history) // 2), len(replies))
    if earlier >= len(replies) and messages[-1]["role"] != "assistant":
        messages += [{"role": "assistant", "content": answer} for answer in answers[:1]]
    elif not answers:
        answers = [reply["content"] for reply in replies[earlier : earlier + 1] if "content" in reply]
    tools = _objects(fields.take("tools") or [], "tools")
    return Conversation(messages, answers, tools or None, earlier)


def _messages(fields: Fields) -> list[Message]:
    if fields.filled(*CONVERSATION_FIELDS):
        return _turns(fields.take(*CONVERSATION_FIELDS), fields)
    fields.take(*CONVERSATION_FIELDS)
    messages: list[Message]
    if are_messages(fields.peek("prompt")):  # as in TRL, its replies are context
        prompt = _turns(fields.take("prompt"), fields)
        messages = [{**each, "weight": 0} if each["role"] == "assistant" else each for each in prompt]
    else:
        messages = [{"role": "user", "content": _prompt(fields)}]
    return messages + (_turns(fields.take("completion"), fields) if are_messages(fields.peek("completion")) else [])


def _turns(value: Any, record: Fields) -> list[Message]:
    return [_message(turn, record) for turn in _list_of(value, "the conversation", "messages")]


def _answers(fields: Fields) -> list[str]:
    """Take the answers that are not blank. SQuAD has each as the `text` of a struct."""
    names = [name for name in ANSWER_FIELDS if name != "completion" or not are_messages(fields.peek(name))]
    is_plural, given = fields.filled("answers"), fields.take(*names)
    if is_plural and isinstance(given, str):
        given = parse_printed(given)
        if isinstance(given, str) and re.match(r"""[\[{]\s*['"{]""", given):
            raise DataError(f"the answers are {excerpt(given)}, which is no whole list. {FIX_RECORD}")
    if isinstance(given, dict) and "text" in given:
        given = given["text"]
    answers = []
    for each in given if isinstance(given, list) else [given]:
        answer = each.get("text", each) if isinstance(each, dict) else each
        if isinstance(answer, float) and answer.is_integer() and abs(answer) < 2**53:
            answer = int(answer)  # pandas makes floats of a column of whole numbers that has a gap
        if not is_null(answer):
            answers.append(checked_text(str(answer) if isinstance(answer, int | float) else answer, "an answer"))
    return [answer for answer in answers if answer.strip()]


def _prompt(fields: Fields) -> str:
    given = (
        fields.take("context"),
        fields.take("instruction"),
        fields.take("prompt", "question"),
        fields.take("input"),
    )
    return "\n\n".join(checked_text(part, "the prompt") for part in given if part not in (None, ""))


def _history(value: Any) -> list[Message]:
    messages: list[Message] = []
    for pair in _list_of(value, "the history", "pairs"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise DataError(f"the history holds {excerpt(pair)}, not a prompt and its reply. {FIX_RECORD}")
        turns = zip(("user", "assistant"), pair, strict=True)
        messages += [{"role": role, "content": checked_text(text, "a turn of the history")} for role, text in turns]
    return messages


def _message(turn: Any, record: Fields) -> Message:
    fields = Fields(turn if isinstance(turn, dict) else {})
    role, content = fields.take("role", "from"), fields.take("content", "value")
    if str(role).lower() not in _ROLES:
        raise DataError(f"the message {excerpt(turn)} has no role of system, user, assistant or tool. {FIX_RECORD}")
    message: dict[str, Any] = {"role": _ROLES[role.lower()]}
    is_reply = message["role"] == "assistant"
    calls = _objects(fields.take("tool_calls") or [], "tool_calls") if is_reply else []
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(checked_text(part.get("text"), "a part of a message") for part in content)
    if content is not None or not calls:
        message["content"] = checked_text(content, f"the content of a message from the {role}")
    if calls:
        message["tool_calls"] = calls
    for name in ("name", "tool_call_id", *(REASONING_FIELDS if is_reply else ())):
        if value := fields.take(name):
            message[name] = checked_text(value, f"the {name} of a message")
    if (weight := fields.take("weight")) not in (None, 0, int(is_reply)):
        if is_reply:
            raise DataError(f"a reply has the weight {excerpt(weight)}. Give 1 to train on it, or 0 not to.")
        fields.unused["weight"] = weight
    elif weight == 0 and is_reply:
        message["weight"] = 0
    record.unused |= {f"{name} (of a message)": value for name, value in fields.unused.items()}
    return message


def _check_roles(roles: list[str]) -> None:
    spoken = roles[1:] if roles[:1] == ["system"] else roles
    if not spoken or any(after not in _MAY_FOLLOW[before] for before, after in pairwise(["system", *spoken])):
        raise DataError(
            f"the roles are {roles[:12]}. After a system prompt, if any, they must be user and assistant in turn, "
            f"with any tool's results in the user's place. {FIX_RECORD}"
        )


def _list_of(value: Any, what: str, items: str) -> list[Any]:
    if not isinstance(listed := as_list(value), list):
        raise DataError(f"{what} is {excerpt(value)}, not a list of {items} in JSON. {FIX_RECORD}")
    return listed


def _objects(value: Any, what: str) -> list[Any]:
    listed = _list_of(value, what, "objects")
    if not all(isinstance(item, dict) for item in listed):
        raise DataError(f"{what} is {excerpt(value)}, not a list of objects. {FIX_RECORD}")
    checked_text(json.dumps(listed, ensure_ascii=False, default=repr), what)
    return listed
