"""Sparse attention for one query a sequence. `attention.attend` calls these loops for a span's clusters.

The clusters that any head of the group has chosen are copied, four at a time, to a tile that is then read as a page is.
"""

import math
from functools import cache

import numpy as np
from numba import int16, int32

from longctx.kernels.clusters import CLUSTER
from longctx.kernels.cpu.attention import Task, add_tile
from longctx.kernels.cpu.entries import TILE, padded
from longctx.kernels.cpu.jit import address_of, helper, inline, keep_alive
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scores import round_queries, score_tile
from longctx.kernels.cpu.scratch import allocate, carve
from longctx.kernels.cpu.simd import FP32, above, fma, load, lowest_bit, pointer, splat, store, total, where_positive
from longctx.kernels.cpu.spans import HeadClusters, clusters_at, member_at, prefetch_entry

_IN_A_TILE = TILE // CLUSTER
_LOG_CLUSTER = math.log(CLUSTER)


def _estimate(task: Task) -> None:
    span, clusters, scores = task.span, clusters_at(task.span.clusters, 0), pointer(task.scratch.scores, FP32)
    round_queries(task.queries, task.group, padded(task.head_dim), task.scratch)
    for first in range(task.start, task.stop, TILE):
        keys = clusters.keys + first * span.stride
        score_tile(
            task.queries, task.group, task.head_dim, span, keys, keys + TILE * span.stride, np.intp(TILE), task.scratch
        )
        for g in range(task.group):
            store(pointer(task.estimates, FP32), g * clusters.n_clusters + first, load(scores, g * TILE, TILE))


@helper
def _write_margins(task: Task, clusters: HeadClusters, head: int, out: Address) -> None:
    """Write by how much each of the task's clusters passes the head's threshold."""
    width, count, radii = padded(task.head_dim), clusters.n_clusters, pointer(clusters.radii, FP32)
    query, estimates = pointer(task.queries + 4 * head * width, FP32), pointer(task.estimates + 4 * head * count, FP32)
    squared_length = np.float32(0)
    for d in range(width):
        squared_length += query[d] * query[d]
    length = np.float32(math.sqrt(squared_length))
    origin, sums, squares = estimates[0], splat(0, TILE), splat(0, TILE)  # sums near 0 keep the variance exact
    for first in range(0, count, TILE):
        promise = fma(load(radii, first, TILE), length, load(estimates, first, TILE) - origin)
        sums, squares = sums + promise, fma(promise, promise, squares)
    mean = total(sums) / count
    threshold = origin + mean + clusters.cutoff * math.sqrt(max(total(squares) / count - mean * mean, 0))
    for first in range(task.start, task.stop, TILE):
        promise = fma(load(radii, first, TILE), length, load(estimates, first, TILE))
        store(pointer(out, FP32), first - task.start, promise - threshold)


@helper
def _add_centroids(task: Task, clusters: HeadClusters, margins: Address, chosen: Address) -> int:
    """Attend to the centroids that stand in for their clusters. List the clusters that are read, and count them."""
    scores, estimates, count = pointer(task.scratch.scores, FP32), pointer(task.estimates, FP32), 0
    for first in range(task.start, task.stop, TILE):
        bits = 0
        for g in range(task.group):
            margin = load(pointer(margins, FP32), g * (task.stop - task.start) + first - task.start, TILE)
            estimate = load(estimates, g * clusters.n_clusters + first, TILE) + _LOG_CLUSTER
            store(scores, g * TILE, where_positive(margin, -np.inf, estimate))
            bits |= above(margin, 0)
        values = clusters.values + first * task.span.stride
        add_tile(task, values, values + TILE * task.span.stride, np.intp(TILE))
        while bits:
            pointer(chosen, int32)[count] = first + lowest_bit(bits)
            bits, count = bits & (bits - 1), count + 1
    return count


@inline
def _copy(source: Address, size: int, out: Address) -> None:
    """An entry has an even number of bytes. The last vector overlaps the one before it."""
    if size < 32:
        for n in range(size // 2):
            pointer(out, int16)[n] = pointer(source, int16)[n]
        return
    for at in range(0, size, 32):
        place = min(at, size - 32)
        store(pointer(out + place, FP32), 0, load(pointer(source + place, FP32), 0, 8))


@helper
def _gather(task: Task, clusters: HeadClusters, cluster: int, upcoming: int, keys: Address, values: Address) -> None:
    span, size = task.span, task.span.stride
    for member in range(CLUSTER):
        for entry in member_at(span, clusters, upcoming, member):
            prefetch_entry(entry, size)
        key, value = member_at(span, clusters, cluster, member)
        _copy(key, size, keys + member * size)
        _copy(value, size, values + member * size)


def _attend(task: Task) -> None:
    span, clusters, own = task.span, clusters_at(task.span.clusters, 0), task.stop - task.start
    tile_words = TILE * span.stride // 4
    buffer, start = allocate(4 * ((task.group + 1) * own + 2 * tile_words))
    margins, start = carve(start, task.group * own)
    listed, start = carve(start, own)
    keys, start = carve(start, tile_words)
    values, chosen, scores = carve(start, tile_words)[0], pointer(listed, int32), pointer(task.scratch.scores, FP32)
    for g in range(task.group):
        _write_margins(task, clusters, g, margins + 4 * g * own)
    count = _add_centroids(task, clusters, margins, listed)
    round_queries(task.queries, task.group, padded(task.head_dim), task.scratch)
    for first in range(0, count, _IN_A_TILE):
        taken = min(_IN_A_TILE, count - first)
        for n in range(taken):
            at, upcoming = n * CLUSTER * span.stride, chosen[min(first + n + _IN_A_TILE, count - 1)]
            _gather(task, clusters, np.intp(chosen[first + n]), np.intp(upcoming), keys + at, values + at)
        score_tile(task.queries, task.group, task.head_dim, span, keys, keys, taken * CLUSTER, task.scratch)
        for g in range(task.group):
            for n in range(taken):
                margin = splat(pointer(margins, FP32)[g * own + chosen[first + n] - task.start], CLUSTER)
                at = g * TILE + n * CLUSTER
                store(scores, at, where_positive(margin, load(scores, at, CLUSTER), -np.inf))
        add_tile(task, values, values, taken * CLUSTER)
    keep_alive(buffer)


@cache
def loops() -> tuple[Address, Address]:
    return address_of(_estimate), address_of(_attend)
