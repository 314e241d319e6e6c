"""Gated retention, a token at a time."""

import math
from typing import Any

import numpy as np
from numba import prange

from longctx.kernels.cpu.jit import helper, inline, kernel
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.simd import FP32, LANES, fma, load, pointer, splat, store

_FOUR_VECTORS = 4 * LANES


@inline
def _advance(
    q: Any, k: Any, v: Any, gate: float, state: Any, out: Any, key_width: int, width: int, d: int, size: int
) -> None:
    values, sums = load(v, d, size), splat(0, size)
    for i in range(key_width):
        row = fma(load(state, i * width + d, size), gate, values * k[i])
        store(state, i * width + d, row)
        sums = fma(row, q[i], sums)
    store(out, d, sums)


@helper
def retain_token(
    q: Address, k: Address, v: Address, gate: float, state: Address, out: Address, key_width: int, width: int
) -> None:
    queries, keys, values = pointer(q, FP32), pointer(k, FP32), pointer(v, FP32)
    held, outputs = pointer(state, FP32), pointer(out, FP32)
    wide, body = width - width % _FOUR_VECTORS, width - width % LANES
    for d in range(0, wide, _FOUR_VECTORS):
        _advance(queries, keys, values, gate, held, outputs, key_width, width, d, _FOUR_VECTORS)
    for d in range(wide, body, LANES):
        _advance(queries, keys, values, gate, held, outputs, key_width, width, d, LANES)
    for d in range(body, width):
        _advance(queries, keys, values, gate, held, outputs, key_width, width, d, 1)


@inline
def _subtract(k: Any, factor: float, state: Any, v: Any, key_width: int, width: int, d: int, size: int) -> None:
    sums = splat(0, size)
    for i in range(key_width):
        sums = fma(load(state, i * width + d, size), k[i], sums)
    store(v, d, fma(sums, -factor, load(v, d, size)))


@helper
def subtract_recalled(k: Address, factor: float, state: Address, v: Address, key_width: int, width: int) -> None:
    """v -= factor * (k @ state), which turns retention into the delta rule."""
    keys, held, values = pointer(k, FP32), pointer(state, FP32), pointer(v, FP32)
    wide, body = width - width % _FOUR_VECTORS, width - width % LANES
    for d in range(0, wide, _FOUR_VECTORS):
        _subtract(keys, factor, held, values, key_width, width, d, _FOUR_VECTORS)
    for d in range(wide, body, LANES):
        _subtract(keys, factor, held, values, key_width, width, d, LANES)
    for d in range(body, width):
        _subtract(keys, factor, held, values, key_width, width, d, 1)


@kernel(parallel=True)
def retention(
    q: Address,
    k: Address,
    v: Address,
    log_gate: Address,
    state: Address,
    shape: tuple[int, ...],
    width: int,
    out: Address,
) -> None:
    """The recurrence, in place on `state`. A head's state stays in the first-level cache, so this beats chunks."""
    batch, length, heads, key_width = shape
    for task in prange(batch * heads):
        head_state = state + 4 * np.intp(task) * key_width * width
        for t in range(length):
            at = (np.intp(task) // heads * length + t) * heads + np.intp(task) % heads
            gate, keys_at, values_at = (
                np.float32(math.exp(pointer(log_gate, FP32)[at])),
                4 * at * key_width,
                4 * at * width,
            )
            retain_token(q + keys_at, k + keys_at, v + values_at, gate, head_state, out + values_at, key_width, width)
