"""The parts of the fused decoder's blocks. Each has a record and a loop, which is compiled only if a model has it."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from longctx.kernels.cpu.attention import attend
from longctx.kernels.cpu.decoder import Part, PartCall
from longctx.kernels.cpu.elementwise import (
    SIGMOID,
    Norm,
    add_scaled,
    apply_norm,
    gated_activation,
    rotate_heads,
    scale,
    sigmoid,
)
from longctx.kernels.cpu.entries import write_entry
from longctx.kernels.cpu.experts import choose, experts_at, mix_experts
from longctx.kernels.cpu.jit import address_of, call_at, helper, inline, keep_alive
from longctx.kernels.cpu.matmul import project, projection_at
from longctx.kernels.cpu.records import Address, reader_of
from longctx.kernels.cpu.recurrence import recur, recurrence_at
from longctx.kernels.cpu.scratch import allocate, carve
from longctx.kernels.cpu.simd import FP32, pointer
from longctx.kernels.cpu.spans import entries_at, span_at
from longctx.kernels.quantized import BLOCK

_ONE = np.intp(1)


class Rotation(NamedTuple):
    freqs_cis: Address  # [rows, pairs] of complex numbers. Token n has row n % rows
    rows: int
    pairs: int
    interleaved: int


class Attention(NamedTuple):
    """Its argument is a span for each token and KV head. With keys of its own, it writes the last slot of each."""

    inputs: Address  # a table of projections
    input_count: int  # q; q and k; or q, k and v
    output: Address
    heads: int
    kv_heads: int
    head_dim: int
    has_gate: int
    rope: int  # an index into the rotations, or -1
    scale: float
    q_norm: Norm
    k_norm: Norm
    v_norm: Norm
    loop: Address  # what `slots_loop` gives


class Mlp(NamedTuple):
    """Without an up projection, its argument [rows, size] stands in for that."""

    inputs: Address
    input_count: int
    output: Address
    activation: int


class Moe(NamedTuple):
    router: Address  # a table of projections: the router, and any gate of the shared expert
    router_count: int
    per_token: int
    normalize: int
    experts: Address
    shared: Part


class Recurrent(NamedTuple):
    """Its argument is a table of `States`."""

    inputs: Address
    input_count: int
    recurrence: Address
    output: Address


class States(NamedTuple):
    sequences: Address
    n_sequences: int


rotation_at, attention_at, mlp_at, moe_at = map(reader_of, (Rotation, Attention, Mlp, Moe))
recurrent_at, states_at = reader_of(Recurrent), reader_of(States)


@inline
def _scratch(first: int, second: int, third: int) -> tuple[Any, Address, Address, Address]:
    """Return a buffer for `keep_alive`, and three parts of it with these numbers of words."""
    buffer, start = allocate(4 * (first + second + third + 3 * BLOCK))
    one, start = carve(start, first)
    two, start = carve(start, second)
    return buffer, one, two, carve(start, third)[0]


@helper
def _rotate(part: Attention, rotations: Address, row: int, x: Address, heads: int) -> None:
    if part.rope >= 0:
        rotation = rotation_at(rotations, part.rope)
        angles = rotation.freqs_cis + 8 * (row % rotation.rows) * rotation.pairs
        rotate_heads(x, heads, part.head_dim, angles, rotation.pairs, rotation.interleaved != 0, x)


@helper
def _cache_token(part: Attention, task: PartCall, row: int, k: Address, spare: Address) -> None:
    head_dim, kv_heads = part.head_dim, part.kv_heads
    v = k + 4 * kv_heads * head_dim
    apply_norm(part.v_norm, v if part.input_count == 3 else k, kv_heads, head_dim, v)
    apply_norm(part.k_norm, k, kv_heads, head_dim, k)
    _rotate(part, task.rotations, row, k, kv_heads)
    for head in range(kv_heads):
        span = span_at(task.argument, row * kv_heads + head)
        key, value = entries_at(span, span.length - 1)
        write_entry(k + 4 * head * head_dim, head_dim, span.storage, key, spare)
        write_entry(v + 4 * head * head_dim, head_dim, span.storage, value, spare)


def _attention(task: PartCall) -> None:
    part, rows = attention_at(task.record, 0), task.rows
    heads, head_dim, size = part.heads, part.head_dim, part.heads * part.head_dim
    step = (1 + part.has_gate) * head_dim  # from one query to the next
    inputs = heads * step + 2 * part.kv_heads * head_dim
    buffer, projected, mixed, spare = _scratch(rows * inputs + BLOCK, rows * size + BLOCK, head_dim + BLOCK)
    project(task.x, rows, task.width, part.inputs, part.input_count, projected, inputs, task.threads)
    for row in range(rows):
        own, q = projected + 4 * row * inputs, mixed + 4 * row * size
        for head in range(heads):
            apply_norm(part.q_norm, own + 4 * head * step, _ONE, head_dim, q + 4 * head * head_dim)
        _rotate(part, task.rotations, row, q, heads)
        if part.input_count > 1:
            _cache_token(part, task, row, own + 4 * heads * step, spare)
    spans, group = rows * part.kv_heads, heads // part.kv_heads
    attend(mixed, mixed, task.argument, spans, group, head_dim, part.scale, part.loop, task.threads)
    for head in range(rows * heads * part.has_gate):
        gate, out = (
            projected + 4 * (head // heads * inputs + head % heads * step + head_dim),
            mixed + 4 * head * head_dim,
        )
        gated_activation(gate, out, head_dim, SIGMOID, out)
    project(mixed, rows, size, part.output, _ONE, task.x, task.width, task.threads)
    keep_alive(buffer)


def _mlp(task: PartCall) -> None:
    part, rows = mlp_at(task.record, 0), task.rows
    size = projection_at(part.inputs, 0).size
    buffer, projected, activated, _ = _scratch(2 * rows * size, rows * size, 0)
    project(task.x, rows, task.width, part.inputs, part.input_count, projected, 2 * size, task.threads)
    for row in range(rows):
        gate = projected + 8 * row * size
        up = gate + 4 * size if part.input_count == 2 else task.argument + 4 * row * size
        gated_activation(gate, up, size, part.activation, activated + 4 * row * size)
    project(activated, rows, size, part.output, _ONE, task.x, task.width, task.threads)
    keep_alive(buffer)


def _moe(task: PartCall) -> None:
    part, x, rows, width = moe_at(task.record, 0), task.x, task.rows, task.width
    count, picks = experts_at(part.experts, 0).n_experts, part.per_token
    buffer, logits, chosen, mixed = _scratch(rows * (count + 1), 3 * rows * picks, rows * width)
    weights = chosen + 8 * rows * picks
    project(x, rows, width, part.router, part.router_count, logits, count + 1, task.threads)
    for row in range(rows):
        own = logits + 4 * row * (count + 1)
        choose(own, count, picks, part.normalize != 0, chosen + 8 * row * picks, weights + 4 * row * picks)
    mix_experts(part.experts, x, rows, width, chosen, weights, picks, mixed, task.threads)
    if part.shared.loop:
        call_at(
            part.shared.loop, PartCall(part.shared.record, x, rows, width, task.argument, task.rotations, task.threads)
        )
        for row in range(rows):
            gate = sigmoid(pointer(logits, FP32)[row * (count + 1) + count]) if part.router_count == 2 else 1.0
            add_scaled(x + 4 * row * width, width, gate, mixed + 4 * row * width)
    scale(mixed, rows * width, 1.0, x)
    keep_alive(buffer)


def _recurrent(task: PartCall) -> None:
    part, states, rows = recurrent_at(task.record, 0), states_at(task.argument, 0), task.rows
    spec = recurrence_at(part.recurrence, 0)
    size = spec.heads * spec.value_dim
    buffer, projected, mixed, _ = _scratch(rows * spec.inputs, rows * size, 0)
    project(task.x, rows, task.width, part.inputs, part.input_count, projected, spec.inputs, task.threads)
    recur(part.recurrence, projected, rows, states.sequences, states.n_sequences, mixed, task.threads)
    project(mixed, rows, size, part.output, _ONE, task.x, task.width, task.threads)
    keep_alive(buffer)


@cache
def loop_for(record: type) -> Address:
    return address_of({Attention: _attention, Mlp: _mlp, Moe: _moe, Recurrent: _recurrent}[record])
