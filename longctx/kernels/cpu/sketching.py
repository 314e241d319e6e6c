"""Sketching whole pages, as `kernels/sketches.py` defines it."""

import math
from typing import NamedTuple

import numpy as np
from numba import prange

from longctx.kernels.cpu.entries import from_row, padded, widen, write_entry
from longctx.kernels.cpu.jit import helper, inline, keep_alive, kernel
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scratch import MEASURE, THREAD_GAP, allocate, carve
from longctx.kernels.cpu.simd import (
    BF16,
    FP32,
    IN_INT8,
    INT8,
    clamp,
    fma,
    hadamard,
    load,
    nearest,
    pointer,
    splat,
    store,
    total,
)
from longctx.kernels.cpu.spans import Span, entries_at, span_at
from longctx.kernels.pages import PAGE
from longctx.kernels.quantized import BLOCK
from longctx.kernels.sketches import FEATURES_IN_A_WORD, MIDDLE_CODE


class _Scratch(NamedTuple):
    entries: Address  # [PAGE, width]
    codes: Address  # [PAGE, width] in fp32
    mean: Address  # [width], as the other two are
    unrotated: Address
    spare: Address


@inline
def _carve_thread(start: Address, width: int) -> tuple[_Scratch, Address]:
    entries, start = carve(start, PAGE * width)
    codes, start = carve(start, PAGE * width)
    mean, start = carve(start, width)
    unrotated, start = carve(start, width)
    spare, start = carve(start, width)
    return _Scratch(entries, codes, mean, unrotated, spare), start + THREAD_GAP


@helper
def _write_mean(
    span: Span, entries: Address, upcoming: Address, head_dim: int, out: Address, scratch: _Scratch
) -> None:
    """The scratch is left with the page's entries, and with their mean as it was stored."""
    width = padded(head_dim)
    widen(entries, upcoming, span.stride, np.intp(PAGE), head_dim, span.storage, scratch.entries)
    for d in range(0, width, BLOCK):
        sums = splat(0, BLOCK)
        for slot in range(PAGE):
            sums = sums + load(pointer(scratch.entries, FP32), slot * width + d, BLOCK)
        store(pointer(scratch.mean, FP32), d, sums)
    from_row(scratch.mean, head_dim, 1 / PAGE, span.storage, scratch.unrotated)
    write_entry(scratch.unrotated, head_dim, span.storage, out, scratch.spare)
    widen(out, out, span.stride, np.intp(1), head_dim, span.storage, scratch.mean)


@helper
def _write_sketches(storage: int, width: int, out: Address, scratch: _Scratch) -> None:
    keys, rows = pointer(scratch.entries, FP32), pointer(scratch.codes, FP32)
    scales = pointer(out + PAGE * width // 4, BF16)
    for slot in range(PAGE):
        squares = overlaps = splat(0, BLOCK)
        for d in range(0, width, BLOCK):
            difference = load(keys, slot * width + d, BLOCK) - load(pointer(scratch.mean, FP32), d, BLOCK)
            if storage < IN_INT8:  # quantized entries are rotated already
                difference = hadamard(difference)
            store(rows, slot * width + d, difference)
            squares = fma(difference, difference, squares)
        to_steps = np.float32(1) / math.sqrt(max(total(squares) / np.float32(width), np.float32(1e-30)))
        for at in range(slot * width, (slot + 1) * width, BLOCK):
            codes = nearest(clamp(fma(load(rows, at, BLOCK), to_steps, MIDDLE_CODE), 0, 3))
            overlaps = fma(load(rows, at, BLOCK), codes - MIDDLE_CODE, overlaps)
            store(rows, at, codes)
        store(scales, slot, total(squares) / max(total(overlaps), np.float32(1e-30)))
    for slot in range(PAGE):
        for word in range(width // FEATURES_IN_A_WORD):
            packed = splat(0, 4)
            for step in range(3, -1, -1):
                packed = fma(packed, 4, load(rows, slot * width + word * FEATURES_IN_A_WORD + 4 * step, 4))
            store(pointer(out, INT8), 4 * (word * PAGE + slot), packed)


@helper
def _thread_bytes(head_dim: int) -> int:
    return _carve_thread(MEASURE, padded(head_dim))[1] - MEASURE


@helper
def _sketch_share(
    spans: Address,
    heads: int,
    first: int,
    count: int,
    head_dim: int,
    means: Address,
    sketches: Address,
    page_bytes: int,
    memory: Address,
    thread: int,
    threads: int,
) -> None:
    scratch, tasks = _carve_thread(memory, padded(head_dim))[0], heads * count
    for task in range(tasks * thread // threads, tasks * (thread + 1) // threads):
        span, page = span_at(spans, task // count), task % count
        keys, values = entries_at(span, first + page * PAGE)
        next_keys, next_values = entries_at(span, first + min(page + 1, count - 1) * PAGE)
        _write_mean(span, values, next_values, head_dim, means + (tasks + task) * span.stride, scratch)
        _write_mean(span, keys, next_keys, head_dim, means + task * span.stride, scratch)
        _write_sketches(span.storage, padded(head_dim), sketches + task * page_bytes, scratch)


@kernel(parallel=True)
def sketch(
    spans: Address,
    heads: int,
    first: int,
    count: int,
    head_dim: int,
    means: Address,
    sketches: Address,
    page_bytes: int,
    threads: int,
) -> None:
    """Fill the tensors of a `Sketches` for `count` pages of each head's span, from the slot `first` on."""
    spacing = _thread_bytes(head_dim)
    buffer, start = allocate(threads * spacing)
    for thread in prange(threads):
        index = np.intp(thread)
        own = start + index * spacing
        _sketch_share(spans, heads, first, count, head_dim, means, sketches, page_bytes, own, index, threads)
    keep_alive(buffer)
