"""Anthropic's `POST /v1/messages`."""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from longctx.inference.jobs import Job
from longctx.serving.api_error import ApiError
from longctx.serving.limits import MAX_MESSAGES, MAX_TOOLS
from longctx.serving.protocols.answer import Block, BlockAnswer, CallReader, Json, new_id
from longctx.serving.protocols.chat import Effort, JsonSchema
from longctx.serving.protocols.request import FunctionName, Object, StopStrings, TurnRequest, as_parts
from longctx.serving.turns import Function, Turn, Turns, add_to_reply, call_for_template


class _Text(Object):
    ignored = ("parsed_output",)
    type: Literal["text"]
    text: str


_Texts = Annotated[list[_Text], Field(fail_fast=True), BeforeValidator(as_parts)]


def _joined(parts: Iterable[object]) -> str:
    return "\n".join(part.text for part in parts if isinstance(part, _Text))


class _Thinking(Object):
    ignored = ("signature",)
    type: Literal["thinking"]
    thinking: str


class _ToolUse(Object):
    ignored = ("caller",)
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Object):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = []
    is_error: bool = False


class _Question(Object):
    role: Literal["user", "system"]
    content: Annotated[
        list[Annotated[_Text | _ToolResult, Field(discriminator="type")]],
        Field(fail_fast=True),
        BeforeValidator(as_parts),
    ]

    def add_to(self, messages: list[Json]) -> None:
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        for result in results:
            content = "Error: " * result.is_error + _joined(result.content)
            messages.append({"role": "tool", "tool_call_id": result.tool_use_id, "content": content})
        if (text := _joined(self.content)) or not results:
            messages.append({"role": self.role, "content": text})


class _Reply(Object):
    role: Literal["assistant"]
    content: Annotated[
        list[Annotated[_Text | _Thinking | _ToolUse, Field(discriminator="type")]],
        Field(fail_fast=True),
        BeforeValidator(as_parts),
    ]

    def add_to(self, messages: list[Json]) -> None:
        if thoughts := [block.thinking for block in self.content if isinstance(block, _Thinking)]:
            add_to_reply(messages, "reasoning_content", "\n".join(thoughts))
        add_to_reply(messages, "content", _joined(self.content))
        for block in self.content:
            if isinstance(block, _ToolUse):
                add_to_reply(messages, "tool_calls", call_for_template(block.id, block.name, block.input))


class _Tool(Object):
    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: Json
    strict: bool = False


class _ToolChoice(Object):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: FunctionName | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Object):
    ignored = ("budget_tokens", "display")  # the budget is only a target, and the reasoning comes in full
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"


class _Format(JsonSchema):
    type: Literal["json_schema"]


class _OutputOptions(Object):
    effort: Effort | None = None
    format: _Format | None = None


class MessagesRequest(TurnRequest):
    messages: Annotated[
        list[Annotated[_Question | _Reply, Field(discriminator="role")]],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
    ]
    system: _Texts = []
    stop_sequences: StopStrings = []
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions = _ThinkingOptions()
    output_config: _OutputOptions = _OutputOptions()

    @cached_property
    def turn(self) -> Turn:
        choice, output = self.tool_choice, self.output_config
        messages: list[Json] = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        for message in self.messages:
            message.add_to(messages)
        effort = {"reasoning_effort": output.effort} if output.effort else {}
        return Turn(
            messages,
            [Function(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice=choice.type if choice.type == "auto" or choice.type == "none" else "required",
            chosen=[choice.name] if choice.name else None,
            parallel_calls=not (choice.disable_parallel_tool_use or choice.name),
            schema=output.format.value if output.format else None,
            options={"enable_thinking": self.thinking.type != "disabled", **effort},
            continues=messages[-1]["role"] == "assistant",
            schema_param="output_config",
        )

    def answer(self, model: str, turns: Turns, jobs: list[Job]) -> "MessagesAnswer":
        return MessagesAnswer(model, jobs[0], self._stop_strings(), self._call_reader(turns))

    def _stop_strings(self) -> list[str]:
        return self.stop_sequences + self.stop


class MessagesAnswer(BlockAnswer):
    def __init__(self, model: str, job: Job, stop_sequences: list[str], read_call: CallReader) -> None:
        super().__init__(job, read_call)
        self._stop_sequences = stop_sequences
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def opening(self) -> Iterable[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return [{"type": "message_start", "message": self._head | empty}]

    def closing(self) -> Iterable[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> Json:
        return error.anthropic_body

    def whole(self) -> Json:
        content = [_content(block, block.text) for block in self._blocks]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def _started(self, block: Block) -> Iterable[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}]

    def _added(self, block: Block, text: str) -> Json:
        kinds = {
            "text": ("text", "text"),
            "reasoning": ("thinking", "thinking"),
            "call": ("input_json", "partial_json"),
        }
        kind, name = kinds[block.part]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", name: text}}

    def _stopped(self, block: Block) -> Iterable[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _ending(self) -> Json:
        end = self._finished[0]
        if end.stop_string in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
        reason = "tool_use" if any(block.part == "call" for block in self._blocks) else "end_turn"
        return {"stop_reason": "max_tokens" if end.reason == "length" else reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the input does not include what was cached. Before the end, that is not known."""
        end = self._finished.get(0)
        cached, output = (end.cached_tokens, end.completion_tokens) if end else (0, 0)
        read = len(self._jobs[0].prompt) - cached
        return {"input_tokens": read, "cache_read_input_tokens": cached, "output_tokens": output}


def _content(block: Block, text: str) -> Json:
    if block.part == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": json.loads(text or "{}")}
    if block.part == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}
