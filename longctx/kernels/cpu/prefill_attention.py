"""Causal attention for many queries, with an online softmax, over pages in any storage.

Each lane of a vector is one query, so the softmax needs no sum across lanes. Pages that the mask hides are skipped.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from longctx.kernels.cpu.entries import TILE, from_row, padded, to_row, widen
from longctx.kernels.cpu.jit import address_of, call_at, helper, inline, keep_alive, kernel
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scratch import MEASURE, THREAD_GAP, allocate, carve
from longctx.kernels.cpu.simd import FP32, LANES, clamp, exp, fma, load, pointer, splat, store
from longctx.kernels.cpu.spans import Span, end_of_page, entries_at, span_at

QUERIES = 64 if LANES == 16 else 16  # in a block. Four such vectors of sums fill half of the registers


class _Scratch(NamedTuple):
    row: Address  # [width]
    keys: Address  # [TILE, width]
    values: Address  # [TILE, width]
    scores: Address  # [TILE, QUERIES]
    queries: Address  # [group, width, QUERIES]
    sums: Address  # [group, width, QUERIES]: the weighted values
    maxima: Address  # [group, QUERIES]: the running maximum of the scores
    denominators: Address  # [group, QUERIES]


class _Task(NamedTuple):
    """A block of a span's queries, from its token `first` on."""

    span: Span
    first: int
    q: Address  # [tokens, heads, head_dim], as `out` is
    out: Address
    heads: int
    group: int
    head_dim: int
    scratch: _Scratch


@inline
def _carve_thread(start: Address, group: int, width: int) -> tuple[_Scratch, Address]:
    row, start = carve(start, width)
    keys, start = carve(start, TILE * width)
    values, start = carve(start, TILE * width)
    scores, start = carve(start, TILE * QUERIES)
    queries, start = carve(start, group * width * QUERIES)
    sums, start = carve(start, group * width * QUERIES)
    maxima, start = carve(start, group * QUERIES)
    denominators, start = carve(start, group * QUERIES)
    return _Scratch(row, keys, values, scores, queries, sums, maxima, denominators), start + THREAD_GAP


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
def _attend_tile(scratch: _Scratch, head: int, width: int, count: int, ahead: int, window: int) -> None:
    """Attend with one head's block of queries to a tile, whose first key is `ahead` slots after the first query."""
    queries, scores = pointer(scratch.queries + 4 * head * width * QUERIES, FP32), pointer(scratch.scores, FP32)
    before = maxima = load(pointer(scratch.maxima, FP32), head * QUERIES, QUERIES)
    for t in range(0, count, 4):
        keys, out = pointer(scratch.keys + 4 * t * width, FP32), pointer(scratch.scores + 4 * t * QUERIES, FP32)
        _four_rows(keys, width, 1, queries, width, out, before, False)
    for t in range(count):
        for lane in range(min(ahead + t, QUERIES)):
            scores[t * QUERIES + lane] = -np.inf
        for lane in range(max(ahead + t + window, 0), QUERIES):
            scores[t * QUERIES + lane] = -np.inf
        maxima = clamp(maxima, load(scores, t * QUERIES, QUERIES), np.inf)
    shrink = exp(before - maxima)
    denominators = load(pointer(scratch.denominators, FP32), head * QUERIES, QUERIES) * shrink
    for t in range(count):
        weights = exp(load(scores, t * QUERIES, QUERIES) - maxima)
        store(scores, t * QUERIES, weights)
        denominators = denominators + weights
    store(pointer(scratch.maxima, FP32), head * QUERIES, maxima)
    store(pointer(scratch.denominators, FP32), head * QUERIES, denominators)
    for d in range(0, width, 4):
        sums = pointer(scratch.sums + 4 * (head * width + d) * QUERIES, FP32)
        _four_rows(pointer(scratch.values + 4 * d, FP32), 1, width, scores, count, sums, shrink, True)


@helper
def _attend_slots(task: _Task, slot: int, end: int, position: int, window: int) -> None:
    """Attend to the slots [slot, end), a page at a time. The block's first query is at `position`."""
    span, scratch = task.span, task.scratch
    while slot < end:
        stop = min(end_of_page(slot), end)
        keys, values = entries_at(span, slot)
        next_keys, next_values = entries_at(span, min(stop, end - 1))
        widen(keys, next_keys, span.stride, stop - slot, task.head_dim, span.storage, scratch.keys)
        widen(values, next_values, span.stride, stop - slot, task.head_dim, span.storage, scratch.values)
        for g in range(task.group):
            _attend_tile(scratch, g, padded(task.head_dim), stop - slot, slot - position, window)
        slot = stop


def _attend_block(task: _Task) -> None:
    span, scratch, head_dim, width = task.span, task.scratch, task.head_dim, padded(task.head_dim)
    rows, position = min(QUERIES, span.tokens - task.first), span.length - span.tokens + task.first
    row, queries, sums = pointer(scratch.row, FP32), pointer(scratch.queries, FP32), pointer(scratch.sums, FP32)
    denominators, first_head = pointer(scratch.denominators, FP32), span.query + task.first * task.heads
    for n in range(task.group * width * QUERIES):
        queries[n] = sums[n] = 0
    for g in range(task.group):
        # The maximum is finite, for a query that sees nothing of a tile.
        store(pointer(scratch.maxima, FP32), g * QUERIES, splat(-1e30, QUERIES))
        store(denominators, g * QUERIES, splat(0, QUERIES))
        for r in range(rows):
            query = task.q + 4 * (first_head + r * task.heads + g) * head_dim
            to_row(query, head_dim, head_dim**-0.5, span.storage, scratch.row)
            for d in range(width):
                queries[(g * width + d) * QUERIES + r] = row[d]
    end = position + rows
    _attend_slots(task, np.intp(0), min(span.sinks, end), position, end)  # no query is too far from a sink
    _attend_slots(task, max(position - span.window + 1, span.sinks), end, position, span.window)
    for g in range(task.group):
        for r in range(rows):
            for d in range(width):
                row[d] = sums[(g * width + d) * QUERIES + r]
            out = task.out + 4 * (first_head + r * task.heads + g) * head_dim
            from_row(scratch.row, head_dim, 1 / denominators[g * QUERIES + r], span.storage, out)


@cache
def block_loop() -> Address:
    return address_of(_attend_block)


@helper
def _thread_bytes(group: int, head_dim: int) -> int:
    return _carve_thread(MEASURE, group, padded(head_dim))[1] - MEASURE


@helper
def _attend_share(
    q: Address,
    out: Address,
    spans: Address,
    count: int,
    heads: int,
    group: int,
    head_dim: int,
    loop: Address,
    memory: Address,
    thread: int,
    threads: int,
) -> None:
    scratch, turn = _carve_thread(memory, group, padded(head_dim))[0], 0
    for n in range(count):
        span = span_at(spans, n)
        for first in range(0, span.tokens, QUERIES):
            if turn == thread:
                call_at(loop, _Task(span, first, q, out, heads, group, head_dim, scratch))
            turn = (turn + 1) % threads


@kernel(parallel=True)
def attend(
    q: Address,
    out: Address,
    spans: Address,
    count: int,
    heads: int,
    group: int,
    head_dim: int,
    loop: Address,
    threads: int,
) -> None:
    """Attend with all the queries of `count` spans. q and out are [tokens, heads, head_dim]."""
    spacing = _thread_bytes(group, head_dim)
    buffer, start = allocate(threads * spacing)
    for thread in prange(threads):
        memory = start + np.intp(thread) * spacing
        _attend_share(q, out, spans, count, heads, group, head_dim, loop, memory, np.intp(thread), threads)
    keep_alive(buffer)
