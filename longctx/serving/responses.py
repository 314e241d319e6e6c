"""From the events of a request's jobs to the chunks, or the whole response, of OpenAI's protocol."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, ClassVar

from longctx.inference.jobs import Event, Failed, Finished, Job, NewToken, Progress, TokenScore
from longctx.serving.api_error import ApiError
from longctx.serving.protocol import CompletionRequest
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import IncrementalDecoder

Json = dict[str, Any]


class Answer(ABC):
    """Collects the text and the log-probabilities of each choice. `chunks` and `whole` take them out again."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, tokenizer: Tokenizer, jobs: Sequence[Job]) -> None:
        self._tokenizer, self._jobs = tokenizer, jobs
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._texts: list[list[str]] = [[] for _ in jobs]
        self._scores: list[list[TokenScore]] = [[] for _ in jobs]
        self._finished: dict[int, Finished] = {}

    def push(self, index: int, event: Event) -> None:
        match event:
            case Progress(_, scores):
                self._scores[index] += scores
            case NewToken(text, score):
                self._texts[index].append(text)
                self._scores[index] += [score] if score else []
            case Finished():
                self._finished[index] = event
            case Failed(message, is_temporary=True):
                raise ApiError(503, "server_stopping", message)
            case Failed(message):
                raise ApiError(500, "generation_failed", message)

    def opening(self) -> Iterator[Json]:
        """The chunks that precede the first token."""
        return iter(())

    def chunks(self, index: int) -> Iterator[Json]:
        """What a choice has gained since the last call, if anything."""
        if any(self._texts[index]) or self._scores[index] or index in self._finished:
            yield self._chunk([self._take(index, streaming=True)])

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def whole(self) -> Json:
        choices = [self._take(index, streaming=False) for index in range(len(self._jobs))]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _content(self, text: str, streaming: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, scores: Sequence[TokenScore]) -> Json: ...

    def _take(self, index: int, *, streaming: bool) -> Json:
        text, scores = "".join(self._texts[index]), self._scores[index]
        self._texts[index], self._scores[index] = [], []
        return {
            "index": index,
            **self._content(text, streaming),
            "logprobs": None if self._jobs[index].top_logprobs is None else self._logprobs(index, scores),
            "finish_reason": self._finished[index].reason if index in self._finished else None,
        }

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_object, "choices": choices}

    def _usage(self) -> Json:
        prompt = sum(len(job.prompt) for job in self._jobs)
        completion = sum(each.completion_tokens for each in self._finished.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in self._finished.values())},
        }


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Json]:
        yield self._chunk([{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}])

    def _content(self, text: str, streaming: bool) -> Json:
        if streaming:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text}}

    def _logprobs(self, index: int, scores: Sequence[TokenScore]) -> Json:
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*each) for each in top.items()]}
            for token, logprob, top in scores
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        text = _text_of(self._tokenizer, token)
        return {"token": text or _by_id(token), "logprob": logprob, "bytes": list(text.encode()) or None}


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, tokenizer: Tokenizer, jobs: Sequence[Job], request: CompletionRequest) -> None:
        super().__init__(model, tokenizer, jobs)
        self._decoders = [IncrementalDecoder(tokenizer, () if request.echo else job.prompt) for job in jobs]
        self._offsets, self._begun = [0] * len(jobs), set[int]()
        if request.echo:
            self._texts = [[each if isinstance(each, str) else tokenizer.decode(each)] for each in request.prompt]

    def _content(self, text: str, streaming: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, scores: Sequence[TokenScore]) -> Json:
        job = self._jobs[index]
        first = job.prompt[:1] if job.score_prompt and index not in self._begun else []  # nothing predicts it
        self._begun.add(index)
        tokens, offsets = [*first, *(score.token for score in scores)], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].push(token))
        return {
            "tokens": [_text_of(self._tokenizer, token) or _by_id(token) for token in tokens],
            "token_logprobs": [*(None for _ in first), *(score.logprob for score in scores)],
            "top_logprobs": [*(None for _ in first), *(self._by_text(score.top) for score in scores)],
            "text_offset": offsets,
        }

    def _by_text(self, top: dict[int, float]) -> dict[str, float]:
        """Of two tokens with one text, the less likely goes by its id."""
        named: dict[str, float] = {}
        for token, logprob in top.items():
            text = _text_of(self._tokenizer, token)
            named[text if text and text not in named else _by_id(token)] = logprob
        return named


@lru_cache(maxsize=2**16)
def _text_of(tokenizer: Tokenizer, token: int) -> str:
    """As it reads within a text, so with its leading space. Empty for a control token or part of a character."""
    text = IncrementalDecoder(tokenizer, tokenizer.encode("a")).push(token)
    return "" if "\ufffd" in text else text


def _by_id(token: int) -> str:
    return f"token_id:{token}"
