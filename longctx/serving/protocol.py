"""The requests of OpenAI's protocol. A parameter is followed, cannot change the result, or is refused by name."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator, model_validator

from longctx.inference import Stops
from longctx.inference.jobs import Job, bytes_of_a_score
from longctx.runtime.sampling import Sampling
from longctx.serving.api_error import ApiError
from longctx.serving.limits import MAX_LOGPROBS, MAX_MESSAGES, MAX_PROMPTS, MAX_STOP_CHARS, MAX_STOPS
from longctx.serving.service import Service

_COMPLETION_TOKENS = 16

# These concern the bookkeeping of OpenAI's own service.
_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier"}
_WITHOUT_EFFECT |= {"prompt_cache_retention", "parallel_tool_calls", "include_obfuscation"}
# Clients send these whether or not they are in use.
_TURNED_OFF: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p")},
    **{name: [1] for name in ("n", "best_of")},
    **{name: [[]] for name in ("tools", "functions", "tool_calls", "annotations")},
    "logit_bias": [{}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}

_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {
            name: value
            for name, value in values.items()
            if not (value is None or name in _WITHOUT_EFFECT or value in _TURNED_OFF.get(name, ()))
        }


class _TextPart(_Object):
    type: Literal["text"]
    text: str


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_TextPart], Field(fail_fast=True)]

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class _StreamOptions(_Object):
    include_usage: bool = False


class GenerationRequest(_Object):
    """What the two endpoints have in common."""

    model: str | None = None
    max_tokens: NonNegativeInt | None = None
    max_completion_tokens: NonNegativeInt | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(gt=0)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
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

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ, so give only one")
        return self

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
        sampling = Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=seed,
            repetition_penalty=self.repetition_penalty,
        )
        stops = (Stops() if self.ignore_eos else stops).including(strings=self.stop)
        return Job(prompt, service.generation_config(prompt, length, sampling, stops), **options)


class ChatRequest(GenerationRequest):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0

    @model_validator(mode="after")
    def _logprobs_are_on(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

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
