"""The prefill of one prompt, a chunk at a time, from where the prefix cache leaves off."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from longctx.cache.snapshots import even_snapshots, snapshot_lengths
from longctx.inference.jobs import Job, Progress, TokenScore, score_tokens
from longctx.inference.prefix_cache import PrefixCache
from longctx.inference.prefix_files import Tokens
from longctx.kernels.cross_entropy import logit_rows
from longctx.models.base import LanguageModel
from longctx.runtime.prefill import plan_chunks
from longctx.runtime.runners import Runner
from longctx.runtime.scoring import scoring_leaves_a_prompts_cache, teacher_force_sequence
from longctx.runtime.step import Step


class ChunkedPrefill:
    """Reads a job's prompt into `cache`. Once that is done, `logits` [1, V] are those of the next token."""

    def __init__(
        self, model: LanguageModel, runner: Runner, prefixes: PrefixCache, job: Job, tokens: Tokens, chunk_size: int
    ) -> None:
        self._model, self._runner, self._prefixes, self._job, self._tokens = model, runner, prefixes, job, tokens
        self._salt, self._snapshots = model.cache_key_salt(len(tokens)), set[int]()
        self._reusable = max(len(tokens) - max(model.exact_tail, 1), 0)
        self.logits: Tensor | None = None
        self.cache = model.new_sequence()
        if not job.score_prompt:  # a cache holds no logits
            state, shared = prefixes.find(tokens[: self._reusable], self._salt)
            if state is not None:
                self.cache.load(state.to(model.device))
            if prefixes.needs_snapshots:
                message_ends = np.isin(tokens, list(job.config.stops.token_ids)).nonzero()[0] + 1
                even = even_snapshots(model.cache_size(len(tokens), model.compute_dtype), prefixes.store.capacity)
                even = 1 if model.config.resolved_eviction else even  # a snapshot is then the whole cache
                lengths = snapshot_lengths(self.cache.length, self._reusable, shared, message_ends.tolist(), even)
                self._snapshots = set(lengths)
        if model.device.type != "cpu":  # there, growing copies. On a CPU, a slab for each chunk can be freed by itself
            self.cache.reserve(len(tokens))
        self.cached = self.cache.length
        self._ids = torch.from_numpy(tokens[self.cached :]).to(model.device, torch.long)
        cuts = [*range(chunk_size, len(self._ids), chunk_size), *(length - self.cached for length in self._snapshots)]
        self._chunks = iter(plan_chunks(model, self.cached, len(self._ids), cuts))
        self._scoring: Iterator[tuple[int, Tensor]] = iter(())
        self._reads_once = scoring_leaves_a_prompts_cache(model)
        if job.score_prompt:
            scored = self.cache if self._reads_once else model.new_sequence()
            self._scoring = teacher_force_sequence(runner, scored, self._ids, cuts)

    def next_chunk(self) -> Progress:
        if (scored := next(self._scoring, None)) is not None:
            return self._scored_chunk(*scored)
        start, stop, phase = next(self._chunks)
        hidden = self._runner.run(
            Step([self.cache], self._ids[start:stop], [stop - start], phase, [len(self._ids) - stop])
        )
        if self.cache.length in self._snapshots:
            self.keep()
        if stop == len(self._ids):
            self.logits = self._model.head(hidden[-1:])
        return Progress(stop - start, [])

    def keep(self) -> None:
        """Add what has been read so far to the prefix cache.

        A model that predicts keys and values keeps none of its exact tail, which a longer prompt would predict.
        """
        length = self.cache.length
        if length > self._reusable and self._prefixes.needs_snapshots:
            return  # the last snapshot has been taken
        length = min(length, self._reusable) if self._model.predicts_kv else length
        if length > self.cached and not self._job.score_prompt:
            self._prefixes.add(self._tokens[:length], self.cache.state(), self._salt)

    def _scored_chunk(self, start: int, hidden: Tensor) -> Progress:
        stop = start + len(hidden)
        if self._reads_once and stop == len(self._ids):
            self.logits = self._model.head(hidden[-1:])
        return Progress(len(hidden) if self._reads_once else 0, list(self._scores(hidden, start, stop)))

    def _scores(self, hidden: Tensor, start: int, stop: int) -> Iterator[TokenScore]:
        targets = self._ids[start + 1 : stop + 1]
        rows = logit_rows(self._model.config.vocab, self._model.device)
        for first in range(0, len(targets), rows):
            block = targets[first : first + rows]
            logits = self._model.head(hidden[first : first + len(block)])
            yield from score_tokens(logits, block, self._job.top_logprobs or 0)
