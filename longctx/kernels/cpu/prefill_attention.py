"""Causal attention for many queries, with an online softmax, over a cache in any storage.

Each lane of a vector is one query, so the softmax needs no sum across lanes. Tiles that the mask hides are skipped.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import prange

from longctx.kernels.cpu.entries import SCRATCH_GAP, TILE, aligned, from_row, padded, to_row, widen
from longctx.kernels.cpu.jit import address_of, call_at, helper, inline, keep_alive, kernel
from longctx.kernels.cpu.simd import FP32, LANES, clamp, exp, fma, load, pointer, splat, store

QUERIES = 64 if LANES == 16 else 16  # in a block. Four such vectors of sums fill half of the registers


@inline
def _four_rows(a: Any, a_stride: int, a_step: int, b: Any, count: int, out: Any, shrink: Any, adds: bool) -> None:
    """out[i] is the sum over j of a[i * a_stride + j * a_step] * b[j] and, with `adds`, of shrink * out[i]."""
    s0 = s1 = s2 = s3 = splat(0, QUERIES)
    for j in range(count):
        row, at = load(b, j * QUERIES, QUERIES), j * a_step
        s0, s1 = fma(row, a[at], s0), fma(row, a[at + a_stride], s1)
        s2, s3 = fma(row, a[at + 2 * a_stride], s2), fma(row, a[at + 3 * a_stride], s3)
    if adds:
        s0, s1 = fma(load(out, 0, QUERIES), shrink, s0), fma(load(out, QUERIES, QUERIES), shrink, s1)
        s2, s3 = fma(load(out, 2 * QUERIES, QUERIES), shrink, s2), fma(load(out, 3 * QUERIES, QUERIES), shrink, s3)
    store(out, 0, s0)
    store(out, QUERIES, s1)
    store(out, 2 * QUERIES, s2)
    store(out, 3 * QUERIES, s3)


@helper
def _attend_tile(state: int, tiles: int, width: int, count: int, ahead: int, window: int) -> None:
    """One head's block of queries and one tile, whose first key is `ahead` positions after the first query.

    `state` is rows of QUERIES: the queries, the sums, the peaks and the masses. `tiles` is keys, values and scores.
    """
    queries, at_scores = pointer(state, FP32), tiles + 8 * TILE * width
    scores, peaks_at = pointer(at_scores, FP32), 2 * width * QUERIES
    before = peaks = load(queries, peaks_at, QUERIES)
    for t in range(0, count, 4):
        _four_rows(
            pointer(tiles + 4 * t * width, FP32),
            width,
            1,
            queries,
            width,
            pointer(at_scores + 4 * t * QUERIES, FP32),
            before,
            False,
        )
    for t in range(count):
        for lane in range(min(ahead + t, QUERIES)):
            scores[t * QUERIES + lane] = -np.inf
        for lane in range(max(ahead + t + window, 0), QUERIES):
            scores[t * QUERIES + lane] = -np.inf
        peaks = clamp(peaks, load(scores, t * QUERIES, QUERIES), np.inf)
    shrink = exp(before - peaks)
    masses = load(queries, peaks_at + QUERIES, QUERIES) * shrink
    for t in range(count):
        weights = exp(load(scores, t * QUERIES, QUERIES) - peaks)
        store(scores, t * QUERIES, weights)
        masses = masses + weights
    store(queries, peaks_at, peaks)
    store(queries, peaks_at + QUERIES, masses)
    for d in range(0, width, 4):
        values, sums = pointer(tiles + 4 * (TILE * width + d), FP32), pointer(state + 4 * (width + d) * QUERIES, FP32)
        _four_rows(values, 1, width, scores, count, sums, shrink, True)


def _attend_block(
    q: int,
    out: int,
    q_stride: int,
    rows: int,
    group: int,
    head_dim: int,
    keys: int,
    values: int,
    stride: int,
    position: int,
    window: int,
    sinks: int,
    storage: int,
    scratch: int,
) -> None:
    """`rows` queries of one group of heads. The first of them is at `position` among the keys."""
    width = padded(head_dim)
    size, row = (2 * width + 2) * QUERIES, pointer(scratch, FP32)
    tiles = scratch + 4 * width
    states = tiles + 4 * TILE * (2 * width + QUERIES)
    for g in range(group):
        state = pointer(states + 4 * g * size, FP32)
        for n in range(size):
            state[n] = 0
        store(state, 2 * width * QUERIES, splat(-1e30, QUERIES))  # finite, for a query that sees nothing of a tile
        for r in range(rows):
            to_row(q + r * q_stride + 4 * g * head_dim, head_dim, head_dim**-0.5, storage, scratch)
            for d in range(width):
                state[d * QUERIES + r] = row[d]
    # The sinks, if there are any, are one more tile before the window, and no query is too far from them.
    start = max(position - window + 1, sinks)
    for tile in range(-1 if sinks else 0, max(position + rows - start + TILE - 1, 0) // TILE):
        first, reach = (0, position + rows) if tile < 0 else (start + tile * TILE, window)
        count = min(sinks if tile < 0 else TILE, position + rows - first)
        widen(keys + first * stride, stride, count, head_dim, storage, tiles)
        widen(values + first * stride, stride, count, head_dim, storage, tiles + 4 * TILE * width)
        for g in range(group):
            _attend_tile(states + 4 * g * size, tiles, width, count, first - position, reach)
    for g in range(group):
        sums = pointer(states + 4 * (g * size + width * QUERIES), FP32)
        for r in range(rows):
            for d in range(width):
                row[d] = sums[d * QUERIES + r]
            from_row(
                scratch, head_dim, 1 / sums[(width + 1) * QUERIES + r], storage, out + r * q_stride + 4 * g * head_dim
            )


@cache
def block_loop() -> int:
    return address_of(_attend_block)


@kernel(parallel=True)
def attend(
    q: int,
    out: int,
    shape: tuple[int, ...],
    keys: int,
    values: int,
    cache_shape: tuple[int, ...],
    strides: tuple[int, ...],
    window: int,
    sinks: int,
    loop: int,
    storage: int,
    threads: int,
) -> None:
    """q and out are contiguous [B, T, H, D]. The cache is [B, keys, Hkv], with these strides in bytes."""
    batch, length, heads, head_dim = shape
    past, kv_heads, row_stride, stride, head_stride = (
        cache_shape[1] - length,
        cache_shape[2],
        strides[0],
        strides[1],
        strides[2],
    )
    width, group, blocks = padded(head_dim), heads // kv_heads, (length + QUERIES - 1) // QUERIES
    own_size = width + TILE * (2 * width + QUERIES) + group * (2 * width + 2) * QUERIES + SCRATCH_GAP
    buffer = np.zeros(threads * own_size + 16, np.float32)
    scratch = aligned(buffer)
    for thread in prange(threads):
        for task in range(np.intp(thread), batch * kv_heads * blocks, threads):
            row, head, first = task // blocks // kv_heads, task // blocks % kv_heads, task % blocks * QUERIES
            at, held = (
                4 * ((row * length + first) * heads + head * group) * head_dim,
                row * row_stride + head * head_stride,
            )
            own = scratch + 4 * np.intp(thread) * own_size
            call_at(
                loop,
                (
                    q + at,
                    out + at,
                    4 * heads * head_dim,
                    min(QUERIES, length - first),
                    group,
                    head_dim,
                    keys + held,
                    values + held,
                    stride,
                    past + first,
                    window,
                    sinks,
                    storage,
                    own,
                ),
            )
    keep_alive(buffer)
