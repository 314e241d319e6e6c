"""`POST /v1/completions`."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator

from longctx.inference.jobs import Event, Job, NewToken, Progress, TokenScore
from longctx.serving.api_error import ApiError
from longctx.serving.limits import MAX_JSON_VALUES, MAX_PROMPTS
from longctx.serving.protocols.answer import Json
from longctx.serving.protocols.choices import ChoicesAnswer, ChoicesRequest, by_id, bytes_of, token_name
from longctx.serving.protocols.request import TopLogprobs, choices_of
from longctx.serving.turns import Turns
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import IncrementalDecoder

_COMPLETION_TOKENS = 16


class CompletionRequest(ChoicesRequest):
    prompt_param = "prompt"

    prompt: Annotated[
        list[str | Annotated[list[int], Field(fail_fast=True)]], Field(min_length=1, max_length=MAX_PROMPTS)
    ]
    echo: bool = False
    logprobs: TopLogprobs | None = None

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

    def jobs(self, turns: Turns) -> list[Job]:
        if self.n * len(self.prompt) > MAX_PROMPTS:
            raise ApiError(400, "invalid_value", f"That is more than {MAX_PROMPTS} choices in all. Lower n.", "n")
        service = turns.service
        options = {"top_logprobs": self.logprobs, "score_prompt": self.echo and self.logprobs is not None}
        jobs = [
            self._job(service, ids, service.text_stops, _COMPLETION_TOKENS, continue_text=True, **options)
            for ids in map(service.encode_prompt, self.prompt)
        ]
        if self.echo and (self.n - 1) * sum(len(job.prompt) for job in jobs) > MAX_JSON_VALUES:
            message = f"The choices would echo more than {MAX_JSON_VALUES:,} tokens. Lower n."
            raise ApiError(400, "invalid_value", message, "n")
        return [choice for job in jobs for choice in choices_of(job, self.n)]

    def answer(self, model: str, turns: Turns, jobs: list[Job]) -> "CompletionAnswer":
        return CompletionAnswer(model, turns.service.tokenizer, jobs, self)


class CompletionAnswer(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, tokenizer: Tokenizer, jobs: Sequence[Job], request: CompletionRequest) -> None:
        super().__init__(model, tokenizer, jobs, request)
        self._decoders = [IncrementalDecoder(tokenizer, () if request.echo else job.prompt) for job in jobs]
        self._offsets, self._begun = [0] * len(jobs), set[int]()
        if request.echo:
            echoes = (each if isinstance(each, str) else tokenizer.decode(each) for each in request.prompt)
            self._texts = [[echo] for echo in echoes for _ in range(request.n)]

    def push(self, index: int, event: Event) -> None:
        super().push(index, event)
        match event:
            case Progress(_, scores):
                self._scores[index] += scores
            case NewToken(text, score):
                self._texts[index].append(text)
                self._scores[index] += [score] if score else []

    def _content(self, index: int, text: str, streaming: bool) -> Json:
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
            "tokens": [token_name(token, bytes_of(self._tokenizer, token)) for token in tokens],
            "token_logprobs": [*(None for _ in first), *(score.logprob for score in scores)],
            "top_logprobs": [*(None for _ in first), *map(self._by_text, scores)],
            "text_offset": offsets,
        }

    def _by_text(self, score: TokenScore) -> dict[str, float]:
        """The likeliest tokens and the one that is there. Of two with one text, the less likely goes by its id."""
        named: dict[str, float] = {}
        for token, logprob in (score.top | {score.token: score.logprob}).items():
            name = token_name(token, bytes_of(self._tokenizer, token))
            named[by_id(token) if name in named else name] = logprob
        return named
