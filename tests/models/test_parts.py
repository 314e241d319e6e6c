"""Experts, recurrent mixers and shared KV caches: each fast form equals its reference."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longctx import kernels
from longctx.errors import ConfigError
from longctx.kernels.cpu import launch
from longctx.models.layers import ExpertsSpec, GatedDeltaNet, Mamba2, RecurrenceSpec
from longctx.models.layers.moe import Experts
from longctx.models.quantization import QUANTIZERS
from tests.helpers import WITH_EXTRA_PARTS, assert_close, random_ids, tiny_config, tiny_model, with_gradients


def randomized(module, dtype=torch.float32):
    for parameter in module.parameters():
        parameter.data = (0.3 * torch.randn(parameter.shape)).to(dtype)
    return module


@settings(max_examples=10)
@given(st.integers(2, 150), st.integers(1, 9), st.integers(1, 9))
def test_the_chunked_delta_rule_has_the_outputs_and_gradients_of_the_recurrence(length, key_dim, width):
    q, k = torch.nn.functional.normalize(torch.randn(2, 2, length, 3, key_dim), dim=-1)
    log_gate = -torch.rand(2, length, 3).index_fill(1, torch.tensor(length // 2), torch.inf)  # a new document
    x = q, k, torch.randn(2, length, 3, width), log_gate, torch.rand(2, length, 3), torch.randn(2, 3, key_dim, width)
    chunked, reference = (
        with_gradients(lambda *x, backend=backend: kernels.gated_delta_rule(*x, backend), *x)
        for backend in ("auto", "reference")
    )
    assert_close(chunked, reference)


@given(
    st.sampled_from([Mamba2, GatedDeltaNet]),
    st.builds(RecurrenceSpec, *map(st.sampled_from, ([2, 6], [1, 2], [3, 16], [5, 16, 83], [2, 4]))),
    st.lists(st.integers(1, 70), min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
@torch.no_grad()
def test_the_kernel_of_a_recurrent_mixer(kind, spec, counts, dtype):
    mixer = randomized(kind(8, spec, "reference", 1e-5), dtype)
    mixer.norm.backend, x = "auto", torch.randn(1, sum(counts), sum(mixer.sizes))
    states = [[torch.randn(shape) for shape in mixer.new_cache("auto").shapes.values()] for _ in counts]
    expected = [
        mixer.mix(part, past[None], state[None]) for part, (past, state) in zip(x.split(counts, 1), states, strict=True)
    ]
    out = launch.recurrence(x, mixer.fused_recurrence(), states, counts)
    assert_close(out, torch.cat([each[0] for each in expected], 1))
    assert_close(states, [[past[0], state[0]] for _, past, state in expected])


@given(st.sampled_from([1, 3, 300]), st.integers(1, 70), st.integers(1, 40), st.sampled_from([None, "int8", "int4"]))
@torch.no_grad()
def test_the_kernel_of_the_experts(tokens, width, hidden, bits):
    experts, x = randomized(Experts(width, ExpertsSpec(4, 2, hidden), "reference")), torch.randn(1, tokens, width)
    for name, stack in list(experts.named_children()):
        stack.backend = "auto"
        if bits:
            experts.set_submodule(name, quantized := QUANTIZERS[bits].replacement(stack))
            quantized.fill(stack.weight)
    weights, chosen = torch.rand(1, tokens, 4).topk(2)
    actual, expected = launch.experts(x, chosen, weights, experts.fused_form()), experts(x, chosen, weights)
    assert (actual - expected).norm() <= (0.05 if bits else 1e-5) * (expected.norm() + 0.1)


@pytest.mark.parametrize("quantization", ["none", "int4"])
@pytest.mark.parametrize("variant", WITH_EXTRA_PARTS)
def test_every_part_is_on_the_fused_path(variant, quantization):
    assert "every layer in the fused kernel" in tiny_model(variant, quantization=quantization).explain()


@pytest.mark.parametrize("variant", ["granite_hybrid", "qwen3_5"])
@torch.no_grad()
def test_bf16_arithmetic_takes_the_fp32_kernels(variant, monkeypatch):
    ids, spies = random_ids(1, 40), {name: Mock(wraps=getattr(launch, name)) for name in ("recurrence", "experts")}
    expected = tiny_model(variant, quantization="int8")(ids)
    for name, spy in spies.items():
        monkeypatch.setattr(launch, name, spy)
    model = tiny_model(variant, quantization="int8", compute_dtype="bf16")
    actual = model(ids, cache=model.new_cache())
    assert all(spy.called for spy in spies.values())
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.05


def test_decoding_reads_only_the_chosen_experts():
    model, ids, chosen = tiny_model("qwen3_5"), random_ids(1, 1), []
    moe, expected = model.model.layers[0].mlp, model(ids)
    with moe.experts.register_forward_hook(lambda _, inputs, out: chosen.extend(inputs[1].flatten().tolist())):
        model(ids)
    for parameter in moe.experts.parameters():
        parameter.data[[n for n in range(len(parameter)) if n not in chosen]] = torch.nan
    assert_close(model(ids, cache=model.new_cache()), expected)


def test_a_prompt_skips_the_layers_that_share_a_cache():
    model, ids, seen = tiny_model("gemma4"), random_ids(1, 40), []
    expected = model(ids)[:, -1]
    model.model.layers[2].register_forward_hook(lambda _, inputs, out: seen.append(out.shape[1]))
    assert_close(model.prefill(ids), expected)
    assert seen == [1]
    assert len(model.new_sequence().layers) == 2


@pytest.mark.parametrize(
    ("variant", "changes", "words"),
    [
        ("qwen3_5", {"delta_net": None}, "Set one of model.mamba and model.delta_net"),
        ("qwen3_5", {"experts": {"n_experts": 2, "per_token": 3, "hidden_dim": 8}}, "more than the 2 experts"),
        ("gemma4", {"n_shared_kv_layers": 3}, "an earlier layer of each type"),
        ("gemma4", {"rope_method": "yarn", "rope_factor": 2}, "no RoPE scaling but linear"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(variant, changes, words):
    with pytest.raises(ConfigError, match=words):
        tiny_config(variant, **changes)
