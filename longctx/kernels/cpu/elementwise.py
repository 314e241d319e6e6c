"""Norms, rotations, activations and the retention recurrence, each in one pass over its input."""

import math
from typing import Any

import numpy as np
from numba import prange

from longctx.kernels.cpu.jit import helper, inline, kernel
from longctx.kernels.cpu.matmul import element
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.simd import FP32, LANES, exp, fma, interleave, load, pointer, splat, store, unzip

_TWO_VECTORS, _FOUR_VECTORS = 2 * LANES, 4 * LANES


@helper
def normalize(
    x: Address, rows: int, width: int, weight: Address, storage: int, offset: float, eps: float, out: Address
) -> None:
    """The gain is `offset` plus the weight, or 1 if its address is 0."""
    for r in range(rows):
        inputs, outputs = pointer(x + 4 * r * width, FP32), pointer(out + 4 * r * width, FP32)
        squares = np.float32(0)
        for k in range(width):
            squares += inputs[k] * inputs[k]
        scale = np.float32(1 / math.sqrt(squares / width + eps))
        for k in range(width):
            outputs[k] = inputs[k] * scale
        if weight:
            for k in range(width):
                outputs[k] *= np.float32(offset) + element(weight, storage, k)


@kernel(parallel=True)
def rms_norm(
    x: Address, rows: int, width: int, weight: Address, storage: int, eps: float, out: Address, threads: int
) -> None:
    for thread in prange(threads):
        first, last = rows * np.intp(thread) // threads, rows * (np.intp(thread) + 1) // threads
        normalize(x + 4 * first * width, last - first, width, weight, storage, 0.0, eps, out + 4 * first * width)


@helper
def rotate_heads(
    x: Address, heads: int, head_dim: int, freqs_cis: Address, pairs: int, interleaved: bool, out: Address
) -> None:
    """Rotate the first 2 * `pairs` features of each head of one token. `out` may be `x`."""
    angles, body = pointer(freqs_cis, FP32), pairs - pairs % LANES
    step, gap = (2, 1) if interleaved else (1, pairs)
    for head in range(heads):
        inputs, outputs = pointer(x + 4 * head * head_dim, FP32), pointer(out + 4 * head * head_dim, FP32)
        for pair in range(0, body, LANES):
            cosines, sines = unzip(load(angles, 2 * pair, _TWO_VECTORS))
            if interleaved:
                a, b = unzip(load(inputs, 2 * pair, _TWO_VECTORS))
                store(outputs, 2 * pair, interleave(a * cosines - b * sines, a * sines + b * cosines))
            else:
                a, b = load(inputs, pair, LANES), load(inputs, pair + pairs, LANES)
                store(outputs, pair, a * cosines - b * sines)
                store(outputs, pair + pairs, a * sines + b * cosines)
        for pair in range(body, pairs):
            first, second, cos, sin = (
                inputs[pair * step],
                inputs[pair * step + gap],
                angles[2 * pair],
                angles[2 * pair + 1],
            )
            outputs[pair * step], outputs[pair * step + gap] = first * cos - second * sin, first * sin + second * cos


@kernel(parallel=True)
def rotate(
    x: Address,
    tokens: int,
    heads: int,
    head_dim: int,
    freqs_cis: Address,
    freqs_rows: int,
    interleaved: bool,
    out: Address,
) -> None:
    for token in prange(tokens):
        at, angles = 4 * np.intp(token) * heads * head_dim, freqs_cis + 4 * (np.intp(token) % freqs_rows) * head_dim
        rotate_heads(x + at, heads, head_dim, angles, head_dim // 2, interleaved, out + at)


@helper
def gated_activation(gate: Address, up: Address, size: int, gelu: bool, out: Address) -> None:
    """silu(gate) * up or, with `gelu`, GELU's tanh form. All three have room for whole vectors."""
    gates, ups, outputs = pointer(gate, FP32), pointer(up, FP32), pointer(out, FP32)
    for k in range(0, size, LANES):
        values = load(gates, k, LANES)
        # (1 + tanh(z)) / 2 is the sigmoid of 2z.
        argument = fma(values * values, 0.044715, 1.0) * values * (2 * math.sqrt(2 / math.pi)) if gelu else values
        store(outputs, k, values / (exp(argument * -1.0) + 1.0) * load(ups, k, LANES))


@kernel(parallel=True)
def swiglu(gate: Address, up: Address, vectors: int, out: Address, threads: int) -> None:
    for thread in prange(threads):
        first, last = vectors * np.intp(thread) // threads, vectors * (np.intp(thread) + 1) // threads
        at = 4 * first * LANES
        gated_activation(gate + at, up + at, (last - first) * LANES, np.bool_(False), out + at)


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
def _retain_token(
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
            _retain_token(q + keys_at, k + keys_at, v + values_at, gate, head_state, out + values_at, key_width, width)
