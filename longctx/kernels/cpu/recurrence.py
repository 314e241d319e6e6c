"""Mamba-2 and Gated DeltaNet between their projections: the convolution, the recurrence and the gated norm."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from longctx.kernels.blocks import UNIT_LENGTH_EPS
from longctx.kernels.cpu.elementwise import SILU, Norm, add_scaled, gated_activation, normalize, scale, sigmoid
from longctx.kernels.cpu.jit import helper, inline, keep_alive, kernel
from longctx.kernels.cpu.matmul import element
from longctx.kernels.cpu.records import Address, reader_of
from longctx.kernels.cpu.retention import retain_token, subtract_recalled
from longctx.kernels.cpu.scratch import MEASURE, allocate, carve
from longctx.kernels.cpu.simd import FP32, IN_FP32, LANES, exp, fma, load, pointer, store

_TOKENS_IN_CACHE = 32


class Weight(NamedTuple):
    address: Address = 0
    storage: int = 0


class Recurrence(NamedTuple):
    """`FusedRecurrence`. The last fields say where a token's inputs and its convolved channels have each part."""

    is_delta_rule: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int
    convolution: Weight
    convolution_bias: Weight
    a_log: Weight
    dt_bias: Weight
    skip: Weight
    norm: Norm
    least_step: float
    most_step: float
    inputs: int
    channels: int
    channels_at: int
    gate_at: int
    q_at: int
    k_at: int
    v_at: int


class Sequence(NamedTuple):
    past: Address  # [taps - 1, channels]
    state: Address  # [heads, key_dim, value_dim]
    tokens: int


recurrence_at, sequence_at = reader_of(Recurrence), reader_of(Sequence)


@inline
def _carve(start: Address, taps: int, channels: int, tokens: int) -> tuple[Address, Address, Address]:
    weights, start = carve(start, (taps + 1) * channels)  # each tap's, and then the bias
    convolved, start = carve(start, tokens * channels)
    return weights, convolved, start


@inline
def _value(weight: Weight, index: int) -> float:
    return element(weight.address, weight.storage, index)


@inline
def _channels_of(channels: int, part: int, parts: int) -> tuple[int, int]:
    vectors = channels // LANES
    return vectors * part // parts * LANES, channels if part == parts - 1 else vectors * (part + 1) // parts * LANES


@helper
def _lay_out_taps(table: Address, weights: Address, part: int, parts: int) -> None:
    spec, out = recurrence_at(table, 0), pointer(weights, FP32)
    first, last = _channels_of(spec.channels, part, parts)
    for c in range(first, last):
        for tap in range(spec.taps):
            out[tap * spec.channels + c] = _value(spec.convolution, c * spec.taps + tap)
        out[spec.taps * spec.channels + c] = _value(spec.convolution_bias, c) if spec.convolution_bias.address else 0


@inline
def _convolve_channels(spec: Recurrence, weights: Any, x: Any, past: Any, out: Any, c: int, size: int) -> None:
    newest, channels = load(x, c, size), spec.channels
    sums = fma(
        newest, load(weights, (spec.taps - 1) * channels + c, size), load(weights, spec.taps * channels + c, size)
    )
    for tap in range(spec.taps - 2, -1, -1):
        older = load(past, tap * channels + c, size)
        sums = fma(older, load(weights, tap * channels + c, size), sums)
        store(past, tap * channels + c, newest)
        newest = older
    store(out, c, sums / (exp(sums * -1.0) + 1.0))


@helper
def _convolve(
    table: Address, weights: Address, x: Address, tokens: int, past: Address, out: Address, part: int, parts: int
) -> None:
    spec, taps, earlier = recurrence_at(table, 0), pointer(weights, FP32), pointer(past, FP32)
    first, last = _channels_of(spec.channels, part, parts)
    body = last - (last - first) % LANES
    for t in range(tokens):
        inputs = pointer(x + 4 * (t * spec.inputs + spec.channels_at), FP32)
        outputs = pointer(out + 4 * t * spec.channels, FP32)
        for c in range(first, body, LANES):
            _convolve_channels(spec, taps, inputs, earlier, outputs, c, LANES)
        for c in range(body, last):
            _convolve_channels(spec, taps, inputs, earlier, outputs, c, 1)


@helper
def _inverse_length(x: Address, size: int) -> float:
    values, squares = pointer(x, FP32), np.float32(0)
    for k in range(size):
        squares += values[k] * values[k]
    return 1 / math.sqrt(squares + UNIT_LENGTH_EPS)


@helper
def _scan_head(
    table: Address, x: Address, convolved: Address, tokens: int, states: Address, head: int, out: Address
) -> None:
    """A token's inputs end with each head's time step, which follow the delta rule's betas."""
    spec = recurrence_at(table, 0)
    heads, key_dim, width = spec.heads, spec.key_dim, spec.value_dim
    state, key_at = states + 4 * head * key_dim * width, head // (heads // spec.key_heads) * key_dim
    rate = math.exp(_value(spec.a_log, head))
    for t in range(tokens):
        inputs, channels = pointer(x + 4 * (t + 1) * spec.inputs - 8 * heads, FP32), convolved + 4 * t * spec.channels
        q, k = channels + 4 * (spec.q_at + key_at), channels + 4 * (spec.k_at + key_at)
        v, own = channels + 4 * (spec.v_at + head * width), out + 4 * (t * heads + head) * width
        dt = np.float64(inputs[heads + head] + _value(spec.dt_bias, head))
        step = min(max(max(dt, 0.0) + math.log1p(math.exp(-abs(dt))), spec.least_step), spec.most_step)
        gate = np.float32(math.exp(-rate * step))
        if spec.is_delta_rule:  # heads share q and k, so the factors that give those unit length go on v and the output
            to_unit = _inverse_length(k, key_dim)
            subtract_recalled(k, gate * to_unit, state, v, key_dim, width)
            scale(v, width, sigmoid(inputs[head]) * to_unit, v)
            retain_token(q, k, v, gate, state, own, key_dim, width)
            scale(own, width, _inverse_length(q, key_dim) / math.sqrt(key_dim), own)
        else:
            scale(v, width, step, own)
            retain_token(q, k, own, gate, state, own, key_dim, width)
            add_scaled(v, width, _value(spec.skip, head), own)


@helper
def _gate_and_norm(table: Address, x: Address, token: int, out: Address) -> None:
    spec = recurrence_at(table, 0)
    norm, size = spec.norm, spec.heads * spec.value_dim
    gate, own = x + 4 * (token * spec.inputs + spec.gate_at), out + 4 * token * size
    if spec.is_delta_rule:
        normalize(own, spec.heads, spec.value_dim, norm.weight, norm.storage, norm.offset, norm.eps, own)
    gated_activation(gate, own, size, SILU, own)
    if not spec.is_delta_rule:
        width, item = size // spec.key_heads, 4 if norm.storage == IN_FP32 else 2
        for at in range(0, size, width):
            normalize(
                own + 4 * at, np.intp(1), width, norm.weight + item * at, norm.storage, 0.0, norm.eps, own + 4 * at
            )


@helper
def _sizes(table: Address) -> tuple[int, int, int, int, int]:
    spec = recurrence_at(table, 0)
    return spec.taps, spec.channels, spec.heads, spec.inputs, spec.heads * spec.value_dim


@kernel(parallel=True)
def recur(table: Address, x: Address, rows: int, sequences: Address, count: int, out: Address, threads: int) -> None:
    """Advance `count` sequences over their `rows` of x, in place, and write the input of the output projection."""
    taps, channels, heads, inputs, outputs = _sizes(table)
    most = min(rows, _TOKENS_IN_CACHE)
    buffer, start = allocate(_carve(MEASURE, taps, channels, most)[2] - MEASURE)
    weights, convolved, _ = _carve(start, taps, channels, most)
    row = 0
    for index in range(count):
        past, state, length = sequence_at(sequences, index)
        for first in range(0, length, most):
            tokens, own_x, own_out = min(most, length - first), x + 4 * row * inputs, out + 4 * row * outputs
            is_first = row == 0
            for thread in prange(threads):
                if is_first:
                    _lay_out_taps(table, weights, np.intp(thread), threads)
                _convolve(table, weights, own_x, tokens, past, convolved, np.intp(thread), threads)
            for head in prange(heads):
                _scan_head(table, own_x, convolved, tokens, state, np.intp(head), own_out)
            for token in prange(tokens):
                _gate_and_norm(table, own_x, np.intp(token), own_out)
            row += tokens
    keep_alive(buffer)
