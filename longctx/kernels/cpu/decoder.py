"""A run of residual blocks in one call.

Between two calls from Python, the weights just read have pushed the interpreter out of the CPU's cache, and memory
stands idle. Made of single operations, a small model's step takes twice as long.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from longctx.kernels.cpu.elementwise import Norm, add_scaled, apply_norm, scale
from longctx.kernels.cpu.jit import call_at, keep_alive, kernel
from longctx.kernels.cpu.matmul import element, gather_rows
from longctx.kernels.cpu.records import Address, reader_of
from longctx.kernels.cpu.scratch import allocate, carve
from longctx.kernels.cpu.simd import FP32, pointer
from longctx.kernels.quantized import BLOCK


class Part(NamedTuple):
    loop: Address = 0  # what `parts.loop_for` gives
    record: Address = 0


class PartCall(NamedTuple):
    """A part turns x [rows, width] into its output, in place."""

    record: Address
    x: Address
    rows: int
    width: int
    argument: Address  # what the part needs of this step; `parts` says what
    rotations: Address
    threads: int


class Block(NamedTuple):
    norm: Norm
    part: Part
    norm_after: Norm
    multiplier: float
    scalar: Address  # 0 for none
    scalar_storage: int


class Ends(NamedTuple):
    embedding: Address
    scales: Address  # 0 unless the embedding is in 8 bits
    storage: int
    input_multiplier: float
    norm: Norm
    output_multiplier: float


block_at, ends_at = reader_of(Block), reader_of(Ends)


@kernel()
def run_blocks(
    x: Address, rows: int, width: int, blocks: Address, count: int, arguments: Address, rotations: Address, threads: int
) -> None:
    """Add the output of each of `count` blocks to x [rows, width], in place. Each has an address in `arguments`."""
    buffer, start = allocate(4 * rows * width)
    branch = carve(start, rows * width)[0]
    for n in range(count):
        block, argument = block_at(blocks, n), pointer(arguments, int64)[n]
        apply_norm(block.norm, x, rows, width, branch)
        call_at(block.part.loop, PartCall(block.part.record, branch, rows, width, argument, rotations, threads))
        apply_norm(block.norm_after, branch, rows, width, branch)
        add_scaled(branch, rows * width, block.multiplier, x)
        if block.scalar:
            scale(x, rows * width, np.float64(element(block.scalar, block.scalar_storage, 0)), x)
    keep_alive(buffer)


@kernel()
def run_model(
    record: Address,
    ids: Address,
    out: Address,
    rows: int,
    width: int,
    blocks: Address,
    count: int,
    arguments: Address,
    rotations: Address,
    threads: int,
) -> None:
    """`run_blocks` between the `Ends`: from the tokens to the head's input [rows, width]."""
    ends, (buffer, start) = ends_at(record, 0), allocate(4 * (rows * width + BLOCK))
    x = carve(start, rows * width + BLOCK)[0]
    for row in range(rows):
        if ends.scales:
            gather_rows(ends.embedding, ends.scales, -(-width // BLOCK), ids + 8 * row, np.intp(1), x + 4 * row * width)
            continue
        first = pointer(ids, int64)[row] * width
        for n in range(width):
            pointer(x, FP32)[row * width + n] = element(ends.embedding, ends.storage, first + n)
    scale(x, rows * width, ends.input_multiplier, x)
    run_blocks(x, rows, width, blocks, count, arguments, rotations, threads)
    apply_norm(ends.norm, x, rows, width, out)
    scale(out, rows * width, ends.output_multiplier, out)
    keep_alive(buffer)
