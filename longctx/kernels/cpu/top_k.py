"""Attention for one query a sequence, over its best keys alone. Each thread keeps the best of its share in a heap."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import int64, prange

from longctx.kernels.cpu.attention import scale_queries
from longctx.kernels.cpu.entries import TILE, from_row, padded, widen
from longctx.kernels.cpu.jit import address_of, call_at, helper, inline, keep_alive, kernel
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.score_bounds import (
    KEYS_AT_ONCE,
    BoundsScratch,
    bound_scores,
    carve_bounds_scratch,
    round_for_bounds,
)
from longctx.kernels.cpu.scores import (
    COMMON_STRIDE,
    COMMON_WIDTH,
    TileScratch,
    carve_tile_scratch,
    round_queries,
    score_tile,
)
from longctx.kernels.cpu.scratch import MEASURE, THREAD_GAP, allocate, carve
from longctx.kernels.cpu.simd import (
    BF16,
    FP32,
    IN_INT8,
    INT8,
    above,
    fma,
    load,
    load_one,
    lowest_bit,
    pointer,
    prefetch,
    splat,
    total,
)
from longctx.kernels.cpu.spans import Span, entries_at, share_of, span_at
from longctx.kernels.quantized import BLOCK


class _Heaps(NamedTuple):
    """A min-heap of `k` scores for each query head."""

    scores: Address  # [heads, k]
    slots: Address  # [heads, k] in 64 bits
    k: int


class _Task(NamedTuple):
    """One group of query heads, and the slots [start, stop) of their KV head. `start` is at a page's edge."""

    span: Span
    start: int
    stop: int
    queries: Address  # [group, width], scaled
    group: int
    head_dim: int
    heaps: _Heaps
    scratch: TileScratch
    bounds: BoundsScratch


@inline
def _from_head(heaps: _Heaps, head: int) -> _Heaps:
    return _Heaps(heaps.scores + 4 * head * heaps.k, heaps.slots + 8 * head * heaps.k, heaps.k)


@inline
def _replace_least(scores: Any, slots: Any, size: int, score: float, slot: int) -> None:
    """Put an entry in the place of the root of a min-heap."""
    parent = 0
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        child += scores[min(child + 1, size - 1)] < scores[child]  # as a branch, this is mispredicted half the time
        if scores[child] >= score:
            break
        scores[parent], slots[parent] = scores[child], slots[child]
        parent = child
    scores[parent], slots[parent] = score, slot


@helper
def _offer(heap: _Heaps, score: float, slot: int) -> None:
    """Keep a score that is among the best. A heap cannot order a NaN, so that goes in as +inf, whose softmax is NaN."""
    scores = pointer(heap.scores, FP32)
    if not score <= scores[0]:
        _replace_least(scores, pointer(heap.slots, int64), heap.k, score if score == score else np.inf, slot)


@inline
def _exact_score(query: Address, width: int, key: Address) -> float:
    """The score of one 8-bit key, in fp32."""
    sums = splat(0, BLOCK)
    for d in range(0, width, BLOCK):
        block = load(pointer(key, INT8), d, BLOCK) * load_one(pointer(key + width, BF16), d // BLOCK)
        sums = fma(block, load(pointer(query, FP32), d, BLOCK), sums)
    return total(sums)


def _scan_slots(task: _Task) -> None:
    span, group, width, stride = task.span, task.group, padded(task.head_dim), task.span.stride
    bounded, least = task.start, pointer(task.heaps.scores, FP32)
    if span.storage == IN_INT8:
        bounded += (task.stop - task.start - 1) // TILE * TILE  # never the last key, since bounds read ahead
        round_for_bounds(task.queries, group, width, task.bounds)
    scores = pointer(task.bounds.bounds, FP32)
    for page in range(task.start, bounded, TILE):
        keys = entries_at(span, page)[0]
        for first in range(0, TILE, KEYS_AT_ONCE):
            if width == COMMON_WIDTH and stride == COMMON_STRIDE:
                bound_scores(group, np.intp(COMMON_WIDTH), keys + first * stride, np.intp(COMMON_STRIDE), task.bounds)
            else:
                bound_scores(group, width, keys + first * stride, stride, task.bounds)
            for g in range(group):
                candidates = above(load(scores, g * KEYS_AT_ONCE, KEYS_AT_ONCE), least[g * task.heaps.k])
                while candidates != 0:
                    t, candidates = first + lowest_bit(candidates), candidates & (candidates - 1)
                    score = _exact_score(task.queries + 4 * g * width, width, keys + t * stride)
                    _offer(_from_head(task.heaps, g), score, page + t)

    scores = pointer(task.scratch.scores, FP32)
    round_queries(task.queries, group, width, task.scratch)
    for page in range(bounded, task.stop, TILE):
        keys, upcoming = entries_at(span, page)[0], entries_at(span, min(page + TILE, task.stop - 1))[0]
        score_tile(task.queries, group, task.head_dim, span, keys, upcoming, min(TILE, task.stop - page), task.scratch)
        for g in range(group):
            candidates = above(load(scores, g * TILE, TILE), least[g * task.heaps.k])
            while candidates != 0:
                t, candidates = lowest_bit(candidates), candidates & (candidates - 1)
                _offer(_from_head(task.heaps, g), scores[g * TILE + t], page + t)


@cache
def scan_loop() -> Address:
    return address_of(_scan_slots)


@helper
def _weigh_values(heap: _Heaps, span: Span, head_dim: int, tile: Address, out: Address) -> None:
    """Write the softmax of one head's best scores, times the values in their slots."""
    scores, slots, width = pointer(heap.scores, FP32), pointer(heap.slots, int64), padded(head_dim)
    value, sums = pointer(tile, FP32), pointer(tile + 4 * width, FP32)
    maximum, denominator = np.float32(-np.inf), np.float32(0)
    for n in range(heap.k):
        maximum = max(maximum, scores[n])
        prefetch(pointer(entries_at(span, slots[n])[1], INT8), 0)
    for d in range(width):
        value[d] = sums[d] = 0
    for n in range(heap.k):
        if scores[n] > -np.inf:
            weight, entry = np.float32(math.exp(scores[n] - maximum)), entries_at(span, slots[n])[1]
            denominator += weight
            widen(entry, entry, span.stride, np.intp(1), head_dim, span.storage, tile)
            for d in range(width):
                sums[d] += weight * value[d]
    from_row(tile + 4 * width, head_dim, 1 / denominator, span.storage, out)


@inline
def _carve_thread(
    start: Address, heads: int, k: int, group: int, width: int
) -> tuple[_Heaps, TileScratch, BoundsScratch, Address]:
    scores, start = carve(start, heads * k)
    slots, start = carve(start, 2 * heads * k)
    scratch, start = carve_tile_scratch(start, group, width)
    bounds, start = carve_bounds_scratch(start, group, width)
    return _Heaps(scores, slots, k), scratch, bounds, start + THREAD_GAP


@helper
def _thread_bytes(heads: int, k: int, group: int, width: int) -> int:
    return _carve_thread(MEASURE, heads, k, group, width)[3] - MEASURE


@helper
def _join(heap: _Heaps, spacing: int, threads: int) -> None:
    """Offer the first thread's heap those of the other threads, which lie `spacing` bytes apart."""
    for other in range(spacing, threads * spacing, spacing):
        for n in range(heap.k):
            _offer(heap, pointer(heap.scores + other, FP32)[n], pointer(heap.slots + other, int64)[n])


@helper
def _merge(
    out: Address,
    spans: Address,
    count: int,
    group: int,
    head_dim: int,
    k: int,
    memory: Address,
    spacing: int,
    threads: int,
) -> None:
    """Join the threads' heaps, and write each head's output."""
    heaps, scratch, _, _ = _carve_thread(memory, count * group, k, group, padded(head_dim))
    for h in range(count * group):
        span, heap = span_at(spans, h // group), _from_head(heaps, h)
        _join(heap, spacing, threads)
        _weigh_values(heap, span, head_dim, scratch.tile, out + 4 * (span.query + h % group) * head_dim)


@helper
def _scan_share(
    spans: Address,
    count: int,
    queries: Address,
    group: int,
    head_dim: int,
    k: int,
    loop: Address,
    memory: Address,
    thread: int,
    threads: int,
) -> None:
    width = padded(head_dim)
    heaps, scratch, bounds, _ = _carve_thread(memory, count * group, k, group, width)
    for n in range(count * group * k):
        pointer(heaps.scores, FP32)[n] = -np.inf
    # A head is split over as few threads as keeps their shares equal, since a fuller heap admits fewer keys.
    parts = threads // math.gcd(count, threads)
    for n in range(thread // parts, count, threads // parts):
        span, query = span_at(spans, n), queries + 4 * n * group * width
        start, stop = share_of(0, span.length, thread % parts, parts)
        if start < stop:
            call_at(
                loop, _Task(span, start, stop, query, group, head_dim, _from_head(heaps, n * group), scratch, bounds)
            )


@kernel(parallel=True)
def attend(
    q: Address, out: Address, spans: Address, count: int, group: int, head_dim: int, k: int, loop: Address, threads: int
) -> None:
    """Attend as `attention.attend` does, to each head's `k` best keys. The spans have no window."""
    width, heads = padded(head_dim), count * group
    spacing = _thread_bytes(heads, k, group, width)
    buffer, memory = allocate(4 * heads * width + threads * spacing)
    queries, start = carve(memory, heads * width)
    scale_queries(q, spans, count, group, head_dim, head_dim**-0.5, queries)
    for thread in prange(threads):
        index = np.intp(thread)
        _scan_share(spans, count, queries, group, head_dim, k, loop, start + index * spacing, index, threads)
    _merge(out, spans, count, group, head_dim, k, start, spacing, threads)
    keep_alive(buffer)


@helper
def _write_slots(out: Address, width: int, k: int, memory: Address, spacing: int, threads: int) -> None:
    heap = _carve_thread(memory, 1, k, 1, width)[0]
    _join(heap, spacing, threads)
    for n in range(k):
        pointer(out, int64)[n] = pointer(heap.slots, int64)[n]


@kernel(parallel=True)
def choose(q: Address, out: Address, span: Address, head_dim: int, k: int, loop: Address, threads: int) -> None:
    """Write the slots of one query's `k` best keys, in no order. The span has at least as many."""
    width, one = padded(head_dim), np.intp(1)
    spacing = _thread_bytes(one, k, one, width)
    buffer, memory = allocate(4 * width + threads * spacing)
    query, start = carve(memory, width)
    scale_queries(q, span, one, one, head_dim, 1.0, query)
    for thread in prange(threads):
        index = np.intp(thread)
        _scan_share(span, one, query, one, head_dim, k, loop, start + index * spacing, index, threads)
    _write_slots(out, width, k, start, spacing, threads)
    keep_alive(buffer)
