"""Norms, rotations, activations and the retention step, for a few tokens."""

import math

import numpy as np

from longctx.kernels.cpu.jit import helper, kernel
from longctx.kernels.cpu.matmul import element
from longctx.kernels.cpu.simd import FP32, LANES, exp, fma, load, pointer, store


@kernel()
def rms_norm(x: int, rows: int, width: int, weight: int, storage: int, offset: float, eps: float, out: int) -> None:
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


@helper
def rotate_heads(x: int, heads: int, head_dim: int, freqs_cis: int, pairs: int, interleaved: bool) -> None:
    """In place, rotate the first 2 * `pairs` features of each head of one token."""
    cos_sin = pointer(freqs_cis, FP32)
    for head in range(heads):
        values = pointer(x + 4 * head * head_dim, FP32)
        for pair in range(pairs):
            first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
            a, b, cos, sin = values[first], values[second], cos_sin[2 * pair], cos_sin[2 * pair + 1]
            values[first], values[second] = a * cos - b * sin, a * sin + b * cos


@kernel()
def rotate(x: int, tokens: int, heads: int, head_dim: int, freqs_cis: int, freqs_rows: int, interleaved: bool) -> None:
    for token in range(tokens):
        angles = freqs_cis + 4 * (token % freqs_rows) * head_dim
        rotate_heads(x + 4 * token * heads * head_dim, heads, head_dim, angles, head_dim // 2, interleaved)


@helper
def gated_activation(gate: int, up: int, size: int, gelu: bool, out: int) -> None:
    """silu(gate) * up or, with `gelu`, GELU's tanh form. All three have room for whole vectors."""
    gates, ups, outputs = pointer(gate, FP32), pointer(up, FP32), pointer(out, FP32)
    for k in range(0, size, LANES):
        values = load(gates, k, LANES)
        # (1 + tanh(z)) / 2 is the sigmoid of 2z.
        argument = fma(values * values, 0.044715, 1.0) * values * (2 * math.sqrt(2 / math.pi)) if gelu else values
        store(outputs, k, values / (exp(argument * -1.0) + 1.0) * load(ups, k, LANES))


@kernel()
def retention_step(
    q: int, k: int, v: int, log_gate: int, state: int, heads: int, key_width: int, width: int, new_state: int, out: int
) -> None:
    """Decay, update and read each state in one pass over it."""
    queries, keys, gates = pointer(q, FP32), pointer(k, FP32), pointer(log_gate, FP32)
    for head in range(heads):
        gate, values, outputs = (
            math.exp(gates[head]),
            pointer(v + 4 * head * width, FP32),
            pointer(out + 4 * head * width, FP32),
        )
        for d in range(width):
            outputs[d] = 0
        for i in range(head * key_width, (head + 1) * key_width):
            before, after = pointer(state + 4 * i * width, FP32), pointer(new_state + 4 * i * width, FP32)
            key, query = keys[i], queries[i]
            for d in range(width):
                after[d] = gate * before[d] + key * values[d]
                outputs[d] += query * after[d]
