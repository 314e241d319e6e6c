"""Attention for one query a row, over a cache in any storage.

A tile of the cache is widened once, into the first-level cache, for all the query heads that share it. Each thread
takes its share of every head's keys, so few heads or unequal rows still balance.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import int64, prange

from longctx.kernels.cpu.entries import TILE, aligned, from_row, padded, to_row, widen
from longctx.kernels.cpu.jit import address_of, call_at, helper, inline, keep_alive, kernel
from longctx.kernels.cpu.scores import round_queries, score_tile, scratch_size
from longctx.kernels.cpu.simd import FP32, LANES, exp, fma, largest, load, pointer, splat, store, total
from longctx.kernels.quantized import BLOCK

# The kernels take a table with these columns, and a row for each key/value head of each sequence.
KEYS, VALUES, START, STOP, SLOT = range(5)
_WIDE = 2 * BLOCK


@inline
def _add_values(sums: Any, d: int, weights: Any, at: int, tile: Any, width: int, count: int, size: int) -> None:
    even, odd = load(sums, d, size), splat(0, size)
    for t in range(0, count - 1, 2):
        even = fma(load(tile, t * width + d, size), weights[at + t], even)
        odd = fma(load(tile, (t + 1) * width + d, size), weights[at + t + 1], odd)
    if count % 2:
        even = fma(load(tile, (count - 1) * width + d, size), weights[at + count - 1], even)
    store(sums, d, even + odd)


def _attend_span(
    queries: int,
    group: int,
    head_dim: int,
    keys: int,
    values: int,
    stride: int,
    length: int,
    storage: int,
    state: int,
    tile: int,
) -> None:
    """Attend with one group of query heads to `length` entries. A head's state is its sums, its peak and its mass."""
    width = padded(head_dim)
    scores = pointer(tile + 4 * TILE * width, FP32)
    round_queries(queries, group, width, tile)
    for first in range(0, length, TILE):
        count = min(TILE, length - first)
        score_tile(queries, group, head_dim, keys + first * stride, stride, count, storage, tile)
        for g in range(group):
            sums = pointer(state + 4 * g * (width + LANES), FP32)
            own = load(scores, g * TILE, TILE)
            peak = largest(own)
            if first == 0 or peak > sums[width]:
                shrink = np.float32(math.exp(sums[width] - peak) if first else 0)
                for d in range(width + 2):
                    sums[d] *= shrink
                sums[width] = peak
            weights = exp(own - sums[width])
            store(scores, g * TILE, weights)
            sums[width + 1] += total(weights)
        widen(values + first * stride, stride, count, head_dim, storage, tile)
        for g in range(group):
            sums = pointer(state + 4 * g * (width + LANES), FP32)
            for d in range(0, width - BLOCK, _WIDE):
                _add_values(sums, d, scores, g * TILE, pointer(tile, FP32), width, count, _WIDE)
            if width % _WIDE:
                _add_values(sums, width - BLOCK, scores, g * TILE, pointer(tile, FP32), width, count, BLOCK)


@cache
def span_loop() -> int:
    return address_of(_attend_span)


@helper
def _merge(state: int, part_stride: int, parts: int, head_dim: int, storage: int, row: int, out: int) -> None:
    """Join the threads' states of one query head. A head that saw no key gives zeros."""
    width, states, merged = padded(head_dim), pointer(state, FP32), pointer(row, FP32)
    peak, mass = np.float32(-np.inf), np.float32(0)
    for at in range(0, parts * part_stride, part_stride):
        if states[at + width + 1]:
            peak = max(peak, states[at + width])
    for d in range(width):
        merged[d] = 0
    for at in range(0, parts * part_stride, part_stride):
        if states[at + width + 1]:
            share = np.float32(math.exp(states[at + width] - peak))
            mass += share * states[at + width + 1]
            for d in range(width):
                merged[d] += share * states[at + d]
    from_row(row, head_dim, 1 / mass if mass else 0.0, storage, out)


@inline
def _share(table: int, head: int, stride: int, part: int, parts: int) -> tuple[int, int, int, int]:
    """A thread's share of one head: the addresses of its keys and values, its first slot and its length."""
    own = pointer(table + 8 * head * (SLOT + 1), int64)
    length = own[STOP] - own[START]
    first, last = own[START] + length * part // parts, own[START] + length * (part + 1) // parts
    return own[KEYS] + first * stride, own[VALUES] + first * stride, first, last - first


@kernel(parallel=True)
def attend(
    q: int,
    table: int,
    kv_heads: int,
    group: int,
    head_dim: int,
    scale: float,
    loop: int,
    storage: int,
    stride: int,
    out: int,
    threads: int,
) -> None:
    """q and out are [kv_heads, group, head_dim], where `kv_heads` counts those of all sequences. They may be one."""
    width, heads = padded(head_dim), kv_heads * group
    state_size = heads * (width + LANES)
    own_size = state_size + scratch_size(group, width)
    buffer = np.zeros(heads * width + threads * own_size + 16, np.float32)
    queries = aligned(buffer)
    states = queries + 4 * heads * width
    for h in range(heads):
        to_row(q + 4 * h * head_dim, head_dim, scale, storage, queries + 4 * h * width)
    for thread in prange(threads):
        own = states + 4 * np.intp(thread) * own_size
        for j in range(kv_heads):
            keys, values, _, length = _share(table, j, stride, np.intp(thread), threads)
            query, state = queries + 4 * j * group * width, own + 4 * j * group * (width + LANES)
            call_at(loop, (query, group, head_dim, keys, values, stride, length, storage, state, own + 4 * state_size))
    for h in range(heads):
        _merge(states + 4 * h * (width + LANES), own_size, threads, head_dim, storage, queries, out + 4 * h * head_dim)
    keep_alive(buffer)


@inline
def _replace_least(scores: Any, slots: Any, size: int, score: float, slot: int) -> None:
    """Put an entry in the place of the root of a min-heap."""
    parent = 0
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and scores[child + 1] < scores[child]:
            child += 1
        if scores[child] >= score:
            break
        scores[parent], slots[parent] = scores[child], slots[child]
        parent = child
    scores[parent], slots[parent] = score, slot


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
    width = padded(head_dim)
    scores = pointer(tile + 4 * TILE * width, FP32)
    round_queries(queries, group, width, tile)
    for first in range(0, length, TILE):
        count = min(TILE, length - first)
        score_tile(queries, group, head_dim, keys + first * stride, stride, count, storage, tile)
        for g in range(group):
            heap, heap_slots = pointer(best + 4 * g * k, FP32), pointer(slots + 8 * g * k, int64)
            if largest(load(scores, g * TILE, TILE)) > heap[0]:
                for t in range(count):
                    if scores[g * TILE + t] > heap[0]:
                        _replace_least(heap, heap_slots, k, scores[g * TILE + t], start + first + t)


@cache
def scan_loop() -> int:
    return address_of(_scan_span)


@kernel(parallel=True)
def best_keys(
    q: int,
    table: int,
    kv_heads: int,
    group: int,
    head_dim: int,
    loop: int,
    storage: int,
    stride: int,
    k: int,
    best: int,
    slots: int,
    threads: int,
) -> None:
    """Each thread's k best scores and their slots, [threads, kv_heads, group, k]. The scores start at -inf."""
    width, heads = padded(head_dim), kv_heads * group
    buffer = np.zeros(heads * width + threads * scratch_size(group, width) + 16, np.float32)
    queries = aligned(buffer)
    for h in range(heads):
        to_row(q + 4 * h * head_dim, head_dim, head_dim**-0.5, storage, queries + 4 * h * width)
    for thread in prange(threads):
        tile = queries + 4 * (heads * width + np.intp(thread) * scratch_size(group, width))
        for j in range(kv_heads):
            keys, _, start, length = _share(table, j, stride, np.intp(thread), threads)
            at, query = (np.intp(thread) * heads + j * group) * k, queries + 4 * j * group * width
            call_at(
                loop,
                (query, group, head_dim, keys, stride, start, length, storage, k, best + 4 * at, slots + 8 * at, tile),
            )
    keep_alive(buffer)
