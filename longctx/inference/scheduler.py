"""One resident model for jobs that overlap."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import numpy as np
import torch

from longctx.cache import CacheSize
from longctx.display.units import format_bytes
from longctx.errors import ConfigError, LongctxError, is_out_of_memory
from longctx.inference.budget import MemoryBudget
from longctx.inference.jobs import Failed, Job, Listener, Progress
from longctx.inference.prefill import ChunkedPrefill
from longctx.inference.prefix_cache import PrefixCache, common_length
from longctx.inference.prefix_files import Tokens
from longctx.inference.replies import Reply, choose, decode_replies
from longctx.kernels.pages import PAGE, page_stop
from longctx.models.base import LanguageModel
from longctx.runtime.runners import runner_for
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)

_STOPPING = Failed("The server is stopping. Send the request again once it is back.", is_temporary=True)


@dataclass
class Totals:
    """Counts since the start."""

    prompt_tokens: int = 0  # read or restored
    cached_tokens: int = 0
    generated_tokens: int = 0
    decoding_steps: int = 0
    cancelled_jobs: int = 0


@dataclass(eq=False)
class _Work:
    """A job on its way: it waits, then it has a `prefill`, and then a `reply`."""

    job: Job
    listener: Listener
    tokens: Tokens
    size: CacheSize = field(default_factory=CacheSize)
    granted: int = 0  # the tokens for which it may hold memory
    prefill: ChunkedPrefill | None = None
    reply: Reply | None = None
    failed: bool = False


@dataclass(eq=False)
class _Request:
    waiting: deque[_Work]
    score_bytes: int
    jobs: Sequence[Job]
    running: list[_Work] = field(default_factory=list)
    may_score: bool = False


class Scheduler:
    """Takes turns between a chunk of one prompt and a decoding step of all replies. Requests take turns too.

    Any thread may `submit`, `release` and `stop`. One thread calls `run` or `step`, and with that the listeners.

    Args:
        model, tokenizer, prefixes: the model, and what it has read before.
        max_batch_size: the jobs that are worked on at once. Further ones wait.
        chunk_size: the most tokens in a chunk of a prompt.
        max_cache_bytes: prompts also wait, and replies pause, so that their caches together stay within this.
            One cache counts as at most three quarters of it.
        max_score_bytes: the same for log-probabilities, which a request holds until it ends, or until `release`.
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
        max_score_bytes: float = float("inf"),
    ) -> None:
        self.model, self.tokenizer, self.prefixes, self.totals = model, tokenizer, prefixes, Totals()
        self._max_batch_size, self._chunk_size, self.max_score_bytes = max_batch_size, chunk_size, max_score_bytes
        self._caches, self._scores = MemoryBudget(max_cache_bytes, largest=3 / 4), MemoryBudget(max_score_bytes)
        self._runner = runner_for(model)
        # Unlike an Event, a SimpleQueue may be used in a signal's handler.
        self._inbox: SimpleQueue[_Request | None] = SimpleQueue()
        self._closing, self._stopped, self._closed = threading.Lock(), False, False
        self._requests: list[_Request] = []  # the one whose last chunk is longest ago comes first
        self._next_chunk_at = 0.0
        self.jobs_running = self.jobs_waiting = 0

    def check_fits(self, jobs: Sequence[Job]) -> None:
        """Refuse a request whose log-probabilities could never be held."""
        if (needed := sum(job.score_bytes for job in jobs)) > self.max_score_bytes:
            raise ConfigError(
                f"The log-probabilities of this request may take {format_bytes(needed)}, and the server has "
                f"{format_bytes(self.max_score_bytes)} for them. Send fewer prompts, or lower max_tokens or logprobs."
            )

    def submit(self, jobs: Sequence[Job], listeners: Sequence[Listener]) -> None:
        """Queue the jobs of one request. Each one's last event is `Finished` or `Failed`, unless it is cancelled."""
        prompts = {id(job.prompt): job.prompt for job in jobs}  # the choices for one prompt share its list
        tokens = {key: np.array(prompt, np.int32) for key, prompt in prompts.items()}
        works = (_Work(job, listener, tokens[id(job.prompt)]) for job, listener in zip(jobs, listeners, strict=True))
        request = _Request(deque(works), sum(job.score_bytes for job in jobs), jobs)
        with self._closing:
            if not self._closed:
                self._inbox.put(request)
                return
        for listener in listeners:
            listener(_STOPPING)

    def release(self, jobs: Sequence[Job]) -> None:
        """Cancel what is left of a request, and give back the memory of its log-probabilities."""
        for job in jobs:
            job.cancelled, job.holds_scores = True, False
        self._inbox.put(None)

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
            for work in (work for request in self._requests for work in (*request.waiting, *request.running)):
                work.listener(_STOPPING)
                work.job.cancelled = True
        self.step()

    @torch.no_grad()
    def step(self) -> bool:
        """Do a little work, and return whether there is more before the next `submit` or `release`."""
        self._receive()
        self._retire()
        self._admit()
        is_busy = bool(self._running())
        self._prefill()
        self._decode()
        self._retire()
        return is_busy and bool(self._requests)

    def _running(self) -> list[_Work]:
        return [work for request in self._requests for work in request.running]

    def _receive(self, *, wait: bool = False) -> None:
        with suppress(Empty):
            while wait or not self._inbox.empty():
                # A signal that another thread caught is handled only once this one wakes.
                if (request := self._inbox.get(timeout=0.5)) is not None:
                    self._requests.append(request)
                wait = False

    def _admit(self) -> None:
        """Start prompts, each from the request that has the fewest running."""
        for request in self._requests:  # in the order of their arrival, so that small ones cannot starve a large one
            if request.score_bytes and not self._scores.grant(request, request.score_bytes, request.score_bytes):
                break
            request.may_score = True
        candidates = [each for each in self._requests if each.waiting and (each.may_score or not each.score_bytes)]
        while candidates and (free := self._max_batch_size - len(self._running())):
            request = min(candidates, key=lambda request: len(request.running))
            work = request.waiting[0]
            takes_last_place = request.running and free == 1  # which is left for a request that has none
            if takes_last_place or any(self._will_be_cached(work, other) for other in self._running()):
                candidates.remove(request)
                continue
            if not any(work.size):
                work.size = self.model.cache_size(_longest(work.job), self.model.compute_dtype)
            if not self._grow(work, len(work.tokens)):
                break  # letting smaller prompts pass could starve this one
            request.running.append(request.waiting.popleft())
            self._runner = runner_for(self.model)  # which sees any change of the modules since the last job
            if not request.waiting:
                candidates.remove(request)

    def _will_be_cached(self, work: _Work, other: _Work) -> bool:
        """Return whether `other` is about to read a long stretch of this prompt, which is then read once for both."""
        jobs = work.job, other.job
        if other.reply or any(job.score_prompt for job in jobs) or work.job.cache_scope != other.job.cache_scope:
            return False
        if work.job.prompt is other.job.prompt:  # choices for one prompt share its pages, however few
            return True
        position = other.prefill.cache.length if other.prefill else 0
        return common_length(work.tokens, other.tokens) - position > self._chunk_size

    def _grow(self, work: _Work, length: int) -> bool:
        """Return whether the job's cache may reach this length. One that goes on from shared pages copies one."""
        if length > work.granted:
            now, most = (work.size.total(page_stop(tokens) + PAGE) for tokens in (length, _longest(work.job)))
            if not self._caches.grant(work, now, most):
                return False
            work.granted = page_stop(length)
        return True

    def _prefill(self) -> None:
        turns = ((request, work) for request in self._requests for work in request.running if not work.reply)
        has_replies = any(work.reply for work in self._running())
        if (turn := next(turns, None)) is None or (has_replies and time.monotonic() < self._next_chunk_at):
            return
        request, work = turn
        self._requests.append(self._requests.pop(self._requests.index(request)))
        request.running.append(request.running.pop(request.running.index(work)))
        with _reporting_failure([work]):
            if (prefill := work.prefill) is None:
                prefixes = self.prefixes.within(work.job.cache_scope)
                prefill = ChunkedPrefill(self.model, self._runner, prefixes, work.job, work.tokens, self._chunk_size)
                work.prefill, self.totals.cached_tokens = prefill, self.totals.cached_tokens + prefill.cached
                self._report(work, Progress(prefill.cached, []))
            began = time.monotonic()
            self._report(work, prefill.next_chunk())
            if prefill.logits is None:
                if has_replies:  # they get as much time as the chunk took
                    self._next_chunk_at = 2 * time.monotonic() - began
                return
            reply = Reply(work.job, work.listener, self.tokenizer, prefill.cache, prefill.cached, self.model)
            work.prefill, work.reply = None, reply
            if not reply.over:
                choose([reply], prefill.logits)
                self.totals.generated_tokens += 1
            if not reply.failed:
                prefill.keep()

    def _report(self, work: _Work, progress: Progress) -> None:
        self.totals.prompt_tokens += progress.tokens
        work.listener(progress)

    def _decode(self) -> None:
        replies = {work: work.reply for work in self._running() if work.reply and not (work.reply.over or work.failed)}
        going = [work for work, reply in replies.items() if self._grow(work, reply.length_after_a_step)]
        # Under these, the sequences of a step would change each other's results.
        alone = self.model.config.decodes_sparsely or self.model.config.depends_on_call_length
        for batch in [[work] for work in going] if alone or not going else [going]:
            with _reporting_failure(batch):
                members = [replies[work] for work in batch]
                before = sum(len(reply.completion.token_ids) for reply in members)
                decode_replies(self._runner, members)
                self.totals.decoding_steps += 1
                self.totals.generated_tokens += sum(len(reply.completion.token_ids) for reply in members) - before

    def _retire(self) -> None:
        """Drop the jobs that have finished, failed or been cancelled."""
        for request in list(self._requests):
            while request.waiting and request.waiting[0].job.cancelled:
                request.waiting.popleft()
                self.totals.cancelled_jobs += 1
            for work in list(request.running):
                if work.failed or work.job.cancelled or (work.reply and work.reply.over):
                    request.running.remove(work)
                    self._caches.release(work)
                    if not (work.failed or (work.reply and work.reply.failed)):
                        self._finish(work)
            if not (request.waiting or request.running or any(job.holds_scores for job in request.jobs)):
                self._requests.remove(request)
                self._scores.release(request)
        self.jobs_running = len(self._running())
        self.jobs_waiting = sum(len(request.waiting) for request in self._requests)

    def _finish(self, work: _Work) -> None:
        model, reply = self.model, work.reply
        # For these models, a reply's cache differs from the one that its tokens would leave as part of a prompt.
        is_reusable = not (model.config.decodes_sparsely or model.config.adapts_to_prompt or model.predicts_kv)
        self.totals.cancelled_jobs += reply is None or reply.completion.finish_reason is None
        with _reporting_failure([work]):
            if work.prefill is not None:  # a client that has timed out is likely to ask again
                work.prefill.keep()
            if reply is not None:
                if is_reusable and not work.job.score_prompt:
                    reply.keep(self.prefixes.within(work.job.cache_scope), self._runner)
                reply.finish()


def _longest(job: Job) -> int:
    return len(job.prompt) + job.config.max_new_tokens


@contextmanager
def _reporting_failure(concerned: Sequence[_Work]) -> Iterator[None]:
    """An error, such as running out of memory, ends the jobs that it concerns and no others."""
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, LongctxError) else f"The model failed with {error!r}."
        if is_out_of_memory(error):
            message += " The memory has run out: send less, or lower --max-batch-size or --cache-memory."
        log.error("%s", message)
        for work in concerned:
            work.failed = True
            work.listener(Failed(message))
