"""The requests of OpenAI's protocol. A parameter is followed, cannot change the result, or is refused by name."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from longctx.inference import Stops
from longctx.inference.jobs import Job, bytes_of_a_score
from longctx.runtime.sampling import Sampling
from longctx.serving.api_error import ApiError
from longctx.serving.limits import MAX_LOGPROBS, MAX_MESSAGES, MAX_PROMPTS, MAX_STOP_CHARS, MAX_STOPS
from longctx.serving.service import ContextError, Service

_COMPLETION_TOKENS = 16

# These concern the bookkeeping and the speed of a service, and not its replies.
_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier"}
_WITHOUT_EFFECT |= {"prompt_cache_retention", "parallel_tool_calls", "include_obfuscation", "prediction"}
_WITHOUT_EFFECT |= {"prompt_cache_options", "prompt_cache_breakpoint", "cache_control"}
# Clients send these whether or not they are in use.
_TURNED_OFF: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p")},
    **{name: [1] for name in ("n", "best_of")},
    **{name: [[]] for name in ("tools", "functions", "tool_calls", "annotations")},
    "logit_bias": [{}],
    "suffix": [""],
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "verbosity": ["medium"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"], []],
}

_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_StopString = Annotated[str, Field(max_length=MAX_STOP_CHARS)]


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {name: value for name, value in values.items() if not _changes_nothing(name, value)}
        # One unknown name is enough to refuse, and an error for each of very many would take long.
        known = cls.model_fields
        unknown = next((name for name in given if name not in known), None)
        return {name: value for name, value in given.items() if name in known or name == unknown}


def _changes_nothing(name: str, value: Any) -> bool:
    if name == "logit_bias" and isinstance(value, dict):
        return not any(value.values())
    return value is None or name in _WITHOUT_EFFECT or value in _TURNED_OFF.get(name, ())


class _TextPart(_Object):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refusal_as_text(cls, part: Any) -> Any:
        is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
        return {"type": "text", "text": part.get("refusal")} if is_refusal else part


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_TextPart], Field(fail_fast=True)]
    name: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_reply_may_be_empty(cls, values: Any) -> Any:
        is_empty = isinstance(values, dict) and values.get("role") == "assistant" and values.get("content") is None
        return values | {"content": []} if is_empty else values

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        texts = [part.text for part in self.content] + ([self.refusal] if self.refusal else [])
        others = {"name": self.name, "reasoning_content": self.reasoning_content}
        return {"role": role, "content": "\n".join(texts)} | {name: text for name, text in others.items() if text}


class _StreamOptions(_Object):
    include_usage: bool = False


class GenerationRequest(_Object):
    """What the two endpoints have in common."""

    model: str | None = None
    max_tokens: NonNegativeInt | None = None
    max_completion_tokens: NonNegativeInt | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 turn it off
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    seed: int | None = None
    stop: Annotated[list[_StopString], Field(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    cache_salt: str = ""
    prompt_cache_key: str = ""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            values = json.loads(body.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _refusal(error) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("max_completion_tokens")
    @classmethod
    def _one_length(cls, length: int, info: ValidationInfo) -> int:
        if info.data.get("max_tokens") not in (None, length):
            raise ValueError("it and max_tokens differ, so give only one")
        return length

    def cache_scope(self, client: str) -> str:
        """Requests share cached prefixes only if this is the same."""
        parts = [client, self.cache_salt, self.prompt_cache_key]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if any(parts) else ""

    def jobs(self, service: Service) -> list[Job]:
        """One for each choice. This tokenizes the prompts, which may take seconds."""
        raise NotImplementedError

    def _job(self, service: Service, prompt: list[int], stops: Stops, length: int | None, **options: Any) -> Job:
        length = next((n for n in (self.max_tokens, self.max_completion_tokens) if n is not None), length)
        seed = None if self.seed is None else self.seed % 2**63
        top_k = service.vocab if self.top_k is not None and not 0 < self.top_k < service.vocab else self.top_k
        sampling = Sampling(
            temperature=self.temperature,
            top_k=1 if self.top_p == 0 else top_k,
            top_p=self.top_p or None,
            seed=seed,
            repetition_penalty=self.repetition_penalty,
        )
        stops = (Stops() if self.ignore_eos else stops).including(strings=filter(None, self.stop))
        try:
            return Job(prompt, service.generation_config(prompt, length, sampling, stops), **options)
        except ContextError as error:
            if len(prompt) > service.max_context:
                raise
            param = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
            raise ApiError(400, "context_length_exceeded", str(error), param) from None


class ChatRequest(GenerationRequest):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0

    @field_validator("top_logprobs")
    @classmethod
    def _logprobs_are_on(cls, count: int, info: ValidationInfo) -> int:
        if count and not info.data.get("logprobs"):
            raise ValueError("it needs logprobs to be true")
        return count

    def jobs(self, service: Service) -> list[Job]:
        prompt = service.encode_chat([message.for_template() for message in self.messages])
        top, length = self.top_logprobs if self.logprobs else None, None
        fitting = service.scheduler.max_score_bytes // bytes_of_a_score(self.top_logprobs)
        if self.logprobs and fitting <= service.max_context - len(prompt):
            length = max(int(fitting), 1)
        return [self._job(service, prompt, service.chat_stops, length, top_logprobs=top)]


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        list[str | Annotated[list[int], Field(fail_fast=True)]], Field(min_length=1, max_length=MAX_PROMPTS)
    ]
    echo: bool = False
    logprobs: _TopLogprobs | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_starts_a_document(cls, values: Any) -> Any:
        is_null = isinstance(values, dict) and values.get("prompt", "") is None
        return values | {"prompt": ""} if is_null else values

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
        return [prompt] if is_one else prompt

    def jobs(self, service: Service) -> list[Job]:
        options = {"top_logprobs": self.logprobs, "score_prompt": self.echo and self.logprobs is not None}
        return [
            self._job(service, ids, service.text_stops, _COMPLETION_TOKENS, continue_text=True, **options)
            for ids in map(service.encode_prompt, self.prompt)
        ]


def _refusal(error: ValidationError) -> ApiError:
    problem = error.errors(include_input=False)[0]
    path = [str(part)[:80] for part in problem["loc"]]
    if path[:1] == ["prompt"] and problem["type"] not in ("missing", "too_long"):
        message = "prompt must be a string, a list of strings, a list of ids or a list of such lists, and not empty."
        return ApiError(400, "invalid_value", message, "prompt")
    param = ".".join(path) or None
    match problem["type"]:
        case "extra_forbidden":
            off = "".join(f", or send {json.dumps(value)}" for value in _TURNED_OFF.get(path[-1], [])[:1])
            return ApiError(400, "unsupported_parameter", f"{param} is not supported. Leave it out{off}.", param)
        case "missing":
            return ApiError(400, "missing_parameter", f"{param} is missing. Add it.", param)
        case "model_type":
            cause = "it must be a JSON object"
        case "value_error":
            cause = str(problem["ctx"]["error"])
        case _:
            cause = problem["msg"][0].lower() + problem["msg"][1:]
    return ApiError(400, "invalid_value", f"{param or 'The body'} is not valid: {cause}.", param)
