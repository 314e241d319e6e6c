"""Replies, and the decoding step that any of them can share."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from longctx.cache import SequenceCache
from longctx.errors import not_finite
from longctx.inference.jobs import Failed, Finished, Job, Listener, NewToken, TokenScore
from longctx.inference.parts import PartedCompletion
from longctx.inference.prefix_cache import PrefixCache
from longctx.kernels.backend import FEW_TOKENS
from longctx.kernels.transfer import to_device, to_fp64
from longctx.runtime.generation import decode_step, speculates
from longctx.runtime.interface import CausalModel
from longctx.runtime.runners import Runner
from longctx.runtime.sampling import Sampler
from longctx.runtime.speculation import Speculation, speculative_step
from longctx.tokenizers import Tokenizer


class Reply:
    """A job whose prompt is in `cache`. It has its own sampler, so its tokens do not depend on the other replies."""

    def __init__(
        self,
        job: Job,
        listener: Listener,
        tokenizer: Tokenizer,
        cache: SequenceCache,
        cached: int,
        model: CausalModel,
    ) -> None:
        device, steps = model.device, job.config.max_new_tokens - 1
        self.speculation = Speculation(cache, job.prompt, steps) if speculates(model) else None
        self.job, self.listener, self.cache, self._cached = job, listener, cache, cached
        self.completion = PartedCompletion(tokenizer, job.config, job.marks, job.prompt if job.continue_text else ())
        prompt = torch.tensor([job.prompt], device=device) if job.config.sampling.repetition_penalty else None
        self.sample = Sampler(job.config.sampling, device, prompt, [job.grammar] if job.grammar else [])
        self.failed = False

    @property
    def over(self) -> bool:
        return self.failed or self.job.cancelled or self.completion.finish_reason is not None

    @property
    def length_after_a_step(self) -> int:
        """The most that its cache may then hold."""
        left = self.job.config.max_new_tokens - len(self.completion.token_ids)
        return (
            len(self.job.prompt)
            + len(self.completion.token_ids)
            - 1
            + (min(FEW_TOKENS, left) if self.speculation else 1)
        )

    def take(self, token: int, is_finite: bool, score: TokenScore | None) -> None:
        """Report the token that `sample` has drawn."""
        if not is_finite:
            self._fail(str(not_finite("logits")))
        elif self.job.grammar and (error := self.job.grammar.error):
            self._fail(f"The reply cannot be held to its schema any further: {error}. Simplify the schema.")
        else:
            text = self.completion.push(token)
            self.listener(NewToken(text, score if self.completion.is_text else None, self.completion.part))

    def keep(self, prefixes: PrefixCache, runner: Runner) -> None:
        """Add the reply to the prefix cache, for the conversation's next turn."""
        if self.speculation:
            self.speculation.settle(runner)
        if read := self.completion.token_ids[: self.cache.length - len(self.job.prompt)]:
            prefixes.add(np.array(self.job.prompt + read, np.int32), self.cache.state())

    def finish(self) -> None:
        if (reason := self.completion.finish_reason) is not None:
            self.listener(Finished(reason, self._cached, len(self.completion.token_ids), self.completion.stop_string))

    def _fail(self, message: str) -> None:
        self.failed = True
        self.listener(Failed(message))


def decode_replies(runner: Runner, replies: Sequence[Reply]) -> None:
    """Give each reply one more token in one pass over the weights, and as many more as its draft foresaw."""
    if speculating := {reply: reply.speculation for reply in replies if reply.speculation}:
        _decode_with_drafts(runner, speculating)
        replies = [reply for reply in replies if not reply.speculation]
    if not replies:
        return
    device = runner.model.device

    def texts() -> list[Tensor]:
        return [torch.tensor(reply.job.prompt + reply.completion.token_ids, device=device) for reply in replies]

    last = to_device(torch.tensor([reply.completion.token_ids[-1] for reply in replies]), device)
    choose(replies, decode_step(runner, [reply.cache for reply in replies], last, texts))


def _decode_with_drafts(runner: Runner, going: Mapping[Reply, Speculation]) -> None:
    while going:
        last = [reply.completion.token_ids[-1] for reply in going]
        choose(list(going), speculative_step(runner, list(going.values()), last, in_step=False))
        going = {
            reply: own for reply, own in going.items() if not reply.over and own.expects(reply.completion.token_ids[-1])
        }


def choose(replies: Sequence[Reply], logits: Tensor) -> None:
    """Draw the next tokens from logits [B, V], and report them. All that the host needs comes in one copy."""
    tokens = torch.cat([reply.sample(row) for reply, row in zip(replies, logits.split(1), strict=True)])
    columns = [tokens[:, None], logits.isfinite().all(1, keepdim=True)]
    tops = [each.job.top_logprobs for each in replies]
    if asked := [top for top in tops if top is not None]:
        logprobs = logits.float().log_softmax(-1)
        columns += [logprobs.gather(1, tokens[:, None]), *logprobs.topk(min(max(asked), logits.shape[1]))]
    rows = torch.cat([to_fp64(column) for column in columns], 1).tolist()
    for reply, top, (token, is_finite, *scores) in zip(replies, tops, rows, strict=True):
        score = None
        if top is not None:
            logprob, *best = scores
            values, ids = best[: len(best) // 2][:top], best[len(best) // 2 :][:top]
            score = TokenScore(int(token), logprob, dict(zip(map(int, ids), values, strict=True)))
        reply.take(int(token), bool(is_finite), score)
