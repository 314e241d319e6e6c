"""Sparse attention for many queries, each of which chooses its own clusters.

First, blocks of queries read the near keys and the centroids as dense attention does, and mark their choices. Then each
cluster is fetched once, for all the rows that chose it. A row is one head's query of one token.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import int32, int64

from longctx.kernels.clusters import CLUSTER, SINKS
from longctx.kernels.cpu.elementwise import scale
from longctx.kernels.cpu.entries import TILE, from_row, padded, to_row, widen
from longctx.kernels.cpu.jit import address_of, helper, inline, keep_alive, specialized
from longctx.kernels.cpu.prefill_attention import (
    QUERIES,
    Task,
    add_tile,
    attend_slots,
    begin_block,
    head_offset,
    score_keys,
)
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scores import COMMON_WIDTH
from longctx.kernels.cpu.scratch import MEASURE, allocate, carve
from longctx.kernels.cpu.simd import (
    FP32,
    LANES,
    above,
    clamp,
    exp,
    fma,
    largest,
    load,
    lowest_bit,
    pointer,
    repeat,
    splat,
    square_root,
    store,
    sum_neighbours,
    total,
    where_positive,
)
from longctx.kernels.cpu.spans import HeadClusters, clusters_at, member_at, prefetch_entry
from longctx.kernels.quantized import BLOCK

_LOG_CLUSTER = math.log(CLUSTER)
_HEADROOM = 30.0  # a score may pass its row's maximum by this much before the row is rescaled
_FEATURES = LANES // 8  # of a query that are broadcast together, so that a cluster's keys fill two registers
_PRODUCTS = CLUSTER * _FEATURES
_COLUMNS = QUERIES  # of the sums, whose four rows fill half of the registers


class _Rows(NamedTuple):
    """Row (block * group + head) * QUERIES + lane is that head's query of token block * QUERIES + lane."""

    queries: Address  # [rows + 1, width]. The last row fills up a cluster's last four
    sums: Address  # [rows + 1, width]
    denominators: Address  # [rows + 1, CLUSTER], each still to be added up
    maxima: Address  # [rows + 1]
    choices: Address  # [clusters, words] of int64, with a bit for each row
    words: int
    listed: Address  # [rows + 3] of int32: the rows of one cluster
    estimates: Address  # [clusters, QUERIES]
    keys: Address  # [width / _FEATURES, CLUSTER, _FEATURES]


@inline
def _carve(start: Address, rows: int, clusters: int, width: int) -> tuple[_Rows, Address]:
    words = (rows + 63) // 64
    queries, start = carve(start, (rows + 1) * width)
    sums, start = carve(start, (rows + 1) * width)
    denominators, start = carve(start, (rows + 1) * CLUSTER)
    maxima, start = carve(start, rows + 1)
    choices, start = carve(start, 2 * clusters * words)
    listed, start = carve(start, rows + 3)
    estimates, start = carve(start, clusters * QUERIES)
    keys, start = carve(start, CLUSTER * width)
    return _Rows(queries, sums, denominators, maxima, choices, words, listed, estimates, keys), start


@helper
def _choose(task: Task, clusters: HeadClusters, rows: _Rows, head: int, first_row: int, tokens: int) -> None:
    """Mark the clusters that a block of one head's queries read, and attend to the centroids of the others."""
    span, scratch, width, count = task.span, task.scratch, padded(task.head_dim), clusters.n_clusters
    estimates, radii, whole = pointer(rows.estimates, FP32), pointer(clusters.radii, FP32), np.intp(TILE)
    lengths = sums = squares = splat(0, QUERIES)
    for d in range(width):
        features = load(pointer(scratch.queries, FP32), (head * width + d) * QUERIES, QUERIES)
        lengths = fma(features, features, lengths)
    lengths = square_root(lengths)
    for first in range(0, count, TILE):
        keys = clusters.keys + first * span.stride
        widen(keys, keys + TILE * span.stride, span.stride, whole, task.head_dim, span.storage, scratch.keys)
        score_keys(scratch, head, width, whole, rows.estimates + 4 * first * QUERIES)
        origin = load(estimates, 0, QUERIES)  # sums near 0 keep the variance exact
        for cluster in range(first, first + TILE):
            promise = fma(lengths, radii[cluster], load(estimates, cluster * QUERIES, QUERIES) - origin)
            sums, squares = sums + promise, fma(promise, promise, squares)
    mean = sums / count
    threshold = fma(square_root(clamp(squares / count - mean * mean, 0, np.inf)), clusters.cutoff, mean)
    threshold = threshold + load(estimates, 0, QUERIES)
    choices, real = pointer(rows.choices + 8 * (first_row // 64), int64), (1 << tokens) - 1 if tokens < 64 else -1
    for first in range(0, count, TILE):
        for cluster in range(first, first + TILE):
            estimate = load(estimates, cluster * QUERIES, QUERIES)
            margin = fma(lengths, radii[cluster], estimate) - threshold
            choices[cluster * rows.words] |= (above(margin, 0) & real) << first_row % 64
            unread = where_positive(margin, -np.inf, estimate + _LOG_CLUSTER)
            store(pointer(scratch.scores, FP32), (cluster - first) * QUERIES, unread)
        values = clusters.values + first * span.stride
        widen(values, values + TILE * span.stride, span.stride, whole, task.head_dim, span.storage, scratch.values)
        add_tile(scratch, head, width, whole)


@helper
def _lanes_to_rows(task: Task, rows: _Rows, head: int, first_row: int, first: int, tokens: int) -> None:
    scratch, head_dim, width = task.scratch, task.head_dim, padded(task.head_dim)
    for lane in range(tokens):
        row, at, query = first_row + lane, head * QUERIES + lane, task.q + head_offset(task, first + lane, head)
        to_row(query, head_dim, head_dim**-0.5, task.span.storage, rows.queries + 4 * row * width)
        for d in range(width):
            pointer(rows.sums, FP32)[row * width + d] = pointer(scratch.sums, FP32)[(head * width + d) * QUERIES + lane]
        pointer(rows.maxima, FP32)[row] = pointer(scratch.maxima, FP32)[at]
        pointer(rows.denominators, FP32)[row * CLUSTER] = pointer(scratch.denominators, FP32)[at]


@helper
def _fetch(task: Task, clusters: HeadClusters, rows: _Rows, cluster: int) -> None:
    """Put a cluster's values into the scratch, and its keys, transposed, into `rows`."""
    span, scratch, width, one = task.span, task.scratch, padded(task.head_dim), np.intp(1)
    for member in range(CLUSTER):
        for entry in member_at(span, clusters, min(cluster + 1, clusters.n_clusters - 1), member):
            prefetch_entry(entry, span.stride)
        key, value = member_at(span, clusters, cluster, member)
        widen(key, key, span.stride, one, task.head_dim, span.storage, scratch.keys + 4 * member * width)
        widen(value, value, span.stride, one, task.head_dim, span.storage, scratch.values + 4 * member * width)
    for d in range(0, width, _FEATURES):
        for member in range(CLUSTER):
            features = load(pointer(scratch.keys, FP32), member * width + d, _FEATURES)
            store(pointer(rows.keys, FP32), d * CLUSTER + member * _FEATURES, features)


@helper
def _raise_maximum(rows: _Rows, row: int, width: int, by: float) -> None:
    pointer(rows.maxima, FP32)[row] += np.float32(by)
    sums, denominators = rows.sums + 4 * row * width, rows.denominators + 4 * row * CLUSTER
    scale(sums, width, math.exp(-by), sums)
    scale(denominators, np.intp(CLUSTER), math.exp(-by), denominators)


@inline
def _weigh(rows: _Rows, row: int, width: int, products: Any, out: Address) -> None:
    scores = sum_neighbours(products, _FEATURES) - pointer(rows.maxima, FP32)[row]
    if above(scores, _HEADROOM):
        by = largest(scores)
        _raise_maximum(rows, row, width, np.float64(by))
        scores = scores - by
    weights, denominators = exp(scores), pointer(rows.denominators, FP32)
    store(pointer(out, FP32), 0, weights)
    store(denominators, row * CLUSTER, load(denominators, row * CLUSTER, CLUSTER) + weights)


@inline
def _add_columns(
    sums: Any, r0: int, r1: int, r2: int, r3: int, weights: Any, values: Any, width: int, size: int
) -> None:
    s0 = s1 = s2 = s3 = splat(0, size)
    for member in range(CLUSTER):
        value = load(values, member * width, size)
        s0, s1 = fma(value, weights[member], s0), fma(value, weights[CLUSTER + member], s1)
        s2, s3 = fma(value, weights[2 * CLUSTER + member], s2), fma(value, weights[3 * CLUSTER + member], s3)
    store(sums, r0 * width, load(sums, r0 * width, size) + s0)
    store(sums, r1 * width, load(sums, r1 * width, size) + s1)
    store(sums, r2 * width, load(sums, r2 * width, size) + s2)
    store(sums, r3 * width, load(sums, r3 * width, size) + s3)


@specialized
def _attend_rows(rows: _Rows, first: int, last: int, width: int, weights: Address, values: Address) -> None:
    """Attend to the fetched cluster with these listed rows. All scores come first, so that nothing waits for exp."""
    listed, queries, keys = pointer(rows.listed, int32), pointer(rows.queries, FP32), pointer(rows.keys, FP32)
    for n in range(first, last, 4):
        r0, r1, r2, r3 = np.intp(listed[n]), np.intp(listed[n + 1]), np.intp(listed[n + 2]), np.intp(listed[n + 3])
        s0 = s1 = s2 = s3 = splat(0, _PRODUCTS)
        for d in range(0, width, _FEATURES):
            features = load(keys, d * CLUSTER, _PRODUCTS)
            s0 = fma(features, repeat(load(queries, r0 * width + d, _FEATURES), _PRODUCTS), s0)
            s1 = fma(features, repeat(load(queries, r1 * width + d, _FEATURES), _PRODUCTS), s1)
            s2 = fma(features, repeat(load(queries, r2 * width + d, _FEATURES), _PRODUCTS), s2)
            s3 = fma(features, repeat(load(queries, r3 * width + d, _FEATURES), _PRODUCTS), s3)
        out = weights + 4 * (n - first) * CLUSTER
        _weigh(rows, r0, width, s0, out)
        _weigh(rows, r1, width, s1, out + 4 * CLUSTER)
        _weigh(rows, r2, width, s2, out + 8 * CLUSTER)
        _weigh(rows, r3, width, s3, out + 12 * CLUSTER)
    body = width - width % _COLUMNS
    for n in range(first, last, 4):
        r0, r1, r2, r3 = np.intp(listed[n]), np.intp(listed[n + 1]), np.intp(listed[n + 2]), np.intp(listed[n + 3])
        own = pointer(weights + 4 * (n - first) * CLUSTER, FP32)
        for d in range(0, body, _COLUMNS):
            _add_columns(
                pointer(rows.sums + 4 * d, FP32), r0, r1, r2, r3, own, pointer(values + 4 * d, FP32), width, _COLUMNS
            )
        for d in range(body, width, BLOCK):
            _add_columns(
                pointer(rows.sums + 4 * d, FP32), r0, r1, r2, r3, own, pointer(values + 4 * d, FP32), width, BLOCK
            )


@helper
def _attend_cluster(task: Task, clusters: HeadClusters, rows: _Rows, cluster: int, spare_row: int) -> None:
    listed, count, width = pointer(rows.listed, int32), 0, padded(task.head_dim)
    for word in range(rows.words):
        bits = pointer(rows.choices, int64)[cluster * rows.words + word]
        while bits:
            listed[count] = 64 * word + lowest_bit(bits)
            bits, count = bits & (bits - 1), count + 1
    if count:
        listed[count] = listed[count + 1] = listed[count + 2] = spare_row
        _fetch(task, clusters, rows, cluster)
    for first in range(0, count, TILE):
        last, weights, values = min(first + TILE, count), task.scratch.scores, task.scratch.values
        if width == COMMON_WIDTH:
            _attend_rows(rows, first, last, np.intp(COMMON_WIDTH), weights, values)
        else:
            _attend_rows(rows, first, last, width, weights, values)


def _attend_span(task: Task) -> None:
    span, clusters, width = task.span, clusters_at(task.span.clusters, 0), padded(task.head_dim)
    count = (span.tokens + QUERIES - 1) // QUERIES * QUERIES * task.group
    buffer, start = allocate(_carve(MEASURE, count, clusters.n_clusters, width)[1] - MEASURE)
    rows = _carve(start, count, clusters.n_clusters, width)[0]
    for first in range(0, span.tokens, QUERIES):
        tokens, position = min(QUERIES, span.tokens - first), span.length - span.tokens + first
        begin_block(task, first, tokens)
        attend_slots(task, np.intp(0), np.intp(SINKS), position, span.length)
        attend_slots(task, SINKS + clusters.n_clusters * CLUSTER, position + tokens, position, span.length)
        for head in range(task.group):
            first_row = first * task.group + head * QUERIES
            _choose(task, clusters, rows, head, first_row, tokens)
            _lanes_to_rows(task, rows, head, first_row, first, tokens)
    for cluster in range(clusters.n_clusters):
        _attend_cluster(task, clusters, rows, cluster, count)
    for token in range(span.tokens):
        for head in range(task.group):
            row = (token // QUERIES * task.group + head) * QUERIES + token % QUERIES
            factor = 1 / total(load(pointer(rows.denominators, FP32), row * CLUSTER, CLUSTER))
            out = task.out + head_offset(task, token, head)
            from_row(rows.sums + 4 * row * width, task.head_dim, factor, span.storage, out)
    keep_alive(buffer)


@cache
def span_loop() -> Address:
    return address_of(_attend_span)
