"""`POST /v1/responses`, without stored state: a request carries its whole conversation."""

import time
from collections.abc import Iterable
from functools import cached_property
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator

from longctx.inference.jobs import Job
from longctx.serving.api_error import ApiError
from longctx.serving.limits import MAX_MESSAGES, MAX_TOOLS
from longctx.serving.protocols.answer import Block, BlockAnswer, CallReader, Json, new_id
from longctx.serving.protocols.chat import Effort, FunctionDefinition, JsonSchema, as_mode, schema_of
from longctx.serving.protocols.request import FunctionName, Object, TurnRequest, as_parts
from longctx.serving.turns import Turn, Turns, add_to_reply, call_for_template, thinking_options


class _Text(Object):
    ignored = ("annotations", "logprobs", "parsed")
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


_Texts = Annotated[list[_Text], Field(fail_fast=True), BeforeValidator(as_parts)]


def _joined(parts: list[_Text]) -> str:
    return "\n".join(part.text for part in parts)


class _Item(Object):
    ignored = ("id", "status", "phase", "parsed_arguments", "encrypted_content")


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: _Texts = []
    summary: _Texts = []


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Output(_Item):
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None
    output: _Texts


def _typed(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


_Input = Annotated[_Message | _Reasoning | _Call | _Output, Field(discriminator="type"), BeforeValidator(_typed)]


class _Tool(FunctionDefinition):
    type: Literal["function"]


class _Named(Object):
    type: Literal["function"]
    name: FunctionName


class _ToolChoice(Object):
    type: Literal["function", "allowed_tools"] = "function"
    mode: Literal["auto", "none", "required"] = "required"
    name: FunctionName | None = None
    tools: Annotated[list[_Named], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None


class _Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class _TextOptions(Object):
    format: _Format = _Format()


class _ReasoningOptions(Object):
    ignored = ("summary", "generate_summary")  # the reasoning comes in full
    effort: Effort | None = None


class ResponsesRequest(TurnRequest):
    prompt_param, length_params, ignored = "input", ("max_output_tokens", "max_tokens"), ("stream_options",)

    input: Annotated[list[_Input], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: NonNegativeInt | None = None
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[_ToolChoice, BeforeValidator(as_mode)] = _ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Field(fail_fast=True)] = []

    @field_validator("input", mode="before")
    @classmethod
    def _as_a_message(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @cached_property
    def turn(self) -> Turn:
        choice = self.tool_choice
        allowed = None if choice.tools is None else [tool.name for tool in choice.tools]
        return Turn(
            self._messages(),
            [tool.function() for tool in self.tools],
            tool_choice=choice.mode,
            chosen=[choice.name] if choice.name else allowed,
            parallel_calls=self.parallel_tool_calls and not choice.name,
            schema=schema_of(self.text.format.type, self.text.format),
            options=thinking_options(self.reasoning.effort),
            messages_param="input",
            schema_param="text",
        )

    def answer(self, model: str, turns: Turns, jobs: list[Job]) -> "ResponsesAnswer":
        return ResponsesAnswer(model, jobs[0], self, self._call_reader(turns))

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            match item:
                case _Message(role="assistant"):
                    add_to_reply(messages, "content", _joined(item.content))
                case _Message(role=role):
                    messages.append({"role": "user" if role == "user" else "system", "content": _joined(item.content)})
                case _Reasoning():
                    add_to_reply(messages, "reasoning_content", _joined(item.content or item.summary))
                case _Call():
                    add_to_reply(messages, "tool_calls", call_for_template(item.call_id, item.name, item.arguments))
                case _Output():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)})
        return messages


class ResponsesAnswer(BlockAnswer):
    def __init__(self, model: str, job: Job, request: ResponsesRequest, read_call: CallReader) -> None:
        super().__init__(job, read_call)
        self._numbers, choice = count(), request.tool_choice
        self._head = {
            **{"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model},
            **{"instructions": request.instructions, "max_output_tokens": request.max_output_tokens, "store": False},
            **{"error": None, "incomplete_details": None, "parallel_tool_calls": request.parallel_tool_calls},
            "tools": [tool.model_dump() for tool in request.tools],
            "tool_choice": choice.model_dump(exclude_unset=True) if "type" in choice.model_fields_set else choice.mode,
        }

    def opening(self) -> Iterable[Json]:
        response = self._head | {"status": "in_progress", "output": []}
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def closing(self) -> Iterable[Json]:
        response = self.whole()
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> Json:
        """OpenAI's client raises only if an event has the key `error`."""
        details = {"code": error.code, "message": str(error), "param": error.param}
        return {"type": "error", "sequence_number": next(self._numbers)} | details | error.body

    def whole(self) -> Json:
        end, prompt = self._finished[0], len(self._jobs[0].prompt)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": end.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": end.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + end.completion_tokens,
        }
        cut_off = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        status = cut_off if end.reason == "length" else {"status": "completed"}
        return {**self._head, **status, "output": [_item(block) for block in self._blocks], "usage": usage}

    def _started(self, block: Block) -> Iterable[Json]:
        empty: Json = {"arguments": ""} if block.part == "call" else {"content": []}
        item = _item(block) | empty | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.part != "call":
            yield self._event("content_part.added", **_place(block), part=_part(block, ""))

    def _added(self, block: Block, text: str) -> Json:
        return self._about_text(block, "delta", delta=text)

    def _stopped(self, block: Block) -> Iterable[Json]:
        if block.part == "call":
            yield self._about_text(block, "done", name=block.name, arguments=block.text)
        else:
            yield self._about_text(block, "done", text=block.text)
            yield self._event("content_part.done", **_place(block), part=_part(block, block.text))
        yield self._event("output_item.done", output_index=block.index, item=_item(block))

    def _about_text(self, block: Block, change: str, **fields: Any) -> Json:
        kind = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}[block.part]
        logprobs: Json = {"logprobs": []} if block.part == "text" else {}
        return self._event(f"{kind}.{change}", **_place(block), **logprobs, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _item_id(block: Block) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[block.part] + block.id


def _place(block: Block) -> Json:
    within = {} if block.part == "call" else {"content_index": 0}
    return {"item_id": _item_id(block), "output_index": block.index, **within}


def _part(block: Block, text: str) -> Json:
    if block.part == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}


def _item(block: Block) -> Json:
    item: Json = {"id": _item_id(block), "status": "completed"}
    if block.part == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return item | {"type": "function_call"} | call
    kind: Json = (
        {"type": "message", "role": "assistant"} if block.part == "text" else {"type": "reasoning", "summary": []}
    )
    return item | kind | {"content": [_part(block, block.text)]}
