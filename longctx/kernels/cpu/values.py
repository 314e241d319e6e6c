"""The weighted sums of a tile of a cache's values, for one group of query heads.

8-bit values are multiplied as they are loaded, and their scales go into the weights. Any others are widened first.
"""

from typing import Any

from longctx.kernels.cpu.entries import TILE, padded, widen
from longctx.kernels.cpu.jit import helper, inline
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scores import VALUE_HEADS, TileScratch
from longctx.kernels.cpu.simd import BF16, FP32, IN_INT8, INT8, fma, load, pointer, prefetch, splat, store
from longctx.kernels.cpu.spans import Span
from longctx.kernels.quantized import BLOCK


@inline
def _add_block(sums: Any, pitch: int, weights: Any, heads: int, block: Any, step: int, count: int, ahead: int) -> None:
    """`heads` is a constant, so its branches are compiled away. `ahead` is how far to prefetch, or 0."""
    first = second = third = splat(0, BLOCK)
    for t in range(count):
        if ahead:
            prefetch(block, ahead + t * step)
        values = load(block, t * step, BLOCK)
        first = fma(values, weights[t], first)
        if heads > 1:
            second = fma(values, weights[TILE + t], second)
        if heads > 2:
            third = fma(values, weights[2 * TILE + t], third)
    store(sums, 0, load(sums, 0, BLOCK) + first)
    if heads > 1:
        store(sums, pitch, load(sums, pitch, BLOCK) + second)
    if heads > 2:
        store(sums, 2 * pitch, load(sums, 2 * pitch, BLOCK) + third)


@inline
def _add_heads(sums: Any, pitch: int, weights: Any, left: int, block: Any, step: int, count: int, ahead: int) -> None:
    if left == 1:
        _add_block(sums, pitch, weights, 1, block, step, count, ahead)
    elif left == 2:
        _add_block(sums, pitch, weights, 2, block, step, count, ahead)
    else:
        _add_block(sums, pitch, weights, VALUE_HEADS, block, step, count, ahead)


@helper
def add_values(
    sums: Address,
    group: int,
    head_dim: int,
    span: Span,
    values: Address,
    upcoming: Address,
    count: int,
    scratch: TileScratch,
) -> None:
    """Add to `sums` [group, width]. The weights are where `score_tile` put the scores."""
    width, stride, storage = padded(head_dim), span.stride, span.storage
    scaled, scales = pointer(scratch.scaled_weights, FP32), pointer(scratch.scales, BF16)
    if storage != IN_INT8:
        widen(values, upcoming, stride, count, head_dim, storage, scratch.tile)
    for d in range(0, width, BLOCK):
        if storage == IN_INT8:
            for t in range(count):
                scales[t] = pointer(values + t * stride + width, BF16)[d // BLOCK]
        for g in range(0, group, VALUE_HEADS):
            out, weights = pointer(sums + 4 * (g * width + d), FP32), pointer(scratch.scores + 4 * g * TILE, FP32)
            if storage == IN_INT8:
                for at in range(0, min(VALUE_HEADS, group - g) * TILE, TILE):
                    store(scaled, at, load(weights, at, TILE) * load(scales, 0, TILE))
                _add_heads(out, width, scaled, group - g, pointer(values + d, INT8), stride, count, upcoming - values)
            else:
                _add_heads(out, width, weights, group - g, pointer(scratch.tile + 4 * d, FP32), width, count, 0)
