"""Speculation changes how many passes a reply takes, and nothing else."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longctx.runtime import speculation
from longctx.runtime.generation import decode, generate
from longctx.runtime.runners import Runner
from longctx.runtime.sampling import Sampling
from longctx.runtime.speculation import latest_match
from tests.helpers import VOCAB, assert_close, tiny_model
from tests.inference.scheduling import answered, ask, drain, job_for, scheduler_for, submitted, text

FAMILIES = ["llama", "gpt2", "mistral", "windowed_heads", "yoco", "yoco_window", "qwen3_5", "gemma4"]
NEW = 60
# With three tokens to draw from, a text repeats itself often, and drafts both hold and fail.
FEW = {"suppress_tokens": tuple(range(3, VOCAB)), "temperature": 3.0, "seed": 1}


def pair(variant, **settings):
    settings["max_position_embeddings"] = settings.get("max_position_embeddings", 256)
    return [tiny_model(variant, speculation=each, **settings).eval() for each in ("none", "ngram")]


def prompt(length, seed=0):
    return [token % 3 for token in text(length, seed)]


def reply_of(model, ids, cache=None, mask=None, stops=(), **sampling):
    return generate(model, cache or model.new_cache(), torch.as_tensor(ids), mask, NEW, Sampling(**sampling), stops)


@pytest.fixture
def drafts(monkeypatch):
    """Whether each token that met a draft was the drafted one."""
    outcomes, accept = [], speculation.Speculation.accept

    def noting(self, token):
        outcomes.extend([self.expects(token)] if self._ahead else [])
        return accept(self, token)

    monkeypatch.setattr(speculation.Speculation, "accept", noting)
    monkeypatch.setattr(speculation, "_MOST_DOUBT", 2)
    return outcomes


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 6))
def test_the_match_is_the_longest_and_then_the_latest(tokens, longest):
    places = [
        (n, end) for n in range(1, longest + 1) for end in range(n, len(tokens)) if tokens[end - n : end] == tokens[-n:]
    ]
    assert latest_match(np.array(tokens, np.int32), longest) == max(places, default=(0, 0))


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_seeded_reply_and_its_cache_are_the_same(variant, drafts):
    outcomes = []
    for model in pair(variant):
        cache = model.new_cache()
        reply = reply_of(model, [prompt(40)], cache, **FEW)
        outcomes.append((reply, cache.lengths, model(torch.tensor([[5, 6]]), cache=cache)))
    (expected, lengths, logits), actual = outcomes
    assert (actual[0].tolist(), actual[1]) == (expected.tolist(), lengths)
    assert_close(actual[2], logits)
    assert {True, False} == set(drafts)


def test_a_greedy_batch_with_padding_and_stops_is_the_same(drafts):
    ids = torch.tensor([prompt(40, seed) for seed in range(3)])
    mask = torch.arange(40) >= torch.tensor([0, 7, 20])[:, None]
    options = {"suppress_tokens": FEW["suppress_tokens"]}
    for stops in ((), (2,)):
        plain, drafting = (reply_of(model, ids, None, mask, stops, **options) for model in pair("llama"))
        assert drafting.equal(plain)
    assert any(drafts)


def test_a_reply_that_repeats_itself_takes_few_passes(monkeypatch):
    passes, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, step: passes.append(step) or run(self, step))
    reply = reply_of(pair("llama")[1], [[4] * 20], logit_bias=((4, 100.0),))
    assert reply.tolist() == [[4] * NEW]
    assert len(passes) <= NEW // 8


@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen3_5"])
def test_the_server_gives_the_same_replies_and_keeps_the_same_prefixes(variant, drafts):
    outcomes = []
    for model in pair(variant):
        scheduler, options = scheduler_for(model), FEW | {"frequency_penalty": 0.05}
        events = [submitted(scheduler, job_for(prompt(30 + n, n), NEW - 9 * n, **options)) for n in range(3)]
        drain(scheduler)
        replies = [answered(each) for each in events]
        assert scheduler.totals.generated_tokens == sum(len(each.tokens) for each in replies)
        outcomes.append([*replies, ask(scheduler, prompt(30) + replies[0].tokens + [7, 8])])
    for expected, actual in zip(*outcomes, strict=True):
        assert (actual.tokens, actual.cached) == (expected.tokens, expected.cached)
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert {True, False} == set(drafts)


@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
def test_a_stop_within_a_draft_leaves_no_drafted_token_in_the_cache(variant):
    ids, after = torch.tensor([[4] * 6 + [9] + [4] * 6]), []
    for model in pair(variant):
        cache = model.new_cache()
        steps = decode(model, cache, ids, None, NEW, sampling=Sampling(logit_bias=((4, 100.0),)))
        for _ in range(12):
            next(steps)
        steps.close()
        assert cache.lengths == [13 + 11]
        after.append(model(torch.tensor([[5]]), cache=cache))
    assert_close(*after)


def test_it_works_with_sparse_attention(drafts):
    ids = torch.tensor([prompt(4200)])
    models = pair("llama", max_position_embeddings=8192, sparse_attention=True)
    assert torch.equal(*(reply_of(model, ids, **FEW) for model in models))
    assert {True, False} == set(drafts)


def test_beacon_refuses_it():
    with pytest.raises(ValueError, match="speculation"):
        tiny_model("beacon", speculation="ngram")
