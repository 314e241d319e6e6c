"""The scores of one group of query heads against a tile of a cache's keys.

With VNNI, a whole tile of 8-bit keys is multiplied as 8-bit weights are. A block of the query is then a sum of 8-bit
blocks, each the rounding of what the others left. Any other tile is widened to fp32.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int32

from longctx.kernels.cpu.dot_products import HAS_VNNI
from longctx.kernels.cpu.entries import TILE, padded, widen
from longctx.kernels.cpu.integer_simd import (
    BLOCK_WORDS,
    SCALE_WORD,
    block_dots,
    load_scales,
    store_activations,
    transpose_codes,
)
from longctx.kernels.cpu.jit import helper, inline, specialized
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scratch import carve
from longctx.kernels.cpu.simd import (
    FP32,
    IN_INT8,
    INT8,
    LANES,
    absolute,
    dots,
    fma,
    largest,
    load,
    nearest,
    pointer,
    prefetch,
    splat,
    store,
    total,
)
from longctx.kernels.cpu.spans import Span
from longctx.kernels.quantized import BLOCK, GROUP, entry_bytes

VALUE_HEADS = 3  # whose sums of one block of values fit AVX2's registers
_PARTS = 3  # they hold a query as exactly as fp32 does
# The head_dim of most small models. As constants, its offsets need no registers, which saves a sixth of the time.
COMMON_WIDTH, COMMON_STRIDE = 64, entry_bytes(64, 8)


class TileScratch(NamedTuple):
    """What one thread needs to attend to a tile."""

    tile: Address  # [TILE, width] in fp32, or the transposed codes of GROUP keys
    scales: Address  # of 8-bit keys [1 + blocks, GROUP], or of 8-bit values [TILE]
    scores: Address  # [group, TILE]
    scaled_weights: Address  # [VALUE_HEADS, TILE]
    rounded: Address  # the queries in 8-bit blocks


@inline
def carve_tile_scratch(start: Address, group: int, width: int) -> tuple[TileScratch, Address]:
    tile, start = carve(start, TILE * width)
    scales, start = carve(start, (1 + width // BLOCK) * GROUP)
    scores, start = carve(start, group * TILE)
    scaled_weights, start = carve(start, VALUE_HEADS * TILE)
    rounded, start = carve(start, group * width // BLOCK * _PARTS * BLOCK_WORDS)
    return TileScratch(tile, scales, scores, scaled_weights, rounded), start


@inline
def _rounded_at(feature: int, part: int) -> int:
    """Return the word at which one part of the block that starts at `feature` begins, among the rounded queries."""
    return (feature // BLOCK * _PARTS + part) * BLOCK_WORDS


@helper
def round_queries(queries: Address, group: int, width: int, scratch: TileScratch) -> None:
    rounded = scratch.rounded
    for d in range(0, group * width, BLOCK):
        rest = load(pointer(queries, FP32), d, BLOCK)
        for at in range(_rounded_at(d, 0), _rounded_at(d, _PARTS), BLOCK_WORDS):
            scale = max(largest(absolute(rest)), np.float32(1e-30)) / np.float32(127)
            steps = nearest(rest / scale)
            store_activations(pointer(rounded, int32), at, steps)
            rest = rest - steps * scale
            pointer(rounded, FP32)[at + SCALE_WORD] = scale + total(rest * 0)  # codes cannot hold a NaN, and this can


@inline
def _prefetch_lines(address: Address, lines: int) -> Address:
    for line in range(lines):
        prefetch(pointer(address, INT8), 64 * line)
    return address + 64 * lines


@inline
def _part_scores(codes: Any, d: int, rounded: Address, at: int) -> Any:
    products = block_dots(codes, GROUP * d // 4, pointer(rounded, int32), at, 8)
    return products * pointer(rounded, FP32)[at + SCALE_WORD]


@specialized
def _score_integers(group: int, width: int, keys: Address, stride: int, first: int, scratch: TileScratch) -> None:
    codes, scales, blocks = pointer(scratch.tile, int32), pointer(scratch.scales + 4 * GROUP, FP32), width // BLOCK
    # Prefetches in one burst would stall on each other, so every step has its share.
    ahead, lines = keys + 3 * TILE * stride, GROUP * stride // (64 * (group + 1) * width // BLOCK) + 1
    for d in range(0, width, BLOCK):
        transpose_codes(pointer(keys + d, INT8), stride, pointer(scratch.tile + GROUP * d, int32))
        ahead = _prefetch_lines(ahead, lines)
    for block in range(-(blocks % 2), blocks, 2):  # an odd scale pairs with the bytes before it, which nothing reads
        first_scales, second_scales = load_scales(pointer(keys + width + 2 * block, INT8), stride, GROUP)
        store(scales, GROUP * block, first_scales)
        store(scales, GROUP * (block + 1), second_scales)
    for g in range(group):
        sums = splat(0, GROUP)
        for d in range(0, width, BLOCK):
            products, ahead = splat(0, GROUP), _prefetch_lines(ahead, lines)
            for part in range(_PARTS):
                products = products + _part_scores(codes, d, scratch.rounded, _rounded_at(g * width + d, part))
            sums = fma(products, load(scales, d // BLOCK * GROUP, GROUP), sums)
        store(pointer(scratch.scores, FP32), g * TILE + first, sums)


@helper
def score_tile(
    queries: Address,
    group: int,
    head_dim: int,
    span: Span,
    keys: Address,
    upcoming: Address,
    count: int,
    scratch: TileScratch,
) -> None:
    """Write the scores of `count` keys, and -inf after them. `round_queries` has been called."""
    width, stride = padded(head_dim), span.stride
    if HAS_VNNI and span.storage == IN_INT8 and count == TILE:
        for first in range(0, TILE, GROUP):
            if width == COMMON_WIDTH and stride == COMMON_STRIDE:
                _score_integers(
                    group, np.intp(COMMON_WIDTH), keys + first * stride, np.intp(COMMON_STRIDE), first, scratch
                )
            else:
                _score_integers(group, width, keys + first * stride, stride, first, scratch)
        return
    widen(keys, upcoming, stride, count, head_dim, span.storage, scratch.tile)
    for g in range(group):
        query, scores = pointer(queries + 4 * g * width, FP32), pointer(scratch.scores + 4 * g * TILE, FP32)
        for t in range(0, count, LANES):
            store(scores, t, dots(query, pointer(scratch.tile, FP32), t * width, width))
        for t in range(count, TILE):
            scores[t] = -np.inf
