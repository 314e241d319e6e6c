"""Attention for one query a sequence, over pages in any storage.

A page is read once for all the query heads that share it. Each thread takes its share of every head's pages, so few
heads or unequal sequences still balance.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import prange

from longctx.kernels.cpu.entries import TILE, from_row, padded, to_row
from longctx.kernels.cpu.jit import address_of, call_at, helper, inline, keep_alive, kernel, specialized
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scores import TileScratch, carve_tile_scratch, round_queries, score_tile
from longctx.kernels.cpu.scratch import MEASURE, THREAD_GAP, allocate, carve
from longctx.kernels.cpu.simd import FP32, exp, largest, load, pointer, store, total
from longctx.kernels.cpu.spans import Span, end_of_page, entries_at, pages_with_sketches, share_of, sketches_at, span_at
from longctx.kernels.cpu.values import add_values


class Softmax(NamedTuple):
    """The online softmax of some query heads, over the keys that one thread has read."""

    sums: Address  # [heads, width]: the weighted values
    maxima: Address  # [heads]: the running maximum of the scores
    denominators: Address  # [heads]; 0 before the first key


class Task(NamedTuple):
    """One group of query heads, and the slots [start, stop) of their KV head, or those of its pages with sketches."""

    span: Span
    start: int
    stop: int
    queries: Address  # [group, width], scaled
    group: int
    head_dim: int
    softmax: Softmax
    scratch: TileScratch
    estimates: Address  # [tiles, group, TILE]: the scores of the mean keys
    thresholds: Address  # [group]: the score from which a key is read


@specialized
def weigh_tile(task: Task, head: int) -> None:
    """Turn one head's scores in the scratch into weights, and take those into its softmax."""
    width, scores, sums = padded(task.head_dim), pointer(task.scratch.scores, FP32), pointer(task.softmax.sums, FP32)
    maxima, denominators = pointer(task.softmax.maxima, FP32), pointer(task.softmax.denominators, FP32)
    tile_scores = load(scores, head * TILE, TILE)
    maximum = max(largest(tile_scores), np.float32(-1e30))  # finite, for a head that reads nothing of the tile
    if denominators[head] == 0:
        maxima[head] = maximum
    elif maximum > maxima[head]:
        shrink = np.float32(math.exp(maxima[head] - maximum))
        for d in range(width):
            sums[head * width + d] *= shrink
        maxima[head], denominators[head] = maximum, denominators[head] * shrink
    weights = exp(tile_scores - maxima[head])
    store(scores, head * TILE, weights)
    denominators[head] += total(weights)


@helper
def add_tile(task: Task, values: Address, upcoming: Address, count: int) -> None:
    """Take the scores in the scratch, and these values, into the softmax."""
    for head in range(task.group):
        weigh_tile(task, head)
    add_values(task.softmax.sums, task.group, task.head_dim, task.span, values, upcoming, count, task.scratch)


def _attend_slots(task: Task) -> None:
    span, slot = task.span, task.start
    round_queries(task.queries, task.group, padded(task.head_dim), task.scratch)
    while slot < task.stop:
        stop = min(end_of_page(slot), task.stop)
        keys, values = entries_at(span, slot)
        next_keys, next_values = entries_at(span, min(stop, task.stop - 1))
        score_tile(task.queries, task.group, task.head_dim, span, keys, next_keys, stop - slot, task.scratch)
        add_tile(task, values, next_values, stop - slot)
        slot = stop


@cache
def slots_loop() -> Address:
    return address_of(_attend_slots)


@inline
def estimate_words(pages: int) -> int:
    return (pages + TILE - 1) // TILE * TILE


@inline
def carve_softmax(start: Address, heads: int, width: int) -> tuple[Softmax, Address]:
    sums, start = carve(start, heads * width)
    maxima, start = carve(start, heads)
    denominators, start = carve(start, heads)
    return Softmax(sums, maxima, denominators), start


@inline
def _carve_thread(start: Address, heads: int, group: int, width: int) -> tuple[Softmax, TileScratch, Address]:
    softmax, start = carve_softmax(start, heads, width)
    scratch, start = carve_tile_scratch(start, group, width)
    return softmax, scratch, start + THREAD_GAP


@inline
def _from_head(softmax: Softmax, head: int, width: int) -> Softmax:
    return Softmax(softmax.sums + 4 * head * width, softmax.maxima + 4 * head, softmax.denominators + 4 * head)


@helper
def _thread_bytes(heads: int, group: int, width: int) -> int:
    return _carve_thread(MEASURE, heads, group, width)[2] - MEASURE


@helper
def scale_queries(
    q: Address, spans: Address, count: int, group: int, head_dim: int, scale: float, out: Address
) -> None:
    """Write the spans' queries to out [count * group, width], as their storage needs them."""
    for h in range(count * group):
        span = span_at(spans, h // group)
        to_row(
            q + 4 * (span.query + h % group) * head_dim, head_dim, scale, span.storage, out + 4 * h * padded(head_dim)
        )


@helper
def _attend_without_sketches(loop: Address, task: Task, part: int, parts: int) -> None:
    """Attend to one share of the span's sinks and window."""
    span, first = task.span, max(task.span.length - task.span.window, 0)
    sinks = min(span.sinks, first) if part == 0 else 0
    for start, stop in ((0, sinks), share_of(first, span.length, part, parts)):
        if start < stop:
            call_at(
                loop, Task(span, start, stop, task.queries, task.group, task.head_dim, task.softmax, task.scratch, 0, 0)
            )


@helper
def _attend_share(
    spans: Address,
    count: int,
    queries: Address,
    group: int,
    head_dim: int,
    loop: Address,
    estimates: Address,
    thresholds: Address,
    sets_thresholds: bool,
    memory: Address,
    thread: int,
    threads: int,
) -> None:
    width = padded(head_dim)
    softmaxes, scratch, _ = _carve_thread(memory, count * group, group, width)
    for n in range(count):
        span, part = span_at(spans, n), (thread + n) % threads  # so that the short last page goes round
        query, softmax = queries + 4 * n * group * width, _from_head(softmaxes, n * group, width)
        pages, own = pages_with_sketches(span), thresholds + 4 * n * group
        start, stop = share_of(0, pages, part, threads)
        task = Task(span, start, stop, query, group, head_dim, softmax, scratch, estimates, own)
        estimates += 4 * group * estimate_words(pages)
        if not pages and not sets_thresholds:
            _attend_without_sketches(loop, task, part, threads)
        elif pages and sets_thresholds and part == 0:
            _attend_without_sketches(loop, task, part, np.intp(1))
            call_at(sketches_at(span.sketches, span.head).estimate_loop, task)
        elif start < stop and not sets_thresholds:
            call_at(sketches_at(span.sketches, span.head).attend_loop, task)


@helper
def _count_estimates(spans: Address, count: int) -> int:
    words = 0
    for n in range(count):
        words += estimate_words(pages_with_sketches(span_at(spans, n)))
    return words


@helper
def _merge(
    out: Address, spans: Address, count: int, group: int, head_dim: int, memory: Address, spacing: int, threads: int
) -> None:
    """Join the threads' softmaxes, which lie `spacing` bytes apart."""
    width = padded(head_dim)
    softmaxes, scratch, _ = _carve_thread(memory, count * group, group, width)
    merged = pointer(scratch.tile, FP32)
    for h in range(count * group):
        span, softmax = span_at(spans, h // group), _from_head(softmaxes, h, width)
        maximum, denominator = np.float32(-np.inf), np.float32(0)
        for at in range(0, threads * spacing, spacing):
            if pointer(softmax.denominators + at, FP32)[0]:
                maximum = max(maximum, pointer(softmax.maxima + at, FP32)[0])
        for d in range(width):
            merged[d] = 0
        for at in range(0, threads * spacing, spacing):
            part = pointer(softmax.denominators + at, FP32)[0]
            if part:
                share = np.float32(math.exp(pointer(softmax.maxima + at, FP32)[0] - maximum))
                denominator += share * part
                for d in range(width):
                    merged[d] += share * pointer(softmax.sums + at, FP32)[d]
        from_row(scratch.tile, head_dim, 1 / denominator, span.storage, out + 4 * (span.query + h % group) * head_dim)


@kernel(parallel=True)
def attend(
    q: Address,
    out: Address,
    spans: Address,
    count: int,
    group: int,
    head_dim: int,
    scale: float,
    loop: Address,
    threads: int,
) -> None:
    """Attend with `group` query heads for each of `count` spans. q and out are [heads, head_dim], and may be one."""
    width, heads = padded(head_dim), count * group
    spacing, scored = _thread_bytes(heads, group, width), group * _count_estimates(spans, count)
    buffer, memory = allocate(4 * (heads * width + scored + heads + TILE) + threads * spacing)
    queries, memory = carve(memory, heads * width)
    estimates, memory = carve(memory, scored)
    thresholds, start = carve(memory, heads)
    scale_queries(q, spans, count, group, head_dim, scale, queries)
    for left in range(1 if scored else 0, -1, -1):  # no thread can choose keys before the thresholds are set
        for thread in prange(threads):
            index = np.intp(thread)
            own = start + index * spacing
            _attend_share(
                spans, count, queries, group, head_dim, loop, estimates, thresholds, left > 0, own, index, threads
            )
    _merge(out, spans, count, group, head_dim, start, spacing, threads)
    keep_alive(buffer)
