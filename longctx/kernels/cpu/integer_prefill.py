"""Dense attention for many queries over a quantized cache, with both products in 16-bit integers.

Every operand keeps 13 bits or more, so the error is far below that of the cache's own rounding. The tiles are those of
`prefill_attention`, rounded in place, and scores are logarithms to the base 2. A query reads its own page in fp32, so
only whole pages are rounded, and its result does not depend on the chunks of a prompt.
"""

import math
from functools import cache

import numpy as np
from numba import int32

from longctx.kernels.cpu.entries import TILE, padded, widen
from longctx.kernels.cpu.jit import address_of, helper, inline
from longctx.kernels.cpu.prefill_attention import QUERIES, Scratch, Task, attend_slots, begin_block, end_block
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.simd import FP32, absolute, clamp, fma, largest, load, pointer, splat, store, total, unzip
from longctx.kernels.cpu.spans import entries_at
from longctx.kernels.cpu.word_pairs import four_pair_dots, rough_exp2, store_pairs
from longctx.kernels.quantized import BLOCK

TOKENS = 128  # in a task. Its blocks of queries share the work of rounding a tile
FIRST_POSITION = 1024  # before it, attention is too small a part of a prefill to matter
# A sum must stay below 2^31. That bounds the largest key's feature times the sum of a query's, and TILE weights of
# 2^13 times the largest value.
_LARGEST, _QUERY_SUM, _WEIGHT_BITS = 4095.0, 500_000.0, 13.0
_LEAST_EXPONENT, _LOG2_E = -60.0, 1 / math.log(2)


@inline
def _extreme(x: Address, count: int) -> float:
    """Return the largest size of `count` numbers. It is above zero, and NaN if any is not finite."""
    sizes, zeros = splat(1e-30, BLOCK), splat(0, BLOCK)
    for at in range(0, count, BLOCK):
        values = load(pointer(x, FP32), at, BLOCK)
        sizes, zeros = clamp(sizes, absolute(values), np.inf), fma(values, 0, zeros)
    return largest(sizes) + total(zeros)


@helper
def _round_queries(queries: Address, width: int) -> None:
    """From [width, QUERIES] to as many pairs [width / 2, QUERIES], and then each query's scale."""
    floats, sizes, sums = pointer(queries, FP32), splat(1e-30, QUERIES), splat(0, QUERIES)
    for d in range(width):
        feature = absolute(load(floats, d * QUERIES, QUERIES))
        sizes, sums = clamp(sizes, feature, np.inf), sums + feature
    scales = clamp(sums / _QUERY_SUM, sizes / 32767, np.inf)
    for d in range(0, width, 2):
        first, second = load(floats, d * QUERIES, QUERIES), load(floats, (d + 1) * QUERIES, QUERIES)
        store_pairs(pointer(queries, int32), d // 2 * QUERIES, first / scales, second / scales)
    store(floats, width // 2 * QUERIES, scales * _LOG2_E)


@helper
def _round_tile(scratch: Scratch, width: int) -> float:
    """Round each key as a query is. An even value pairs with the next, and all have the scale that is returned."""
    for key in range(scratch.keys, scratch.keys + 4 * TILE * width, 4 * width):
        scale = np.float32(_extreme(key, width) / np.float32(_LARGEST))
        for d in range(0, width, BLOCK):
            even, odd = unzip(load(pointer(key, FP32), d, BLOCK) * (np.float32(1) / scale))
            store_pairs(pointer(key, int32), d // 2, even, odd)
        pointer(key, FP32)[width // 2] = scale
    values, scale = pointer(scratch.values, FP32), _extreme(scratch.values, TILE * width) / np.float32(_LARGEST)
    for row in range(0, TILE * width, 2 * width):
        for at in range(row, row + width, BLOCK):
            first, second = load(values, at, BLOCK) * (1 / scale), load(values, at + width, BLOCK) * (1 / scale)
            store_pairs(pointer(scratch.values, int32), at, first, second)
    return scale


@helper
def _score_keys(scratch: Scratch, head: int, width: int) -> None:
    queries, scores = scratch.queries + 4 * head * width * QUERIES, pointer(scratch.scores, FP32)
    for t in range(0, TILE, 4):
        keys = scratch.keys + 4 * t * width
        a, b, c, d = four_pair_dots(pointer(keys, int32), width, 1, pointer(queries, int32), width // 2, QUERIES)
        own, scales = load(pointer(queries, FP32), width // 2 * QUERIES, QUERIES), pointer(keys + 2 * width, FP32)
        store(scores, t * QUERIES, a * scales[0] * own)
        store(scores, (t + 1) * QUERIES, b * scales[width] * own)
        store(scores, (t + 2) * QUERIES, c * scales[2 * width] * own)
        store(scores, (t + 3) * QUERIES, d * scales[3 * width] * own)


@helper
def _add_tile(scratch: Scratch, head: int, width: int, value_scale: float) -> None:
    """Weights are rounded against the tile's own best score, so that distant tiles of small ones still add up."""
    scores, pairs, best = pointer(scratch.scores, FP32), TILE // 2, splat(-1e30, QUERIES)
    for t in range(TILE):
        best = clamp(best, load(scores, t * QUERIES, QUERIES), np.inf)
    origin, weights = best - _WEIGHT_BITS, splat(0, QUERIES)
    for t in range(pairs):
        first = rough_exp2(clamp(load(scores, 2 * t * QUERIES, QUERIES) - origin, _LEAST_EXPONENT, np.inf))
        second = rough_exp2(clamp(load(scores, (2 * t + 1) * QUERIES, QUERIES) - origin, _LEAST_EXPONENT, np.inf))
        store_pairs(pointer(scratch.scores, int32), t * QUERIES, first, second)
        weights = weights + first + second
    maxima, denominators, at = pointer(scratch.maxima, FP32), pointer(scratch.denominators, FP32), head * QUERIES
    before = load(maxima, at, QUERIES)
    after = clamp(before, best, np.inf)
    shrink = rough_exp2(clamp(before - after, _LEAST_EXPONENT, np.inf))
    share = rough_exp2(clamp(best - after, _LEAST_EXPONENT, np.inf)) * 2**-_WEIGHT_BITS
    store(maxima, at, after)
    store(denominators, at, fma(load(denominators, at, QUERIES), shrink, weights * share))
    share = share * value_scale
    for feature in range(0, width, 4):
        values = pointer(scratch.values + 4 * feature, int32)
        a, b, c, d = four_pair_dots(values, 1, 2 * width, pointer(scratch.scores, int32), pairs, QUERIES)
        out = pointer(scratch.sums + 4 * (head * width + feature) * QUERIES, FP32)
        store(out, 0, fma(a, share, load(out, 0, QUERIES) * shrink))
        store(out, QUERIES, fma(b, share, load(out, QUERIES, QUERIES) * shrink))
        store(out, 2 * QUERIES, fma(c, share, load(out, 2 * QUERIES, QUERIES) * shrink))
        store(out, 3 * QUERIES, fma(d, share, load(out, 3 * QUERIES, QUERIES) * shrink))


def _attend_tokens(task: Task) -> None:
    """The span's queries start at a page's edge, or lie within one page."""
    span, scratch, width, maxima = task.span, task.scratch, padded(task.head_dim), pointer(task.scratch.maxima, FP32)
    tokens, position = min(TOKENS, span.tokens - task.first), span.length - span.tokens + task.first
    blocks, last_page = (tokens + QUERIES - 1) // QUERIES, (position + tokens - 1) // TILE * TILE
    for block in range(blocks):
        first, rows = position + block * QUERIES, min(QUERIES, tokens - block * QUERIES)
        begin_block(task, block, rows)
        attend_slots(task, block, first // TILE * TILE, first + rows, first, span.length)
    for head in range(blocks * task.group):
        _round_queries(scratch.queries + 4 * head * width * QUERIES, width)
        store(maxima, head * QUERIES, load(maxima, head * QUERIES, QUERIES) * _LOG2_E)
    for slot in range(0, last_page, TILE):
        (keys, values), (next_keys, next_values) = entries_at(span, slot), entries_at(span, slot + TILE)
        widen(keys, next_keys, span.stride, np.intp(TILE), task.head_dim, span.storage, scratch.keys)
        widen(values, next_values, span.stride, np.intp(TILE), task.head_dim, span.storage, scratch.values)
        value_scale = _round_tile(scratch, width)
        for head in range(max(slot + TILE - position, 0) // QUERIES * task.group, blocks * task.group):
            _score_keys(scratch, head, width)
            _add_tile(scratch, head, width, value_scale)
    for block in range(blocks):
        end_block(task, block, min(QUERIES, tokens - block * QUERIES))


@cache
def task_loop() -> Address:
    return address_of(_attend_tokens)
