"""The fused step gives the result of calling the modules, whatever is done to them, and says what it leaves out."""

import copy
import functools
import logging

import pytest
import torch

from longctx import kernels
from longctx.runtime.generation import decode_step
from longctx.runtime.runners import fused_cpu, runner_for
from tests.helpers import assert_close, random_ids, tiny_model


def decoded(model, ids):
    cache = model.new_cache(ids.shape[1])
    return torch.cat([model(token, cache=cache) for token in ids.split(1, 1)], 1)


@pytest.mark.parametrize(("variant", "layer"), [("llama", "model.layers.0."), ("yoco", "cross_decoder.layers.0.")])
@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("change", ["hook", "global hook", "wrap", "forward", "subclass", "class", "new weight"])
def test_the_fused_step_follows_a_changed_module(variant, layer, part, change, request, monkeypatch):
    names = {"llama": ["self_attn.v_proj", "mlp", "input_layernorm"], "yoco": ["ffn.fc1", "ffn", "final_layer_norm"]}
    model, ids, name = tiny_model(variant), random_ids(1, 6), layer + names[variant][part]
    module, before = model.get_submodule(name), decoded(model, ids)
    forward = type(module).forward
    if change == "hook":
        module.register_forward_hook(lambda *call: call[-1].tanh())
    elif change == "global hook":
        hook = torch.nn.modules.module.register_module_forward_hook(
            lambda own, _, out: out.tanh() if own is module else out
        )
        request.addfinalizer(hook.remove)
    elif change == "wrap":
        model.set_submodule(name, torch.nn.Sequential(module, torch.nn.Tanh()))
    elif change == "forward":
        module.forward = lambda x: forward(module, x).tanh()
    elif change == "subclass":
        module.__class__ = type("Changed", (type(module),), {"forward": lambda own, x: forward(own, x).tanh()})
    elif change == "class":
        patched = functools.wraps(forward)(
            lambda each, x: forward(each, x).tanh() if each is module else forward(each, x)
        )
        monkeypatch.setattr(type(module), "forward", patched)
    else:
        next(module.parameters()).data = -next(module.parameters()).data
    assert not model(ids).allclose(before, atol=1e-3)
    assert_close(decoded(model, ids), model(ids))


def test_a_copy_of_a_model_that_has_decoded_reads_its_own_weights():
    model, ids = tiny_model("llama"), random_ids(1, 5)
    expected, copied = model.generate(ids), copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert copied.generate(ids).equal(expected)


def test_every_step_of_generate_calls_a_forward_that_was_replaced_in_the_class(monkeypatch):
    model, calls = tiny_model("llama"), []
    mlp = type(model.model.layers[0].mlp)
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: calls.append(1) or forward(self, x))
    model.generate(random_ids(1, 5), max_new_tokens=4)
    assert len(calls) == 2 * 4


def test_decoding_follows_a_hook_on_the_model_itself():
    model = tiny_model("llama")
    model.register_forward_hook(lambda *call: call[-1].index_fill(-1, torch.tensor([7]), 99))
    assert model.generate(random_ids(2, 5), max_new_tokens=4)[:, 1:].tolist() == [[7] * 3] * 2


def test_a_change_that_a_hook_makes_during_generate_is_followed():
    def generated(**settings):
        model, calls = tiny_model("llama", **settings), iter(range(99))
        norm = model.model.layers[0].input_layernorm
        model.embedding.register_forward_hook(lambda *_: setattr(norm, "eps", 9.0) if next(calls) == 4 else None)
        return model.generate(torch.arange(5)[None]).tolist()

    assert generated() == generated(backend="reference") != tiny_model("llama").generate(torch.arange(5)[None]).tolist()


def prune_neurons(layer):
    for weight in (layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight):
        weight.data = weight.data[:16]
    layer.mlp.down_proj.weight.data = layer.mlp.down_proj.weight.data[:, :16]


def transpose(layer):
    layer.self_attn.q_proj.weight.data = layer.self_attn.q_proj.weight.data.t()


def reinterpret(layer):
    layer.mlp.up_proj.weight.data = layer.mlp.up_proj.weight.data.view(torch.float16)


CHANGES = {
    "fewer rows": prune_neurons,
    "transposed": transpose,
    "another dtype": reinterpret,
    "eps": lambda layer: setattr(layer.input_layernorm, "eps", 0.5),
    "activation": lambda layer: setattr(layer.mlp, "activation", "gelu_tanh"),
    "multiplier": lambda layer: setattr(layer, "multiplier", 0.5),
    "bias": lambda layer: setattr(layer.mlp.up_proj, "bias", torch.nn.Parameter(torch.ones(48))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_decode_is_followed(change):
    model, ids = tiny_model("llama", dtype="bf16").requires_grad_(False), random_ids(1, 6)
    before = decoded(model, ids)
    CHANGES[change](model.model.layers[1])
    assert not model(ids).allclose(before, atol=1e-3)
    assert_close(decoded(model, ids), model(ids))


def test_a_hook_on_one_layer_leaves_the_others_fused_and_is_named(monkeypatch, logged):
    model, ids, calls = tiny_model("llama", n_layers=5), random_ids(1, 6), []
    assert "every layer in the fused kernel" in model.explain()
    fused_cpu._log_once.cache_clear()
    logged.set_level(logging.INFO, "longctx")
    model.model.layers[1].register_forward_hook(lambda *call: call[-1].tanh())
    hook = model.model.layers[3].mlp.up_proj.register_forward_hook(lambda *call: 2 * call[-1])
    expected = model(ids)
    for name in ("rotate", "gated_activation"):
        plain = getattr(kernels, name)
        monkeypatch.setattr(kernels, name, lambda *a, name=name, plain=plain, **k: calls.append(name) or plain(*a, **k))
    assert_close(decoded(model, ids), expected)
    assert calls == (["rotate"] * 2 + ["gated_activation"] * 2) * 6  # all of layer 1, and the MLP of layer 3
    for text in (model.explain(), logged.text):
        assert "model.layers.1 has a hook; model.layers.3.mlp.up_proj has a hook." in text
    hook.remove()
    assert "layers.3" not in model.explain()


@pytest.mark.parametrize(
    ("variant", "settings", "words"),
    [
        ("yoco", {}, "self_decoder.layers.0-1.mixer is a GatedRetention, which has no fused form"),
        ("gpt2", {}, "layers.0-1 is a GptLayer"),
        ("llama", {"backend": "reference"}, "model.backend=reference"),
        ("llama", {"quantization": "nf4"}, "q_proj is a NF4Linear"),
        ("granite", {"quantization": "int8", "cache_dtype": "int8"}, "every layer in the fused kernel"),
        ("windowed_heads", {}, "every layer in the fused kernel"),
    ],
)
def test_explain(variant, settings, words):
    assert words in tiny_model(variant, **settings).explain()


def test_a_layer_that_stands_twice_has_two_caches():
    model, ids = tiny_model("llama"), random_ids(1, 6)
    model.model.layers[1] = model.model.layers[0]
    with torch.no_grad():
        assert_close(decoded(model, ids), model(ids))


def test_a_list_inside_a_part_is_not_a_stack_of_layers():
    model = tiny_model("llama")
    mlp = model.model.layers[0].mlp
    model.model.layers[0].mlp = wrapper = torch.nn.Module()
    wrapper.experts, wrapper.forward = torch.nn.ModuleList([mlp]), mlp.forward
    assert "model.layers.0.mlp " in model.explain()


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        *((variant, {}) for variant in ("llama", "gemma3", "granite", "smollm3", "windowed_heads")),
        ("phi3", {"dtype": "bf16"}),
        ("llama", {"dim": 40, "head_dim": 8, "quantization": "int8", "cache_dtype": "int8"}),
    ],
)
@torch.no_grad()
def test_a_replayed_step_equals_one_that_calls_the_model(variant, settings, monkeypatch):
    model, ids, calls = tiny_model(variant, **settings), random_ids(150, 2), []
    hidden_states = type(model).hidden_states
    monkeypatch.setattr(type(model), "hidden_states", lambda *given: calls.append(0) or hidden_states(*given))

    def logits(runner):
        first, second = model.new_sequence(), model.new_sequence()
        for step, tokens in enumerate(ids):
            if step == 20:
                earlier = first.state()
            if step == 30:  # the same object goes back, and then the two change places
                first.load(earlier)
            sequences = [first] if step < 7 else [first, second] if step < 40 else [second, first]
            yield decode_step(runner or runner_for(model), sequences, tokens[: len(sequences)])

    replayed = torch.cat(list(logits(runner_for(model))))
    assert len(calls) < 15
    assert_close(replayed, torch.cat(list(logits(None))))
