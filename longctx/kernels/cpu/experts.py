"""A mixture of experts. Each expert that is chosen is read once, for all of its tokens."""

import math
from typing import NamedTuple

import numpy as np
from numba import int64

from longctx.kernels.cpu.elementwise import add_scaled, gated_activation, scale
from longctx.kernels.cpu.jit import helper, inline, keep_alive, kernel
from longctx.kernels.cpu.matmul import Projection, project, projection_at
from longctx.kernels.cpu.records import Address, reader_of, size_of
from longctx.kernels.cpu.scratch import MEASURE, allocate, carve
from longctx.kernels.cpu.simd import FP32, pointer

_ROWS_IN_CACHE = 128
_PROJECTION_BYTES = size_of(Projection)


class Experts(NamedTuple):
    gate_up: Address  # a projection for each expert
    down: Address
    n_experts: int
    activation: int


experts_at = reader_of(Experts)


@helper
def choose(logits: Address, count: int, per_token: int, normalize: bool, chosen: Address, weights: Address) -> None:
    """Write one token's best experts and their weights. Its `logits` are overwritten."""
    scores, picks, shares = pointer(logits, FP32), pointer(chosen, int64), pointer(weights, FP32)
    top, total = scores[0], 0.0
    for expert in range(count):
        top = max(top, scores[expert])
    for expert in range(count):
        scores[expert] = np.float32(math.exp(scores[expert] - top))
        total += scores[expert]
    taken = 0.0
    for rank in range(per_token):
        best = 0
        for expert in range(count):
            best = expert if scores[expert] > scores[best] else best
        picks[rank], shares[rank] = best, scores[best]
        taken += scores[best]
        scores[best] = np.float32(-1)
    scale(weights, per_token, 1 / (taken if normalize else total), weights)


@inline
def _carve(start: Address, rows: int, width: int, hidden: int) -> tuple[tuple[Address, Address, Address], Address]:
    tokens, start = carve(start, rows * width)  # an expert's inputs, and then its outputs
    projected, start = carve(start, rows * 2 * hidden)
    activated, start = carve(start, rows * hidden)
    return (tokens, projected, activated), start


@kernel()
def mix_experts(
    table: Address,
    x: Address,
    rows: int,
    width: int,
    chosen: Address,
    weights: Address,
    per_token: int,
    out: Address,
    threads: int,
) -> None:
    """Write to `out` the sum of each row's `chosen` experts [rows, per_token], under `weights`."""
    experts, picks, pairs = experts_at(table, 0), pointer(chosen, int64), rows * per_token
    hidden, most = projection_at(experts.gate_up, 0).size // 2, min(rows, _ROWS_IN_CACHE)
    buffer, start = allocate(_carve(MEASURE, most, width, hidden)[1] - MEASURE)
    tokens, projected, activated = _carve(start, most, width, hidden)[0]
    for k in range(rows * width):
        pointer(out, FP32)[k] = np.float32(0)

    ends, order = np.zeros(experts.n_experts + 1, np.intp), np.empty(pairs, np.intp)  # a counting sort by expert
    for pair in range(pairs):
        ends[picks[pair] + 1] += 1
    for expert in range(experts.n_experts):
        ends[expert + 1] += ends[expert]
    for pair in range(pairs):
        order[ends[picks[pair]]] = pair
        ends[picks[pair]] += 1

    one = np.intp(1)
    for expert in range(experts.n_experts):
        gate_up, down = experts.gate_up + expert * _PROJECTION_BYTES, experts.down + expert * _PROJECTION_BYTES
        for first in range(ends[expert - 1] if expert else 0, ends[expert], most):
            count = min(most, ends[expert] - first)
            for n in range(count):
                scale(x + 4 * (order[first + n] // per_token) * width, width, 1.0, tokens + 4 * n * width)
            project(tokens, count, width, gate_up, one, projected, 2 * hidden, threads)
            for n in range(count):
                gate = projected + 8 * n * hidden
                gated_activation(gate, gate + 4 * hidden, hidden, experts.activation, activated + 4 * n * hidden)
            project(activated, count, hidden, down, one, tokens, width, threads)
            for n in range(count):
                pair = order[first + n]
                weight = np.float64(pointer(weights, FP32)[pair])
                add_scaled(tokens + 4 * n * width, width, weight, out + 4 * (pair // per_token) * width)
    keep_alive(buffer)
