"""What is asked of a `Scheduler`, and what it reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from longctx.errors import not_finite
from longctx.inference.engine import GenerationConfig
from longctx.inference.parts import Marks, Part
from longctx.runtime.sampling.grammar import Grammar

_SCORE_BYTES, _ALTERNATIVE_BYTES = 1500, 500


class TokenScore(NamedTuple):
    """Log-probabilities by the model's own distribution, before any temperature."""

    token: int
    logprob: float
    top: dict[int, float]  # of the likeliest tokens there, likeliest first


def score_tokens(logits: Tensor, tokens: Tensor, top: int) -> list[TokenScore]:
    """Score `tokens` [N] by `logits` [N, V]."""
    if not logits.isfinite().all():
        raise not_finite("logits")
    logprobs = logits.float().log_softmax(-1)
    own, (values, ids) = logprobs.gather(1, tokens[:, None])[:, 0], logprobs.topk(min(top, logits.shape[1]))
    rows = zip(tokens.tolist(), own.tolist(), ids.tolist(), values.tolist(), strict=True)
    return [TokenScore(token, logprob, dict(zip(*best, strict=True))) for token, logprob, *best in rows]


class Progress(NamedTuple):
    """More of the prompt has been read, or found in the prefix cache."""

    tokens: int
    scores: list[TokenScore]  # with `score_prompt`, of the prompt's next tokens from its second on


class NewToken(NamedTuple):
    text: str  # that has become certain, which may be none
    score: TokenScore | None  # only the tokens of the part "text" have one
    part: Part = "text"


class Finished(NamedTuple):
    reason: Literal["length", "stop"]
    cached_tokens: int
    completion_tokens: int
    stop_string: str | None = None  # that has ended the reply


class Failed(NamedTuple):
    message: str
    is_temporary: bool = False  # the same job may well succeed later


Event = Progress | NewToken | Finished | Failed


@dataclass(eq=False)
class Job:
    """One prompt to complete."""

    prompt: list[int]
    config: GenerationConfig
    continue_text: bool = False  # as in `TextGenerator.generate`
    marks: Marks = field(default_factory=Marks)
    grammar: Grammar | None = None  # its own, as it keeps the place in the reply
    top_logprobs: int | None = None  # score each new token, and this many of the likeliest
    score_prompt: bool = False  # score the prompt's tokens too, which takes reading all of them
    cache_scope: str = ""  # it shares prefixes only with jobs that have the same
    holds_scores: bool = False  # its log-probabilities take memory after its end too, until `Scheduler.release`
    cancelled: bool = False  # any thread may set this. The work stops after the current chunk or step, with no event

    @property
    def score_bytes(self) -> int:
        """The most memory that its log-probabilities take, as events and then in a response."""
        tokens = self.config.max_new_tokens + len(self.prompt) * self.score_prompt
        return 0 if self.top_logprobs is None else tokens * bytes_of_a_score(self.top_logprobs)


def bytes_of_a_score(top_logprobs: int) -> int:
    return _SCORE_BYTES + top_logprobs * _ALTERNATIVE_BYTES


Listener = Callable[[Event], object]
