"""Requests share the server's pages, its memory and its time."""

import gc
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from longctx.cache import SequenceState
from longctx.errors import ConfigError
from longctx.inference.jobs import Finished, NewToken, bytes_of_a_score
from longctx.kernels.pages import PAGE
from longctx.serving.protocols.chat import ChatRequest
from longctx.serving.protocols.completions import CompletionAnswer, CompletionRequest
from longctx.serving.service import Service, ServiceConfig
from longctx.serving.turns import Turns
from tests.helpers import tiny_model
from tests.inference.scheduling import answered, ask, drain, job_for, model_of, scheduler_for, submitted, text
from tests.tuning import chat_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::longctx.models.base.LengthWarning")


def live_slabs():
    slabs = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.ndim == 4 and x.shape[:2] == (2, 2))
    return {x.untyped_storage().data_ptr(): x.untyped_storage() for x in slabs}


@pytest.fixture
def slab_bytes():
    """Count the bytes of the slabs that this test has made and that are alive, whoever holds them."""
    earlier = live_slabs()  # holding them keeps their addresses from being used again
    return lambda: sum(storage.nbytes() for address, storage in live_slabs().items() if address not in earlier)


def test_eight_questions_about_a_document_add_less_than_half_of_its_cache(slab_bytes):
    model, document = model_of("llama"), text(4000)
    ask(scheduler := scheduler_for(model, chunk_size=512), document, 1)
    before, peak, at_once = slab_bytes(), 0, 0
    jobs = [submitted(scheduler, job_for(document + text(30, seed), 60)) for seed in range(1, 9)]
    while scheduler.step():
        peak = max(peak, slab_bytes()) if scheduler.totals.decoding_steps % 10 == 0 else peak
        at_once = max(at_once, scheduler.jobs_running)
    assert at_once == 8
    assert [answered(events).cached >= 4000 for events in jobs] == [True] * 8
    assert before >= (whole := model.cache_size(4000, torch.float32).total(4000))
    assert 0 < max(peak, slab_bytes()) - before < whole / 2


class SlotsCopied(TorchDispatchMode):
    """The most slots of the given slabs that any one operation reads."""

    def __init__(self, slabs):
        super().__init__()
        self.storages, self.most = {slab.untyped_storage().data_ptr() for slab in slabs}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        read = args[1:] if operation is torch.ops.aten.copy_.default else args
        for x in torch.utils._pytree.tree_leaves(() if operation.is_view or "new_" in str(operation) else read):
            if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() in self.storages:
                self.most = max(self.most, x.shape[2])
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["llama", "qwen2", "yoco_recall", "windowed_heads"])
def test_a_prefix_hit_and_replies_that_join_and_leave_copy_no_full_page(kind):
    scheduler, document = scheduler_for(model_of(kind)), text(700)
    ask(scheduler, [*document, 1], 1)
    state = scheduler.prefixes.find(np.array(document, np.int32)).state
    with SlotsCopied(slab for slabs in (*state.history.values(), *state.snapshot.values()) for slab in slabs) as copied:
        for seed, new in enumerate([20, 3, 9, 14], 1):
            events = submitted(scheduler, job_for([*document, 1 + seed, *text(4, seed)], new))
            for _ in range(4):
                scheduler.step()
        drain(scheduler)
    assert answered(events).cached == 700
    assert copied.most == 700 % PAGE


def test_a_small_request_does_not_wait_for_one_of_256_prompts():
    scheduler, many = scheduler_for(model_of("llama")), []
    scheduler.submit([job_for(text(40, seed), 50) for seed in range(256)], [many.append] * 256)
    for _ in range(12):
        scheduler.step()
    few, before = submitted(scheduler, job_for(text(2, 999), 2)), scheduler.totals.prompt_tokens
    while not (few and isinstance(few[-1], Finished)):
        scheduler.step()
    assert scheduler.totals.prompt_tokens - before <= 2 + 3 * 24  # its own tokens, and three chunks of the others'
    assert scheduler.jobs_waiting > 230


def lines_run(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


def test_a_request_does_no_more_work_with_16000_entries_in_the_prefix_cache():
    empty, full = (scheduler_for(model_of("llama")) for _ in range(2))
    ask(full, [95, 95, 95, 95], 1)
    state = full.prefixes.find(np.array([95] * 3, np.int32)).state
    for n in range(16_000):
        full.prefixes.add(np.array([100 + n, 1, 2], np.int32), SequenceState(3, state.history, {}))
    assert full.prefixes.find(np.array([100, 1, 2], np.int32)).shared == 3
    with_none, with_many = (lines_run(lambda each=each: ask(each, text(20), 2)) for each in (empty, full))
    assert with_many <= 1.02 * with_none


def test_long_replies_keep_to_the_memory_budget_and_all_finish(slab_bytes):
    model = tiny_model("llama", n_layers=1, max_position_embeddings=2048).eval()
    budget = model.cache_size(1500, torch.float32).total(8 * 1500)
    scheduler, peak, most_running = scheduler_for(model, 0, max_cache_bytes=budget), 0, 0
    jobs = [job_for(text(5, seed), 1500) for seed in range(16)]
    events = [submitted(scheduler, job) for job in jobs]
    while scheduler.step():
        most_running = max(most_running, scheduler.jobs_running)
        peak = max(peak, slab_bytes()) if scheduler.totals.decoding_steps % 250 == 0 else peak
    assert budget / 2 < peak <= budget
    assert most_running == 16  # short replies would all have run at once
    assert [sum(isinstance(event, NewToken) for event in each) for each in events] == [1500] * 16


def test_a_reply_that_might_take_the_whole_budget_lets_others_run():
    model = tiny_model("llama", n_layers=1, max_position_embeddings=4096).eval()
    scheduler = scheduler_for(model, 0, max_cache_bytes=model.cache_size(2048, torch.float32).total(2048))
    for seed in range(3):
        submitted(scheduler, job_for(text(20, seed), 4076))
    short = submitted(scheduler, job_for(text(2), 2))
    while scheduler.totals.decoding_steps < 500 and not (short and isinstance(short[-1], Finished)):
        scheduler.step()
    assert (type(short[-1]), scheduler.jobs_running) == (Finished, 3)


def echoing(length, top):
    job = job_for(text(length), 0)
    job.score_prompt, job.top_logprobs = True, top
    return job


def test_log_probabilities_count_against_their_budget():
    size = echoing(100, 5).score_bytes
    scheduler, events = scheduler_for(model_of("llama"), max_score_bytes=2.5 * size), []
    with pytest.raises(ConfigError, match="Send fewer prompts"):
        scheduler.check_fits([echoing(100, 5)] * 3)
    for _ in range(4):
        scheduler.submit([echoing(100, 5)], [events.append])
    while scheduler.step():
        assert scheduler.jobs_running <= 2
    assert sum(isinstance(event, Finished) for event in events) == 4


def test_log_probabilities_that_are_not_sent_yet_keep_their_room():
    first, second = echoing(100, 5), echoing(100, 5)
    first.holds_scores, scheduler = True, scheduler_for(model_of("llama"), max_score_bytes=1.5 * first.score_bytes)
    ended, waiting = submitted(scheduler, first), submitted(scheduler, second)
    drain(scheduler)
    assert (type(ended[-1]), waiting, scheduler.jobs_waiting) == (Finished, [], 1)
    scheduler.release([first])
    drain(scheduler)
    assert isinstance(waiting[-1], Finished)


def test_prompts_that_arrive_together_are_not_granted_the_same_room():
    size = model_of("llama").cache_size(4 * PAGE, torch.float32).total(5 * PAGE)
    scheduler = scheduler_for(model_of("llama"), max_cache_bytes=3.5 * size)
    for count in (2, 1, 2):
        scheduler.submit([job_for(text(4 * PAGE, seed), 0) for seed in range(count)], [id] * count)
    scheduler._will_be_cached = lambda *_: False
    scheduler.step()
    assert (scheduler.jobs_running, scheduler.jobs_waiting) == (3, 2)


def test_small_requests_for_log_probabilities_wait_behind_a_large_one():
    scheduler, order = scheduler_for(model_of("llama"), max_score_bytes=echoing(100, 0).score_bytes), []
    for length in (10, 95, 11, 12):
        scheduler.submit([echoing(length, 0)], [lambda event, length=length: order.append(length)])
    drain(scheduler)
    assert list(dict.fromkeys(order)) == [10, 95, 11, 12]


def test_a_chat_without_a_limit_gets_the_one_that_its_log_probabilities_fit():
    scheduler = scheduler_for(model_of("llama"), max_score_bytes=50 * bytes_of_a_score(20))
    scheduler.tokenizer = chat_tokenizer()
    service = Service(SimpleNamespace(name="", generation={}), scheduler, 400, ServiceConfig())
    request = ChatRequest(messages=[{"role": "user", "content": "a"}], logprobs=True, top_logprobs=20)
    scheduler.check_fits(jobs := request.jobs(Turns(service)))
    assert jobs[0].config.max_new_tokens == 50


@pytest.mark.parametrize("top", [0, 20])
def test_log_probabilities_take_no_more_than_they_count_as(top):
    job, scheduler = echoing(400, top), scheduler_for(model_of("llama"))
    request = CompletionRequest(prompt=job.prompt, echo=True, logprobs=top)
    answer = CompletionAnswer("model", chat_tokenizer(), [job], request)
    ask(scheduler, text(40))
    tracemalloc.start()
    scheduler.submit([job], [lambda event: answer.push(0, event)])
    drain(scheduler)
    body = repr(answer.whole()).encode()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(body) < job.score_bytes / 8 < peak <= job.score_bytes
