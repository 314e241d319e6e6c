"""The next turn of a conversation, as every protocol asks for it, and the way from there to a job's prompt."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, takewhile
from typing import Any, Literal, NamedTuple

from longctx.errors import DataError
from longctx.inference.parts import Marks
from longctx.runtime.sampling.grammar import Grammar
from longctx.serving.api_error import ApiError
from longctx.serving.grammars import ANY_OBJECT, Grammars, Schema, SchemaError, Shape
from longctx.serving.limits import check_json, count_characters
from longctx.serving.service import Service
from longctx.serving.syntax import Syntax
from longctx.tokenizers.chat import Message, Tool

_GOES_ON_HERE = "\ufdd1"  # a character that Unicode sets aside for a program's own use


class Function(NamedTuple):
    name: str
    description: str | None
    parameters: Schema | None
    strict: bool

    @property
    def for_template(self) -> Tool:
        described = {"name": self.name, "description": self.description or "", "parameters": self.schema}
        return {"type": "function", "function": described}

    @property
    def schema(self) -> Schema:
        if not self.parameters:
            return {"type": "object", "properties": {}, "additionalProperties": False}
        return {**self.parameters, "type": "object"}


def call_for_template(call_id: str, name: str, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def add_to_reply(messages: list[dict[str, Any]], name: str, value: Any) -> None:
    """For a protocol that lists a reply's parts one by one: set its content or its reasoning, or add a call."""
    if not messages or messages[-1]["role"] != "assistant" or (name != "tool_calls" and messages[-1].get(name)):
        messages.append({"role": "assistant", "content": ""})
    if name == "tool_calls":
        messages[-1].setdefault(name, []).append(value)
    else:
        messages[-1][name] = value


def thinking_options(effort: str | None) -> dict[str, Any]:
    """Templates know either a switch or an effort."""
    return {} if effort is None else {"enable_thinking": effort != "none", "reasoning_effort": effort}


@dataclass(frozen=True)
class Turn:
    messages: Sequence[Message]
    functions: Sequence[Function] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    chosen: Sequence[str] | None = None  # the functions that may be called, if not all
    parallel_calls: bool = True
    schema: Schema | None = None  # of the answer
    options: Mapping[str, Any] = field(default_factory=dict)  # variables of the chat template
    continues: bool = False  # the last message
    messages_param: str = "messages"  # as the protocol names them, for errors
    schema_param: str = "response_format"

    @cached_property
    def tools(self) -> list[Tool]:
        return [function.for_template for function in self.functions]

    @property
    def repeated(self) -> set[str]:
        """The functions of the last two replies, if those made the same calls and have had nothing but results."""
        since_question = takewhile(lambda message: message["role"] in ("assistant", "tool"), reversed(self.messages))
        replies = islice((message for message in since_question if message["role"] == "assistant"), 2)
        calls = [[call["function"] for call in reply.get("tool_calls", ())] for reply in replies]
        return {call["name"] for call in calls[0]} if calls[1:] and calls[0] == calls[1] else set()


class Prompt(NamedTuple):
    ids: list[int]
    marks: Marks
    grammar: Grammar | None


class Turns:
    """Makes the prompts of a service's model. Any thread may use it."""

    def __init__(self, service: Service) -> None:
        self.service, self.syntax = service, Syntax(service.tokenizer)

    def prompt(self, turn: Turn) -> Prompt:
        text = self.render(turn)
        ids, marks, shape = self.service.encode_rendered(text), self._marks(turn, text), self._shape(turn)
        try:
            return Prompt(ids, marks, shape and self._grammars.compile(shape, marks))
        except SchemaError as error:
            param = turn.schema_param if turn.schema is not None and not error.function else "tools"
            what = f"The schema of the tool {error.function}" if error.function else f"The schema in {param}"
            raise ApiError(400, "invalid_schema", f"{what} cannot be followed: {error}. Simplify it.", param) from None

    def render(self, turn: Turn) -> str:
        """The prompt's text, in which all that the request spells is escaped."""
        service = self.service
        service.check_chars(count_characters([turn.messages, turn.tools, turn.options]))
        self._check(turn)
        messages = [self._for_template(message) for message in turn.messages]
        if turn.continues:
            messages[-1] = {**messages[-1], "content": messages[-1]["content"] + _GOES_ON_HERE}
        tools, options = service.escape([turn.tools or None, turn.options])
        text = service.tokenizer.render_chat(messages, tools=tools, prompt=not turn.continues, options=options)
        if turn.continues and _GOES_ON_HERE not in text:
            raise DataError("The chat template leaves out the last message, so it cannot be continued. Drop it.")
        return text.rpartition(_GOES_ON_HERE)[0] if turn.continues else text

    def _check(self, turn: Turn) -> None:
        names = [function.name for function in turn.functions]
        has_calls = any(message["role"] == "tool" or "tool_calls" in message for message in turn.messages)
        if (names or has_calls) and self.syntax.calls is None:
            cause = "writes tool calls in an unknown form" if self.syntax.shows_tools else "has no tools"
            message = f"The chat template of {self.service.name} {cause}. Send no tools or calls, or use another model."
            raise ApiError(400, "unsupported_parameter", message, "tools" if names else turn.messages_param)
        if len(set(names)) < len(names):
            raise ApiError(400, "invalid_value", "Two tools have the same name. Rename one.", "tools")
        if unknown := set(turn.chosen or ()) - set(names):
            message = f"tool_choice names {min(unknown)}, which is not among the tools. Add it to them."
            raise ApiError(400, "invalid_value", message, "tool_choice")
        if turn.tool_choice == "required" and not (names if turn.chosen is None else turn.chosen):
            raise ApiError(400, "invalid_value", "tool_choice asks for a call, but of no tool. Add one.", "tool_choice")
        is_held = turn.schema is not None or turn.tool_choice == "required" or "tool_calls" in turn.messages[-1]
        if turn.continues and is_held:
            message = "A message cannot be continued if it has calls, or under a schema or a forced call. Drop either."
            raise ApiError(400, "invalid_value", message, turn.messages_param)

    def _for_template(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = {**message, "tool_calls": [self._with_parsed_arguments(call) for call in message["tool_calls"]]}
        return self.syntax.with_calls_shown(self.service.escape_message(message))

    def _with_parsed_arguments(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        """Templates take an object. What is none stays a string, so that an agent can be told of its mistake."""
        if not isinstance(text := call["function"]["arguments"], str):
            return call
        check_json(text.encode(errors="replace"), 0)
        try:
            arguments = json.loads(text or "{}")
        except (ValueError, RecursionError):
            return call
        count_characters(arguments)
        return call_for_template(call["id"], call["function"]["name"], arguments)

    def _marks(self, turn: Turn, text: str) -> Marks:
        syntax = self.syntax
        marks = syntax.reasoning_marks(text, turn.messages[-1]["content"] if turn.continues else None)
        return marks._replace(call=syntax.ids(syntax.calls.tags) if turn.functions and syntax.calls else None)

    def _shape(self, turn: Turn) -> Shape | None:
        """Even a call that is free of its schema is held to the form, if that is JSON, so that it can be read."""
        if turn.schema is None and not turn.functions:
            return None
        must_call, chosen = turn.tool_choice == "required", [] if turn.tool_choice == "none" else turn.chosen
        functions = [each for each in turn.functions if chosen is None or each.name in chosen]
        is_held = must_call or chosen is not None or any(each.strict for each in functions)
        is_json = self.syntax.calls is None or self.syntax.calls.model_type is None
        schemas = {each.name: each.schema if must_call or each.strict else ANY_OBJECT for each in functions}
        return Shape(turn.schema, schemas, must_call, turn.parallel_calls, not (is_json or is_held), turn.repeated)

    @cached_property
    def _grammars(self) -> Grammars:
        service, syntax = self.service, self.syntax
        if not (ends := service.chat_stops.token_ids):
            raise DataError("This model has no token that ends a reply, which schemas and tools need. Send neither.")
        pairs = (syntax.ids(tags) for tags in (syntax.reasoning, syntax.calls and syntax.calls.tags) if tags)
        return Grammars(service.tokenizer, service.vocab, ends, {token for pair in pairs for token in pair or ()})
