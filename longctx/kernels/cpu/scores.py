"""The scores of one group of query heads against a tile of a cache's keys.

With VNNI, a whole tile of 8-bit keys is multiplied as 8-bit weights are. A block of the query is then a sum of 8-bit
blocks, each the rounding of what the others left. Any other tile is widened to fp32.
"""

from typing import Any

import numpy as np
from numba import int32

from longctx.kernels.cpu.entries import SCRATCH_GAP, TILE, padded, widen
from longctx.kernels.cpu.integer_simd import (
    BLOCK_WORDS,
    HAS_VNNI,
    SCALE_WORD,
    block_dots,
    load_scales,
    store_activations,
    transpose_codes,
)
from longctx.kernels.cpu.jit import helper, inline, specialized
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
from longctx.kernels.quantized import BLOCK, GROUP, entry_bytes

_PARTS = 3  # they hold a query as exactly as fp32 does
# The head_dim of most small models. As constants, its offsets need no registers, which saves a sixth of the time.
COMMON_WIDTH, COMMON_STRIDE = 64, entry_bytes(64, 8)


@inline
def scratch_size(group: int, width: int) -> int:
    """In fp32 numbers. It holds a tile [TILE, width], the scores [group, TILE] and the rounded queries."""
    return TILE * width + group * (TILE + 2 * width) + SCRATCH_GAP


@helper
def round_queries(queries: int, group: int, width: int, scratch: int) -> None:
    rounded = scratch + 4 * TILE * (width + group)
    for d in range(0, group * width, BLOCK):
        rest = load(pointer(queries, FP32), d, BLOCK)
        for at in range(2 * d, 2 * d + _PARTS * BLOCK_WORDS, BLOCK_WORDS):
            scale = max(largest(absolute(rest)), np.float32(1e-30)) / np.float32(127)
            steps = nearest(rest / scale)
            store_activations(pointer(rounded, int32), at, steps)
            rest = rest - steps * scale
            pointer(rounded, FP32)[at + SCALE_WORD] = scale + total(rest * 0)  # codes cannot hold a NaN, and this can


@inline
def _prefetch_lines(address: int, lines: int) -> int:
    for line in range(lines):
        prefetch(pointer(address, INT8), 64 * line)
    return address + 64 * lines


@inline
def _part_scores(codes: Any, d: int, rounded: int, at: int) -> Any:
    products = block_dots(codes, GROUP * d // 4, pointer(rounded, int32), at, 8)
    return products * pointer(rounded, FP32)[at + SCALE_WORD]


@specialized
def _score_integers(group: int, width: int, keys: int, stride: int, first: int, scratch: int) -> None:
    codes, scales, blocks = pointer(scratch, int32), pointer(scratch + GROUP * (width + 4), FP32), width // BLOCK
    # Prefetches in one burst would stall on each other, so every step has its share.
    ahead, lines = keys + 3 * TILE * stride, GROUP * stride // (64 * (group + 1) * width // BLOCK) + 1
    for d in range(0, width, BLOCK):
        transpose_codes(pointer(keys + d, INT8), stride, pointer(scratch + GROUP * d, int32))
        ahead = _prefetch_lines(ahead, lines)
    for block in range(-(blocks % 2), blocks, 2):  # an odd scale pairs with the bytes before it, which nothing reads
        first_scales, second_scales = load_scales(pointer(keys + width + 2 * block, INT8), stride, GROUP)
        store(scales, GROUP * block, first_scales)
        store(scales, GROUP * (block + 1), second_scales)
    rounded = scratch + 4 * TILE * (width + group)
    for g in range(group):
        sums = splat(0, GROUP)
        for d in range(0, width, BLOCK):
            products, ahead = splat(0, GROUP), _prefetch_lines(ahead, lines)
            for part in range(_PARTS):
                products = products + _part_scores(codes, d, rounded, 2 * (g * width + d) + part * BLOCK_WORDS)
            sums = fma(products, load(scales, d // BLOCK * GROUP, GROUP), sums)
        store(pointer(scratch, FP32), TILE * (width + g) + first, sums)


@helper
def score_tile(
    queries: int, group: int, head_dim: int, keys: int, stride: int, count: int, storage: int, scratch: int
) -> None:
    """Write the scores into the scratch, with -inf past `count`. `round_queries` has been called."""
    width = padded(head_dim)
    if HAS_VNNI and storage == IN_INT8 and count == TILE:
        for first in range(0, TILE, GROUP):
            own = keys + first * stride
            if width == COMMON_WIDTH and stride == COMMON_STRIDE:
                _score_integers(group, np.intp(COMMON_WIDTH), own, np.intp(COMMON_STRIDE), first, scratch)
            else:
                _score_integers(group, width, own, stride, first, scratch)
        return
    widen(keys, stride, count, head_dim, storage, scratch)
    for g in range(group):
        query, scores = pointer(queries + 4 * g * width, FP32), pointer(scratch + 4 * TILE * (width + g), FP32)
        for t in range(0, TILE, LANES):
            store(scores, t, dots(query, pointer(scratch, FP32), t * width, width))
        for t in range(count, TILE):
            scores[t] = -np.inf
