"""Norms, rotations and activations, each in one pass over its input."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from longctx.kernels.cpu.jit import helper, inline, kernel
from longctx.kernels.cpu.matmul import element, elements
from longctx.kernels.cpu.records import Address
from longctx.kernels.cpu.simd import FP32, LANES, exp, fma, interleave, load, pointer, splat, store, total, unzip

SILU, GELU, SIGMOID = map(np.intp, range(3))  # GELU in its tanh form
_TWO_VECTORS = 2 * LANES


class Norm(NamedTuple):
    is_present: int = 0
    weight: Address = 0  # 0 is a gain of 1
    storage: int = 0
    offset: float = 0.0
    eps: float = 0.0


@helper
def normalize(
    x: Address, rows: int, width: int, weight: Address, storage: int, offset: float, eps: float, out: Address
) -> None:
    """The gain is `offset` plus the weight, or 1 if its address is 0."""
    for r in range(rows):
        inputs, outputs = pointer(x + 4 * r * width, FP32), pointer(out + 4 * r * width, FP32)
        sums, body = splat(0, LANES), width - width % LANES
        for k in range(0, body, LANES):
            sums = fma(load(inputs, k, LANES), load(inputs, k, LANES), sums)
        squares = total(sums)
        for k in range(body, width):
            squares += inputs[k] * inputs[k]
        factor = np.float32(1 / math.sqrt(squares / width + eps))
        for k in range(0, body, LANES):
            normed = load(inputs, k, LANES) * factor
            store(outputs, k, normed * (elements(weight, storage, k, LANES) + offset) if weight else normed)
        for k in range(body, width):
            outputs[k] = inputs[k] * factor
            if weight:
                outputs[k] *= np.float32(offset) + element(weight, storage, k)


@inline
def apply_norm(norm: Norm, x: Address, rows: int, width: int, out: Address) -> None:
    if norm.is_present:
        normalize(x, rows, width, norm.weight, norm.storage, norm.offset, norm.eps, out)
    elif out != x:
        scale(x, rows * width, 1.0, out)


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


@inline
def _gate(gates: Any, ups: Any, outputs: Any, k: int, kind: int, size: int) -> None:
    values = load(gates, k, size)
    # (1 + tanh(z)) / 2 is the sigmoid of 2z.
    argument = fma(values * values, 0.044715, 1.0) * values * (2 * math.sqrt(2 / math.pi)) if kind == GELU else values
    scaled = load(ups, k, size) if kind == SIGMOID else load(ups, k, size) * values
    store(outputs, k, scaled / (exp(argument * -1.0) + 1.0))


@helper
def gated_activation(gate: Address, up: Address, size: int, kind: int, out: Address) -> None:
    """activation(gate) * up. `out` may be either of them."""
    gates, ups, outputs, body = pointer(gate, FP32), pointer(up, FP32), pointer(out, FP32), size - size % LANES
    for k in range(0, body, LANES):
        _gate(gates, ups, outputs, k, kind, LANES)
    for k in range(body, size):
        _gate(gates, ups, outputs, k, kind, 1)


@kernel(parallel=True)
def gated_activations(gate: Address, up: Address, size: int, kind: int, out: Address, threads: int) -> None:
    share = (size + threads * LANES - 1) // (threads * LANES) * LANES
    for thread in prange(threads):
        first = share * int(np.intp(thread))
        gated_activation(gate + 4 * first, up + 4 * first, max(min(share, size - first), 0), kind, out + 4 * first)


@helper
def add_scaled(x: Address, size: int, factor: float, out: Address) -> None:
    inputs, outputs = pointer(x, FP32), pointer(out, FP32)
    for k in range(size):
        outputs[k] += np.float32(factor) * inputs[k]


@helper
def scale(x: Address, size: int, factor: float, out: Address) -> None:
    inputs, outputs = pointer(x, FP32), pointer(out, FP32)
    for k in range(size):
        outputs[k] = np.float32(factor) * inputs[k]


@inline
def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))
