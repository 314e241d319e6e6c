"""Replies that share decoding steps, and may join and leave between any two."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from longctx.config.serving import TOKENS_RESERVED
from longctx.errors import not_finite
from longctx.inference.jobs import Failed, Finished, Job, Listener, NewToken, TokenScore
from longctx.inference.prefix_cache import PrefixCache
from longctx.inference.text_generator import Completion
from longctx.models.base import LanguageModel
from longctx.models.cache import Cache, RowState
from longctx.models.decoding import decode_from
from longctx.models.sampling import Sampler
from longctx.tokenizers import Tokenizer

_PADDING_ALLOWED = 1024  # tokens a row, however short the rows are


class Reply:
    """A job whose prompt is in `cache`. It has its own sampler, so its tokens do not depend on its batch."""

    def __init__(
        self, job: Job, listener: Listener, tokenizer: Tokenizer, cache: Cache, cached: int, device: torch.device
    ) -> None:
        self.job, self.listener, self._cached = job, listener, cached
        self.cache, self.row = cache, 0
        self.completion = Completion(tokenizer, job.config, job.prompt if job.continue_text else ())
        prompt = torch.tensor([job.prompt], device=device) if job.config.sampling.repetition_penalty else None
        self.sample = Sampler(job.config.sampling, device, prompt)
        self.failed = False

    @property
    def length(self) -> int:
        return self.cache.lengths[self.row]

    @property
    def state(self) -> RowState:
        return self.cache.row(self.row)

    @property
    def over(self) -> bool:
        return self.failed or self.job.cancelled or self.completion.finish_reason is not None

    def take(self, token: int, is_finite: bool, score: TokenScore | None) -> None:
        """Report the token that `sample` has drawn."""
        if is_finite:
            self.listener(NewToken(self.completion.push(token), score))
        else:
            self.failed = True
            self.listener(Failed(str(not_finite("logits"))))

    def keep(self, prefixes: PrefixCache) -> None:
        """Add the reply to the prefix cache, for the conversation's next turn."""
        if read := self.completion.token_ids[: self.length - len(self.job.prompt)]:
            prefixes.add(np.array(self.job.prompt + read, np.int32), self.state)

    def finish(self) -> None:
        if (reason := self.completion.finish_reason) is not None:
            self.listener(Finished(reason, self._cached, len(self.completion.token_ids)))


class Batch:
    """Replies in one cache. A change of members copies the rows into a new one, at the next step."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.replies: list[Reply] = []
        self._steps: Iterator[Tensor] | None = None

    def suits(self, reply: Reply) -> bool:
        """Every row takes the room of the longest, so a short prompt does not join a book."""
        config = self._model.config
        if config.decodes_sparsely or config.depends_on_call_length:  # the rows would change each other's results
            return False
        lengths = [each.length for each in (*self.replies, reply)]
        return len(lengths) * (max(lengths) - _PADDING_ALLOWED) <= 1.5 * sum(lengths)

    def add(self, reply: Reply) -> None:
        self.replies, self._steps = [*self.replies, reply], None

    def take_finished(self) -> list[Reply]:
        if over := [reply for reply in self.replies if reply.over]:
            self.replies, self._steps = [reply for reply in self.replies if reply not in over], None
        return over

    def step(self) -> None:
        if self._steps is None:
            last = torch.tensor([reply.completion.token_ids[-1] for reply in self.replies], device=self._model.device)
            read = None
            if self._model.reread_length is not None:  # such a model has a batch to each reply
                (reply,) = self.replies
                read = last.new_tensor([reply.job.prompt + reply.completion.token_ids[:-1]])
            self._steps = decode_from(self._model, self._gather(), last, partial(choose, self.replies), read)
        next(self._steps)

    def _gather(self) -> Cache:
        if len(self.replies) == len(self.replies[0].cache.lengths) == 1:
            return self.replies[0].cache
        cache = self._model.new_cache()
        cache.reserve(max(reply.length for reply in self.replies) + TOKENS_RESERVED)
        cache.load_rows([reply.state for reply in self.replies], self._model.device)
        for row, reply in enumerate(self.replies):
            reply.cache, reply.row = cache, row
        return cache


def choose(replies: Sequence[Reply], logits: Tensor) -> Tensor:
    """Draw the next tokens [B] from logits [B, V], and report them. All that the host needs comes in one copy."""
    tokens = torch.cat([reply.sample(own) for reply, own in zip(replies, logits.split(1), strict=True)])
    columns = [tokens[:, None], logits.isfinite().all(1, keepdim=True)]
    tops = [each.job.top_logprobs for each in replies]
    if asked := [top for top in tops if top is not None]:
        logprobs = logits.float().log_softmax(-1)
        columns += [logprobs.gather(1, tokens[:, None]), *logprobs.topk(min(max(asked), logits.shape[1]))]
    rows = torch.cat([column.double() for column in columns], 1).tolist()
    for reply, top, (token, is_finite, *scores) in zip(replies, tops, rows, strict=True):
        score = None
        if top is not None:
            own, *best = scores
            values, ids = best[: len(best) // 2][:top], best[len(best) // 2 :][:top]
            score = TokenScore(int(token), own, dict(zip(map(int, ids), values, strict=True)))
        reply.take(int(token), bool(is_finite), score)
    return tokens
