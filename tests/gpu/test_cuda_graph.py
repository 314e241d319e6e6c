"""The steps that a CUDA graph would replay, on the simulated GPU. Only `make gpu-check` captures them."""

from contextlib import chdir

import pytest
import torch

from longctx.bench.gpu_check.format_checks import CAPTURED, FORMATS, IN_A_GRAPH, graph_error, model_in_format
from longctx.bench.gpu_check.model_checks import MODELS, small_batch
from longctx.bench.gpu_check.plan import Plan
from longctx.errors import ConfigError
from longctx.runtime.generation import decode_step
from longctx.runtime.runners import cuda_graph, runner_for
from tests.simulated_gpu import CPU, GPU, on_simulated_gpu, record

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
    weights = scores.masked_fill(hidden[..., None], -torch.inf).softmax(1)
    return (weights[..., None] * v.masked_fill(hidden[..., None, None], 0)).sum(1, keepdim=True)


def step_after(model, prompt, steps):
    ids = small_batch(GPU)[0]
    model.eval().prefill(ids[:, :prompt], cache=(cache := model.new_cache(200)))
    runner, token = runner_for(model), ids[:, 0].contiguous()
    for _ in range(steps):
        decode_step(runner, cache.sequences, token)
    return runner, cache, token


def refusal_at_the_last_position(model):
    runner, cache, token = step_after(model, 76, 4)
    assert runner.is_captured
    with pytest.raises(ConfigError) as refusal:
        decode_step(runner, cache.sequences, token)
    assert cache.lengths == [80, 80]
    return str(refusal.value)


def observe():
    cuda_graph.capture, cuda_graph.has_span_kernel = lambda function, _: function, lambda *_: True
    cuda_graph.span_attention = masked_by_spans
    found = {name: graph_error(model_in_format(PLAN, CASES[name])) for name in ONE_OF_EACH_CACHE}
    runners = {name: step_after(model_in_format(PLAN, settings), 40, 2)[0] for name, settings in CASES.items()}
    found["captured"] = {name for name, runner in runners.items() if getattr(runner, "is_captured", False)}
    found["unasked"] = type(runner_for(model_in_format(PLAN, MODELS["YOCO"]))) is cuda_graph.CudaGraphRunner
    found["unexplained"] = {name for name, runner in runners.items() if "replays" in runner.explain()} - found[
        "captured"
    ]
    found["refusal"] = refusal_at_the_last_position(model_in_format(PLAN, CASES["GPT-2"]))

    yoco = model_in_format(PLAN, CASES["YOCO"])
    runner, cache, token = step_after(yoco, 10, 1)
    record.reset()
    for _ in range(2):
        decode_step(runner, cache.sequences, token)
    found["syncs"] = list(record.syncs)

    yoco.prefill(token[:, None].expand(-1, 3), cache=cache)  # which gives retention a new state
    expected = yoco(token[:, None], cache=cache.fork())[:, 0]
    found["after another call"] = decode_step(runner, cache.sequences, token).cpu(), expected.cpu()

    calls = []
    yoco.layer_norm.register_forward_hook(lambda *_: calls.append(1))
    step_after(yoco, 10, 5)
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
    cuda_graph._warn_once.cache_clear()
    asking, plain = (model_in_format(Plan(CPU, width=32), each["Llama"]).eval() for each in (CASES, MODELS))
    ids = small_batch(CPU)[0][:, :9]
    for _ in range(2):
        assert torch.equal(asking.generate(ids, None, 4), plain.generate(ids, None, 4))
    assert [each.message for each in caplog.records if "cuda_graph" in each.message] == [
        "model.cuda_graph=true has no effect: the model is on cpu."
    ]


def test_a_replay_stops_at_the_last_position(observed):
    assert "80 positions" in observed["refusal"]


def test_capturing_and_replaying_make_no_host_sync(observed):
    assert observed["syncs"] == []


def test_a_graph_follows_another_call_with_the_cache(observed):
    torch.testing.assert_close(*observed["after another call"])


def test_a_hook_sees_every_step(observed):
    assert observed["hook calls"] == 1 + 5
