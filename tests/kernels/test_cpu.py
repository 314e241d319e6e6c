"""The Numba loops, called directly so that no fallback can stand in for them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longctx import kernels
from longctx.kernels.cpu import launch
from longctx.kernels.reference import recurrent_retention
from tests.helpers import assert_close, random_ids, tiny_model

storages = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@given(st.integers(1, 9), st.integers(1, 70), st.integers(1, 23), storages, st.booleans())
def test_linear(rows, width, size, storage, biased):
    x, weight = torch.randn(rows, 1, 2 * width)[..., ::2], torch.randn(size, width).to(storage)
    bias = torch.randn(size).to(storage) if biased else None
    assert_close(launch.linear(x, weight, bias), kernels.linear(x, weight, bias, "reference"))


@given(st.integers(1, 5), st.integers(1, 70), st.none() | storages)
def test_rms_norm(rows, width, storage):
    x, weight = torch.randn(rows, 1, width), storage and torch.randn(width).to(storage)
    assert_close(launch.rms_norm(x, weight, 1e-3), kernels.rms_norm(x, weight, 1e-3, "reference"))


@given(st.integers(1, 3), st.integers(1, 20), st.booleans(), st.booleans())
def test_rotate(length, pairs, interleaved, shared):
    x, freqs_cis = (
        torch.randn(2, length, 3, 2 * pairs),
        torch.randn(1 if shared else 2, length, 1, pairs, dtype=torch.cfloat),
    )
    assert_close(
        launch.rotate(x, freqs_cis, interleaved),
        kernels.rotate(x, freqs_cis, interleaved=interleaved, backend="reference"),
    )


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 690)), min_size=1, max_size=3),
    st.integers(1, 3),
    st.sampled_from([6, 32, 64, 80]),
)
def test_attention_step(extents, group, width):
    q = 3 * torch.randn(len(extents), 1, 2 * group, width)
    k, v = torch.randn(2, len(extents), 2, 700, width).transpose(2, 3)
    rows = [kernels.Row((1,) if count else (), start, start + count) for start, count in extents]
    actual = launch.attention_step(q, k, v, [row[1:] for row in rows])
    assert_close(actual, kernels.attention(q, k, v, rows, backend="reference"))


@given(st.integers(1, 20), st.integers(1, 40))
def test_retention_step(key_width, width):
    x = (
        *torch.randn(2, 2, 1, 3, key_width),
        torch.randn(2, 1, 3, width),
        -torch.rand(2, 1, 3),
        torch.randn(2, 3, key_width, width),
    )
    assert_close(launch.retention_step(*x), recurrent_retention(*x))


def test_sizes_that_disagree_never_reach_the_loops():
    with torch.no_grad(), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        kernels.linear(torch.randn(1, 1, 8), torch.randn(4, 9))


def test_the_thread_count_is_pytorchs_and_stays_so():
    before, x, weight = torch.get_num_threads(), torch.randn(1, 1, 64), torch.randn(50, 64)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert_close(launch.linear(x, weight, None), x @ weight.T)
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("variant", ["yoco", "gpt2", "llama"])
def test_decoding_takes_no_product_from_pytorch(variant, monkeypatch):
    model = tiny_model(variant, dtype="bf16")
    cache = model.new_cache()
    model.prefill(random_ids(2, 30), cache=cache)
    for name in ("linear", "scaled_dot_product_attention"):
        monkeypatch.delattr(torch.nn.functional, name)
    assert model(random_ids(2, 1), cache=cache).dtype == torch.float32


def decoded(model, ids):
    cache = model.new_cache(ids.shape[1])
    return torch.cat([model(token, cache=cache) for token in ids.split(1, 1)], 1)


def test_a_llama_layer_decodes_in_two_kernels(monkeypatch):
    model, ids = tiny_model("llama", qkv_bias=True, mlp_bias=True), random_ids(3, 9)
    expected, cache = model(ids)[:, -1:], model.new_cache(9)
    model.prefill(ids[:, :-1], cache=cache)
    for name in ("attention", "rotate", "swiglu"):
        monkeypatch.delattr(kernels, name)
    assert_close(model(ids[:, -1:], cache=cache), expected)


@pytest.mark.parametrize("name", ["self_attn.v_proj", "mlp.up_proj", "mlp", "input_layernorm"])
@pytest.mark.parametrize("change", ["hook", "wrap"])
def test_the_fused_blocks_step_aside_for_a_changed_module(name, change):
    model, ids = tiny_model("llama"), random_ids(1, 6)
    layer, before = model.model.layers[0], model(ids)
    if change == "hook" or name == "mlp":
        layer.get_submodule(name).register_forward_hook(lambda *call: call[-1].tanh())
    else:
        layer.set_submodule(name, torch.nn.Sequential(layer.get_submodule(name), torch.nn.Tanh()))
    assert not model(ids).allclose(before, atol=1e-3)
    assert_close(decoded(model, ids), model(ids))
