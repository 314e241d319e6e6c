"""`POST /v1/chat/completions`."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from longctx.inference.jobs import Event, Finished, Job, NewToken, TokenScore, bytes_of_a_score
from longctx.serving.grammars import ANY_OBJECT, Schema
from longctx.serving.limits import MAX_MESSAGES, MAX_TOOLS
from longctx.serving.protocols.answer import CallReader, Json, new_id
from longctx.serving.protocols.choices import ChoicesAnswer, ChoicesRequest, bytes_of, token_name
from longctx.serving.protocols.request import FunctionName, Object, TopLogprobs, TurnRequest, as_parts, choices_of
from longctx.serving.service import Service
from longctx.serving.syntax import Call
from longctx.serving.turns import Function, Turn, Turns, call_for_template, thinking_options
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import IncrementalDecoder

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_SET_BY_THE_SERVER = ("messages", "tools", "add_generation_prompt", "strftime_now")


class _TextPart(Object):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refusal_as_text(cls, part: Any) -> Any:
        is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
        return {"type": "text", "text": part.get("refusal")} if is_refusal else part


class _CalledFunction(Object):
    ignored = ("parsed_arguments",)
    name: str
    arguments: str


class _Call(Object):
    ignored = ("index",)
    type: Literal["function"] = "function"
    id: str = ""
    function: _CalledFunction


class _Message(Object):
    ignored = ("parsed",)
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_TextPart], Field(fail_fast=True), BeforeValidator(as_parts)]
    name: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: Annotated[list[_Call], Field(fail_fast=True)] = []
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_reply_may_be_empty(cls, values: Any) -> Any:
        is_empty = isinstance(values, dict) and values.get("role") == "assistant" and values.get("content") is None
        return values | {"content": []} if is_empty else values

    @model_validator(mode="after")
    def _only_a_reply_calls(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the role assistant has tool_calls")
        return self

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        texts = [part.text for part in self.content] + ([self.refusal] if self.refusal else [])
        calls = [call_for_template(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        others: Json = {"name": self.name, "reasoning_content": self.reasoning_content}
        others |= {"tool_calls": calls, "tool_call_id": self.tool_call_id}
        return {"role": role, "content": "\n".join(texts)} | {name: value for name, value in others.items() if value}


class FunctionDefinition(Object):
    name: FunctionName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def function(self) -> Function:
        return Function(self.name, self.description, self.parameters, self.strict)


class _Tool(Object):
    type: Literal["function"]
    function: FunctionDefinition


class _ToolChoice(Object):
    type: Literal["function"] = "function"
    mode: Literal["auto", "none", "required"] = "required"
    function: FunctionDefinition | None = None


class JsonSchema(Object):
    ignored = ("name", "description", "strict")
    value: Json = Field(default={}, alias="schema")


class _Format(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema = JsonSchema()


def schema_of(kind: str, given: JsonSchema) -> Schema | None:
    return None if kind == "text" else (kind == "json_schema" and given.value) or ANY_OBJECT


def as_mode(choice: Any) -> Any:
    return {"mode": choice} if isinstance(choice, str) else choice


class ChatRequest(ChoicesRequest, TurnRequest):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[_ToolChoice, BeforeValidator(as_mode)] = _ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    response_format: _Format = _Format()
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients turn it off to continue a message
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @field_validator("top_logprobs")
    @classmethod
    def _logprobs_are_on(cls, count: int, info: ValidationInfo) -> int:
        if count and not info.data.get("logprobs"):
            raise ValueError("it needs logprobs to be true")
        return count

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_further_variables(cls, options: Json) -> Json:
        if taken := [name for name in options if name in _SET_BY_THE_SERVER or name.endswith("_token")]:
            raise ValueError(f"the server sets {taken[0][:80]} itself")
        return options

    @field_validator("add_generation_prompt")
    @classmethod
    def _either_starts_or_continues(cls, starts: bool, info: ValidationInfo) -> bool:
        if starts == info.data.get("continue_final_message"):
            raise ValueError("it must be the opposite of continue_final_message")
        return starts

    @cached_property
    def turn(self) -> Turn:
        choice = self.tool_choice
        return Turn(
            [message.for_template() for message in self.messages],
            [tool.function.function() for tool in self.tools],
            tool_choice=choice.mode,
            chosen=[choice.function.name] if choice.function else None,
            parallel_calls=self.parallel_tool_calls and not choice.function,
            schema=schema_of(self.response_format.type, self.response_format.json_schema),
            options=thinking_options(self.reasoning_effort) | self.chat_template_kwargs,
            continues=self.continue_final_message,
        )

    def jobs(self, turns: Turns) -> list[Job]:
        (job,) = super().jobs(turns)
        job.top_logprobs = self.top_logprobs if self.logprobs else None
        return choices_of(job, self.n)

    def answer(self, model: str, turns: Turns, jobs: list[Job]) -> "ChatAnswer":
        return ChatAnswer(model, turns.service.tokenizer, jobs, self, self._call_reader(turns))

    def _default_length(self, service: Service, prompt: list[int]) -> int | None:
        fitting = service.scheduler.max_score_bytes // bytes_of_a_score(self.top_logprobs) // self.n
        return max(int(fitting), 1) if self.logprobs and fitting <= service.max_context - len(prompt) else None


@dataclass
class _Choice:
    decoder: IncrementalDecoder
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    calls_sent: int = 0
    held: deque[tuple[int, TokenScore]] = field(default_factory=deque)  # scores, by where their tokens' text starts
    decoded: int = 0  # characters
    shown: int = 0
    has_text: bool = False


class ChatAnswer(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, model: str, tokenizer: Tokenizer, jobs: Sequence[Job], request: ChoicesRequest, read_call: CallReader
    ) -> None:
        super().__init__(model, tokenizer, jobs, request)
        self._read_call, self._reasoning_tokens = read_call, 0
        self._choices = [_Choice(IncrementalDecoder(tokenizer), has_text=job.continue_text) for job in jobs]

    def push(self, index: int, event: Event) -> None:
        super().push(index, event)
        choice = self._choices[index]
        match event:
            case NewToken(text, part="reasoning"):
                choice.reasoning.append(text)
                self._reasoning_tokens += 1
            case NewToken(text, score, part):
                match self._read_call(text) if text and part == "call" else text:
                    case Call(name, arguments):
                        choice.calls.append(call_for_template(new_id("call_"), name, arguments))
                    case str(text):
                        self._texts[index].append(text)
                        choice.shown += len(text)
                if score is not None:
                    choice.held.append((choice.decoded, score))
                    choice.decoded += len(choice.decoder.push(score.token))
        # A token's score waits for its text, so that a stop string's tokens are left out as the string is.
        is_whole = isinstance(event, Finished) and event.stop_string is None
        while choice.held and (is_whole or choice.held[0][0] < choice.shown):
            self._scores[index].append(choice.held.popleft()[1])

    def opening(self) -> Iterable[Json]:
        for index in range(len(self._jobs)):
            yield self._chunk([{"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}])

    def _has_news(self, index: int) -> bool:
        choice = self._choices[index]
        return super()._has_news(index) or any(choice.reasoning) or len(choice.calls) > choice.calls_sent

    def _content(self, index: int, text: str, streaming: bool) -> Json:
        choice, end = self._choices[index], self._finished.get(index)
        numbered = [{"index": number, **call} for number, call in enumerate(choice.calls)][choice.calls_sent :]
        parts: Json = {"content": text, "reasoning_content": "".join(choice.reasoning)}
        parts["tool_calls"] = numbered if streaming else choice.calls
        choice.reasoning, choice.calls_sent = [], len(choice.calls)
        given = {name: value for name, value in parts.items() if value}
        reason = {"finish_reason": "tool_calls"} if choice.calls and end and end.reason == "stop" else {}
        if streaming:
            return {"delta": given, **reason}
        empty = {"role": "assistant", "content": None if choice.calls else "", "refusal": None}
        return {"message": empty | given, **reason}

    def _usage(self) -> Json:
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens}}

    def _logprobs(self, index: int, scores: Sequence[TokenScore]) -> Json:
        choice, content = self._choices[index], []
        for token, logprob, top in scores:
            likeliest = [self._entry(choice, *each) for each in top.items()]
            content.append(self._entry(choice, token, logprob) | {"top_logprobs": likeliest})
            choice.has_text = choice.has_text or bool(bytes_of(self._tokenizer, token))
        return {"content": content, "refusal": None}

    def _entry(self, choice: _Choice, token: int, logprob: float) -> Json:
        raw = bytes_of(self._tokenizer, token)
        if not (choice.has_text or self._tokenizer.decode([token]).startswith(" ")):
            raw = raw.removeprefix(b" ")  # as SentencePiece drops it from the start of a text
        return {"token": token_name(token, raw), "logprob": logprob, "bytes": list(raw)}
