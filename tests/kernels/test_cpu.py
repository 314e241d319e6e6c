"""The Numba loops, called directly so that no fallback can stand in for them."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longctx import kernels
from longctx.kernels.cpu import launch
from longctx.kernels.quantized import QuantizedMatrix, from_blocks, pack_entries, round_activations
from longctx.kernels.reference import recurrent_retention
from longctx.kernels.top_k import top_k_attention
from tests.helpers import assert_close, random_ids, tiny_model

CACHES = {"fp32": torch.Tensor.float, "bf16": torch.Tensor.bfloat16, "fp16": torch.Tensor.half}
CACHES |= {"int8": partial(pack_entries, bits=8), "int4": partial(pack_entries, bits=4)}
extents = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 690)), min_size=1, max_size=3)
head_dims = st.sampled_from([6, 32, 64, 80, 128])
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


@given(st.integers(1, 3), st.integers(1, 40), st.booleans(), st.booleans())
def test_rotate(length, pairs, interleaved, shared):
    x, freqs_cis = (
        torch.randn(2, length, 3, 2 * pairs),
        torch.randn(1 if shared else 2, length, 1, pairs, dtype=torch.cfloat),
    )
    assert_close(
        launch.rotate(x, freqs_cis, interleaved),
        kernels.rotate(x, freqs_cis, interleaved=interleaved, backend="reference"),
    )


@given(extents, st.integers(1, 7), head_dims, st.sampled_from(list(CACHES)))
def test_attention_step(extents, group, width, storage):
    q, k, v, rows = decoding_inputs(extents, group, width, storage)
    actual = launch.attention_step(q, k, v, [row[1:] for row in rows])
    assert_close(actual, kernels.attention(q, k, v, rows, backend="reference"))


@given(extents, st.integers(1, 3), head_dims, st.sampled_from(["fp32", "int8"]), st.sampled_from([1, 7, 64, 900]))
def test_top_k_attention(extents, group, width, storage, top_k):
    q, k, v, rows = decoding_inputs(extents, group, width, storage)
    assert launch.top_k_attention(q, k, v, [row[1:] for row in rows], 1) is not None
    with torch.no_grad():
        actual = top_k_attention(q, k, v, rows, top_k)
    assert_close(actual, top_k_attention(q, k, v, rows, top_k, "reference"))
    if top_k == 900:
        assert_close(actual, kernels.attention(q, k, v, rows, backend="reference"))


@pytest.mark.parametrize("width", [32, 64, 96, 128])
def test_top_k_attention_to_keys_that_a_query_in_8_bits_cannot_tell_apart(width):
    torch.manual_seed(0)
    q, noise = torch.randn(1, 1, 8, width), torch.randn(2, 1, 700, 2, width)
    k, v = CACHES["int8"](torch.stack([torch.randn(width) + 0.003 * noise[0], noise[1]]))
    assert_close(launch.top_k_attention(q, k, v, [(0, 700)], 3), top_k_attention(q, k, v, None, 3, "reference"))


def decoding_inputs(extents, group, width, storage):
    k, v = CACHES[storage](torch.randn(2, len(extents), 2, 700, width)).transpose(2, 3)
    rows = [kernels.Row((1,) if count else (), start, start + count) for start, count in extents]
    return 3 * torch.randn(len(extents), 1, 2 * group, width), k, v, rows


@given(
    st.sampled_from([1, 2, 3, 5, 131]), st.integers(1, 100), st.integers(1, 100), st.sampled_from([8, 4]), st.booleans()
)
def test_quantized_linear(rows, width, size, bits, biased):
    x, weight = torch.randn(rows, width), QuantizedMatrix.of(torch.randn(size, width), bits)
    bias = torch.randn(size) if biased else None
    # The padding that fills the last block is rounded along with it, and so has to be multiplied too.
    padded = round_activations(torch.nn.functional.pad(x, (0, -width % 32)))
    expected = kernels.linear(padded, weight._replace(shape=(size, padded.shape[1])).dequantize(), bias)
    close = launch.linear(x, weight, bias).isclose(expected, atol=1e-4, rtol=1e-4).all(1)
    assert (~close).sum() <= rows // 30  # an activation may lie on a tie, and round the other way


@pytest.mark.parametrize("bits", [8, 4])
def test_the_largest_codes_do_not_saturate(bits):
    x = from_blocks(torch.ones(5, 2, 32) * torch.tensor([1, -1, 1, -1, 1])[:, None, None], 64)
    weight = QuantizedMatrix.of(x, bits)
    weight.codes.fill_(255)
    assert_close(launch.linear(x, weight, None), x @ weight.dequantize().T)


def test_a_nan_is_not_hidden():
    q, k, v, _ = decoding_inputs([(0, 0)], 1, 32, "fp32")
    k[0, 70, 0, 3] = torch.nan
    narrow = [CACHES["int8"](x) for x in (k, v)]
    assert launch.top_k_attention(q, *narrow, [(0, 99)], 5)[0, 0].isnan().any(1).tolist() == [True, False]
    assert launch.top_k_attention(q * torch.nan, *narrow, [(0, 69)], 5).isnan().all()
    assert launch.attention_step(q, k, v, [(0, 99)])[0, 0].isnan().any(1).tolist() == [True, False]
    assert launch.top_k_attention(q, k, v, [(0, 99)], 5)[0, 0].isnan().any(1).tolist() == [True, False]
    assert launch.linear(k[0, 70], QuantizedMatrix.of(torch.randn(3, 32), 8), None).isnan().any(1).tolist() == [
        True,
        False,
    ]


@given(st.sampled_from([1, 9]), st.integers(1, 20), st.integers(1, 90))
def test_retention(length, key_width, width):
    q, k = torch.randn(2, 2, length, 3, key_width)
    log_gate = -torch.rand(2, length, 3).index_fill(1, torch.tensor(length // 2), torch.inf if length > 1 else 0.5)
    x = q, k, torch.randn(2, length, 3, width), log_gate, torch.randn(2, 3, key_width, width)
    assert_close(launch.retention(*x), recurrent_retention(*x))


def test_swiglu():
    gate, up = torch.linspace(-200, 200, 48 * 33).view(33, 48), torch.randn(33, 48)
    torch.testing.assert_close(launch.swiglu(gate, up), kernels.swiglu(gate, up, "reference"))


@given(
    st.integers(1, 150), st.integers(0, 99), st.none() | st.integers(1, 99), head_dims, st.sampled_from(list(CACHES))
)
def test_causal_attention(length, past, window, width, storage):
    q = 3 * torch.randn(2, length, 6, width)
    k, v = CACHES[storage](torch.randn(2, 2, 2, past + length, width)).transpose(2, 3)
    assert launch.reads_in_place(q, k, v)
    assert_close(
        launch.causal_attention(q, k, v, window), kernels.attention(q, k, v, window=window, backend="reference")
    )


@given(st.integers(1, 70), st.integers(1, 70))
def test_matrix_rows(size, width):
    matrix, index = QuantizedMatrix.of(torch.randn(size, width), 8), torch.randint(size, (2, 3))
    assert_close(launch.matrix_rows(matrix, index), matrix.rows(index))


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


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"qkv_bias": True, "mlp_bias": True, "hidden_dim": 45}, 1e-4),
        ({"dtype": "bf16", "compute_dtype": "bf16"}, 0.2),  # the modules round every activation, and the kernel none
        # On either side a value may lie on a tie, and round the other way.
        *(({"cache_dtype": name}, 5e-3) for name in ("bf16", "int8", "int4")),
        *(({"quantization": name, "tie_embeddings": True}, 5e-3) for name in ("int8", "int4")),
    ],
)
def test_a_llama_decodes_in_one_kernel_with_the_result_of_its_modules(settings, tolerance, monkeypatch):
    model, ids = tiny_model("mistral", **settings), random_ids(3, 12)
    expected, cache = model(ids, cache=model.new_cache())[:, -3:], model.new_cache(12)
    model.prefill(ids[:, :-3], cache=cache)
    for name in ("attention", "rotate", "swiglu"):
        monkeypatch.delattr(kernels, name)
    actual = torch.cat([model(token, cache=cache) for token in ids[:, -3:].split(1, 1)], 1)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("variant", "layer"), [("llama", "model.layers.0."), ("yoco", "cross_decoder.layers.0.")])
@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("change", ["hook", "global hook", "wrap", "forward", "subclass", "new weight"])
def test_the_fused_step_follows_a_changed_module(variant, layer, part, change, request):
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
