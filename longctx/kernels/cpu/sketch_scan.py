"""Finding the keys whose sketches pass a limit. A page of sketches is multiplied as a matrix of 2-bit weights is."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import int32, int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from longctx.kernels.cpu.dot_products import WORDS, add_dots
from longctx.kernels.cpu.instructions import F32, I32, broadcast, filled, joined, read
from longctx.kernels.cpu.jit import helper, inline, specialized
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scratch import carve
from longctx.kernels.cpu.simd import (
    BF16,
    FP32,
    IN_INT8,
    INT8,
    Typed,
    Vector,
    above,
    absolute,
    hadamard,
    largest,
    load,
    nearest,
    pointer,
    prefetch,
    store,
    total,
)
from longctx.kernels.pages import PAGE
from longctx.kernels.quantized import BLOCK
from longctx.kernels.sketches import FEATURES_IN_A_WORD, MIDDLE_CODE, NOISE

ROWS = 4  # that share each load of the codes. A row is one head's query of one token
_KEYS = 64 if WORDS == 16 else 16  # whose sums for ROWS rows fill half of the registers


class RoundedRows(NamedTuple):
    """Queries, rotated as the sketches are, in 8 bits. There is room for a multiple of ROWS."""

    codes: Address  # [rows, width] of int8
    steps: Address  # [rows]: what a code of 1 stands for
    offsets: Address  # [rows]: what the middle of the sketches' codes adds to a product
    squares: Address  # [rows]: the squared length
    margins: Address  # [rows]: by how much the limit falls, for each unit of a page's squared mean scale
    spare: Address  # [width]


@inline
def carve_rounded_rows(start: Address, rows: int, width: int) -> tuple[RoundedRows, Address]:
    codes, start = carve(start, rows * width // 4)
    steps, start = carve(start, rows)
    offsets, start = carve(start, rows)
    squares, start = carve(start, rows)
    margins, start = carve(start, rows)
    spare, start = carve(start, width)
    return RoundedRows(codes, steps, offsets, squares, margins, spare), start


@helper
def round_rows(queries: Address, count: int, width: int, storage: int, out: RoundedRows) -> None:
    rotated = pointer(out.spare, FP32)
    for row in range(count):
        extreme, squares, code_sum = np.float32(1e-30), np.float32(0), np.float32(0)
        for d in range(0, width, BLOCK):
            query = load(pointer(queries, FP32), row * width + d, BLOCK)
            if storage < IN_INT8:  # for a quantized cache it is rotated already
                query = hadamard(query)
            store(rotated, d, query)
            extreme, squares = max(extreme, largest(absolute(query))), squares + total(query * query)
        step = extreme / np.float32(127)
        for d in range(0, width, BLOCK):
            codes = nearest(load(rotated, d, BLOCK) / step)
            store(pointer(out.codes, INT8), row * width + d, codes)
            code_sum += total(codes)
        pointer(out.steps, FP32)[row], pointer(out.squares, FP32)[row] = step, squares
        pointer(out.offsets, FP32)[row] = np.float32(MIDDLE_CODE) * code_sum
        pointer(out.margins, FP32)[row] = np.float32(NOISE / 2) * squares / step


@intrinsic
def _products(typing: Any, codes: Any, queries: Any, words: Any) -> Typed:
    """The integer products of ROWS queries with _KEYS sketches of so many `words`. Both pointers are to words."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (codes, queries, words), zeros = args, ir.VectorType(I32, WORDS)([0] * WORDS)
        sums = [[cgutils.alloca_once_value(builder, zeros) for _ in range(0, _KEYS, WORDS)] for _ in range(ROWS)]

        def at(index: Any, stride: int, offset: int) -> Any:
            return builder.add(builder.mul(index, index.type(stride)), index.type(offset))

        def features(row: int, word: Any, step: int) -> Any:
            four = read(builder, queries, at(builder.add(at(words, row, 0), word), 4, step), I32, 1)
            return broadcast(builder, builder.extract_element(four, I32(0)), WORDS)

        def pairs(word: Any, step: int) -> Iterator[tuple[Any, Any]]:
            packed = (read(builder, codes, at(word, PAGE, first), I32, WORDS) for first in range(0, _KEYS, WORDS))
            parts = [builder.and_(builder.lshr(own, filled(own, 2 * step)), filled(own, 0x03030303)) for own in packed]
            for row in range(ROWS):
                yield from zip(parts, repeat(features(row, word, step)))

        with cgutils.for_range(builder, words) as loop:
            slots, steps = [part for own in sums for part in own], (pairs(loop.index, step) for step in range(4))
            for slot, own in zip(slots, add_dots(builder, list(map(builder.load, slots)), steps, 2), strict=True):
                builder.store(own, slot)
        integers = (joined(builder, [builder.load(part) for part in own]) for own in sums)
        floats = [builder.sitofp(each, ir.VectorType(F32, _KEYS)) for each in integers]
        return context.make_tuple(builder, signature.return_type, floats)

    return types.UniTuple(Vector(_KEYS), ROWS)(codes, queries, types.intp), emit


@inline
def _passing(products: Any, scales: Any, rounded: RoundedRows, row: int, limits: Any, spread: float) -> int:
    limit = limits[row * PAGE] - pointer(rounded.margins, FP32)[row] * (spread * spread)
    return above((products - pointer(rounded.offsets, FP32)[row]) * scales, limit)


@specialized
def scan_page(
    sketches: Address,
    upcoming: Address,
    width: int,
    rounded: RoundedRows,
    rows: int,
    limits: Address,
    masks: Address,
    pitch: int,
) -> float:
    """Set masks[row * pitch] to a bit for each key that passes limits[row * PAGE], and return the mean scale."""
    scales, bounds, out = pointer(sketches + PAGE * width // 4, BF16), pointer(limits, FP32), pointer(masks, int64)
    spread = total(load(scales, 0, PAGE)) / np.float32(PAGE)
    for line in range(0, PAGE * (width // 4 + 2), 64):
        prefetch(pointer(upcoming, INT8), line)
    for row in range(0, rows, ROWS):
        queries, a, b, c, d = pointer(rounded.codes + row * width, int32), 0, 0, 0, 0
        for key in range(0, PAGE, _KEYS):
            products = _products(pointer(sketches + 4 * key, int32), queries, width // FEATURES_IN_A_WORD)
            own = load(scales, key, _KEYS)
            a |= _passing(products[0], own, rounded, row, bounds, spread) << key
            b |= _passing(products[1], own, rounded, row + 1, bounds, spread) << key
            c |= _passing(products[2], own, rounded, row + 2, bounds, spread) << key
            d |= _passing(products[3], own, rounded, row + 3, bounds, spread) << key
        out[row * pitch], out[(row + 1) * pitch], out[(row + 2) * pitch], out[(row + 3) * pitch] = a, b, c, d
    return spread
