"""Reading and writing the entries of a KV cache, in any storage."""

from typing import Any

import numpy as np
from numba import prange

from longctx.kernels.cpu.integer_simd import load_nibbles, store_nibbles
from longctx.kernels.cpu.jit import helper, inline, keep_alive, kernel, specialized
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scratch import THREAD_GAP, allocate, carve
from longctx.kernels.cpu.simd import (
    BF16,
    FP16,
    FP32,
    IN_BF16,
    IN_FP32,
    IN_INT4,
    IN_INT8,
    INT8,
    absolute,
    clamp,
    hadamard,
    largest,
    load,
    load_one,
    pointer,
    prefetch,
    store,
)
from longctx.kernels.pages import PAGE
from longctx.kernels.quantized import BLOCK

TILE = PAGE  # entries that are widened at a time


@inline
def padded(head_dim: int) -> int:
    return (head_dim + BLOCK - 1) // BLOCK * BLOCK


@inline
def _widen_floats(entry: Any, head_dim: int, tile: Any, at: int) -> None:
    body = head_dim - head_dim % BLOCK
    for d in range(0, body, BLOCK):
        store(tile, at + d, load(entry, d, BLOCK))
    for d in range(body, head_dim):
        tile[at + d] = load_one(entry, d)


@specialized
def widen_entry(entry: Address, head_dim: int, storage: int, tile: Any, at: int) -> None:
    """Put an entry into the fp32 row at tile[at]. A quantized one stays rotated."""
    width = padded(head_dim)
    if storage == IN_INT8:
        for d in range(0, width, BLOCK):
            store(tile, at + d, load(pointer(entry, INT8), d, BLOCK) * load_one(pointer(entry + width, BF16), d >> 5))
    elif storage == IN_INT4:
        for block in range(width // BLOCK):
            steps = load_nibbles(pointer(entry, INT8), block * BLOCK // 2) - 7.5
            store(tile, at + block * BLOCK, steps * load_one(pointer(entry + width // 2, BF16), block))
    elif storage == IN_FP32:
        _widen_floats(pointer(entry, FP32), head_dim, tile, at)
    elif storage == IN_BF16:
        _widen_floats(pointer(entry, BF16), head_dim, tile, at)
    else:
        _widen_floats(pointer(entry, FP16), head_dim, tile, at)


@helper
def widen(
    source: Address, upcoming: Address, stride: int, count: int, head_dim: int, storage: int, out: Address
) -> None:
    """Put `count` entries, `stride` bytes apart, into a tile of fp32 rows.

    As many entries are prefetched from `upcoming`, since the next page may lie anywhere.
    """
    width, tile = padded(head_dim), pointer(out, FP32)
    if storage == IN_INT8:
        for t in range(count):
            prefetch(pointer(upcoming, INT8), t * stride)
            widen_entry(source + t * stride, head_dim, np.intp(IN_INT8), tile, t * width)
        return
    for t in range(count):
        for line in range(0, min(stride, 4 * head_dim), 64):
            prefetch(pointer(upcoming, INT8), t * stride + line)
        widen_entry(source + t * stride, head_dim, storage, tile, t * width)


@helper
def to_row(x: Address, head_dim: int, scale: float, storage: int, out: Address) -> None:
    """Copy one head, scaled and padded to whole blocks. For a quantized cache it is also rotated."""
    inputs, row = pointer(x, FP32), pointer(out, FP32)
    body = head_dim - head_dim % BLOCK
    for d in range(0, body, BLOCK):
        store(row, d, load(inputs, d, BLOCK) * np.float32(scale))
    for d in range(body, padded(head_dim)):
        row[d] = inputs[d] * np.float32(scale) if d < head_dim else 0
    if storage >= IN_INT8:
        for d in range(0, head_dim, BLOCK):
            store(row, d, hadamard(load(row, d, BLOCK)))


@helper
def write_entry(x: Address, head_dim: int, storage: int, entry: Address, spare: Address) -> None:
    """Store one head's key or value, as `pack_entries` does. `spare` has room for it in whole blocks of fp32."""
    to_row(x, head_dim, 1.0, storage, spare)
    row, width = pointer(spare, FP32), padded(head_dim)
    if storage < IN_INT8:
        for d in range(head_dim):
            if storage == IN_FP32:
                store(pointer(entry, FP32), d, row[d])
            elif storage == IN_BF16:
                store(pointer(entry, BF16), d, row[d])
            else:
                store(pointer(entry, FP16), d, row[d])
        return
    limit, code_bytes = (np.float32(127), width) if storage == IN_INT8 else (np.float32(7.5), width // 2)
    codes, scales = pointer(entry, INT8), pointer(entry + code_bytes, BF16)
    for block in range(width // BLOCK):
        values = load(row, block * BLOCK, BLOCK)
        store(scales, block, largest(absolute(values)) / limit)
        scale = load_one(scales, block)
        steps = clamp(values * (np.float32(1) / scale if scale else np.float32(0)), -limit, limit)
        if storage == IN_INT8:
            store(codes, block * BLOCK, steps)
        else:
            store_nibbles(codes, block * BLOCK // 2, steps + limit)


@kernel(parallel=True)
def write_entries(x: Address, count: int, head_dim: int, storage: int, out: Address, stride: int, threads: int) -> None:
    spacing = 4 * padded(head_dim) + THREAD_GAP
    buffer, start = allocate(threads * spacing)
    for thread in prange(threads):
        index = np.intp(thread)
        spare = carve(start + index * spacing, padded(head_dim))[0]
        for n in range(count * index // threads, count * (index + 1) // threads):
            write_entry(x + 4 * n * head_dim, head_dim, storage, out + n * stride, spare)
    keep_alive(buffer)


@helper
def from_row(row: Address, head_dim: int, scale: float, storage: int, out: Address) -> None:
    """The inverse of `to_row`. It overwrites the row."""
    values = pointer(row, FP32)
    if storage >= IN_INT8:
        for d in range(0, head_dim, BLOCK):
            store(values, d, hadamard(load(values, d, BLOCK)))
    for d in range(head_dim):
        pointer(out, FP32)[d] = values[d] * np.float32(scale)
