"""A run of residual blocks in one call.

Between two calls from Python, the weights just read have pushed the interpreter out of the CPU's cache, and memory
stands idle. Made of single operations, a small model's step takes twice as long.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from longctx.kernels.cpu.elementwise import Norm, add_scaled, apply_norm, scale
from longctx.kernels.cpu.jit import call_at, keep_alive, kernel
from longctx.kernels.cpu.matmul import element
from longctx.kernels.cpu.records import Address, reader_of
from longctx.kernels.cpu.scratch import allocate, carve
from longctx.kernels.cpu.simd import pointer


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


block_at = reader_of(Block)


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
