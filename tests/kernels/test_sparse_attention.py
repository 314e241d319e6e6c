"""The kernels of sparse attention equal their reference, and with a threshold of 0 both equal dense attention."""

from functools import reduce

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longctx.kernels.cpu import launch
from longctx.kernels.kv import DenseKVView
from longctx.kernels.pages import Sketches
from longctx.kernels.quantized import to_blocks, unpack_entries
from longctx.kernels.sketches import FIRST_SPARSE, pack_sketches, runs_of_queries, sketched_pages, unpack_sketches
from longctx.kernels.sparse_attention import sketch_pages, sparse_attention
from tests.helpers import assert_close
from tests.kernels.test_cpu import CACHES, entries_of, paged

widths = st.sampled_from([6, 64, 80])


def sketched(k, v, width, threshold):
    """The sketches come in two parts, as those of a growing cache do."""
    (kv,) = paged(k, v)
    runs = range(41), range(41, sketched_pages(kv.length - 1))
    first, second = (launch.sketch_pages(kv.table, width, pages, threshold) for pages in runs)
    return kv._replace(sketches=first.followed_by(second))


def share_of_rows_that_differ(actual, expected):
    return (~torch.isclose(actual, expected, atol=1e-4, rtol=1e-4).all(-1)).float().mean()


@given(st.integers(0, 9000), st.integers(1, 3000))
def test_runs_cover_the_queries_and_agree_in_their_pages(start, count):
    runs = runs_of_queries(start, start + count)
    assert [position for first, last in runs for position in range(first, last)] == list(range(start, start + count))
    assert all(sketched_pages(first) == sketched_pages(last - 1) for first, last in runs)
    assert (sketched_pages(FIRST_SPARSE - 1), sketched_pages(FIRST_SPARSE)) == (0, 61)


def test_a_sketch_is_near_its_key_and_exact_along_it():
    keys = torch.randn(2, 3, 64, 80) * torch.rand(2, 3, 64, 1)
    (codes, scales), rotated = unpack_sketches(pack_sketches(keys)), to_blocks(keys).flatten(-2)
    estimates = codes * scales[..., None]
    assert (estimates - rotated).norm() < 0.4 * rotated.norm()
    assert torch.allclose((estimates * rotated).sum(-1), keys.square().sum(-1), rtol=0.005)


@pytest.mark.parametrize(("storage", "width"), [("fp32", 6), ("bf16", 32), ("int8", 64), ("int4", 96)])
@torch.no_grad()
def test_sketching(storage, width):
    (kv,) = paged(*entries_of(700, width, storage))
    built = [sketch_pages(kv.table, width, range(2, 9), 0.1, each) for each in ("auto", "reference")]
    ours, theirs = (unpack_entries(each.means, width, torch.float32) for each in built)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    (codes, scales), (expected_codes, expected_scales) = (unpack_sketches(*each.parts) for each in built)
    assert (codes != expected_codes).float().mean() < 0.002  # a feature may lie between two levels
    assert (scales - expected_scales).norm() < 0.002 * expected_scales.norm()


def test_sketches_that_grow_page_by_page_stay_in_order_and_in_few_parts():
    packed = torch.randint(256, (2, 1023, 8), dtype=torch.uint8)
    pages = (Sketches(torch.zeros(2, 2, 1, 4), [page], 0.1) for page in packed.split(1, 1))
    parts = reduce(Sketches.followed_by, pages).parts
    assert len(parts) == 10
    assert torch.equal(torch.cat(parts, 1), packed)


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.integers(FIRST_SPARSE + 1, 5600), st.sampled_from([1, 1, 3, 70, 300])), min_size=1, max_size=2
    ),
    st.integers(1, 5),
    widths,
    st.sampled_from(list(CACHES)),
    st.sampled_from([0, 0.001, 0.1]),
)
@torch.no_grad()
def test_attention(sizes, group, width, storage, threshold):
    rows, counts = [entries_of(length, width, storage) for length, _ in sizes], [count for _, count in sizes]
    q, sequences = 3 * torch.randn(1, sum(counts), 2 * group, width), [sketched(*row, width, threshold) for row in rows]
    actual = launch.paged_attention(q, [[kv] for kv in sequences], counts).split(counts, 1)
    for out, own, kv, (k, v) in zip(actual, q.split(counts, 1), sequences, rows, strict=True):
        expected, dense = sparse_attention(own, kv), DenseKVView(k, v, None, [kv.group]).attend(own, "reference")
        assert share_of_rows_that_differ(out, expected) < 0.01  # a key may lie on a threshold
        assert expected.allclose(dense, atol=1e-4) == (threshold == 0)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("length", [2, 40])
@torch.no_grad()
def test_one_key_that_stands_out_is_found_and_does_not_overflow(count, length):
    (k, v), q = entries_of(6000, 64, "fp32"), torch.randn(1, 1, 2, 64)
    q = 16 * q / q.norm(dim=-1, keepdim=True)
    k[:, 2345] = length * q[:, 0]
    out = launch.paged_attention(q.repeat(1, count, 1, 1), [[sketched(k, v, 64, 0.001)]], [count])
    assert_close(out, v[:, 2345:2346].expand_as(out))


@pytest.mark.parametrize("count", [1, 5])
@torch.no_grad()
def test_equal_keys_give_the_mean_value_and_nan_stays_in_its_head(count):
    k, v = torch.ones(1, 4200, 2, 8), torch.randn(1, 4200, 2, 8)
    k[0, 500, 1] = torch.nan
    out = launch.paged_attention(torch.randn(1, count, 2, 8), [[sketched(k, v, 8, 0.01)]], [count])
    assert_close(out[0, -1, 0], v[0, :, 0].mean(0))
    assert out[0, :, 1].isnan().all()
