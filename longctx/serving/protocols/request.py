"""What all requests have in common. A parameter is followed, cannot change the result, or is refused by name."""

import hashlib
import json
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator, model_validator

from longctx.inference import Stops
from longctx.inference.jobs import Job
from longctx.runtime.sampling import Sampling
from longctx.serving.api_error import ApiError
from longctx.serving.limits import MAX_BIASES, MAX_LOGPROBS, MAX_STOP_CHARS, MAX_STOPS
from longctx.serving.protocols.answer import Answer, CallReader
from longctx.serving.service import ContextError, Service
from longctx.serving.turns import Turn, Turns

# These concern the bookkeeping and the speed of a service, and not its replies.
_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "include_obfuscation"}
_WITHOUT_EFFECT |= {"prompt_cache_retention", "prompt_cache_options", "prompt_cache_breakpoint", "cache_control"}
_WITHOUT_EFFECT |= {"prediction", "speed", "inference_geo", "eager_input_streaming"}
# Clients send these whether or not they are in use.
_TURNED_OFF: dict[str, list[Any]] = {
    **{name: [[]] for name in ("functions", "annotations", "citations", "logprobs", "context_management")},
    **{name: [False] for name in ("background", "defer_loading")},
    "best_of": [1],
    "top_logprobs": [0],
    "suffix": [""],
    "function_call": ["none", "auto"],
    "verbosity": ["medium"],
    "modalities": [["text"], []],
    "truncation": ["disabled"],
}

TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
StopStrings = Annotated[list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]], Field(max_length=MAX_STOPS)]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]]


class Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    ignored: ClassVar[tuple[str, ...]] = ()  # such as the ids and states that a client sends back with a reply

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        known = {field.alias or name for name, field in cls.model_fields.items()}
        given = {name: value for name, value in values.items() if value is not None and name not in cls.ignored}
        # One unknown name is enough to refuse, and an error for each of very many would take long.
        unknown = next((name for name in given if name not in known and not _changes_nothing(name, given[name])), None)
        return {name: value for name, value in given.items() if name in known or name == unknown}


def _changes_nothing(name: str, value: Any) -> bool:
    return name in _WITHOUT_EFFECT or value in _TURNED_OFF.get(name, ())


def as_parts(content: Any) -> Any:
    """Wherever a protocol has a list of text parts, a string stands for one."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class GenerationRequest(Object):
    prompt_param: ClassVar[str] = "messages"
    length_params: ClassVar[tuple[str, ...]] = ("max_tokens",)

    model: str | None = None
    max_tokens: NonNegativeInt | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 turn it off
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: _Biases = {}
    seed: int | None = None
    stop: StopStrings = []
    ignore_eos: bool = False
    stream: bool = False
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
            raise _refusal(error, cls.prompt_param) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:  # before there is an error for each
            raise ValueError(f"it has more than {MAX_BIASES:,} tokens")
        return biases

    @property
    def has_schema(self) -> bool:
        """Whether `jobs` may compile one of the client's."""
        return False

    def cache_scope(self, client: str) -> str:
        """Requests share cached prefixes only if this is the same."""
        parts = [client, self.cache_salt, self.prompt_cache_key]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if any(parts) else ""

    def jobs(self, turns: Turns) -> list[Job]:
        """One for each choice. This tokenizes the prompts, which may take seconds."""
        raise NotImplementedError

    def answer(self, model: str, turns: Turns, jobs: list[Job]) -> Answer:
        raise NotImplementedError

    def _stop_strings(self) -> list[str]:
        return self.stop

    def _job(self, service: Service, prompt: list[int], stops: Stops, length: int | None, **options: Any) -> Job:
        """`length` is the default."""
        lengths = {name: given for name in self.length_params if (given := getattr(self, name)) is not None}
        param, length = max(lengths.items(), default=(self.length_params[0], length))
        if len(set(lengths.values())) > 1:
            message = f"{' and '.join(lengths)} differ. Give only one."
            raise ApiError(400, "invalid_value", message, self.length_params[-1])
        stops = (Stops() if self.ignore_eos else stops).including(strings=filter(None, self._stop_strings()))
        try:
            return Job(
                prompt, service.generation_config(prompt, length, self._sampling(service.vocab), stops), **options
            )
        except ContextError as error:
            if len(prompt) > service.max_context:
                raise
            raise ApiError(400, "context_length_exceeded", str(error), param) from None

    def _sampling(self, vocab: int) -> Sampling:
        biases = tuple((int(token), bias) for token, bias in self.logit_bias.items() if bias)
        if biases and (last := max(biases)[0]) >= vocab:
            message = f"logit_bias names {last}, outside the vocabulary of {vocab:,}. Use the model's tokenizer."
            raise ApiError(400, "invalid_value", message, "logit_bias")
        top_k = vocab if self.top_k is not None and not 0 < self.top_k < vocab else self.top_k
        return Sampling(
            temperature=self.temperature,
            top_k=1 if self.top_p == 0 else top_k,
            top_p=self.top_p or None,
            min_p=self.min_p,
            seed=None if self.seed is None else self.seed % 2**63,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=biases,
        )


class TurnRequest(GenerationRequest):
    """A request for the next turn of a conversation. A protocol only has to say what that is."""

    @cached_property
    def turn(self) -> Turn:
        raise NotImplementedError

    @property
    def has_schema(self) -> bool:
        turn = self.turn
        return turn.schema is not None or turn.tool_choice == "required" or any(each.strict for each in turn.functions)

    def jobs(self, turns: Turns) -> list[Job]:
        ids, marks, grammar = turns.prompt(turn := self.turn)
        if grammar and self.ignore_eos:
            message = "A reply with a schema or tools has to end. Leave out ignore_eos."
            raise ApiError(400, "invalid_value", message, "ignore_eos")
        service, options = turns.service, {"marks": marks, "grammar": grammar, "continue_text": turn.continues}
        return [self._job(service, ids, service.chat_stops, self._default_length(service, ids), **options)]

    def _call_reader(self, turns: Turns) -> CallReader:
        return partial(turns.syntax.read_call, tools=self.turn.tools)

    def _default_length(self, service: Service, prompt: list[int]) -> int | None:
        return None


def choices_of(job: Job, count: int) -> list[Job]:
    """The job and more like it. Choice i has the reply that the seed plus i gives alone."""
    sampling = job.config.sampling
    assert sampling.seed is not None
    others = (sampling.model_copy(update={"seed": (sampling.seed + index) % 2**63}) for index in range(1, count))
    configs = (job.config._replace(sampling=each) for each in others)
    return [job, *(replace(job, config=config, grammar=job.grammar and job.grammar.copy()) for config in configs)]


def _refusal(error: ValidationError, prompt_param: str) -> ApiError:
    problem = error.errors(include_input=False)[0]
    path = [str(part)[:80] for part in problem["loc"]]
    if path[:1] == ["prompt"] == [prompt_param] and problem["type"] not in ("missing", "too_long"):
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
            cause = problem["msg"][0].lower() + problem["msg"][1:300]
    return ApiError(400, "invalid_value", f"{param or 'The body'} is not valid: {cause}.", param)
