"""The kernels of sparse attention equal their reference, and with the whole budget both equal dense attention."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longctx.kernels.clusters import CLUSTER, SEGMENT, runs_of_queries, segments_at
from longctx.kernels.cpu import launch
from longctx.kernels.kv import DenseKVView
from longctx.kernels.quantized import unpack_entries
from longctx.kernels.sparse_attention import build_clusters, sparse_attention
from tests.helpers import assert_close
from tests.kernels.test_cpu import CACHES, entries_of, paged

FIRST_SPARSE = 4352
widths = st.sampled_from([6, 64, 80])


def clustered(k, v, width, budget):
    (kv,) = paged(k, v)
    return kv._replace(clusters=launch.build_clusters(kv.table, width, range(segments_at(kv.length - 1)), budget))


def share_of_rows_that_differ(actual, expected):
    return (~torch.isclose(actual, expected, atol=1e-4, rtol=1e-4).all(-1)).float().mean()


@given(st.integers(0, 9000), st.integers(1, 3000), st.integers(1, 500))
def test_runs_cover_the_queries_and_agree_in_their_segments(start, count, most):
    runs = runs_of_queries(start, start + count, most)
    assert [position for first, last in runs for position in range(first, last)] == list(range(start, start + count))
    assert all(segments_at(first) == segments_at(last - 1) for first, last in runs)
    assert (segments_at(FIRST_SPARSE - 1), segments_at(FIRST_SPARSE)) == (0, 4)


@pytest.mark.parametrize(("storage", "width"), [("fp32", 6), ("bf16", 32), ("int8", 64), ("int4", 80)])
@torch.no_grad()
def test_clustering(storage, width):
    (kv,) = paged(*entries_of(3200, width, storage))
    actual, expected = (build_clusters(kv.table, width, range(1, 3), 0.1, each) for each in ("auto", "reference"))
    assert actual.members.view(-1, SEGMENT).sort().values.equal(torch.arange(SEGMENT).short().expand(4, -1))
    same = (actual.members == expected.members).all(-1)
    assert same.float().mean() > 0.7  # rounding decides on which side of a median a key falls, now and then
    assert_close(actual.radii[same], expected.radii[same])
    ours, theirs = (unpack_entries(each.centroids, width, torch.float32)[:, same] for each in (actual, expected))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@torch.no_grad()
def test_clustering_survives_equal_keys_and_nan():
    k = torch.ones(1, 1100, 2, 8)
    k[0, 500, 1] = torch.nan
    members = launch.build_clusters(paged(k, k)[0].table, 8, range(1), 0.1).members
    assert members.flatten(1).sort().values.equal(torch.arange(SEGMENT).short().expand(2, -1))


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.integers(FIRST_SPARSE + 1, 5600), st.sampled_from([1, 1, 3, 70, 300])), min_size=1, max_size=2
    ),
    st.integers(1, 5),
    widths,
    st.sampled_from(list(CACHES)),
    st.sampled_from([0.01, 0.1, 1]),
)
@torch.no_grad()
def test_attention(sizes, group, width, storage, budget):
    rows, counts = [entries_of(length, width, storage) for length, _ in sizes], [count for _, count in sizes]
    q, sequences = 3 * torch.randn(1, sum(counts), 2 * group, width), [clustered(*row, width, budget) for row in rows]
    actual = launch.paged_attention(q, [[kv] for kv in sequences], counts).split(counts, 1)
    for out, own, kv, (k, v) in zip(actual, q.split(counts, 1), sequences, rows, strict=True):
        expected, dense = sparse_attention(own, kv), DenseKVView(k, v, None, [kv.group]).attend(own, "reference")
        assert share_of_rows_that_differ(out, expected) < 0.01  # a cluster may lie on a threshold
        assert expected.allclose(dense, atol=1e-4) == (budget == 1)


@pytest.mark.parametrize("count", [1, 5])
@torch.no_grad()
def test_one_key_that_stands_out_is_found_and_does_not_overflow(count):
    (k, v), q = entries_of(6000, 64, "fp32"), torch.randn(1, 1, 2, 64)
    k[:, 2345] = 40 * q[:, 0]
    out = launch.paged_attention(q.repeat(1, count, 1, 1), [[clustered(k, v, 64, 1 / CLUSTER)]], [count])
    assert_close(out, v[:, 2345:2346].expand_as(out))
