"""The Numba loops, called directly so that no fallback can stand in for them."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longctx import kernels
from longctx.kernels.cpu import launch
from longctx.kernels.cpu.dot_products import ADDS_PAIRS
from longctx.kernels.cpu.jit import kernel
from longctx.kernels.cpu.records import address
from longctx.kernels.cpu.simd import FP16, FP32, load_one, pointer, store
from longctx.kernels.kv import DenseKVView
from longctx.kernels.pages import PAGE, HeadGroup, PagedKV, PageTable
from longctx.kernels.quantized import QuantizedMatrix, from_blocks, pack_entries, to_blocks, unpack_entries
from longctx.kernels.reference import mask_heads, recurrent_retention
from tests.helpers import assert_close, random_ids, tiny_model

CACHES = {"fp32": torch.Tensor.float, "bf16": torch.Tensor.bfloat16, "fp16": torch.Tensor.half}
CACHES |= {"int8": partial(pack_entries, bits=8), "int4": partial(pack_entries, bits=4)}
lengths = st.lists(st.integers(1, 690), min_size=1, max_size=3)
windows = st.none() | st.integers(1, 199)
head_dims = st.sampled_from([6, 32, 64, 80, 128])
storages = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@given(st.integers(1, 9), st.integers(1, 70), st.integers(1, 23), storages, st.booleans())
def test_linear(rows, width, size, storage, biased):
    x, weight = torch.randn(rows, 1, 2 * width)[..., ::2], torch.randn(size, width).to(storage)
    bias = torch.randn(size).to(storage) if biased else None
    assert_close(launch.linear(x, weight, bias), kernels.linear(x, weight, bias, "reference"))


@kernel()
def copy_through_fp16(source, halves, out, count):
    for n in range(count):
        store(pointer(halves, FP16), n, pointer(source, FP32)[n])
        pointer(out, FP32)[n] = load_one(pointer(halves, FP16), n)


def test_fp16_converts_as_in_pytorch():
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    ties = (every[1:] + every[:-1]) / 2
    x = torch.cat([every, ties, ties.nextafter(every[1:]), torch.tensor([65519.0, 65520.0, 1e9, 1e-30])])
    halves, out = torch.empty_like(x, dtype=torch.float16), torch.empty_like(x)
    copy_through_fp16(address(x), address(halves), address(out), len(x))
    torch.testing.assert_close([halves, out], [x.half(), x.half().float()], atol=0, rtol=0, equal_nan=True)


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


@given(st.integers(1, 70), head_dims, st.sampled_from([8, 4]))
def test_pack_entries(count, width, bits):
    x = torch.randn(count, 2, width).transpose(0, 1)
    with patch.object(launch.operations, "thread_count", lambda: 3):
        actual, expected = launch.pack_entries(x, bits), pack_entries(x, bits)
    assert (actual != expected).any(-1).sum() <= 1 + count // 30  # a number may lie on a tie, and round the other way
    errors = [(unpack_entries(each, width, x.dtype) - x).norm(dim=-1) for each in (actual, expected)]
    assert (errors[0] <= 1.5 * errors[1]).all()


def paged(k, v, window=None, sinks=0, queries=1):
    """One row of keys and values as slabs of random sizes, without the pages that the last queries do not see."""
    entries, length = torch.cat([k, v]).transpose(1, 2), k.shape[1]
    start = max(length - queries + 1 - (window or length), 0) // PAGE * PAGE
    cuts = [cut for cut in range(PAGE, length - start, PAGE) if torch.rand(()) < 0.5]
    slabs = [slab.contiguous() for slab in entries[:, :, start:].tensor_split(cuts, 2)]
    table = PageTable(slabs, start, entries[:, :, :sinks].contiguous() if start and sinks else None)
    return [PagedKV(table, length, HeadGroup(tuple(range(k.shape[2])), window, sinks))]


def entries_of(length, width, storage):
    return CACHES[storage](torch.randn(2, 1, length, 2, width)).unbind()


@given(lengths, st.data(), st.integers(1, 7), head_dims, st.sampled_from(list(CACHES)), windows, st.integers(0, 4))
def test_attention_to_pages(lengths, data, group, width, storage, window, sinks):
    counts = [min(data.draw(st.sampled_from([1, 1, 2, 17, 150])), length) for length in lengths]
    q, rows = 3 * torch.randn(1, sum(counts), 2 * group, width), [entries_of(n, width, storage) for n in lengths]
    groups, sequences = [HeadGroup((0, 1), window, sinks)], []
    for (k, v), count in zip(rows, counts, strict=True):
        sequences.append(paged(k, v, window, sinks, count))
    views = (DenseKVView(k, v, None, groups) for k, v in rows)
    expected = [view.attend(part, "reference") for view, part in zip(views, q.split(counts, 1), strict=True)]
    assert_close(launch.paged_attention(q, sequences, counts), torch.cat(expected, 1))


@given(st.integers(1, 150), st.integers(0, 99), windows, head_dims, st.sampled_from(list(CACHES)))
def test_attention_to_tensors(length, past, window, width, storage):
    q = 3 * torch.randn(2, length, 6, width)
    k, v = CACHES[storage](torch.randn(2, 2, past + length, 2, width))
    assert launch.reads_in_place(k, v, width)
    actual = launch.paged_attention(q, launch.as_pages(k, v, width, window), [length] * 2)
    assert_close(actual, kernels.attention(q, k, v, window=window, backend="reference"))


@given(st.integers(1025, 1400), st.integers(2, 300), st.integers(1, 3), head_dims, st.sampled_from(["int8", "int4"]))
def test_a_long_prefill_in_integers_errs_far_less_than_the_cache(length, count, group, width, storage):
    q, exact = 3 * torch.randn(1, count, 2 * group, width), torch.randn(2, 1, length, 2, width)
    exact[1] *= torch.randn(length, 1, 1).mul(0.5).exp()  # the values of a tile share one scale
    k, v = CACHES[storage](exact)
    expected, unrounded = (kernels.attention(q, *each, backend="reference") for each in ((k, v), exact))
    error = launch.paged_attention(q, [paged(k, v)], [count]) - expected
    assert error.norm() < 0.2 * (unrounded - expected).norm()
    assert error.abs().max() < 0.01


@given(st.lists(st.integers(2, 150), min_size=2, max_size=5))
def test_a_long_prefill_in_integers_does_not_depend_on_its_chunks(counts):
    q, (k, v), end = torch.randn(1, sum(counts), 4, 64), entries_of(950 + sum(counts), 64, "int8"), 950
    expected = launch.paged_attention(q, [paged(k, v)], [sum(counts)]).split(counts, 1)
    for part, own in zip(q.split(counts, 1), expected, strict=True):
        end += part.shape[1]
        assert launch.paged_attention(part, [paged(k[:, :end], v[:, :end])], [part.shape[1]]).equal(own)


def test_a_long_prefill_in_integers_does_not_overflow_or_hide_a_nan():
    level = from_blocks(torch.ones(1, 1, 2, 2, 32), 64)  # every code is the largest, and all weights are equal
    q, (k, v) = level.expand(1, 70, 2, 64), CACHES["int8"](level.expand(2, 1, 1100, 2, 64))
    expected = kernels.attention(q, k, v, backend="reference")
    torch.testing.assert_close(launch.paged_attention(q, [paged(k, v)], [70]), expected, atol=1e-3, rtol=1e-3)
    for operand in range(3):
        q, k, v = inputs = torch.randn(3, 1, 1100, 2, 64)
        inputs[operand, 0, 70 if operand else -2, 0, 3] = torch.nan
        out = launch.paged_attention(q[:, -2:], [paged(*map(CACHES["int8"], (k, v)))], [2])
        assert out[0, 0].isnan().any(1).tolist() == [True, False]


def reference_top_k(q, k, v, top_k):
    return DenseKVView(k, v, None, []).attend_top_k(q, top_k, "reference")


@given(lengths, st.integers(1, 3), head_dims, st.sampled_from(["fp32", "int8"]), st.sampled_from([1, 7, 64, 900]))
def test_top_k_attention(lengths, group, width, storage, top_k):
    counts, rows = [min(length, 1 + length % 3) for length in lengths], [entries_of(n, width, storage) for n in lengths]
    q = 3 * torch.randn(1, sum(counts), 2 * group, width)
    actual = launch.top_k_attention(q, [paged(*row) for row in rows], counts, top_k).split(counts, 1)
    for out, part, (k, v) in zip(actual, q.split(counts, 1), rows, strict=True):
        assert_close(out, reference_top_k(part, k, v, top_k))
        if top_k == 900:
            assert_close(out, kernels.attention(part, k, v, backend="reference"))


@pytest.mark.parametrize("width", [32, 64, 96, 128])
def test_top_k_attention_to_keys_that_a_query_in_8_bits_cannot_tell_apart(width):
    q, noise = torch.randn(1, 1, 8, width), torch.randn(2, 1, 700, 2, width)
    k, v = CACHES["int8"](torch.stack([torch.randn(width) + 0.003 * noise[0], noise[1]]))
    assert_close(launch.top_k_attention(q, [paged(k, v)], [1], 3), reference_top_k(q, k, v, 3))


@given(lengths, st.integers(1, 3), head_dims)
def test_selected_attention(lengths, group, width):
    q, rows = torch.randn(len(lengths), 1, 2 * group, width), [entries_of(n, width, "fp32") for n in lengths]
    heads = torch.stack([torch.randperm(2 * group + 1)[:2] - 1 for _ in lengths])
    dense = torch.cat(
        [kernels.attention(each[None], *row, backend="reference") for each, row in zip(q, rows, strict=True)]
    )
    assert_close(launch.selected_attention(q, [paged(*row) for row in rows], heads), mask_heads(dense, heads))


def round_activations(x):
    """As the integer kernels see them: in 8 bits, with an fp32 scale for each block."""
    blocks = to_blocks(x)
    bounded = torch.cat([blocks, blocks[..., ::2] + blocks[..., 1::2]], -1) if ADDS_PAIRS else blocks
    scales = bounded.abs().amax(-1, keepdim=True) / 127
    return from_blocks((blocks * (1 / scales)).round() * scales, x.shape[-1])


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
    rounding = 0.5 / 63.5 if ADDS_PAIRS else 0  # there two equal activations are 63.5 steps each
    torch.testing.assert_close(
        launch.linear(x, weight, None), x @ weight.dequantize().T, atol=1e-4, rtol=1e-4 + rounding
    )


def test_a_nan_is_not_hidden():
    q, (k, v) = torch.randn(1, 1, 2, 32), entries_of(199, 32, "fp32")
    k[0, 70, 0, 3] = torch.nan
    for storage in ("fp32", "int8"):
        pages = [paged(*map(CACHES[storage], (k, v)))]
        assert launch.top_k_attention(q, pages, [1], 5)[0, 0].isnan().any(1).tolist() == [True, False]
        assert launch.paged_attention(q, pages, [1])[0, 0].isnan().any(1).tolist() == [True, False]
        assert launch.top_k_attention(q * torch.nan, pages, [1], 5).isnan().all()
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
    torch.testing.assert_close(launch.gated_activation(gate, up, "silu"), kernels.swiglu(gate, up, "reference"))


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
    for name in ("rotate", "gated_activation"):
        monkeypatch.delattr(kernels, name)
    actual = torch.cat([model(token, cache=cache) for token in ids[:, -3:].split(1, 1)], 1)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
