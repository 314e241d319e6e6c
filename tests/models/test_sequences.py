"""Sequences own their pages: they fork, go back, and share steps, without changing each other."""

import copy
import pickle
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longctx.errors import ConfigError
from longctx.kernels.pages import PAGE
from longctx.layout import Phase
from longctx.runtime.prefill import plan_chunks
from longctx.runtime.runners import FusedCpuRunner, Runner
from longctx.runtime.sampling import Sampler, Sampling
from longctx.runtime.step import Step
from tests.helpers import assert_close, random_ids, tiny_model

ONE_OF_EACH_CACHE = ["llama", "gpt2", "qwen2", "yoco", "yoco_recall", "windowed_heads", "beacon", "beacon_append"]


@pytest.fixture(scope="module", params=ONE_OF_EACH_CACHE)
def model(request):
    return tiny_model(request.param).eval()


@torch.no_grad()
def logits_of(model, sequences, texts, phase=Phase.PREFILL, runner=FusedCpuRunner):
    step = Step(sequences, torch.cat(texts), list(map(len, texts)), phase)
    return model.head(runner(model).run(step)).split(step.counts)


def read(model, text):
    logits_of(model, [sequence := model.new_sequence()], [text])
    return sequence


@pytest.mark.parametrize("runner", [Runner, FusedCpuRunner])
@settings(max_examples=5)
@given(steps=st.lists(st.tuples(*[st.sampled_from([0, 1, 1, 2, 5, 63, 70])] * 3), min_size=3, max_size=5))
def test_any_counts_of_any_sequences_share_a_step(model, runner, steps):
    texts, sequences = random_ids(3, 350), [model.new_sequence() for _ in range(3)]
    expected = model(texts)
    for counts in filter(any, steps):
        spans = {n: slice(each.length, each.length + counts[n]) for n, each in enumerate(sequences) if counts[n]}
        found = logits_of(
            model, [sequences[n] for n in spans], [texts[n, at] for n, at in spans.items()], runner=runner
        )
        assert_close(list(found), [expected[n, at] for n, at in spans.items()])


@settings(max_examples=5)
@given(at=st.sampled_from([1, PAGE - 1, PAGE, PAGE + 1, 150]), count=st.sampled_from([1, 3, 80]))
def test_a_fork_and_its_parent_go_on_by_themselves(model, at, count):
    start, endings = random_ids(1, at)[0], random_ids(3, 2 * count)
    sequences = [parent := read(model, start), parent.fork(), parent.fork().fork()]
    for first, stop in pairwise([0, count, 2 * count]):
        for sequence, ending in zip(sequences, endings, strict=True):
            (found,) = logits_of(model, [sequence], [ending[first:stop]])
            assert_close(found, model(torch.cat([start, ending])[None])[0, at + first : at + stop])


@pytest.mark.parametrize("at", [0, 21, PAGE, 130])
def test_a_sequence_goes_back_to_a_snapshot_and_leaves_its_forks_alone(model, at):
    text, other = random_ids(1, 200)[0], random_ids(1, 9)[0]
    sequence = read(model, text[:at]) if at else model.new_sequence()
    snapshot = sequence.snapshot()
    logits_of(model, [sequence], [text[at:]])
    forked = sequence.fork()
    sequence.truncate(at, snapshot)
    for each, before in ((sequence, text[:at]), (forked, text)):
        assert_close(logits_of(model, [each], [other])[0], model(torch.cat([before, other])[None])[0, -9:])


@pytest.mark.parametrize(
    ("variant", "kinds"),
    [("llama", (True, False)), ("yoco", (True, True)), ("qwen2", (True, True)), ("beacon", (False, True))],
)
def test_only_what_cannot_be_rewound_needs_a_snapshot(variant, kinds):
    sequence = read(tiny_model(variant).eval(), random_ids(1, 20)[0])
    assert (bool(sequence.history()), bool(sequence.snapshot())) == kinds
    with pytest.raises(ConfigError, match="20 tokens cannot be cut to 21"):
        sequence.truncate(21)
    if kinds[1]:
        with pytest.raises(ConfigError, match="Pass the snapshot"):
            sequence.truncate(5)
    else:
        sequence.truncate(5)
    assert sequence.length == (20 if kinds[1] else 5)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
@pytest.mark.parametrize("capacity", [None, 100])
def test_a_copied_cache_and_its_original_each_give_the_right_logits(model, duplicate, capacity):
    ids, other, cache = random_ids(2, 76), random_ids(2, 6), model.new_cache(capacity)
    model.prefill(ids[:, :69], cache=cache)
    model(ids[:, 69:70], cache=cache)
    copied = duplicate(cache)
    steps = [(model(ids[:, 70 + n, None], cache=cache), model(other[:, n, None], cache=copied)) for n in range(6)]
    first, second = (torch.cat(each, 1) for each in zip(*steps, strict=True))
    assert_close(first, model(ids)[:, 70:])
    assert_close(second, model(torch.cat([ids[:, :70], other], 1))[:, 70:])


def test_a_fork_keeps_its_open_document(model):
    ids, documents = random_ids(1, 20), (torch.arange(20) >= 7).long()[None]
    model.prefill(ids[:, :12], document_ids=documents[:, :12], cache=(cache := model.new_cache()))
    assert_close(model(ids[:, 12:], None, documents[:, 12:], cache.fork()), model(ids, None, documents)[:, 12:])


@pytest.mark.parametrize("variant", ["mistral", "windowed_heads"])
def test_pages_that_leave_the_window_are_freed(variant):
    model = tiny_model(variant)
    model.prefill(random_ids(1, 400), cache=(cache := model.new_cache(500)))
    for _ in range(70):
        assert cache.nbytes <= model.cache_size(500, torch.float32).total(500)
        model(random_ids(1, 1), cache=cache)


def test_a_prefill_may_pause_anywhere(model):
    text, sequence = random_ids(1, 30)[0], model.new_sequence()
    chunks = plan_chunks(model, 0, 30, [0, 3, 17, 30, 99])
    assert [chunk.stop for chunk in chunks[:2]] == [3, 17]
    found = [logits_of(model, [sequence], [text[start:stop]], Phase.PREFILL)[0] for start, stop, _ in chunks]
    assert_close(torch.cat(found), model(text[None])[0])


def test_a_logits_processor_sees_each_token_and_shapes_the_next():
    class Counting:
        allowed = 3

        def apply(self, logits):
            return logits.masked_fill(torch.arange(logits.shape[1]) != self.allowed, -torch.inf)

        def accept(self, tokens):
            self.allowed = int(tokens[0]) + 1

    sample = Sampler(Sampling(temperature=1.0, repetition_penalty=1.5), torch.device("cpu"), processors=[Counting()])
    assert [int(sample(torch.randn(1, 9))) for _ in range(3)] == [3, 4, 5]
