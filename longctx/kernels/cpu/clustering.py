"""Clustering the keys of whole segments, as `kernels/clusters.py` defines it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import int16, int32, int64, prange

from longctx.kernels.clusters import CLUSTER, CLUSTERS_IN_A_SEGMENT, POWER_ITERATIONS, SEGMENT, SINKS
from longctx.kernels.cpu.entries import TILE, from_row, padded, widen, write_entry
from longctx.kernels.cpu.jit import helper, inline, keep_alive, kernel
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scratch import MEASURE, THREAD_GAP, allocate, carve
from longctx.kernels.cpu.simd import FP32, fma, load, pointer, splat, store, total
from longctx.kernels.cpu.spans import Span, entries_at, span_at
from longctx.kernels.quantized import BLOCK


class _Scratch(NamedTuple):
    entries: Address  # [SEGMENT, width]
    centered: Address  # [SEGMENT, width]: the keys of one part, less their mean
    direction: Address  # [width]
    spare: Address  # [width]
    scores: Address  # [SEGMENT]
    ranks: Address  # [2, SEGMENT] of int64


@inline
def _carve_thread(start: Address, width: int) -> tuple[_Scratch, Address]:
    entries, start = carve(start, SEGMENT * width)
    centered, start = carve(start, SEGMENT * width)
    direction, start = carve(start, width)
    spare, start = carve(start, width)
    scores, start = carve(start, SEGMENT)
    ranks, start = carve(start, 4 * SEGMENT)
    return _Scratch(entries, centered, direction, spare, scores, ranks), start + THREAD_GAP


@inline
def _dot(a: Any, a_at: int, b: Any, b_at: int, width: int) -> float:
    sums = splat(0, BLOCK)
    for d in range(0, width, BLOCK):
        sums = fma(load(a, a_at + d, BLOCK), load(b, b_at + d, BLOCK), sums)
    return total(sums)


@helper
def _center(scratch: _Scratch, members: Any, count: int, width: int) -> None:
    """Write the members' mean to `direction`, the rest of each to `centered`, and its squared length to `scores`."""
    entries, centered = pointer(scratch.entries, FP32), pointer(scratch.centered, FP32)
    for d in range(0, width, BLOCK):
        mean = splat(0, BLOCK)
        for n in range(count):
            mean = mean + load(entries, members[n] * width + d, BLOCK)
        mean = mean / count
        store(pointer(scratch.direction, FP32), d, mean)
        for n in range(count):
            store(centered, n * width + d, load(entries, members[n] * width + d, BLOCK) - mean)
    for n in range(count):
        pointer(scratch.scores, FP32)[n] = _dot(centered, n * width, centered, n * width, width)


@helper
def _project_on_principal_direction(scratch: _Scratch, count: int, width: int) -> None:
    centered, direction, scores = (
        pointer(scratch.centered, FP32),
        pointer(scratch.direction, FP32),
        pointer(scratch.scores, FP32),
    )
    farthest = 0
    for n in range(count):
        farthest = n if scores[n] > scores[farthest] else farthest
    for d in range(width):
        direction[d] = centered[farthest * width + d]
    for iteration in range(POWER_ITERATIONS + 1):
        to_unit = np.float32(1 / max(math.sqrt(_dot(direction, 0, direction, 0, width)), 1e-12))
        for n in range(count):
            scores[n] = _dot(centered, n * width, direction, 0, width) * to_unit
        for d in range(0, width if iteration < POWER_ITERATIONS else 0, BLOCK):
            even = odd = splat(0, BLOCK)
            for n in range(0, count, 2):
                even = fma(load(centered, n * width + d, BLOCK), scores[n], even)
                odd = fma(load(centered, (n + 1) * width + d, BLOCK), scores[n + 1], odd)
            store(direction, d, even + odd)


@helper
def _median(values: Any, count: int) -> int:
    """Return the least of the upper half of distinct `values`, by a quickselect that has no branch to mispredict."""
    low, high = 0, count - 1
    while low < high:
        middle = (low + high) // 2
        pivot, values[middle], below = values[middle], values[high], low
        for n in range(low, high):
            value = values[n]
            values[n], values[below] = values[below], value
            below += value < pivot
        values[high], values[below] = values[below], pivot
        low, high = below + 1 if below < count // 2 else low, below - 1 if below > count // 2 else high
        if below == count // 2:
            break
    return values[count // 2]


@helper
def _halve(scratch: _Scratch, members: Any, count: int) -> None:
    """Move the members with the lower scores to the front, in the order that they had."""
    ranks, shuffled = pointer(scratch.ranks, int64), pointer(scratch.ranks + 8 * SEGMENT, int64)
    for n in range(count):  # these integers are in the order of the floats, and even NaN has its place
        bits = np.int64(pointer(scratch.scores, int32)[n])
        ranks[n] = shuffled[n] = (bits ^ (bits >> 31 & 0x7FFFFFFF)) * SEGMENT + members[n]
    median, lower = _median(shuffled, count), 0
    for n in range(count):
        is_lower = ranks[n] < median
        members[lower if is_lower else count // 2 + n - lower] = ranks[n] & (SEGMENT - 1)
        lower += is_lower


@helper
def _widen_segment(span: Span, segment: int, head_dim: int, of_values: bool, out: Address) -> None:
    first = SINKS + segment * SEGMENT
    for slot in range(0, SEGMENT, TILE):
        own, upcoming = entries_at(span, first + slot), entries_at(span, first + min(slot + TILE, SEGMENT - TILE))
        source, ahead = (own[1], upcoming[1]) if of_values else (own[0], upcoming[0])
        widen(source, ahead, span.stride, np.intp(TILE), head_dim, span.storage, out + 4 * slot * padded(head_dim))


@helper
def _cluster_segment(
    span: Span,
    segment: int,
    head_dim: int,
    keys: Address,
    values: Address,
    radii: Address,
    members: Address,
    scratch: _Scratch,
) -> None:
    width, count = padded(head_dim), np.intp(SEGMENT)
    _widen_segment(span, segment, head_dim, np.bool_(False), scratch.entries)
    for n in range(SEGMENT):
        pointer(members, int16)[n] = n
    while count > CLUSTER:
        for first in range(0, SEGMENT, count):
            _center(scratch, pointer(members + 2 * first, int16), count, width)
            _project_on_principal_direction(scratch, count, width)
            _halve(scratch, pointer(members + 2 * first, int16), count)
        count //= 2
    for out in (keys, values):
        if out == values:
            _widen_segment(span, segment, head_dim, np.bool_(True), scratch.entries)
        for cluster in range(CLUSTERS_IN_A_SEGMENT):
            _center(scratch, pointer(members + 2 * cluster * CLUSTER, int16), count, width)
            if out == keys:
                squares = total(load(pointer(scratch.scores, FP32), 0, CLUSTER))
                pointer(radii, FP32)[cluster] = np.float32(math.sqrt(squares / (CLUSTER * head_dim)))
            from_row(scratch.direction, head_dim, 1.0, span.storage, scratch.centered)
            write_entry(scratch.centered, head_dim, span.storage, out + cluster * span.stride, scratch.spare)


@helper
def _thread_bytes(head_dim: int) -> int:
    return _carve_thread(MEASURE, padded(head_dim))[1] - MEASURE


@helper
def _cluster_share(
    spans: Address,
    heads: int,
    first: int,
    count: int,
    head_dim: int,
    outputs: tuple[Address, Address, Address],
    memory: Address,
    thread: int,
    threads: int,
) -> None:
    scratch, (centroids, radii, members) = _carve_thread(memory, padded(head_dim))[0], outputs
    for task in range(thread, heads * count, threads):
        span, cluster = span_at(spans, task // count), task * CLUSTERS_IN_A_SEGMENT
        keys = centroids + cluster * span.stride
        values = keys + heads * count * CLUSTERS_IN_A_SEGMENT * span.stride
        own_members = members + 2 * cluster * CLUSTER
        _cluster_segment(span, first + task % count, head_dim, keys, values, radii + 4 * cluster, own_members, scratch)


@kernel(parallel=True)
def cluster_segments(
    spans: Address,
    heads: int,
    first: int,
    count: int,
    head_dim: int,
    centroids: Address,
    radii: Address,
    members: Address,
    threads: int,
) -> None:
    """Fill the tensors of a `Clusters` for `count` segments, from the `first` on, of each head's span."""
    spacing = _thread_bytes(head_dim)
    buffer, start = allocate(threads * spacing)
    for thread in prange(threads):
        index = np.intp(thread)
        _cluster_share(
            spans, heads, first, count, head_dim, (centroids, radii, members), start + index * spacing, index, threads
        )
    keep_alive(buffer)
