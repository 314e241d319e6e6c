"""What a GPU would run, on the simulated one: its results beside the fused CPU path's, and how often the host waits."""

import sys
from contextlib import chdir
from dataclasses import replace

import pytest
import torch

from longctx.bench.gpu_check.format_checks import FORMATS, format_checks, model_in_format
from longctx.bench.gpu_check.model_checks import MODELS, decoded_logits, model_checks, small_batch
from longctx.bench.gpu_check.plan import Plan
from longctx.inference import GenerationConfig, NativeEngine, Stops
from longctx.kernels.checks import error
from longctx.runtime.sampling import Sampling
from tests.kernels import flash_double
from tests.simulated_gpu import CPU, GPU, on_simulated_gpu, record

PLAN = Plan(GPU, backend="auto", width=32, train_steps=2)
APPENDED = {"window": 32, "ratio": 4, "pos": "append", "attn": "step-expansion"}
CASES = MODELS | FORMATS | {"appended beacons": MODELS["Llama"] | {"beacon": APPENDED}}
SAMPLING = Sampling(temperature=0.8, top_k=9, top_p=0.9, repetition_penalty=1.1, suppress_tokens=(0,))


def syncs_of(work):
    record.reset()
    work()
    return list(record.syncs)


def observe_case(settings):
    model, (ids, mask, documents) = model_in_format(PLAN, settings), small_batch(GPU)
    record.reset()
    found = {"logits": decoded_logits(model, ids[:, 1:], mask).cpu(), "attention": record.attention_calls}
    # Rows of unequal lengths, over a step at which a window of beacons closes.
    steps = NativeEngine(model).stream([[1] * 30, [2] * 7], GenerationConfig(9, SAMPLING, Stops()))
    next(steps)
    found["steps"] = [syncs_of(lambda: next(steps)) for _ in range(4)]
    found["a step of generate"] = [
        len(syncs_of(lambda n=n: model.generate(ids[:, :5], None, n, stop_ids=[-1], cache=model.new_cache())))
        for n in (2, 3)
    ]
    if settings not in FORMATS.values():

        def micro_batch(*more):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model.train().loss(ids[:, :-1], ids[:, 1:], *more)[0]
            loss.backward()

        found["micro-batches"] = [syncs_of(micro_batch), syncs_of(lambda: micro_batch(mask, documents))]
        found["attention"] += record.attention_calls
    return found


def observe():
    return {name: observe_case(settings) for name, settings in CASES.items()}, "numba" in sys.modules


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("device_paths")):
        return on_simulated_gpu(observe)


def test_no_device_path_imports_numba(observed):
    assert not observed[1]


@pytest.mark.filterwarnings("ignore:The beacons are untrained")
@pytest.mark.parametrize("name", CASES)
def test_the_device_path_decodes_as_the_fused_one(observed, name):
    settings, (ids, mask, _) = CASES[name], small_batch(CPU)
    fused = decoded_logits(model_in_format(replace(PLAN, device=CPU), settings), ids[:, 1:], mask)
    # The integer kernels round their other operand to 8 bits. A narrow cache rounds keys that differ in their last bit.
    rounds = "quantization" in settings or "cache_dtype" in settings
    assert error(observed[0][name]["logits"], fused) < (3e-2 if rounds else 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_decoding_step_and_a_micro_batch_make_one_host_sync(observed, name):
    for syncs in observed[0][name]["steps"] + observed[0][name].get("micro-batches", []):
        assert len(syncs) == 1, syncs
    shorter, longer = observed[0][name]["a step of generate"]
    assert longer == shorter + 1


@pytest.mark.parametrize("name", CASES)
def test_attention_keeps_to_fused_kernels_and_off_cudnn(observed, name):
    calls = observed[0][name]["attention"]
    assert {(call["fused"], call["cudnn"]) for call in calls} == (set() if "top-k" in name else {(True, False)})


def kv_heads_read_by_a_token():
    model, ids = model_in_format(PLAN, MODELS["Mistral"]), small_batch(GPU)[0]
    model.prefill(ids[:, :40], cache=(cache := model.new_cache()))
    record.reset()
    model(ids[:, :1], cache=cache)
    return [call["kv_heads"] for call in record.attention_calls]


def test_a_token_in_fp32_does_not_copy_the_cache_for_each_head_of_a_group():
    assert on_simulated_gpu(kv_heads_read_by_a_token) == [1] * 4  # two layers of two sequences


def attention_calls_of_a_packed_micro_batch():
    model, (ids, mask, documents) = model_in_format(PLAN, MODELS["Mistral"]), small_batch(GPU)
    with torch.autocast("cuda", torch.bfloat16):
        model.train().loss(ids[:, :-1], ids[:, 1:], mask, documents)
    return record.attention_calls, flash_double.calls


def test_padded_and_packed_rows_take_one_call_for_each_layer():
    assert on_simulated_gpu(attention_calls_of_a_packed_micro_batch) == ([], ["varlen"] * 2)


def failed_checks():
    checks = [*model_checks(PLAN), *format_checks(PLAN)][:-3]  # the last ones need CUDA's own graphs and count of waits
    return {check.name: wrong for check in checks if (wrong := check.run())}


@pytest.mark.slow
def test_gpu_checks_models_and_formats_pass():
    assert on_simulated_gpu(failed_checks) == {}
