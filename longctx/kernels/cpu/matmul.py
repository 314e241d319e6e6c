"""Activations in fp32 times weights in any storage. The loops take addresses and sizes, which their callers check."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import int32, int64, prange, uint8

from longctx.kernels.cpu.dot_products import ADDS_PAIRS
from longctx.kernels.cpu.integer_simd import (
    BLOCK_WORDS,
    SCALE_WORD,
    TILE_OUTPUTS,
    block_dots,
    store_activations,
    tile_dots,
)
from longctx.kernels.cpu.jit import address_of, call_at, helper, inline, keep_alive, kernel
from longctx.kernels.cpu.records import Address, reader_of
from longctx.kernels.cpu.scratch import carve
from longctx.kernels.cpu.simd import (
    BF16,
    FP16,
    FP32,
    IN_BF16,
    IN_FP16,
    IN_FP32,
    IN_INT8,
    LANES,
    absolute,
    fma,
    hadamard,
    largest,
    load,
    load_one,
    pointer,
    prefetch,
    prefetch_once,
    splat,
    store,
    total,
    unzip,
)
from longctx.kernels.quantized import BLOCK, GROUP

ALL_ROWS = np.intp(0)  # in place of a list of picks. A plain 0 would have each callee compiled a second time
_PREFETCH_DISTANCE = 384
_PREFETCH_WORDS = 1024
_ROWS_IN_CACHE = 128


class Projection(NamedTuple):
    weight: Address
    scales: Address  # 0 unless the weight is quantized
    loop: Address  # what `products_for` gives
    bias: Address  # 0 for none
    bias_storage: int
    size: int  # of the output


class _Task(NamedTuple):
    """The outputs [start, stop) of one projection."""

    projection: Projection
    start: int
    stop: int
    x: Address  # [rows, width]
    codes: Address  # x in 8-bit blocks, [rows, `_code_words(width)`], if a weight is quantized
    rows: int
    width: int
    out: Address
    out_stride: int  # in numbers


projection_at = reader_of(Projection)


@inline
def _code_words(width: int) -> int:
    """Return the 32-bit words of a row of rounded activations, which has room for a block of floats after them."""
    return (width + BLOCK - 1) // BLOCK * BLOCK_WORDS + BLOCK


@inline
def picked(picks: Address, index: int) -> int:
    """`picks` is the address of a list of indices, or 0 for all indices in order."""
    return pointer(picks, int64)[index] if picks else index


@inline
def _ahead(picks: Address, n: int, last: int, stride: int) -> int:
    """Where to prefetch from while reading row n. The hardware's own prefetcher stops at the end of each page."""
    return picked(picks, min(n + 1, last)) * stride if picks else n * stride + _PREFETCH_DISTANCE


@helper
def row_products(
    x: Any,
    rows: int,
    width: int,
    weight: Any,
    stride: int,
    picks: Address,
    start: int,
    stop: int,
    out: Any,
    out_stride: int,
) -> None:
    """out[r, n - start] = x[r] . weight[picks[n]], for n in [start, stop).

    A tile is four rows of weights by two of x, which fits the 16 registers of AVX2. Past an edge it repeats a row.
    The four rows come from the four quarters of the range: a core reads distant streams a fifth faster than one.
    """
    body, quarter, last = width - width % LANES, (stop - start + 3) // 4, stop - 1
    for n in range(start, start + quarter):
        n1, n2, n3 = min(n + quarter, last), min(n + 2 * quarter, last), min(n + 3 * quarter, last)
        w0, w1 = picked(picks, n) * stride, picked(picks, n1) * stride
        w2, w3 = picked(picks, n2) * stride, picked(picks, n3) * stride
        p0, p1 = _ahead(picks, n, last, stride), _ahead(picks, n1, last, stride)
        p2, p3 = _ahead(picks, n2, last, stride), _ahead(picks, n3, last, stride)
        for r in range(0, rows, 2):
            r1 = min(r + 1, rows - 1)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(0, LANES)
            for k in range(0, body, LANES):
                for row in (p0, p1, p2, p3):
                    prefetch(weight, row + k)
                xa, xb = load(x, r * width + k, LANES), load(x, r1 * width + k, LANES)
                v0, v1, v2, v3 = (
                    load(weight, w0 + k, LANES),
                    load(weight, w1 + k, LANES),
                    load(weight, w2 + k, LANES),
                    load(weight, w3 + k, LANES),
                )
                a0, a1, a2, a3 = fma(v0, xa, a0), fma(v1, xa, a1), fma(v2, xa, a2), fma(v3, xa, a3)
                b0, b1, b2, b3 = fma(v0, xb, b0), fma(v1, xb, b1), fma(v2, xb, b2), fma(v3, xb, b3)
            o = r * out_stride - start
            out[o + n], out[o + n1], out[o + n2], out[o + n3] = total(a0), total(a1), total(a2), total(a3)
            if r1 > r:
                o += out_stride
                out[o + n], out[o + n1], out[o + n2], out[o + n3] = total(b0), total(b1), total(b2), total(b3)
    for k in range(body, width):
        for n in range(start, stop):
            for r in range(rows):
                out[r * out_stride + n - start] += x[r * width + k] * load_one(weight, picked(picks, n) * stride + k)


@inline
def element(address: Address, storage: int, index: int) -> float:
    if storage == IN_FP32:
        return load_one(pointer(address, FP32), index)
    return load_one(pointer(address, BF16), index) if storage == IN_BF16 else load_one(pointer(address, FP16), index)


@inline
def elements(address: Address, storage: int, index: int, size: int) -> Any:
    if storage == IN_BF16:
        return load(pointer(address, BF16), index, size)
    if storage == IN_FP16:
        return load(pointer(address, FP16), index, size)
    return load(pointer(address, FP32), index, size)


@helper
def _quantize_row(x: Address, width: int, out: Address) -> None:
    inputs, words, floats = pointer(x, FP32), pointer(out, int32), pointer(out, FP32)
    for block in range((width + BLOCK - 1) // BLOCK):
        at = block * BLOCK_WORDS
        if (block + 1) * BLOCK <= width:
            values = hadamard(load(inputs, block * BLOCK, BLOCK))
        else:  # the row has room for one block of floats past its end
            for k in range(BLOCK):
                floats[at + k] = inputs[block * BLOCK + k] if block * BLOCK + k < width else 0
            values = hadamard(load(floats, at, BLOCK))
        extreme = largest(absolute(values))
        if ADDS_PAIRS:  # a step that is a quarter larger spares a quarter of the products' instructions
            even, odd = unzip(values)
            extreme = max(extreme, largest(absolute(even + odd)))
        scale = extreme / np.float32(127)
        store_activations(words, at, values * (np.float32(1) / scale if scale > 1e-30 else np.float32(0)))
        floats[at + SCALE_WORD] = scale


@helper
def _copy(source: Any, out: Any, at: int, count: int) -> None:
    for n in range(count):
        out[at + n] = source[n]


@inline
def _put(out: Any, at: int, values: Any, count: int, size: int, spare: Any) -> None:
    if count >= size:
        store(out, at, values)
    else:
        store(spare, 0, values)
        _copy(spare, out, at, count)


@inline
def _group_products(
    x: Address,
    x_stride: int,
    first: int,
    last: int,
    blocks: int,
    weight: Any,
    scales: Any,
    bits: int,
    out: Any,
    out_stride: int,
    count: int,
    spare: Any,
) -> None:
    """One group of outputs for rows [first, last) of x. Four rows at a time share each load of the weights."""
    words, floats, r = pointer(x, int32), pointer(x, FP32), first
    while r + 1 < last:
        r1, r2, r3 = r + 1, min(r + 2, last - 1), min(r + 3, last - 1)
        for n in range(0, min(count, GROUP), TILE_OUTPUTS):
            a = b = c = d = splat(0, TILE_OUTPUTS)
            for block in range(blocks):
                at, x_at = block * bits * GROUP + n, block * BLOCK_WORDS
                if r == first and n == 0:
                    for line in range(0, bits * GROUP, 16):
                        prefetch(weight, at + line + _PREFETCH_WORDS)
                x0, x1, x2, x3 = r * x_stride + x_at, r1 * x_stride + x_at, r2 * x_stride + x_at, r3 * x_stride + x_at
                dots, scale = (
                    tile_dots(weight, at, words, (x0, x1, x2, x3), bits),
                    load(scales, block * GROUP + n, TILE_OUTPUTS),
                )
                a = fma(dots[0], scale * floats[x0 + SCALE_WORD], a)
                b = fma(dots[1], scale * floats[x1 + SCALE_WORD], b)
                c = fma(dots[2], scale * floats[x2 + SCALE_WORD], c)
                d = fma(dots[3], scale * floats[x3 + SCALE_WORD], d)
            _put(out, r * out_stride + n, a, count - n, TILE_OUTPUTS, spare)
            _put(out, r1 * out_stride + n, b, count - n, TILE_OUTPUTS, spare)
            _put(out, r2 * out_stride + n, c, count - n, TILE_OUTPUTS, spare)
            _put(out, r3 * out_stride + n, d, count - n, TILE_OUTPUTS, spare)
        r += 4
    for row in range(r, last):
        sums = splat(0, GROUP)
        for block in range(blocks):
            at, x0 = block * bits * GROUP, row * x_stride + block * BLOCK_WORDS
            for line in range(0, bits * GROUP, 16):
                prefetch_once(weight, at + line + _PREFETCH_WORDS)
            prefetch_once(scales, (block + 8) * GROUP)
            scale = load(scales, block * GROUP, GROUP) * floats[x0 + SCALE_WORD]
            sums = fma(block_dots(weight, at, words, x0, bits), scale, sums)
        _put(out, row * out_stride, sums, count, GROUP, spare)


@cache
def products_for(storage: int) -> Address:
    """Return the loop for weights in this storage. Only the storages that are used get compiled."""
    dtype, bits = (FP32, BF16, FP16, None, None)[storage], 8 if storage == IN_INT8 else 4

    def floats(task: _Task) -> None:
        x, weight, width = pointer(task.x, FP32), pointer(task.projection.weight, dtype), task.width
        out = pointer(task.out + 4 * task.start, FP32)
        row_products(x, task.rows, width, weight, width, ALL_ROWS, task.start, task.stop, out, task.out_stride)

    def integers(task: _Task) -> None:
        blocks, stride = (task.width + BLOCK - 1) // BLOCK, _code_words(task.width)
        # Only the last part has a short group, so it alone uses the spare block at the end of the first row.
        spare = pointer(task.codes + 4 * (stride - BLOCK), FP32)
        for first in range(0, task.rows, _ROWS_IN_CACHE):
            last = min(first + _ROWS_IN_CACHE, task.rows)
            for n in range(task.start, task.stop, GROUP):
                weight = pointer(task.projection.weight + 4 * n * blocks * bits, int32)
                scales, out = pointer(task.projection.scales + 2 * n * blocks, BF16), pointer(task.out + 4 * n, FP32)
                _group_products(
                    task.codes,
                    stride,
                    first,
                    last,
                    blocks,
                    weight,
                    scales,
                    bits,
                    out,
                    task.out_stride,
                    task.stop - n,
                    spare,
                )

    return address_of(floats if dtype else integers, storage)


@helper
def _project_share(
    x: Address,
    codes: Address,
    rows: int,
    width: int,
    projections: Address,
    count: int,
    out: Address,
    out_stride: int,
    part: int,
    parts: int,
) -> None:
    """Compute one thread's share of the outputs of each projection."""
    for index in range(count):
        projection = projection_at(projections, index)
        groups = (projection.size + GROUP - 1) // GROUP
        start, stop = groups * part // parts * GROUP, min(groups * (part + 1) // parts * GROUP, projection.size)
        call_at(projection.loop, _Task(projection, start, stop, x, codes, rows, width, out, out_stride))
        if projection.bias:
            for r in range(rows):
                for n in range(start, stop):
                    pointer(out, FP32)[r * out_stride + n] += element(projection.bias, projection.bias_storage, n)
        out += 4 * projection.size


@helper
def _any_quantized(projections: Address, count: int) -> bool:
    scales = 0
    for index in range(count):
        scales |= projection_at(projections, index).scales
    return scales != 0


@kernel(parallel=True)
def project(
    x: Address, rows: int, width: int, projections: Address, count: int, out: Address, out_stride: int, threads: int
) -> None:
    """Apply `count` projections to x [rows, width], and put their outputs side by side in each row of `out`."""
    quantized, stride = _any_quantized(projections, count), _code_words(width)
    buffer = np.empty(rows * stride if quantized else 0, np.int32)
    codes = carve(np.intp(buffer.ctypes.data), len(buffer))[0]
    if quantized and rows > _ROWS_IN_CACHE:
        for row in prange(rows):
            _quantize_row(x + 4 * np.intp(row) * width, width, codes + 4 * np.intp(row) * stride)
    elif quantized:
        for r in range(rows):
            _quantize_row(x + 4 * r * width, width, codes + 4 * r * stride)
    for thread in prange(threads):
        _project_share(x, codes, rows, width, projections, count, out, out_stride, np.intp(thread), threads)
    keep_alive(buffer)


@kernel()
def gather_rows(codes: Address, scales: Address, blocks: int, index: Address, count: int, out: Address) -> None:
    """Dequantize some rows of an 8-bit matrix, to out [count, blocks * BLOCK]."""
    outputs = pointer(out, FP32)
    for n in range(count):
        group, row = divmod(pointer(index, int64)[n], GROUP)
        for block in range(blocks):
            place, at = group * blocks + block, (n * blocks + block) * BLOCK
            stored = pointer(codes + place * BLOCK * GROUP + 4 * row, uint8)
            for k in range(BLOCK):
                outputs[at + k] = np.intp(stored[k // 4 * 4 * GROUP + k % 4]) - 128
            store(
                outputs, at, hadamard(load(outputs, at, BLOCK) * load_one(pointer(scales, BF16), place * GROUP + row))
            )
