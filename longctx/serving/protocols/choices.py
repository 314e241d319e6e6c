"""What OpenAI's completions and chat completions share: a response with a choice for each job."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt

from longctx.inference.jobs import Job, TokenScore
from longctx.serving.api_error import ApiError
from longctx.serving.limits import MAX_PROMPTS
from longctx.serving.protocols.answer import Answer, Json, new_id
from longctx.serving.protocols.request import GenerationRequest, Object
from longctx.tokenizers import Tokenizer


class _StreamOptions(Object):
    include_usage: bool = False


class ChoicesRequest(GenerationRequest):
    length_params = ("max_tokens", "max_completion_tokens")

    max_completion_tokens: NonNegativeInt | None = None
    n: Annotated[int, Field(ge=1, le=MAX_PROMPTS)] = 1
    stream_options: _StreamOptions = _StreamOptions()


class ChoicesAnswer(Answer):
    """Collects the text and the log-probabilities of each choice. `chunks` and `whole` take them out again."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    last_line = "data: [DONE]\n\n"

    def __init__(self, model: str, tokenizer: Tokenizer, jobs: Sequence[Job], request: ChoicesRequest) -> None:
        super().__init__(jobs)
        self._tokenizer, self._per_prompt = tokenizer, request.n
        self._streams_usage = request.stream_options.include_usage
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._texts: list[list[str]] = [[] for _ in jobs]
        self._scores: list[list[TokenScore]] = [[] for _ in jobs]

    def chunks(self, index: int) -> Iterable[Json]:
        if self._has_news(index):
            yield self._chunk([self._take(index, streaming=True)])

    def closing(self) -> Iterable[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._streams_usage else []

    def failure(self, error: ApiError) -> Json:
        return error.body

    def whole(self) -> Json:
        choices = [self._take(index, streaming=False) for index in range(len(self._jobs))]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _content(self, index: int, text: str, streaming: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, scores: Sequence[TokenScore]) -> Json: ...

    def _has_news(self, index: int) -> bool:
        return any(self._texts[index]) or bool(self._scores[index]) or index in self._finished

    def _take(self, index: int, *, streaming: bool) -> Json:
        text, scores = "".join(self._texts[index]), self._scores[index]
        self._texts[index], self._scores[index] = [], []
        return {
            "index": index,
            "logprobs": None if self._jobs[index].top_logprobs is None else self._logprobs(index, scores),
            "finish_reason": self._finished[index].reason if index in self._finished else None,
            **self._content(index, text, streaming),
        }

    def _chunk(self, choices: list[Json]) -> Json:
        usage: Json = {"usage": None} if self._streams_usage else {}
        return self._head | {"object": self.chunk_object, "choices": choices} | usage

    def _usage(self) -> Json:
        firsts = range(0, len(self._jobs), self._per_prompt)  # a prompt counts once, however many choices it has
        prompt = sum(len(self._jobs[index].prompt) for index in firsts)
        cached = sum(each.cached_tokens for index, each in self._finished.items() if index in firsts)
        completion = sum(each.completion_tokens for each in self._finished.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


@lru_cache(maxsize=2**16)
def bytes_of(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.token_bytes(token)


def token_name(token: int, raw: bytes) -> str:
    """A control token, or part of a character, goes by its id."""
    try:
        return raw.decode() or by_id(token)
    except UnicodeDecodeError:
        return by_id(token)


def by_id(token: int) -> str:
    return f"token_id:{token}"
