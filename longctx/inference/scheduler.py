"""One resident model for jobs that overlap."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np
import torch

from longctx.config.serving import TOKENS_RESERVED
from longctx.errors import LongctxError
from longctx.inference.batching import Batch, Reply, choose
from longctx.inference.jobs import Failed, Job, Listener, Progress
from longctx.inference.prefill import ChunkedPrefill
from longctx.inference.prefix_cache import PrefixCache, common_length
from longctx.inference.prefix_files import Tokens
from longctx.models.base import LanguageModel
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)

_STOPPING = Failed("The server is stopping. Send the request again once it is back.")


@dataclass
class Totals:
    """Counts since the start."""

    prompt_tokens: int = 0  # read or restored
    cached_tokens: int = 0
    generated_tokens: int = 0
    decoding_steps: int = 0
    cancelled_jobs: int = 0


@dataclass(eq=False)
class _Prompt:
    job: Job
    listener: Listener
    tokens: Tokens
    prefill: ChunkedPrefill | None = None


class Scheduler:
    """Takes turns between a chunk of one prompt and a decoding step of all replies.

    Any thread may `submit` and `stop`. One thread calls `run`, or `step`, and the listeners are called in it.

    Args:
        model, tokenizer, prefixes: the model, and what it has read before.
        max_batch_size: the jobs that are worked on at once. Further ones wait, in order.
        chunk_size: the most tokens in a chunk of a prompt.
        max_cache_bytes: jobs also wait while their caches together would take more than this.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        prefixes: PrefixCache,
        *,
        max_batch_size: int,
        chunk_size: int,
        max_cache_bytes: float = float("inf"),
    ) -> None:
        self.model, self.tokenizer, self.prefixes, self.totals = model, tokenizer, prefixes, Totals()
        self._max_batch_size, self._chunk_size, self._max_cache_bytes = max_batch_size, chunk_size, max_cache_bytes
        # Unlike an Event, a SimpleQueue may be used in a signal's handler.
        self._inbox: SimpleQueue[_Prompt | None] = SimpleQueue()
        self._closing, self._stopped, self._closed = threading.Lock(), False, False
        self._waiting: list[_Prompt] = []
        self._prefilling: deque[_Prompt] = deque()
        self._batches: list[Batch] = []
        self._next_chunk_at = 0.0
        self.jobs_running = 0

    @property
    def jobs_waiting(self) -> int:
        return len(self._waiting) + self._inbox.qsize()

    def submit(self, job: Job, listener: Listener) -> None:
        """The last event that `listener` gets is `Finished` or `Failed`, unless the job is cancelled."""
        prompt = _Prompt(job, listener, np.array(job.prompt, np.int32))
        with self._closing:
            if self._closed:
                listener(_STOPPING)
            else:
                self._inbox.put(prompt)

    def stop(self) -> None:
        """Make `run` return after its current step."""
        self._stopped = True
        self._inbox.put(None)

    def run(self) -> None:
        """Work until `stop`. Jobs that are left then fail, and what they have read is kept."""
        try:
            while not self._stopped:
                if not self.step():
                    self._receive(wait=True)
        finally:
            with self._closing:
                self._closed = True
            self._receive()
            for each in (*self._waiting, *self._active()):
                each.listener(_STOPPING)
                each.job.cancelled = True
        self.step()

    @torch.no_grad()
    def step(self) -> bool:
        """Do a little work, and return whether there is more."""
        self._receive()
        self._drop_cancelled()
        self._admit()
        if self._prefilling and (not self._batches or time.monotonic() >= self._next_chunk_at):
            self._prefill(self._prefilling.popleft())
        for batch in self._batches:
            self._decode(batch)
        self._batches = [batch for batch in self._batches if batch.replies]
        self.jobs_running = len(self._active())
        return bool(self._waiting or self.jobs_running)

    def _active(self) -> list[_Prompt | Reply]:
        return [*self._prefilling, *(reply for batch in self._batches for reply in batch.replies)]

    def _receive(self, *, wait: bool = False) -> None:
        while wait or not self._inbox.empty():
            if (prompt := self._inbox.get()) is not None:
                self._waiting.append(prompt)
            wait = False

    def _drop_cancelled(self) -> None:
        for prompts in (self._waiting, self._prefilling):
            for prompt in [each for each in prompts if each.job.cancelled]:
                prompts.remove(prompt)
                self.totals.cancelled_jobs += 1
                if prompt.prefill is not None:  # a client that has timed out is likely to ask again
                    with _reporting_failure([prompt]):
                        prompt.prefill.keep()

    def _admit(self) -> None:
        for prompt in list(self._waiting):
            if len(active := self._active()) >= self._max_batch_size:
                return
            if any(self._will_be_cached(prompt, other) for other in self._prefilling):
                continue
            if active and sum(self._cache_bytes(each.job) for each in (*active, prompt)) > self._max_cache_bytes:
                return
            self._waiting.remove(prompt)
            self._prefilling.append(prompt)

    def _will_be_cached(self, prompt: _Prompt, other: _Prompt) -> bool:
        """Whether `other` is about to read a long stretch of `prompt`. A document is then read once for both."""
        if prompt.job.score_prompt or other.job.score_prompt:
            return False
        position = other.prefill.position if other.prefill else 0
        return common_length(prompt.tokens, other.tokens) - position > self._chunk_size

    def _cache_bytes(self, job: Job) -> int:
        length = len(job.prompt) + min(job.config.max_new_tokens, TOKENS_RESERVED)
        return self.model.cache_size(length, self.model.compute_dtype).total(length)

    def _prefill(self, prompt: _Prompt) -> None:
        with _reporting_failure([prompt]):
            if (prefill := prompt.prefill) is None:
                prefill = prompt.prefill = ChunkedPrefill(
                    self.model, self.prefixes, prompt.job, prompt.tokens, self._chunk_size
                )
                self.totals.cached_tokens += prefill.cached
                self._report(prompt, Progress(prefill.cached, []))
            began = time.monotonic()
            self._report(prompt, prefill.next_chunk())
            if prefill.logits is None:
                self._prefilling.append(prompt)
                if self._batches:  # the replies get as much time as the chunk took
                    self._next_chunk_at = 2 * time.monotonic() - began
                return
            reply = Reply(prompt.job, prompt.listener, self.tokenizer, prefill.cache, prefill.cached, self.model.device)
            if not reply.over:
                choose([reply], prefill.logits)
                self.totals.generated_tokens += 1
            if not reply.failed:
                prefill.keep()
            self._batch_for(reply).add(reply)

    def _report(self, prompt: _Prompt, progress: Progress) -> None:
        self.totals.prompt_tokens += progress.tokens
        prompt.listener(progress)

    def _batch_for(self, reply: Reply) -> Batch:
        if reply.over or (batch := next((each for each in self._batches if each.suits(reply)), None)) is None:
            self._batches.append(batch := Batch(self.model))
        return batch

    def _decode(self, batch: Batch) -> None:
        self._retire(batch)
        if not batch.replies:
            return
        with _reporting_failure(batch.replies):
            batch.step()
            self.totals.decoding_steps += 1
            self.totals.generated_tokens += len(batch.replies)
        self._retire(batch)

    def _retire(self, batch: Batch) -> None:
        config = self.model.config
        # Otherwise decoding has left another cache than reading the same tokens in a later prompt would.
        reusable = not (config.decodes_sparsely or config.adapts_to_prompt)
        for reply in batch.take_finished():
            if not reply.failed:
                with _reporting_failure([reply]):
                    if reusable and not reply.job.score_prompt:
                        reply.keep(self.prefixes)
                    self.totals.cancelled_jobs += reply.completion.finish_reason is None
                    reply.finish()


@contextmanager
def _reporting_failure(concerned: Sequence[_Prompt | Reply]) -> Iterator[None]:
    """An error, such as running out of memory, ends the jobs that it concerns and no others."""
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, LongctxError) else f"The model failed with {error!r}."
        log.error("%s", message)
        for each in concerned:
            if isinstance(each, Reply):
                each.failed = True
            each.listener(Failed(message))
