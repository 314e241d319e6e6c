"""Decoding steps that are captured and replayed, on the simulated GPU. `make gpu-check` does the same on a real one."""

from contextlib import chdir

import pytest
import torch

from longctx.bench.gpu_check.format_checks import CAPTURED, FORMATS, IN_A_GRAPH, graph_error, model_in_format
from longctx.bench.gpu_check.model_checks import MODELS, small_batch
from longctx.bench.gpu_check.plan import Plan
from longctx.errors import ConfigError
from longctx.models import decoding_step
from longctx.models.decoding_step import DecodingStep
from tests.simulated_gpu import CPU, GPU, capture, on_simulated_gpu, record

PLAN = Plan(GPU, backend="auto", width=32)
CASES = MODELS | FORMATS | {"dynamic RoPE": MODELS["Llama"] | {"rope_method": "dynamic", "rope_factor": 2.0}}
CASES = {name: settings | IN_A_GRAPH for name, settings in CASES.items()}
ONE_OF_EACH_CACHE = ["YOCO for recall", "Gemma 3", "GPT-2", "windowed heads"]


def masked_by_spans(q, k, v, spans):
    """Stands in for the Triton kernel."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    slots = torch.arange(k.shape[1], device=GPU)
    hidden = (slots < spans[:, :1]) | (slots >= spans[:, 1:])
    scores = (q * k).sum(-1) * q.shape[-1] ** -0.5
    return (scores.masked_fill(hidden[..., None], -torch.inf).softmax(1)[..., None] * v).sum(1, keepdim=True)


def step_after(model, prompt, steps, capacity=None):
    ids = small_batch(GPU)[0]
    model.eval().prefill(ids[:, :prompt], cache=(cache := model.new_cache(capacity)))
    cache.reserve(200)
    step = DecodingStep(model, cache)
    for _ in range(steps):
        step(ids[:, :1])
    return step, cache, ids[:, :1]


def refusal_of_a_step(model, capacity):
    step, cache, token = step_after(model, 76, 4, capacity)
    assert step.is_captured
    with pytest.raises(ConfigError) as refusal:
        step(token)
    assert cache.state_dict()["lengths"].tolist() == [80, 80]
    return str(refusal.value)


def observe():
    decoding_step.capture, decoding_step.has_span_kernel = capture, lambda *_: True
    pytest.MonkeyPatch().setattr("longctx.models.cache.kv.span_attention", masked_by_spans)
    found = {name: graph_error(model_in_format(PLAN, CASES[name])) for name in ONE_OF_EACH_CACHE}
    steps = {name: step_after(model_in_format(PLAN, settings), 10, 2, 20)[0] for name, settings in CASES.items()}
    found["captured"] = {name for name, step in steps.items() if step.is_captured}
    found["unasked"] = step_after(model_in_format(PLAN, MODELS["YOCO"]), 10, 2, 20)[0].is_captured
    found["unexplained"] = {name for name, step in steps.items() if step._can_capture} - found["captured"]

    yoco = model_in_format(PLAN, CASES["YOCO"])
    found["refusals"] = refusal_of_a_step(yoco, 80), refusal_of_a_step(model_in_format(PLAN, CASES["GPT-2"]), None)

    step, _, token = step_after(yoco, 10, 1, 20)
    record.reset()
    step(token), step(token)
    found["syncs"] = list(record.syncs)

    (step, cache, token), (_, plain, _) = step_after(yoco, 10, 3, 20), step_after(yoco, 10, 3, 20)
    for each in (cache, plain):
        yoco.prefill(token.expand(-1, 3), cache=each)  # which gives retention a new state
    found["after another call"] = step(token).cpu(), yoco(token, cache=plain)[:, 0].cpu()

    calls = []
    yoco.layer_norm.register_forward_hook(lambda *_: calls.append(1))
    step_after(yoco, 10, 5, 20)
    return found | {"hook calls": len(calls)}


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("cuda_graph")):
        return on_simulated_gpu(observe)


@pytest.mark.parametrize("name", ONE_OF_EACH_CACHE)
def test_replayed_steps_equal_the_models_own_calls(observed, name):
    error, replays = observed[name]
    assert error < 1e-5
    assert replays > 30


def test_only_steps_that_repeat_their_launches_are_captured(observed):
    assert observed["captured"] == set(CAPTURED)
    assert not observed["unexplained"]
    assert not observed["unasked"]


def test_a_model_that_cannot_be_captured_says_why_once_and_decodes_as_usual(caplog):
    decoding_step._warn_once.cache_clear()
    asking, plain = (model_in_format(Plan(CPU, width=32), each["Llama"]).eval() for each in (CASES, MODELS))
    ids = small_batch(CPU)[0][:, :9]
    for _ in range(2):
        assert torch.equal(asking.generate(ids, None, 4), plain.generate(ids, None, 4))
    assert [each.message for each in caplog.records if "cuda_graph" in each.message] == [
        "model.cuda_graph=true has no effect: the model is on cpu."
    ]


def test_a_replay_stops_at_the_caches_capacity_and_the_last_position(observed):
    assert "capacity 80" in observed["refusals"][0]
    assert "80 positions" in observed["refusals"][1]


def test_capturing_and_replaying_make_no_host_sync(observed):
    assert observed["syncs"] == []


def test_another_call_with_the_cache_ends_the_graph(observed):
    torch.testing.assert_close(*observed["after another call"])


def test_a_hook_sees_every_step(observed):
    assert observed["hook calls"] == 1 + 5
