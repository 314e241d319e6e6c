"""Attention for one query a row, over its best keys alone. Each thread keeps the best of its share in a heap."""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import int64, prange

from longctx.kernels.cpu.attention import SLOT, VALUES, thread_share
from longctx.kernels.cpu.entries import TILE, aligned, from_row, padded, to_row, widen
from longctx.kernels.cpu.jit import address_of, call_at, helper, inline, keep_alive, kernel
from longctx.kernels.cpu.score_bounds import KEYS_AT_ONCE, bound_scores, bounds_scratch_size, round_for_bounds
from longctx.kernels.cpu.scores import COMMON_STRIDE, COMMON_WIDTH, round_queries, score_tile, scratch_size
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
from longctx.kernels.quantized import BLOCK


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
def _offer(heap: int, slots: int, size: int, score: float, slot: int) -> None:
    """Keep a score that is among the best. A heap cannot order a NaN, so that goes in as +inf, whose softmax is NaN."""
    if not score <= pointer(heap, FP32)[0]:
        _replace_least(pointer(heap, FP32), pointer(slots, int64), size, score if score == score else np.inf, slot)


@inline
def _exact_score(query: int, width: int, key: int) -> float:
    """The score of one 8-bit key, in fp32."""
    sums = splat(0, BLOCK)
    for d in range(0, width, BLOCK):
        block = load(pointer(key, INT8), d, BLOCK) * load_one(pointer(key + width, BF16), d // BLOCK)
        sums = fma(block, load(pointer(query, FP32), d, BLOCK), sums)
    return total(sums)


def _scan_span(
    queries: int,
    group: int,
    head_dim: int,
    keys: int,
    stride: int,
    start: int,
    length: int,
    storage: int,
    k: int,
    best: int,
    slots: int,
    tile: int,
) -> None:
    width, bounded, scores = padded(head_dim), 0, pointer(tile, FP32)
    if storage == IN_INT8:
        bounded = max(length - 1, 0) // KEYS_AT_ONCE * KEYS_AT_ONCE  # never the last key, since bounds read ahead
        round_for_bounds(queries, group, width, tile)
    for first in range(0, bounded, KEYS_AT_ONCE):
        if width == COMMON_WIDTH and stride == COMMON_STRIDE:
            bound_scores(group, np.intp(COMMON_WIDTH), keys + first * stride, np.intp(COMMON_STRIDE), tile)
        else:
            bound_scores(group, width, keys + first * stride, stride, tile)
        for g in range(group):
            candidates = above(load(scores, g * KEYS_AT_ONCE, KEYS_AT_ONCE), pointer(best, FP32)[g * k])
            while candidates != 0:
                t, candidates = first + lowest_bit(candidates), candidates & (candidates - 1)
                score = _exact_score(queries + 4 * g * width, width, keys + t * stride)
                _offer(best + 4 * g * k, slots + 8 * g * k, k, score, start + t)

    scores = pointer(tile + 4 * TILE * width, FP32)
    round_queries(queries, group, width, tile)
    for first in range(bounded, length, TILE):
        score_tile(queries, group, head_dim, keys + first * stride, stride, min(TILE, length - first), storage, tile)
        for g in range(group):
            candidates = above(load(scores, g * TILE, TILE), pointer(best, FP32)[g * k])
            while candidates != 0:
                t, candidates = lowest_bit(candidates), candidates & (candidates - 1)
                _offer(best + 4 * g * k, slots + 8 * g * k, k, scores[g * TILE + t], start + first + t)


@cache
def scan_loop() -> int:
    return address_of(_scan_span)


@helper
def _weigh_values(
    best: int, slots: int, k: int, values: int, stride: int, head_dim: int, storage: int, scratch: int, out: int
) -> None:
    """The softmax of one head's k scores, times the values in their slots. A head that saw no key gives zeros."""
    scores, places, width = pointer(best, FP32), pointer(slots, int64), padded(head_dim)
    value, sums = pointer(scratch, FP32), pointer(scratch + 4 * width, FP32)
    peak, mass = np.float32(-np.inf), np.float32(0)
    for n in range(k):
        peak = max(peak, scores[n])
        prefetch(pointer(values, INT8), places[n] * stride)
    for d in range(width):
        value[d] = sums[d] = 0
    for n in range(k):
        if scores[n] > -np.inf:
            weight = np.float32(math.exp(scores[n] - peak))
            mass += weight
            widen(values + places[n] * stride, stride, np.intp(1), head_dim, storage, scratch)
            for d in range(width):
                sums[d] += weight * value[d]
    from_row(scratch + 4 * width, head_dim, 1 / mass if mass else 0.0, storage, out)


@kernel(parallel=True)
def attend(
    q: int,
    table: int,
    kv_heads: int,
    group: int,
    head_dim: int,
    loop: int,
    storage: int,
    stride: int,
    k: int,
    out: int,
    threads: int,
) -> None:
    """The arguments are those of `attention.attend`, with the address that `scan_loop` gives."""
    width, heads = padded(head_dim), kv_heads * group
    scores, places = np.full((threads, heads, k), -np.inf, np.float32), np.zeros((threads, heads, k), np.int64)
    best, slots = np.intp(scores.ctypes.data), np.intp(places.ctypes.data)
    room = max(scratch_size(group, width), bounds_scratch_size(group, width))
    buffer = np.zeros(heads * width + threads * room + 16, np.float32)
    queries = aligned(buffer)
    scratch = queries + 4 * heads * width
    for h in range(heads):
        to_row(q + 4 * h * head_dim, head_dim, head_dim**-0.5, storage, queries + 4 * h * width)
    # A head is split over as few threads as keeps their shares equal, since a fuller heap admits fewer keys.
    parts = threads // math.gcd(kv_heads, threads)
    for thread in prange(threads):
        tile = scratch + 4 * np.intp(thread) * room
        for j in range(np.intp(thread) // parts, kv_heads, threads // parts):
            keys, _, start, length = thread_share(table, j, stride, np.intp(thread) % parts, parts)
            at, query = (np.intp(thread) * heads + j * group) * k, queries + 4 * j * group * width
            call_at(
                loop,
                (query, group, head_dim, keys, stride, start, length, storage, k, best + 4 * at, slots + 8 * at, tile),
            )
    for h in range(heads):
        heap, heap_slots = best + 4 * h * k, slots + 8 * h * k
        for other in range(1, threads):
            for n in range(k):
                if scores[other, h, n] > scores[0, h, 0]:
                    _replace_least(scores[0, h], places[0, h], k, scores[other, h, n], places[other, h, n])
        values = pointer(table, int64)[h // group * (SLOT + 1) + VALUES]
        _weigh_values(heap, heap_slots, k, values, stride, head_dim, storage, scratch, out + 4 * h * head_dim)
    keep_alive((buffer, scores, places))
