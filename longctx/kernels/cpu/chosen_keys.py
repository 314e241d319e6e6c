"""Attending with one row to the keys that it has chosen, wherever they lie in their pages.

A mispredicted branch costs as much as a key does. So nothing here branches on a mask, and no loop waits for its loads.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64

from longctx.kernels.cpu.attention import Task, weigh_tile
from longctx.kernels.cpu.entries import TILE, padded, widen_entry
from longctx.kernels.cpu.jit import helper, inline, specialized
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scores import COMMON_STRIDE, COMMON_WIDTH
from longctx.kernels.cpu.scratch import carve
from longctx.kernels.cpu.simd import (
    BF16,
    FP32,
    IN_INT8,
    INT8,
    LANES,
    fma,
    folded_products,
    load,
    load_one,
    lowest_bit,
    pointer,
    prefetch,
    splat,
    store,
    totals,
)
from longctx.kernels.cpu.spans import entries_at
from longctx.kernels.pages import PAGE
from longctx.kernels.quantized import BLOCK


class ChosenScratch(NamedTuple):
    starts: Address  # [pages, 2]: the addresses of the first key and value of each of the task's pages
    pages: Address  # [pages]: those in which keys are left to list
    listed: Address  # [pages + TILE]: page * PAGE + slot
    entries: Address  # [TILE, 2]: the addresses of keys and values
    products: Address  # [TILE, LANES] of fp32, the others being of int64: each key's score, still to be added up


@inline
def carve_chosen_scratch(start: Address, pages: int) -> tuple[ChosenScratch, Address]:
    starts, start = carve(start, 4 * pages)
    left, start = carve(start, 2 * pages)
    listed, start = carve(start, 2 * (pages + TILE))
    entries, start = carve(start, 4 * TILE)
    products, start = carve(start, TILE * LANES)
    return ChosenScratch(starts, left, listed, entries, products), start


@inline
def _block(entry: Address, d: int, width: int, storage: int, widened: Any) -> tuple[Any, Any]:
    """Return an entry's block of features and its scale. 8-bit ones are read in place, and the others `widened`."""
    if storage == IN_INT8:
        return load(pointer(entry, INT8), d, BLOCK), load_one(pointer(entry + width, BF16), d >> 5)
    return load(widened, d, BLOCK), np.float32(1)


@specialized
def _read(
    task: Task, row: int, scratch: ChosenScratch, first: int, count: int, head_dim: int, storage: int, stride: int
) -> None:
    """Attend to `count` of the listed keys."""
    width, listed, starts = padded(head_dim), pointer(scratch.listed + 8 * first, int64), pointer(scratch.starts, int64)
    entries, tile = pointer(scratch.entries, int64), pointer(task.scratch.tile, FP32)
    query, scores = pointer(task.queries + 4 * row * width, FP32), pointer(task.scratch.scores + 4 * row * TILE, FP32)
    products = pointer(scratch.products, FP32)
    for t in range(count):
        page, offset = listed[t] // PAGE, listed[t] % PAGE * stride
        entries[2 * t], entries[2 * t + 1] = key, value = starts[2 * page] + offset, starts[2 * page + 1] + offset
        for line in range(0, stride, 64):
            prefetch(pointer(key, INT8), line)
            prefetch(pointer(value, INT8), line)
    for t in range(count):
        if storage != IN_INT8:
            widen_entry(entries[2 * t], head_dim, storage, tile, 0)
        sums = splat(0, LANES)
        for d in range(0, width, BLOCK):
            features, scale = _block(entries[2 * t], d, width, storage, tile)
            sums = fma(folded_products(features, load(query, d, BLOCK)), scale, sums)
        store(products, t * LANES, sums)
    for t in range(0, count, LANES):
        store(scores, t, totals(products, t * LANES))
    for t in range(count, TILE):
        scores[t] = -np.inf
    weigh_tile(task, row)
    for t in range(count if storage != IN_INT8 else 0):
        widen_entry(entries[2 * t + 1], head_dim, storage, tile, t * width)
    out = pointer(task.softmax.sums + 4 * row * width, FP32)
    for d in range(0, width, 2 * BLOCK):
        later = min(d + BLOCK, width - BLOCK)  # an odd last block is summed twice, and stored alike
        a, b = load(out, d, BLOCK), load(out, later, BLOCK)
        for t in range(count):
            widened = pointer(task.scratch.tile + 4 * t * width, FP32)
            features, scale = _block(entries[2 * t + 1], d, width, storage, widened)
            a = fma(features, scale * scores[t], a)
            features, scale = _block(entries[2 * t + 1], later, width, storage, widened)
            b = fma(features, scale * scores[t], b)
        store(out, d, a)
        store(out, later, b)


@helper
def _read_listed(task: Task, row: int, scratch: ChosenScratch, first: int, count: int) -> None:
    if task.head_dim == COMMON_WIDTH and task.span.storage == IN_INT8 and task.span.stride == COMMON_STRIDE:
        _read(task, row, scratch, first, count, np.intp(COMMON_WIDTH), np.intp(IN_INT8), np.intp(COMMON_STRIDE))
    else:
        _read(task, row, scratch, first, count, task.head_dim, task.span.storage, task.span.stride)


@helper
def read_chosen(task: Task, masks: Address, scratch: ChosenScratch) -> None:
    """Attend to the keys that int64 masks [rows, pages] mark. It overwrites the masks."""
    starts, pages, listed = (
        pointer(scratch.starts, int64),
        pointer(scratch.pages, int64),
        pointer(scratch.listed, int64),
    )
    for page in range(task.stop - task.start):
        starts[2 * page], starts[2 * page + 1] = entries_at(task.span, (1 + task.start + page) * PAGE)
    for row in range(task.group):
        own, left, count = pointer(masks + 8 * row * (task.stop - task.start), int64), 0, 0
        for page in range(task.stop - task.start):
            bits = own[page]
            pages[left], own[left] = page * PAGE, bits
            left += bits != 0
        while left:  # each round takes one key from every page that still has any
            kept = 0
            for n in range(left):
                start, bits = pages[n], own[n]
                listed[count + n], bits = start + lowest_bit(bits), bits & (bits - 1)
                pages[kept], own[kept] = start, bits
                kept += bits != 0
            count, left = count + left, kept
            while count >= TILE or (count and not left):
                taken = min(count, TILE)
                count -= taken
                _read_listed(task, row, scratch, count, taken)
