"""Products with matrices in 8 or 4 bits, which are read in place. The activations are rotated as the weights were."""

# Triton gives annotations a meaning of its own, so its functions have none for mypy.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx.kernels.quantized import BLOCK, GROUP, QuantizedStack, to_blocks
from longctx.kernels.transfer import to_device
from longctx.kernels.triton.launch import stored
from longctx.kernels.triton.tiles import add_product, indices, load, matrices, program_index, store, tile_size

_BLOCK, _GROUP = tl.constexpr(BLOCK), tl.constexpr(GROUP)


def grouped_linear(x: Tensor, weights: QuantizedStack, counts: Sequence[int], choice: int | None) -> Tensor:
    """Matrix e of the stack [E, M, K] takes the next counts[e] rows of x [N, K]. One that takes none is not read."""
    (matrix, (count, size, width)), tokens = weights, min(tile_size(max(counts)), 64)
    if (len(counts), sum(counts), width) != (count, *x.shape):  # the kernel would read past the codes
        raise ValueError(f"Rows {list(x.shape)} in groups of {list(counts)} do not fit weights {list(weights.shape)}.")
    out, runs = x.new_empty(len(x), size), enumerate(pairwise(accumulate(counts, initial=0)))
    tiles = [(index, first, stop) for index, (start, stop) in runs for first in range(start, stop, tokens)]
    if tiles:
        _multiply.launch(
            choice,
            lambda sizes: len(tiles) * triton.cdiv(size, sizes["OUTPUTS"]),
            *map(matrices, (to_blocks(x).flatten(1).to(x.dtype), out)),
            *(matrix.codes, matrix.scales, len(matrix.codes) // count),
            to_device(torch.tensor(tiles), x.device) if count > 1 else None,
            TOKENS=tokens,
            BITS=matrix.bits,
        )
    return out


@stored(
    {"OUTPUTS": 32, "num_warps": 4, "num_stages": 4},
    {"OUTPUTS": 64, "num_warps": 4, "num_stages": 3},
    {"OUTPUTS": 128, "num_warps": 8, "num_stages": 3},
)
@triton.jit(do_not_specialize=["groups"])
def _multiply(x, out, codes, scales, groups, tiles, TOKENS: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr):
    """A program multiplies one tile of tokens by OUTPUTS rows of one matrix, which has `groups` groups of rows.

    `tiles` [T, 3] has each tile's matrix, its first token, and the end of that matrix's tokens. None is one matrix.
    """
    program, column_tiles, blocks = program_index(), tl.cdiv(out.columns, OUTPUTS), x.columns // _BLOCK
    tile, columns = program // column_tiles, indices(program % column_tiles, OUTPUTS)
    if tiles is None:
        group, tokens = (columns // _GROUP).to(tl.int64), indices(tile, TOKENS)
    else:
        group = tl.load(tiles + 3 * tile) * groups + columns // _GROUP
        tokens = tl.load(tiles + 3 * tile + 1) + tl.arange(0, TOKENS)
        tokens = tl.where(tokens < tl.load(tiles + 3 * tile + 2), tokens, x.rows)
    inner, row, inside = tl.arange(0, _BLOCK), columns % _GROUP, columns < out.columns
    within = row[:, None] * 4 + (inner // 4 % BITS * 4 * _GROUP + inner % 4)[None, :]
    total = tl.zeros([TOKENS, OUTPUTS], tl.float32)
    for block in range(blocks):
        place = group * blocks + block
        steps = tl.load(codes + (place * (BITS * _GROUP * 4))[:, None] + within, inside[:, None], other=0)
        if BITS == 4:
            steps = tl.where(inner[None, :] < _BLOCK // 2, steps & 15, steps >> 4)
        scale = tl.load(scales + place * _GROUP + row, inside, other=0.0).to(tl.float32)
        weights = (steps.to(tl.float32) - 2 ** (BITS - 1)) * scale[:, None]
        inputs = load(x, 0, 0, tokens, inner + block * _BLOCK)
        total = add_product(total, inputs, tl.trans(weights.to(inputs.dtype)))
    store(out, 0, 0, tokens, columns, total)
