"""Attending to the pages that have sketches, with some rows that have read their other slots. Prefill and decoding both
call these two loops, so they choose alike. A tile is the means of TILE pages.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import int64

from longctx.kernels.cpu.attention import Task, add_tile
from longctx.kernels.cpu.chosen_keys import ChosenScratch, carve_chosen_scratch, read_chosen
from longctx.kernels.cpu.entries import TILE, padded
from longctx.kernels.cpu.jit import address_of, helper, inline, keep_alive
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scores import COMMON_WIDTH, round_queries, score_tile
from longctx.kernels.cpu.scratch import MEASURE, allocate, carve
from longctx.kernels.cpu.simd import (
    FP32,
    clamp,
    count_bits,
    exp,
    largest,
    load,
    pointer,
    splat,
    store,
    total,
)
from longctx.kernels.cpu.sketch_scan import ROWS, RoundedRows, carve_rounded_rows, round_rows, scan_page
from longctx.kernels.cpu.spans import pages_with_sketches, sketches_at
from longctx.kernels.pages import PAGE
from longctx.kernels.sketches import MOST_OF_THE_GAP

_PAGES_AHEAD = 4
_LOG_UNREAD = np.array([*map(math.log, range(PAGE, 0, -1)), -math.inf], np.float32)  # by the keys that are read


class _Scratch(NamedTuple):
    rounded: RoundedRows
    limits: Address  # [rows, TILE]: what a key's product with the rounded row must pass
    spreads: Address  # [TILE]: the mean scale of each page's sketches
    masks: Address  # [rows, pages] of int64, with a bit for each key that is read
    chosen: ChosenScratch


@inline
def _carve(start: Address, group: int, pages: int, width: int) -> tuple[_Scratch, Address]:
    rows = (group + ROWS - 1) // ROWS * ROWS
    rounded, start = carve_rounded_rows(start, rows, width)
    limits, start = carve(start, rows * TILE)
    spreads, start = carve(start, TILE)
    masks, start = carve(start, 2 * rows * pages)
    chosen, start = carve_chosen_scratch(start, pages)
    return _Scratch(rounded, limits, spreads, masks, chosen), start


def _estimate(task: Task) -> None:
    """Score all mean keys, and set each row's threshold."""
    span, group, count = task.span, task.group, pages_with_sketches(task.span)
    sketches, estimates = sketches_at(span.sketches, span.head), pointer(task.estimates, FP32)
    round_queries(task.queries, group, padded(task.head_dim), task.scratch)
    for first in range(0, count, TILE):
        keys, taken = sketches.keys + first * span.stride, min(TILE, count - first)
        score_tile(task.queries, group, task.head_dim, span, keys, keys + TILE * span.stride, taken, task.scratch)
        for g in range(group):
            store(estimates, first * group + g * TILE, load(pointer(task.scratch.scores, FP32), g * TILE, TILE))
    for g in range(group):
        maximum = pointer(task.softmax.maxima, FP32)[g]
        maxima, sums = splat(maximum, TILE), splat(0, TILE)
        for first in range(0, count, TILE):
            maxima = clamp(maxima, load(estimates, first * group + g * TILE, TILE), np.inf)
        top = largest(maxima)
        for first in range(0, count, TILE):
            sums = sums + exp(load(estimates, first * group + g * TILE, TILE) - top)
        known = PAGE * total(sums) + pointer(task.softmax.denominators, FP32)[g] * math.exp(maximum - top)
        pointer(task.thresholds, FP32)[g] = np.float32(top + math.log(known * sketches.threshold))


@helper
def _scan_tile(task: Task, scratch: _Scratch, first: int, count: int) -> None:
    """Mark the keys that are read in `count` pages."""
    width, rounded, pitch = padded(task.head_dim), scratch.rounded, task.stop - task.start
    table = pointer(sketches_at(task.span.sketches, task.span.head).pages, int64)
    for g in range(task.group):
        estimates = load(pointer(task.estimates, FP32), first * task.group + g * TILE, TILE)
        gaps = splat(pointer(task.thresholds, FP32)[g], TILE) - estimates
        store(pointer(scratch.limits, FP32), g * TILE, gaps / pointer(rounded.steps, FP32)[g])
    for n in range(count):
        page, upcoming = table[first + n], table[min(first + n + _PAGES_AHEAD, task.stop - 1)]
        limits, masks = scratch.limits + 4 * n, scratch.masks + 8 * (first + n - task.start)
        if width == COMMON_WIDTH:
            spread = scan_page(page, upcoming, np.intp(COMMON_WIDTH), rounded, task.group, limits, masks, pitch)
        else:
            spread = scan_page(page, upcoming, width, rounded, task.group, limits, masks, pitch)
        pointer(scratch.spreads, FP32)[n] = spread


@helper
def _add_unread(task: Task, scratch: _Scratch, first: int, count: int) -> None:
    """Take the unread keys of each of `count` pages into the softmax as one."""
    scores, masks = pointer(task.scratch.scores, FP32), pointer(scratch.masks + 8 * (first - task.start), int64)
    for g in range(task.group):
        for n in range(count):
            scores[g * TILE + n] = _LOG_UNREAD[count_bits(masks[g * (task.stop - task.start) + n])]
    spreads = load(pointer(scratch.spreads, FP32), 0, TILE)
    for g in range(task.group):
        estimates = load(pointer(task.estimates, FP32), first * task.group + g * TILE, TILE)
        gaps = splat(pointer(task.thresholds, FP32)[g], TILE) - estimates
        half_variances = spreads * spreads * (pointer(scratch.rounded.squares, FP32)[g] / 2)
        gains = clamp(gaps * MOST_OF_THE_GAP, 0, half_variances)
        store(scores, g * TILE, load(scores, g * TILE, TILE) + estimates + gains)
        for n in range(count, TILE):
            scores[g * TILE + n] = -np.inf
    values = sketches_at(task.span.sketches, task.span.head).values + first * task.span.stride
    add_tile(task, values, values + TILE * task.span.stride, count)


def _attend(task: Task) -> None:
    """Attend to the pages [start, stop), of which the first begins a tile."""
    width, pages = padded(task.head_dim), task.stop - task.start
    buffer, start = allocate(_carve(MEASURE, task.group, pages, width)[1] - MEASURE)
    scratch = _carve(start, task.group, pages, width)[0]
    round_rows(task.queries, task.group, width, task.span.storage, scratch.rounded)
    for first in range(task.start, task.stop, TILE):
        _scan_tile(task, scratch, first, min(TILE, task.stop - first))
        _add_unread(task, scratch, first, min(TILE, task.stop - first))
    read_chosen(task, scratch.masks, scratch.chosen)
    keep_alive(buffer)


@cache
def loops() -> tuple[Address, Address]:
    return address_of(_estimate), address_of(_attend)
