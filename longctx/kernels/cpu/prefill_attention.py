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
from longctx.kernels.cpu.scratch import MEASURE, THREAD_GAP, allocate, carve, take_turn
from longctx.kernels.cpu.simd import (
    FP32,
    INT8,
    LANES,
    clamp,
    exp,
    fma,
    load,
    masked_outside,
    pointer,
    prefetch,
    splat,
    store,
)
from longctx.kernels.cpu.spans import Span, end_of_page, entries_at, span_at

QUERIES = 64 if LANES == 16 else 16  # in a block. Four such vectors of sums fill half of the registers
FIRST = np.intp(0)  # block or slot. A plain 0 would have each callee compiled a second time


class Scratch(NamedTuple):
    row: Address  # [width]
    keys: Address  # [TILE, width]
    values: Address  # [TILE, width]
    scores: Address  # [TILE, QUERIES]
    queries: Address  # [blocks * group, width, QUERIES]
    sums: Address  # [blocks * group, width, QUERIES]: the weighted values
    maxima: Address  # [blocks * group, QUERIES]: the running maximum of the scores
    denominators: Address  # [blocks * group, QUERIES]


class Task(NamedTuple):
    """One or more blocks of a span's queries, from its token `first` on."""

    span: Span
    first: int
    q: Address  # [tokens, heads, head_dim], as `out` is
    out: Address
    heads: int
    group: int
    head_dim: int
    scratch: Scratch


@inline
def _carve_thread(start: Address, group: int, width: int) -> tuple[Scratch, Address]:
    row, start = carve(start, width)
    keys, start = carve(start, TILE * width)
    values, start = carve(start, TILE * width)
    scores, start = carve(start, TILE * QUERIES)
    queries, start = carve(start, group * width * QUERIES)
    sums, start = carve(start, group * width * QUERIES)
    maxima, start = carve(start, group * QUERIES)
    denominators, start = carve(start, group * QUERIES)
    return Scratch(row, keys, values, scores, queries, sums, maxima, denominators), start + THREAD_GAP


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
def score_keys(scratch: Scratch, head: int, width: int, count: int, out: Address) -> None:
    """Write the scores [count, QUERIES] of the keys in the scratch, for one head's block of queries."""
    queries = pointer(scratch.queries + 4 * head * width * QUERIES, FP32)
    for t in range(0, count, 4):
        keys = pointer(scratch.keys + 4 * t * width, FP32)
        _four_rows(keys, width, 1, queries, width, pointer(out + 4 * t * QUERIES, FP32), splat(0, QUERIES), False)


@helper
def add_tile(scratch: Scratch, head: int, width: int, count: int) -> None:
    """Take the scores and the values in the scratch into one head's softmax."""
    scores = pointer(scratch.scores, FP32)
    before = maxima = load(pointer(scratch.maxima, FP32), head * QUERIES, QUERIES)
    for t in range(count):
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
def attend_slots(task: Task, block: int, slot: int, end: int, position: int, window: int) -> None:
    """Attend to the slots [slot, end), a page at a time. The block's first query is at `position`."""
    span, scratch, width, scores = task.span, task.scratch, padded(task.head_dim), pointer(task.scratch.scores, FP32)
    while slot < end:
        stop = min(end_of_page(slot), end)
        keys, values = entries_at(span, slot)
        next_keys, next_values = entries_at(span, min(stop, end - 1))
        widen(keys, next_keys, span.stride, stop - slot, task.head_dim, span.storage, scratch.keys)
        widen(values, next_values, span.stride, stop - slot, task.head_dim, span.storage, scratch.values)
        for head in range(block * task.group, (block + 1) * task.group):
            score_keys(scratch, head, width, stop - slot, scratch.scores)
            if stop - 1 > position or slot + window < position + QUERIES:
                for t in range(stop - slot):
                    first, own = slot + t - position, load(scores, t * QUERIES, QUERIES)
                    store(scores, t * QUERIES, masked_outside(own, first, min(first + window, QUERIES)))
            add_tile(scratch, head, width, stop - slot)
        slot = stop


@inline
def head_offset(task: Task, token: int, head: int) -> int:
    """Return the bytes before one of the group's heads of one of the span's tokens, in `q` and in `out`."""
    return 4 * (task.span.query + token * task.heads + head) * task.head_dim


@helper
def begin_block(task: Task, block: int, rows: int) -> None:
    """Put the queries of a block's `rows` tokens into the lanes of the scratch, with an empty softmax."""
    scratch, head_dim, width = task.scratch, task.head_dim, padded(task.head_dim)
    row, queries, sums = pointer(scratch.row, FP32), pointer(scratch.queries, FP32), pointer(scratch.sums, FP32)
    first, own = task.first + block * QUERIES, block * task.group
    for n in range(own * width * QUERIES, (own + task.group) * width * QUERIES):
        queries[n] = sums[n] = 0
    for head in range(own, own + task.group):
        # The maximum is finite, for a query that sees nothing of a tile.
        store(pointer(scratch.maxima, FP32), head * QUERIES, splat(-1e30, QUERIES))
        store(pointer(scratch.denominators, FP32), head * QUERIES, splat(0, QUERIES))
    for r in range(rows):
        for line in range(0, 4 * task.group * head_dim, 64):  # the hardware does not prefetch across such strides
            prefetch(pointer(task.q + head_offset(task, first + r + 2, 0), INT8), line)
        for g in range(task.group):
            to_row(task.q + head_offset(task, first + r, g), head_dim, head_dim**-0.5, task.span.storage, scratch.row)
            for d in range(width):
                queries[((own + g) * width + d) * QUERIES + r] = row[d]


@helper
def end_block(task: Task, block: int, rows: int) -> None:
    """Write the outputs of a block's `rows` tokens."""
    scratch, width, first = task.scratch, padded(task.head_dim), task.first + block * QUERIES
    row, sums = pointer(scratch.row, FP32), pointer(scratch.sums, FP32)
    for g in range(task.group):
        head = block * task.group + g
        for r in range(rows):
            for d in range(width):
                row[d] = sums[(head * width + d) * QUERIES + r]
            factor = 1 / pointer(scratch.denominators, FP32)[head * QUERIES + r]
            from_row(scratch.row, task.head_dim, factor, task.span.storage, task.out + head_offset(task, first + r, g))


def _attend_block(task: Task) -> None:
    span = task.span
    rows, position = min(QUERIES, span.tokens - task.first), span.length - span.tokens + task.first
    end = position + rows
    begin_block(task, FIRST, rows)
    attend_slots(task, FIRST, FIRST, min(span.sinks, end), position, end)  # no query is too far from a sink
    attend_slots(task, FIRST, max(position - span.window + 1, span.sinks), end, position, span.window)
    end_block(task, FIRST, rows)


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
    tokens: int,
    loop: Address,
    memory: Address,
    counter: Address,
) -> None:
    """Take the next task that no thread has taken, until there is none. Tasks differ in their work."""
    scratch, task, turn = _carve_thread(memory, group * tokens // QUERIES, padded(head_dim))[0], 0, take_turn(counter)
    for n in range(count):
        span = span_at(spans, n)
        for first in range(0, span.tokens, tokens):
            if task == turn:
                call_at(loop, Task(span, first, q, out, heads, group, head_dim, scratch))
                turn = take_turn(counter)
            task += 1


@kernel(parallel=True)
def attend(
    q: Address,
    out: Address,
    spans: Address,
    count: int,
    heads: int,
    group: int,
    head_dim: int,
    tokens: int,
    loop: Address,
    threads: int,
) -> None:
    """Attend with the queries of `count` spans, so many `tokens` to a task. q and out are [N, heads, head_dim]."""
    spacing = _thread_bytes(group * tokens // QUERIES, head_dim)
    buffer, start = allocate(threads * spacing + THREAD_GAP)
    counter = start + threads * spacing
    for thread in prange(threads):
        memory = start + np.intp(thread) * spacing
        _attend_share(q, out, spans, count, heads, group, head_dim, tokens, loop, memory, counter)
    keep_alive(buffer)
