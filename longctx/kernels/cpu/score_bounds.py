"""Upper bounds on the scores of 8-bit keys, so that a search for the best keys computes few scores exactly.

The query is rounded to 8 bits, and a bound adds the most that this rounding can have taken away. The keys are
transposed only within 16 bytes, and stay in registers for all the heads of their group.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import int32, types
from numba.extending import intrinsic

from longctx.kernels.cpu.dot_products import add_any_dots
from longctx.kernels.cpu.instructions import F32, I32, filled, read, shuffle
from longctx.kernels.cpu.integer_simd import load_scales
from longctx.kernels.cpu.jit import helper, inline, specialized
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scratch import carve
from longctx.kernels.cpu.simd import (
    FP32,
    INT8,
    Typed,
    Vector,
    absolute,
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
from longctx.kernels.quantized import BLOCK

KEYS_AT_ONCE = 16
_PAIR = 2 * BLOCK  # the codes that one load takes from a key
# A rounded pair of blocks, in 32-bit words: the codes as `_pair_dots` reads them, the plain codes, and for each
# block its scale and what a bound adds.
_CODES_WORD, _SCALE_WORD, _MARGIN_WORD, _PAIR_WORDS = 64, 80, 82, 96
_BYTES_AHEAD = 32768


@intrinsic
def _load_pairs(typing: Any, codes: Any, stride: Any) -> Typed:
    """A pair of blocks of each key, unsigned. In vector 4 * n + i, lane j has word 4 * j + i of keys 4 * n and on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def in_lanes(a: Any, b: Any, places: tuple[int, ...]) -> Any:
            return shuffle(builder, a, b, (lane + place for lane in range(0, 16, 4) for place in places))

        (codes, stride), vectors = args, list[Any]()
        for first in range(0, KEYS_AT_ONCE, 4):
            keys = [read(builder, codes, builder.mul(stride, stride.type(first + n)), I32, 16) for n in range(4)]
            keys = [builder.xor(key, filled(key, 0x80808080)) for key in keys]
            for words in (0, 16, 1, 17), (2, 18, 3, 19):
                halves = in_lanes(keys[0], keys[1], words), in_lanes(keys[2], keys[3], words)
                vectors += [in_lanes(*halves, places) for places in ((0, 1, 16, 17), (2, 3, 18, 19))]
        stored = [builder.bitcast(vector, ir.VectorType(F32, 16)) for vector in vectors]
        return context.make_tuple(builder, signature.return_type, stored)

    return types.UniTuple(Vector(16), KEYS_AT_ONCE)(codes, types.intp), emit


@intrinsic
def _pair_dots(typing: Any, pairs: Any, query: Any) -> Typed:
    """Each key's integer dot product with a query, for the first block and for the second."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def lanes(a: Any, b: Any) -> list[Any]:
            """The even lanes of both, and the odd ones."""
            return [shuffle(builder, a, b, (8 * (n // 4) + odd + n % 4 for n in range(16))) for odd in (0, 4)]

        query = [read(builder, args[1], I32(16 * word), I32, 16) for word in range(4)]
        sums = [filled(query[0], 0)] * 4
        for index in range(KEYS_AT_ONCE):
            codes = builder.bitcast(builder.extract_value(args[0], index), query[0].type)
            sums[index // 4] = add_any_dots(builder, sums[index // 4], codes, query[index % 4])
        blocks = lanes(builder.add(*lanes(*sums[:2])), builder.add(*lanes(*sums[2:])))
        dots = [builder.sitofp(block, ir.VectorType(F32, KEYS_AT_ONCE)) for block in blocks]
        return context.make_tuple(builder, signature.return_type, dots)

    return types.UniTuple(Vector(KEYS_AT_ONCE), 2)(pairs, query), emit


class BoundsScratch(NamedTuple):
    bounds: Address  # [group, KEYS_AT_ONCE]
    rounded: Address  # [pairs of blocks, group, _PAIR_WORDS]


@inline
def carve_bounds_scratch(start: Address, group: int, width: int) -> tuple[BoundsScratch, Address]:
    bounds, start = carve(start, group * KEYS_AT_ONCE)
    rounded, start = carve(start, (width + BLOCK) // _PAIR * group * _PAIR_WORDS)
    return BoundsScratch(bounds, rounded), start


@inline
def _rounded_pair(group: int, head: int, d: int, scratch: BoundsScratch) -> Address:
    return scratch.rounded + 4 * (d // _PAIR * group + head) * _PAIR_WORDS


@helper
def round_for_bounds(queries: Address, group: int, width: int, scratch: BoundsScratch) -> None:
    for g in range(group):
        for d in range(0, width, BLOCK):
            pair, block = _rounded_pair(group, g, d, scratch), d // BLOCK % 2
            query = load(pointer(queries, FP32), g * width + d, BLOCK)
            # Codes cannot hold a NaN, and the scale can.
            scale = max(largest(absolute(query)), np.float32(1e-30)) / np.float32(127) + total(query * 0)
            steps = nearest(query / scale)
            store(pointer(pair + 4 * _CODES_WORD, INT8), block * BLOCK, steps)
            for word in range(8 * block, 8 * block + 8):
                for key in range(4):
                    pointer(pair, int32)[word % 4 * 16 + word // 4 * 4 + key] = pointer(pair, int32)[_CODES_WORD + word]
            # No code is beyond 128, which is also the keys' offset. The 1 covers fp32's own rounding.
            margin = np.float32(128) * (total(absolute(query / scale - steps)) - total(steps)) + np.float32(1)
            pointer(pair, FP32)[_SCALE_WORD + block], pointer(pair, FP32)[_MARGIN_WORD + block] = scale, scale * margin


@specialized
def bound_scores(group: int, width: int, keys: Address, stride: int, scratch: BoundsScratch) -> None:
    """Write the bounds of KEYS_AT_ONCE keys into the scratch. It may read a part of the next key, too."""
    bounds = pointer(scratch.bounds, FP32)
    for d in range(0, width, _PAIR):
        pairs = _load_pairs(pointer(keys + d, INT8), stride)
        first, second = load_scales(pointer(keys + width + 2 * d // BLOCK, INT8), stride, KEYS_AT_ONCE)
        for line in range(KEYS_AT_ONCE + 1):
            prefetch(pointer(keys, INT8), _BYTES_AHEAD + (KEYS_AT_ONCE + 1) * d + 64 * line)
        for g in range(group):
            pair = _rounded_pair(group, g, d, scratch)
            dots, words = _pair_dots(pairs, pointer(pair, int32)), pointer(pair, FP32)
            sums = load(bounds, g * KEYS_AT_ONCE, KEYS_AT_ONCE) if d else splat(0, KEYS_AT_ONCE)
            sums = fma(fma(dots[0], words[_SCALE_WORD], words[_MARGIN_WORD]), first, sums)
            if d + BLOCK < width:
                sums = fma(fma(dots[1], words[_SCALE_WORD + 1], words[_MARGIN_WORD + 1]), second, sums)
            store(bounds, g * KEYS_AT_ONCE, sums)
