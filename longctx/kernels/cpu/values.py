"""The weighted sums of a tile of a cache's values, for one group of query heads.

8-bit values are multiplied as they are loaded, and their scales go into the weights. Any others are widened first.
"""

from typing import Any

from longctx.kernels.cpu.entries import TILE, padded, widen
from longctx.kernels.cpu.jit import helper, inline
from longctx.kernels.cpu.simd import BF16, FP32, IN_INT8, INT8, LANES, fma, load, pointer, prefetch, splat, store
from longctx.kernels.quantized import BLOCK

_HEADS = 3  # whose sums of one block fit AVX2's registers


@inline
def _add_block(sums: Any, pitch: int, weights: Any, heads: int, block: Any, step: int, count: int, ahead: bool) -> None:
    """`heads` is a constant, so its branches are compiled away."""
    first = second = third = splat(0, BLOCK)
    for t in range(count):
        if ahead:
            prefetch(block, (t + TILE) * step)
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
def _add_heads(sums: Any, pitch: int, weights: Any, left: int, block: Any, step: int, count: int, ahead: bool) -> None:
    if left == 1:
        _add_block(sums, pitch, weights, 1, block, step, count, ahead)
    elif left == 2:
        _add_block(sums, pitch, weights, 2, block, step, count, ahead)
    else:
        _add_block(sums, pitch, weights, _HEADS, block, step, count, ahead)


@helper
def add_values(
    state: int, group: int, head_dim: int, values: int, stride: int, count: int, storage: int, scratch: int
) -> None:
    """Add to each head's sums in `state`. The weights are in the scratch, where `score_tile` put the scores."""
    width = padded(head_dim)
    pitch, weights = width + LANES, scratch + 4 * TILE * width
    scaled, scales = pointer(scratch, FP32), pointer(scratch + 4 * _HEADS * TILE, BF16)
    if storage != IN_INT8:
        widen(values, stride, count, head_dim, storage, scratch)
    for d in range(0, width, BLOCK):
        if storage == IN_INT8:
            for t in range(count):
                scales[t] = pointer(values + t * stride + width, BF16)[d // BLOCK]
        for g in range(0, group, _HEADS):
            sums, own = pointer(state + 4 * (g * pitch + d), FP32), pointer(weights + 4 * g * TILE, FP32)
            if storage == IN_INT8:
                for at in range(0, min(_HEADS, group - g) * TILE, TILE):
                    store(scaled, at, load(own, at, TILE) * load(scales, 0, TILE))
                _add_heads(sums, pitch, scaled, group - g, pointer(values + d, INT8), stride, count, True)
            else:
                _add_heads(sums, pitch, own, group - g, pointer(scratch + 4 * d, FP32), width, count, False)
