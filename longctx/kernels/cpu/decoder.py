"""A whole stack of residual blocks in one call.

Between two calls from Python, the weights just read have pushed the interpreter out of the CPU's cache, and memory
stands idle. Made of single operations, a small model's step takes twice as long.
"""

from typing import Any

import numpy as np

from longctx.kernels.cpu.attention import KEYS, SLOT, VALUES, attend
from longctx.kernels.cpu.elementwise import gated_activation, normalize, rotate_heads
from longctx.kernels.cpu.entries import write_entry
from longctx.kernels.cpu.jit import inline, keep_alive, kernel
from longctx.kernels.cpu.matmul import SIZE, project
from longctx.kernels.cpu.simd import FP32, pointer
from longctx.kernels.quantized import BLOCK

ATTENTION, SWIGLU, GEGLU = range(3)
# `rope` is a row of the rotations, or -1.
BLOCK_FIELDS = np.dtype([("kind", "i8"), ("head_dim", "i8"), ("rope", "i8"), ("scale", "f8")])
# A norm whose weight has the address 0 is left out.
NORM_FIELDS = np.dtype([("weight", "i8"), ("storage", "i8"), ("offset", "f8"), ("eps", "f8")])
BEFORE, AFTER, OF_QUERIES, OF_KEYS = range(4)
_LAST = 3  # among a block's projections, the one that writes to the residual stream


@inline
def _normalize(norm: Any, x: int, rows: int, width: int, out: int) -> None:
    if norm.weight:
        normalize(x, rows, width, norm.weight, norm.storage, norm.offset, norm.eps, out)


@kernel()
def run_blocks(
    x: int,
    rows: int,
    width: int,
    blocks: Any,
    norms: Any,
    projections: Any,
    rotations: Any,
    table: Any,
    loop: int,
    storage: int,
    stride: int,
    threads: int,
) -> None:
    """Add each block's output to x [rows, width], in place.

    Args:
        blocks: [N] of BLOCK_FIELDS.
        norms: [N, 4] of NORM_FIELDS.
        projections: [N, 4, 6]: q, k, v and out; or gate, up, nothing and down.
        rotations: [R, 3]: the address of each `freqs_cis`, its rows and its pairs.
        table: the rows that `attend` takes, for one attention block after another. The new entry goes to SLOT.
        loop: the address that `span_loop` gives.
        storage, stride: how the caches store an entry, and its bytes.
    """
    widest = width + BLOCK
    for n in range(len(blocks)):
        widest = max(widest, projections[n, 0, SIZE] + projections[n, 1, SIZE] + projections[n, 2, SIZE] + BLOCK)
    buffer = np.zeros((3, rows * widest), np.float32)
    branch, wide, mixed = np.intp(buffer[0].ctypes.data), np.intp(buffer[1].ctypes.data), np.intp(buffer[2].ctypes.data)
    head = np.intp(0)
    for n in range(len(blocks)):
        block, own, size = blocks[n], np.intp(projections[n].ctypes.data), projections[n, 0, SIZE]
        _normalize(norms[n, BEFORE], x, rows, width, branch)
        project(branch, rows, width, own, np.intp(3 if block.kind == ATTENTION else 2), wide, widest, threads)
        if block.kind == ATTENTION:
            head_dim, first = block.head_dim, np.intp(table[head].ctypes.data)
            heads, kv_heads = size // head_dim, projections[n, 1, SIZE] // head_dim
            for r in range(rows):
                q = wide + 4 * r * widest
                k, v = q + 4 * size, q + 4 * (size + kv_heads * head_dim)
                _normalize(norms[n, OF_QUERIES], q, heads, head_dim, q)
                _normalize(norms[n, OF_KEYS], k, kv_heads, head_dim, k)
                if block.rope >= 0:
                    freqs_cis, freqs_rows, pairs = rotations[block.rope]
                    angles = freqs_cis + 8 * (r % freqs_rows) * pairs
                    rotate_heads(q, heads + kv_heads, head_dim, angles, pairs, np.bool_(False), q)
                for j in range(kv_heads):
                    place = table[head, SLOT] * stride
                    write_entry(k + 4 * j * head_dim, head_dim, storage, table[head, KEYS] + place, branch)
                    write_entry(v + 4 * j * head_dim, head_dim, storage, table[head, VALUES] + place, branch)
                    head += 1
                for d in range(size):
                    buffer[2, r * size + d] = buffer[1, r * widest + d]
            attend(
                mixed,
                first,
                rows * kv_heads,
                heads // kv_heads,
                head_dim,
                block.scale,
                loop,
                storage,
                stride,
                mixed,
                threads,
            )
        else:
            for r in range(rows):
                gate = wide + 4 * r * widest
                gated_activation(gate, gate + 4 * size, size, block.kind == GEGLU, mixed + 4 * r * size)
        project(mixed, rows, size, own + 8 * _LAST * (SIZE + 1), np.intp(1), branch, width, threads)
        _normalize(norms[n, AFTER], branch, rows, width, branch)
        for d in range(rows * width):
            pointer(x, FP32)[d] += buffer[0, d]
    keep_alive(buffer)
