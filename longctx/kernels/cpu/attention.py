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
from longctx.kernels.cpu.jit import address_of, call_at, helper, inline, keep_alive, kernel
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scores import TileScratch, carve_tile_scratch, round_queries, score_tile
from longctx.kernels.cpu.scratch import MEASURE, THREAD_GAP, allocate, carve
from longctx.kernels.cpu.simd import FP32, exp, largest, load, pointer, store, total
from longctx.kernels.cpu.spans import Span, clusters_at, end_of_page, entries_at, share_of, span_at
from longctx.kernels.cpu.values import add_values


class _Softmax(NamedTuple):
    """The online softmax of some query heads, over the keys that one thread has read."""

    sums: Address  # [heads, width]: the weighted values
    maxima: Address  # [heads]: the running maximum of the scores
    denominators: Address  # [heads]; 0 before the first key


class Task(NamedTuple):
    """One group of query heads, and the slots [start, stop) of their KV head, or those of its clusters."""

    span: Span
    start: int
    stop: int
    queries: Address  # [group, width], scaled
    group: int
    head_dim: int
    softmax: _Softmax
    scratch: TileScratch
    estimates: Address  # [group, clusters]: the scores of the centroids


@helper
def add_tile(task: Task, values: Address, upcoming: Address, count: int) -> None:
    """Take the scores in the scratch, and these values, into the softmax."""
    width, scores, sums = padded(task.head_dim), pointer(task.scratch.scores, FP32), pointer(task.softmax.sums, FP32)
    maxima, denominators = pointer(task.softmax.maxima, FP32), pointer(task.softmax.denominators, FP32)
    for g in range(task.group):
        tile_scores = load(scores, g * TILE, TILE)
        maximum = max(largest(tile_scores), np.float32(-1e30))  # finite, for a head that reads nothing of the tile
        if denominators[g] == 0:
            maxima[g] = maximum
        elif maximum > maxima[g]:
            shrink = np.float32(math.exp(maxima[g] - maximum))
            for d in range(width):
                sums[g * width + d] *= shrink
            maxima[g], denominators[g] = maximum, denominators[g] * shrink
        weights = exp(tile_scores - maxima[g])
        store(scores, g * TILE, weights)
        denominators[g] += total(weights)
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
def _carve_thread(start: Address, heads: int, group: int, width: int) -> tuple[_Softmax, TileScratch, Address]:
    sums, start = carve(start, heads * width)
    maxima, start = carve(start, heads)
    denominators, start = carve(start, heads)
    scratch, start = carve_tile_scratch(start, group, width)
    return _Softmax(sums, maxima, denominators), scratch, start + THREAD_GAP


@inline
def _from_head(softmax: _Softmax, head: int, width: int) -> _Softmax:
    return _Softmax(softmax.sums + 4 * head * width, softmax.maxima + 4 * head, softmax.denominators + 4 * head)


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
def _attend_share(
    spans: Address,
    count: int,
    queries: Address,
    group: int,
    head_dim: int,
    loop: Address,
    estimates: Address,
    only_estimates: bool,
    memory: Address,
    thread: int,
    threads: int,
) -> None:
    width = padded(head_dim)
    softmaxes, scratch, _ = _carve_thread(memory, count * group, group, width)
    for n in range(count):
        span, part = span_at(spans, n), (thread + n) % threads  # so that the short last page goes round
        query, softmax = queries + 4 * n * group * width, _from_head(softmaxes, n * group, width)
        if span.clusters:
            clusters = clusters_at(span.clusters, 0)
            start, stop = share_of(0, clusters.n_clusters, part, threads)
            task = Task(span, start, stop, query, group, head_dim, softmax, scratch, estimates)
            call_at(clusters.estimate_loop if only_estimates else clusters.attend_loop, task)
            estimates += 4 * group * clusters.n_clusters
        if only_estimates:
            continue
        first = max(span.length - span.window, 0)
        if part == 0 and min(span.sinks, first):
            call_at(loop, Task(span, 0, min(span.sinks, first), query, group, head_dim, softmax, scratch, 0))
        start, stop = share_of(first, span.length, part, threads)
        if start < stop:
            call_at(loop, Task(span, start, stop, query, group, head_dim, softmax, scratch, 0))


@helper
def _count_clusters(spans: Address, count: int) -> int:
    clusters = 0
    for n in range(count):
        span = span_at(spans, n)
        if span.clusters:
            clusters += clusters_at(span.clusters, 0).n_clusters
    return clusters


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
    spacing, scored = _thread_bytes(heads, group, width), group * _count_clusters(spans, count)
    buffer, memory = allocate(4 * (heads * width + scored) + threads * spacing)
    queries, memory = carve(memory, heads * width)
    estimates, start = carve(memory, scored)
    scale_queries(q, spans, count, group, head_dim, scale, queries)
    for left in range(1 if scored else 0, -1, -1):  # choosing clusters takes the scores of all centroids
        for thread in prange(threads):
            index = np.intp(thread)
            own = start + index * spacing
            _attend_share(spans, count, queries, group, head_dim, loop, estimates, left > 0, own, index, threads)
    _merge(out, spans, count, group, head_dim, start, spacing, threads)
    keep_alive(buffer)
