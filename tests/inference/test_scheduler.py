from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from longctx.inference.jobs import Failed, NewToken, Progress
from tests.helpers import assert_close, tiny_model
from tests.inference.scheduling import KINDS, answered, ask, drain, job_for, model_of, scheduler_for, submitted, text

pytestmark = pytest.mark.filterwarnings("ignore::longctx.models.base.LengthWarning")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still. By the real one, a chunk that waits for a kernel to compile would hold back the next ones."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("longctx.inference.scheduler.time", clock)
    return clock


def count(events, kind):
    return sum(isinstance(event, kind) for event in events)


@pytest.mark.parametrize("kind", KINDS)
def test_jobs_that_join_and_leave_get_the_tokens_that_they_get_alone(kind):
    model, scheduler, asked = model_of(kind), scheduler_for(model_of(kind), max_batch_size=4), []
    for seed, (length, new) in enumerate([(1, 20), (60, 3), (9, 14), (33, 1), (8, 12), (17, 9)]):
        sampling = {"temperature": 0.8, "top_k": 9, "seed": seed} if seed % 2 else {}
        asked.append(
            (prompt := text(length, seed), new, sampling, submitted(scheduler, job_for(prompt, new, **sampling)))
        )
        scheduler.step()
        assert scheduler.jobs_running <= 4
    drain(scheduler)
    for prompt, new, sampling, events in asked:
        assert answered(events).tokens == model.generate(torch.tensor([prompt]), None, new, **sampling)[0].tolist()
    decoded = scheduler.totals.generated_tokens - len(asked)
    assert (scheduler.totals.decoding_steps < decoded) == (kind not in ("sparse", "dynamic_rope"))


def test_a_long_prompt_lets_a_short_one_pass_and_a_reply_go_on():
    scheduler = scheduler_for(model_of("llama"), chunk_size=8)
    long, short = submitted(scheduler, job_for(text(400))), submitted(scheduler, job_for(text(5, 1), 10))
    while count(short, NewToken) < 10:
        scheduler.step()
    assert 0 < sum(event.tokens for event in long) < 100


def test_a_reply_gets_as_much_time_as_a_chunk_took(clock):
    def tick(event):
        clock.now += 10 if isinstance(event, Progress) else 1
        events.append(event)

    scheduler, events = scheduler_for(model_of("llama"), chunk_size=8), []
    for job in (job_for(text(5, 1), 99), job_for(text(32), 0)):
        scheduler.submit([job], [tick])
    drain(scheduler)
    chunks = [place for place, event in enumerate(events) if event == Progress(8, [])]
    assert [after - before - 1 for before, after in pairwise(chunks)] == [10, 10, 10]


def test_sequences_of_20_and_of_7000_tokens_share_a_step(monkeypatch):
    monkeypatch.setattr(model_of("llama"), "prefill_chunk_size", 4096)  # or the short reply would be over first
    scheduler, prompts = scheduler_for(model := model_of("llama"), chunk_size=8192), [text(7000), text(20, 1)]
    jobs = [submitted(scheduler, job_for(prompt, 11)) for prompt in prompts]
    drain(scheduler)
    assert scheduler.totals.decoding_steps == 11  # the second begins a step later
    assert answered(jobs[1]).tokens == model.generate(torch.tensor(prompts[1:]), None, 11)[0].tolist()


def test_a_document_that_two_jobs_bring_at_once_is_read_once():
    scheduler = scheduler_for(model_of("yoco"))
    first, second = (submitted(scheduler, job_for(text(300) + text(9, seed))) for seed in (1, 2))
    drain(scheduler)
    assert answered(first).cached == 0
    assert answered(second).cached > 270


def test_jobs_wait_for_memory_but_one_always_runs():
    scheduler = scheduler_for(model_of("llama"), max_cache_bytes=1)
    jobs = [submitted(scheduler, job_for(text(9, seed))) for seed in range(3)]
    scheduler.step()
    assert (scheduler.jobs_running, scheduler.jobs_waiting) == (1, 2)
    drain(scheduler)
    assert [len(answered(events).tokens) for events in jobs] == [5, 5, 5]


@pytest.mark.parametrize("kind", ["llama", "yoco"])
def test_a_cancelled_prompt_stops_at_once_and_keeps_what_was_read(kind):
    scheduler = scheduler_for(model_of(kind))
    submitted(scheduler, job := job_for(text(400)))
    scheduler.step()
    scheduler.step()
    job.cancelled = True
    assert not scheduler.step()
    assert ask(scheduler, job.prompt).cached == 48


def test_yoco_reads_a_prompt_without_its_cross_decoder():
    scheduler, widths = scheduler_for(model := model_of("yoco")), []
    with model.cross_decoder.layers[0].register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1])):
        ask(scheduler, text(200), 1)
    assert widths == [1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompts_scores_are_the_models_losses(kind):
    model, job = model_of(kind), job_for(text(70), 0)
    ask(scheduler := scheduler_for(model), job.prompt)
    job.score_prompt = True
    events = submitted(scheduler, job)
    drain(scheduler)
    scores, ids = (
        [each for event in events if isinstance(event, Progress) for each in event.scores],
        torch.tensor(job.prompt),
    )
    expected = model.token_losses(ids[None], ids.roll(-1)[None], as_decoded=True)[0, :-1]
    assert_close(-torch.tensor([score.logprob for score in scores]), expected)


def test_filled_layers_show_in_a_prompts_scores_and_the_reply_is_the_usual_one():
    model = tiny_model("llama", n_layers=4, compression={"split": 1, "tail": 6, "sinks": 2})
    scheduler, job = scheduler_for(model), job_for(text(30))
    job.score_prompt, ids = True, torch.tensor([job.prompt])
    events = submitted(scheduler, job)
    drain(scheduler)
    progress = [event for event in events if isinstance(event, Progress)]
    losses = -torch.tensor([score.logprob for event in progress for score in event.scores])
    assert_close(losses, model.token_losses(ids, ids.roll(-1), as_decoded=True)[0, :-1])
    assert (losses - model.token_losses(ids, ids.roll(-1))[0, :-1]).abs().max() > 0.05
    assert sum(event.tokens for event in progress) == 30
    assert answered(events).tokens == model.generate(ids, None, 5)[0].tolist()


def test_a_failure_ends_only_its_own_job():
    model = model_of("llama")

    def poison(_, inputs, output):
        if (inputs[0] == 0).any():
            raise MemoryError
        return output.masked_fill(inputs[0][..., None] == 1, torch.nan)

    scheduler = scheduler_for(model)
    with model.embedding.register_forward_hook(poison):
        raised, overflowed, sound = (submitted(scheduler, job_for([first, 9, 9], 2)) for first in (0, 1, 2))
        drain(scheduler)
    assert raised[-1].message.startswith("The model failed with MemoryError(). The memory has run out")
    assert "not finite" in overflowed[-1].message
    assert len(answered(sound).tokens) == 2
    assert ask(scheduler, [1, 9, 9]).cached == 0


def test_stopping_fails_the_jobs_that_are_left_and_those_that_come():
    scheduler = scheduler_for(model_of("llama"), max_batch_size=1)
    running, waiting = submitted(scheduler, job_for(text(9), 99)), submitted(scheduler, job_for(text(9)))
    scheduler.step()
    scheduler.stop()
    scheduler.run()
    for events in (running, waiting, submitted(scheduler, job_for(text(9)))):
        assert count(events, Failed) == 1
        assert "stopping" in events[-1].message
