"""Sparse attention for a block of queries: the near slots as in a dense prefill, and the others as in decoding."""

from functools import cache
from typing import NamedTuple

from longctx.kernels.cpu import attention
from longctx.kernels.cpu.attention import Softmax, estimate_words
from longctx.kernels.cpu.entries import from_row, padded
from longctx.kernels.cpu.jit import address_of, call_at, helper, inline, keep_alive
from longctx.kernels.cpu.prefill_attention import FIRST, QUERIES, Task, attend_slots, begin_block, head_offset
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.scores import TileScratch, carve_tile_scratch
from longctx.kernels.cpu.scratch import MEASURE, allocate, carve
from longctx.kernels.cpu.simd import FP32, pointer
from longctx.kernels.cpu.spans import pages_with_sketches, sketches_at

_ROWS = 32  # that share one pass over the sketches. Row token * group + head is that head's query of that token


class _Rows(NamedTuple):
    queries: Address  # [_ROWS, width]
    softmax: Softmax
    scratch: TileScratch
    estimates: Address
    thresholds: Address


@inline
def _carve(start: Address, pages: int, width: int) -> tuple[_Rows, Address]:
    queries, start = carve(start, _ROWS * width)
    softmax, start = attention.carve_softmax(start, _ROWS, width)
    scratch, start = carve_tile_scratch(start, _ROWS, width)
    estimates, start = carve(start, _ROWS * estimate_words(pages))
    thresholds, start = carve(start, _ROWS)
    return _Rows(queries, softmax, scratch, estimates, thresholds), start


@helper
def _lanes_to_rows(task: Task, first: int, count: int, out: _Rows) -> None:
    lanes, width = task.scratch, padded(task.head_dim)
    for row in range(count):
        lane, head = divmod(first + row, task.group)
        for d in range(width):
            at = (head * width + d) * QUERIES + lane
            pointer(out.queries, FP32)[row * width + d] = pointer(lanes.queries, FP32)[at]
            pointer(out.softmax.sums, FP32)[row * width + d] = pointer(lanes.sums, FP32)[at]
        pointer(out.softmax.maxima, FP32)[row] = pointer(lanes.maxima, FP32)[head * QUERIES + lane]
        pointer(out.softmax.denominators, FP32)[row] = pointer(lanes.denominators, FP32)[head * QUERIES + lane]


def _attend_block(task: Task) -> None:
    span, width, pages = task.span, padded(task.head_dim), pages_with_sketches(task.span)
    tokens, position = min(QUERIES, span.tokens - task.first), span.length - span.tokens + task.first
    begin_block(task, FIRST, tokens)
    attend_slots(task, FIRST, FIRST, span.sinks, position, span.length)
    attend_slots(task, FIRST, span.length - span.window, position + tokens, position, span.length)
    buffer, start = allocate(_carve(MEASURE, pages, width)[1] - MEASURE)
    rows, sketches = _carve(start, pages, width)[0], sketches_at(span.sketches, span.head)
    for first in range(0, tokens * task.group, _ROWS):
        count = min(_ROWS, tokens * task.group - first)
        _lanes_to_rows(task, first, count, rows)
        distant = attention.Task(
            span,
            0,
            pages,
            rows.queries,
            count,
            task.head_dim,
            rows.softmax,
            rows.scratch,
            rows.estimates,
            rows.thresholds,
        )
        call_at(sketches.estimate_loop, distant)
        call_at(sketches.attend_loop, distant)
        for row in range(count):
            token, head = divmod(first + row, task.group)
            out, factor = (
                task.out + head_offset(task, task.first + token, head),
                1 / pointer(rows.softmax.denominators, FP32)[row],
            )
            from_row(rows.softmax.sums + 4 * row * width, task.head_dim, factor, span.storage, out)
    keep_alive(buffer)


@cache
def block_loop() -> Address:
    return address_of(_attend_block)
