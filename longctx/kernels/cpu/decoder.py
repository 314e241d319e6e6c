"""A run of residual blocks in one call.

Between two calls from Python, the weights just read have pushed the interpreter out of the CPU's cache, and memory
stands idle. Made of single operations, a small model's step takes twice as long.
"""

from typing import NamedTuple

import numpy as np

from longctx.kernels.cpu.attention import attend
from longctx.kernels.cpu.elementwise import gated_activation, normalize, rotate_heads
from longctx.kernels.cpu.entries import write_entry
from longctx.kernels.cpu.jit import helper, inline, keep_alive, kernel
from longctx.kernels.cpu.matmul import project, projection_at
from longctx.kernels.cpu.records import Address, reader_of, size_of
from longctx.kernels.cpu.scratch import MEASURE, allocate, carve
from longctx.kernels.cpu.simd import FP32, pointer
from longctx.kernels.cpu.spans import Span, entries_at, span_at
from longctx.kernels.quantized import BLOCK

ATTENTION, SWIGLU, GEGLU = range(3)


class Norm(NamedTuple):
    weight: Address = 0  # 0 leaves the norm out
    storage: int = 0
    offset: float = 0.0
    eps: float = 0.0


class Heads(NamedTuple):
    """What only an attention block has."""

    kv_heads: int = 0
    head_dim: int = 0
    rope: int = 0  # an index into the rotations, or -1
    scale: float = 0.0
    q_norm: Norm = Norm()
    k_norm: Norm = Norm()


class Block(NamedTuple):
    kind: int
    norm: Norm
    inputs: Address  # a table of projections: q, k and v, or gate and up
    output: Address  # one projection
    norm_after: Norm
    multiplier: float
    heads: Heads


class Rotation(NamedTuple):
    freqs_cis: Address  # [rows, pairs] of complex numbers. Token n has row n % rows
    rows: int
    pairs: int
    interleaved: int


class _Scratch(NamedTuple):
    branch: Address  # [rows, width]: a block's normed input, and then its output
    projected: Address  # [rows, widest]: the input projections, side by side
    mixed: Address  # [rows, size]: the input of the output projection
    spare: Address  # one head


block_at, rotation_at = reader_of(Block), reader_of(Rotation)
_SPAN_BYTES = size_of(Span)


@inline
def _carve(start: Address, rows: int, width: int, widest: int) -> tuple[_Scratch, Address]:
    branch, start = carve(start, rows * width)
    projected, start = carve(start, rows * widest + BLOCK)  # activations go on to the end of a vector
    mixed, start = carve(start, rows * widest + BLOCK)
    spare, start = carve(start, widest + BLOCK)
    return _Scratch(branch, projected, mixed, spare), start


@inline
def _normalize(norm: Norm, x: Address, rows: int, width: int, out: Address) -> None:
    if norm.weight:
        normalize(x, rows, width, norm.weight, norm.storage, norm.offset, norm.eps, out)


@helper
def _encode_and_cache(
    heads: Heads, size: int, row: int, widest: int, rotations: Address, spans: Address, scratch: _Scratch
) -> None:
    """Apply the QK-norm and RoPE to one token. Its key and value go to the cache, and its queries to `mixed`."""
    head_dim, kv_heads = heads.head_dim, heads.kv_heads
    q = scratch.projected + 4 * row * widest
    k, v = q + 4 * size, q + 4 * (size + kv_heads * head_dim)
    _normalize(heads.q_norm, q, size // head_dim, head_dim, q)
    _normalize(heads.k_norm, k, kv_heads, head_dim, k)
    if heads.rope >= 0:
        rotation = rotation_at(rotations, heads.rope)
        angles = rotation.freqs_cis + 8 * (row % rotation.rows) * rotation.pairs
        rotate_heads(q, size // head_dim + kv_heads, head_dim, angles, rotation.pairs, rotation.interleaved != 0, q)
    for head in range(kv_heads):
        span = span_at(spans, row * kv_heads + head)
        key, value = entries_at(span, span.length - 1)
        write_entry(k + 4 * head * head_dim, head_dim, span.storage, key, scratch.spare)
        write_entry(v + 4 * head * head_dim, head_dim, span.storage, value, scratch.spare)
    for d in range(size):
        pointer(scratch.mixed, FP32)[row * size + d] = pointer(q, FP32)[d]


@kernel()
def run_blocks(
    x: Address,
    rows: int,
    width: int,
    blocks: Address,
    count: int,
    widest: int,
    rotations: Address,
    spans: Address,
    loop: Address,
    threads: int,
) -> None:
    """Add the output of each of `count` blocks to x [rows, width], in place.

    Args:
        widest: the most outputs that a block's input projections have together.
        spans: for each attention block, token and KV head. The last slot of each is written.
        loop: what `slots_loop` gives.
    """
    buffer, start = allocate(_carve(MEASURE, rows, width, widest)[1] - MEASURE)
    scratch = _carve(start, rows, width, widest)[0]
    branch, projected, mixed = scratch.branch, scratch.projected, scratch.mixed
    for n in range(count):
        block = block_at(blocks, n)
        size, inputs = projection_at(block.inputs, 0).size, np.intp(3 if block.kind == ATTENTION else 2)
        _normalize(block.norm, x, rows, width, branch)
        project(branch, rows, width, block.inputs, inputs, projected, widest, threads)
        if block.kind == ATTENTION:
            heads = block.heads
            for row in range(rows):
                _encode_and_cache(heads, size, row, widest, rotations, spans, scratch)
            group = size // (heads.kv_heads * heads.head_dim)
            attend(mixed, mixed, spans, rows * heads.kv_heads, group, heads.head_dim, heads.scale, loop, threads)
            spans += rows * heads.kv_heads * _SPAN_BYTES
        else:
            for row in range(rows):
                gate = projected + 4 * row * widest
                gated_activation(gate, gate + 4 * size, size, block.kind == GEGLU, mixed + 4 * row * size)
        project(mixed, rows, size, block.output, np.intp(1), branch, width, threads)
        _normalize(block.norm_after, branch, rows, width, branch)
        for d in range(rows * width):
            pointer(x, FP32)[d] += np.float32(block.multiplier) * pointer(branch, FP32)[d]
    keep_alive(buffer)
