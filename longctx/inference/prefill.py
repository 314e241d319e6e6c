"""The prefill of one prompt, a chunk at a time, from where the prefix cache leaves off."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from longctx.config.serving import TOKENS_RESERVED
from longctx.inference.jobs import Job, Progress, TokenScore, score_tokens
from longctx.inference.prefix_cache import PrefixCache
from longctx.inference.prefix_files import Tokens
from longctx.kernels.cross_entropy import logit_rows
from longctx.models.base import LanguageModel

_NEAREST_SNAPSHOT, _SNAPSHOT_SPACING = 32, 4
_WORTH_A_SNAPSHOT = 16  # fewer tokens are as quick to read again


class ChunkedPrefill:
    """Fills `cache` with a job's prompt. Once that is done, `logits` [1, V] are those of the next token."""

    def __init__(self, model: LanguageModel, prefixes: PrefixCache, job: Job, tokens: Tokens, chunk_size: int) -> None:
        self._model, self._prefixes, self._job, self._tokens = model, prefixes, job, tokens
        self._adaptation = model.adaptation_to(len(tokens))
        self.logits: Tensor | None = None
        self.cache = model.new_cache()
        self.cache.reserve(len(tokens) + min(job.config.max_new_tokens, TOKENS_RESERVED))
        self.cached = 0
        self._snapshots: set[int] = set()
        if not job.score_prompt:  # a cache holds no logits
            reusable = max(len(tokens) - max(model.exact_tail, 1), 0)
            state, shared = prefixes.find(tokens[:reusable], self._adaptation)
            if state is not None:
                self.cache.load_rows([state], model.device)
                self.cached = state.length
            if prefixes.needs_snapshots:
                message_ends = np.isin(tokens, list(job.config.stops.token_ids)).nonzero()[0] + 1
                self._snapshots = set(snapshot_lengths(self.cached, reusable, shared, message_ends.tolist()))
        self.position = self.cached
        self._ids = torch.from_numpy(tokens[self.cached :]).to(model.device, torch.long)
        cuts = [*range(chunk_size, len(self._ids), chunk_size), *(length - self.cached for length in self._snapshots)]
        self._chunks = model.prefill_chunks(self._ids[None], cache=self.cache, cuts=cuts, all_layers=job.score_prompt)

    def next_chunk(self) -> Progress:
        size, hidden = next(self._chunks)
        start, self.position = self.position, self.position + size
        if self.position in self._snapshots:
            self.keep()
        if hidden is None:
            return Progress(size, [])
        if self.position == len(self._tokens):
            self.logits = self._model.head(hidden[:, -1])
        return Progress(size, list(self._scores(hidden[0], start)) if self._job.score_prompt else [])

    def keep(self) -> None:
        """Add what has been read so far to the prefix cache."""
        # A finished prompt has had its snapshot, just before the end.
        had_snapshot = self._prefixes.needs_snapshots and self.position == len(self._tokens)
        if self.position > self.cached and not (had_snapshot or self._job.score_prompt):
            self._prefixes.add(self._tokens[: self.position], self.cache.row(0), self._adaptation)

    def _scores(self, hidden: Tensor, start: int) -> Iterator[TokenScore]:
        targets = self._ids[start + 1 : self.position + 1]
        rows = logit_rows(self._model.config.vocab, self._model.device)
        for first in range(0, len(targets), rows):
            block = targets[first : first + rows]
            logits = self._model.head(hidden[first : first + len(block)])
            yield from score_tokens(logits, block, self._job.top_logprobs or 0)


def snapshot_lengths(cached: int, reusable: int, shared: int, message_ends: list[int]) -> Iterator[int]:
    """Where a later prompt is likely to part from this one.

    The intervals grow towards the start. So there are few snapshots, and a prompt that differs in its last n tokens
    is read again from at most 4n before the end.

    Args:
        cached: the tokens that were restored.
        reusable: the most that the same prompt could take from the cache.
        shared: where this prompt parts from those that are kept.
        message_ends: the lengths at which messages end.
    """
    likely, distance = {shared, *message_ends[:2], *message_ends[-2:]}, _NEAREST_SNAPSHOT
    while distance < reusable:
        likely.add(reusable - distance)
        distance *= _SNAPSHOT_SPACING
    last = cached
    for length in sorted(likely):
        if last + _WORTH_A_SNAPSHOT <= length < reusable:
            yield (last := length)
    if reusable > cached:
        yield reusable
