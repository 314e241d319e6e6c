"""From the events of a request's jobs to the chunks, or the whole response, of OpenAI's protocol."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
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

    def __init__(self, model: str, tokenizer: Tokenizer, jobs: Sequence[Job]) -> None:
        super().__init__(model, tokenizer, jobs)
        self._decoder, self._held = IncrementalDecoder(tokenizer), deque[tuple[int, TokenScore]]()
        self._decoded = self._shown = 0  # characters
        self._has_text = False

    def push(self, index: int, event: Event) -> None:
        """A token's score waits for its text, so that a stop string's tokens are left out as the string is."""
        if isinstance(event, NewToken) and event.score is not None:
            self._held.append((self._decoded, event.score))
            self._decoded += len(self._decoder.push(event.score.token))
            self._shown += len(event.text)
            event = event._replace(score=None)
        super().push(index, event)
        is_whole = isinstance(event, Finished) and self._decoded <= self._shown
        while self._held and (is_whole or self._held[0][0] < self._shown):
            self._scores[index].append(self._held.popleft()[1])

    def opening(self) -> Iterator[Json]:
        yield self._chunk([{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}])

    def _content(self, text: str, streaming: bool) -> Json:
        if streaming:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, index: int, scores: Sequence[TokenScore]) -> Json:
        content = []
        for token, logprob, top in scores:
            content.append(self._entry(token, logprob) | {"top_logprobs": [self._entry(*each) for each in top.items()]})
            self._has_text = self._has_text or bool(_bytes_of(self._tokenizer, token))
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        raw = _bytes_of(self._tokenizer, token)
        if not (self._has_text or self._tokenizer.decode([token]).startswith(" ")):
            raw = raw.removeprefix(b" ")  # as SentencePiece drops it from the start of a text
        return {"token": _name(token, raw), "logprob": logprob, "bytes": list(raw)}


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
            "tokens": [_name(token, _bytes_of(self._tokenizer, token)) for token in tokens],
            "token_logprobs": [*(None for _ in first), *(score.logprob for score in scores)],
            "top_logprobs": [*(None for _ in first), *map(self._by_text, scores)],
            "text_offset": offsets,
        }

    def _by_text(self, score: TokenScore) -> dict[str, float]:
        """The likeliest tokens and the one that is there. Of two with one text, the less likely goes by its id."""
        named: dict[str, float] = {}
        for token, logprob in (score.top | {score.token: score.logprob}).items():
            name = _name(token, _bytes_of(self._tokenizer, token))
            named[_by_id(token) if name in named else name] = logprob
        return named


@lru_cache(maxsize=2**16)
def _bytes_of(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.token_bytes(token)


def _name(token: int, raw: bytes) -> str:
    """A control token, or part of a character, goes by its id."""
    try:
        return raw.decode() or _by_id(token)
    except UnicodeDecodeError:
        return _by_id(token)


def _by_id(token: int) -> str:
    return f"token_id:{token}"
