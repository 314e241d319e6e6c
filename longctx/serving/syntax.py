"""How a model writes its reasoning and its tool calls. Its chat template shows that."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

from longctx.errors import DataError
from longctx.inference.parts import Marks
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.chat import Message, Tool
from longctx.tokenizers.reasoning import CHANNEL_CLOSING, CHANNEL_OPENING, CLOSING, OPENING


class Tags(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # what follows the opening


class CallForm(NamedTuple):
    tags: Tags
    sign: str  # what else a template that has this form writes
    model_type: str | None  # whose response template in transformers reads it. None is JSON


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


_REASONING_TAGS = (Tags(OPENING, CLOSING), Tags(CHANNEL_OPENING, CHANNEL_CLOSING, "thought\n"))
_CALL_FORMS = (
    CallForm(Tags("<tool_call>", "</tool_call>"), "<function=", "qwen3_5"),
    CallForm(Tags("<tool_call>", "</tool_call>"), '"arguments"', None),
    CallForm(Tags("<|tool_call>", "<tool_call|>"), "call:", "gemma4"),
)
# A call in JSON, as templates write it. A reply that has it letter for letter is in the cache for the next turn.
BEFORE_NAME, BEFORE_ARGUMENTS, AFTER_ARGUMENTS = '\n{"name": "', '", "arguments": ', "}\n"
_JSON_CALL = re.compile("(.+?)".join(map(re.escape, (BEFORE_NAME, BEFORE_ARGUMENTS, AFTER_ARGUMENTS))), re.DOTALL)

_TAIL_CHARS = 32  # of a prompt, in which its template may have opened or closed the reasoning
_OFFERED, _CALLED = "offered_function", "called_function"


class Syntax:
    """A tag counts only if it is one token, since only then can it be told from a text that quotes it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def reasoning(self) -> Tags | None:
        template = self._tokenizer.chat_template or ""
        known = (tags for tags in _REASONING_TAGS if tags.opening in template or tags.closing in template)
        return next((tags for tags in known if self.ids(tags)), None)

    @cached_property
    def calls(self) -> CallForm | None:
        """None if the template shows no tools, or has calls of an unknown form."""
        shown = (form for form in _CALL_FORMS if form.tags.opening in self._sample and form.sign in self._sample)
        return next((form for form in shown if self.shows_tools and self.ids(form.tags)), None)

    @property
    def shows_tools(self) -> bool:
        return _OFFERED in self._sample

    def ids(self, tags: Tags) -> tuple[int, int] | None:
        encoded = [self._tokenizer.encode(tag, parse_special=True) for tag in (tags.opening, tags.closing)]
        return (encoded[0][0], encoded[1][0]) if all(len(ids) == 1 for ids in encoded) else None

    def reasoning_marks(self, prompt: str, begun: str | None = None) -> Marks:
        """The marks for what follows `prompt`, which may end in a reply that has `begun`."""
        if (tags := self.reasoning) is None:
            return Marks()
        tail = prompt[-_TAIL_CHARS - len(begun or "") :]
        opened, closed = tail.rfind(tags.opening), tail.rfind(tags.closing)
        if opened > closed:
            return Marks(self.ids(tags), is_reasoning=True)
        return Marks() if closed >= 0 or begun is not None else Marks(self.ids(tags), label=tags.label)

    def with_calls_shown(self, message: Message) -> Message:
        """Write a message's calls into its content if the template leaves them out, as SmolLM3's does."""
        if "tool_calls" not in message or self.calls is None or _CALLED in self._sample:
            return message
        tags, texts = self.calls.tags, [message["content"]]
        texts += (
            f"{tags.opening}\n{json.dumps(call['function'], ensure_ascii=False)}\n{tags.closing}"
            for call in message["tool_calls"]
        )
        return {**message, "content": "\n".join(filter(None, texts))}

    def read_call(self, body: str, tools: Sequence[Tool]) -> Call | str:
        """Read what stood between the tags. What is no call of one of the `tools` is returned as text."""
        assert self.calls is not None
        text = self.calls.tags.opening + body + self.calls.tags.closing
        if found := _JSON_CALL.fullmatch(body):
            name, arguments = found.groups()
        else:
            name, arguments = self._parse(text, tools)
        try:
            is_object = isinstance(json.loads(arguments), dict)
        except (ValueError, RecursionError):
            return text
        return Call(name, arguments) if is_object and any(name == tool["function"]["name"] for tool in tools) else text

    def _parse(self, text: str, tools: Sequence[Tool]) -> tuple[str, str]:
        from transformers.utils.chat_parsing import parse_response

        try:
            function = parse_response(text, self.response_template, prefix="", tools=list(tools))["tool_calls"][0]
            return function["function"]["name"], json.dumps(function["function"]["arguments"], ensure_ascii=False)
        except (ValueError, LookupError, TypeError, RecursionError):
            return "", ""

    @cached_property
    def response_template(self) -> Any:
        """The tokenizer's own, or else the one that `transformers serve` has for this form of call."""
        from transformers.cli.serving.utils import get_response_template

        assert self.calls is not None
        own = SimpleNamespace(response_template=self._tokenizer.hf_settings.values.get("response_template"))
        config: Any = SimpleNamespace(model_type=self.calls.model_type)
        return get_response_template(own, config)

    @cached_property
    def _sample(self) -> str:
        """A conversation with a tool and a call, as the template writes it."""
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
        tool = {"type": "function", "function": {"name": _OFFERED, "description": "A", "parameters": parameters}}
        call = {"id": "123456789", "type": "function", "function": {"name": _CALLED, "arguments": {"a": "b"}}}
        messages: list[Message] = [
            {"role": "user", "content": "Why?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return self._tokenizer.render_chat(messages, tools=[tool], prompt=False)
        except DataError:
            return ""
