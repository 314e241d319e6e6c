"""Attention for one query a row, over a cache in any storage.

A tile of the cache is read once for all the query heads that share it. Each thread takes its share of every head's
keys, so few heads or unequal rows still balance.
"""

import math
from functools import cache

import numpy as np
from numba import int64, prange

from longctx.kernels.cpu.entries import TILE, aligned, from_row, padded, to_row
from longctx.kernels.cpu.jit import address_of, call_at, helper, inline, keep_alive, kernel
from longctx.kernels.cpu.scores import round_queries, score_tile, scratch_size
from longctx.kernels.cpu.simd import FP32, LANES, exp, largest, load, pointer, store, total
from longctx.kernels.cpu.values import add_values

# The kernels take a table with these columns, and a row for each key/value head of each sequence.
KEYS, VALUES, START, STOP, SLOT = range(5)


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
        add_values(state, group, head_dim, values + first * stride, stride, count, storage, tile)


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
def thread_share(table: int, head: int, stride: int, part: int, parts: int) -> tuple[int, int, int, int]:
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
            keys, values, _, length = thread_share(table, j, stride, np.intp(thread), threads)
            query, state = queries + 4 * j * group * width, own + 4 * j * group * (width + LANES)
            call_at(loop, (query, group, head_dim, keys, values, stride, length, storage, state, own + 4 * state_size))
    for h in range(heads):
        _merge(states + 4 * h * (width + LANES), own_size, threads, head_dim, storage, queries, out + 4 * h * head_dim)
    keep_alive(buffer)
