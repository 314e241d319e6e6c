"""Matrices and KV caches in 8 or 4 bits: their layouts, and the PyTorch code that defines them.

Values are rounded in blocks of 32 with one bf16 scale each. A block is first multiplied by a Hadamard matrix, which
spreads an outlier over the whole block. The other side of the dot product is rotated alike, so that nothing changes.
"""

from functools import cache
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.config.arithmetic import ceil_div

BLOCK = 32
GROUP = 32  # the rows of a matrix that are interleaved, so that each lane of a vector makes one output
_CHUNK_ENTRIES = 1 << 18  # bounds the memory that converting a matrix takes
# The codes to try for a block's largest value. In 4 bits, clipping it a little often lowers the block's error.
_EXTREME_CODES = {8: (-127.0,), 4: (-7.0, -7.5, -8.0, -8.5, -9.0, 7.0, 7.5)}


@cache
@torch.inference_mode(False)
def _hadamard_matrix(device: torch.device) -> Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(BLOCK)] for row in range(BLOCK)]
    return torch.tensor(signs, dtype=torch.float32, device=device) * BLOCK**-0.5


def rotate_blocks(blocks: Tensor) -> Tensor:
    """Multiply fp32 blocks [..., BLOCK] by the normalised Hadamard matrix, which is its own inverse."""
    with torch.autocast(blocks.device.type, enabled=False):
        return blocks @ _hadamard_matrix(blocks.device)


def to_blocks(x: Tensor) -> Tensor:
    """From [..., D] to rotated blocks [..., ceil(D / BLOCK), BLOCK] in fp32."""
    padded = F.pad(x, (0, missing)) if (missing := -x.shape[-1] % BLOCK) else x
    return rotate_blocks(padded.float().contiguous().unflatten(-1, (-1, BLOCK)))


def from_blocks(blocks: Tensor, width: int) -> Tensor:
    return rotate_blocks(blocks).flatten(-2)[..., :width]


class QuantizedMatrix(NamedTuple):
    """A matrix [N, K], padded to whole groups of rows and whole blocks of columns.

    codes[g, b, s, r, c] is for row g * GROUP + r and column b * BLOCK + 4 * s + c, with an offset of 128 or 8. In four
    bits, s stops at 4 and the high half of a byte is for the column 16 further on.
    """

    codes: Tensor  # uint8 [groups, blocks, bits, GROUP, 4]
    scales: Tensor  # bf16 [groups, blocks, GROUP]
    shape: tuple[int, int]

    @property
    def bits(self) -> int:
        return self.codes.shape[2]

    @staticmethod
    def stored_shapes(shape: tuple[int, ...], bits: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        counts = ceil_div(shape[0], GROUP), ceil_div(shape[1], BLOCK)
        return (*counts, bits, GROUP, 4), (*counts, GROUP)

    @classmethod
    @torch.no_grad()
    def of(cls, weight: Tensor, bits: int) -> Self:
        shapes = cls.stored_shapes(weight.shape, bits)
        codes = weight.new_empty(shapes[0], dtype=torch.uint8)
        scales = weight.new_empty(shapes[1], dtype=torch.bfloat16)
        step = max(_CHUNK_ENTRIES // (GROUP * weight.shape[1]), 1)
        for rows, own_codes, own_scales in zip(
            weight.split(step * GROUP), codes.split(step), scales.split(step), strict=True
        ):
            blocks = to_blocks(F.pad(rows, (0, 0, 0, -len(rows) % GROUP))).unflatten(0, (-1, GROUP))
            best = _best_scales(blocks, bits)
            steps = (_codes(blocks, best, bits) + 2 ** (bits - 1)).byte().unflatten(-1, (-1, 4)).permute(0, 2, 3, 1, 4)
            own_codes.copy_(steps if bits == 8 else steps[:, :, :4] | steps[:, :, 4:] << 4)
            own_scales.copy_(best[..., 0].mT)
        return cls(codes, scales, (weight.shape[0], weight.shape[1]))

    def rows(self, index: Tensor) -> Tensor:
        """The rows that `index` [...] names, as fp32 [..., K]."""
        group, row = index // GROUP, index % GROUP
        return self._values(self.codes[group, :, :, row], self.scales[group, :, row])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        out = self.scales.new_empty(len(self.codes), GROUP, self.shape[1], dtype=dtype)
        step = max(_CHUNK_ENTRIES // out[0].numel(), 1) if out.is_cpu else len(out)
        for own, codes, scales in zip(out.split(step), self.codes.split(step), self.scales.split(step), strict=True):
            own.copy_(self._values(codes.movedim(3, 1), scales.mT))
        return out.flatten(0, 1)[: self.shape[0]]

    def _values(self, codes: Tensor, scales: Tensor) -> Tensor:
        codes = codes.flatten(-2) if self.bits == 8 else _split_nibbles(codes.flatten(-2))
        return from_blocks((codes.float() - 2 ** (self.bits - 1)) * scales[..., None], self.shape[1])


class QuantizedStack(NamedTuple):
    """Matrices [E, N, K] as one, in which each starts a group of rows."""

    matrix: QuantizedMatrix
    shape: tuple[int, ...]

    @staticmethod
    def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
        return shape[0] * ceil_div(shape[1], GROUP) * GROUP, shape[2]

    @staticmethod
    def as_matrix(weights: Tensor) -> Tensor:
        return (F.pad(weights, (0, 0, 0, missing)) if (missing := -weights.shape[1] % GROUP) else weights).flatten(0, 1)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.matrix.dequantize(dtype).unflatten(0, (self.shape[0], -1))[:, : self.shape[1]]


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, 1 / scales.float())


def _codes(blocks: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (blocks * _inverse(scales)).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _best_scales(blocks: Tensor, bits: int) -> Tensor:
    """For each block, the least-squares scale of whichever trial rounding leaves the smallest error."""
    extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    scales, gains = [], []
    for code in _EXTREME_CODES[bits]:
        codes = _codes(blocks, extreme / code, bits)
        overlap = (codes * blocks).sum(-1, keepdim=True)
        scales.append(overlap / codes.square_().sum(-1, keepdim=True).clamp_(min=1))
        gains.append(scales[-1] * overlap)
    return torch.cat(scales, -1).gather(-1, torch.cat(gains, -1).argmax(-1, keepdim=True)).bfloat16()


def _split_nibbles(pairs: Tensor) -> Tensor:
    return torch.cat([pairs & 15, pairs >> 4], -1)


def entry_bytes(head_dim: int, bits: int) -> int:
    """The size of one head's key or value in a quantized cache."""
    return ceil_div(head_dim, BLOCK) * (BLOCK * bits // 8 + 2)


def entry_bits(entries: Tensor, head_dim: int) -> int:
    return 8 if entries.shape[-1] == entry_bytes(head_dim, 8) else 4


def pack_entries(x: Tensor, bits: int) -> Tensor:
    """From keys or values [..., D] to bytes: the codes of all blocks, and then their scales.

    8-bit codes are signed. 4-bit codes have an offset of 7.5, and a block's second half is in its bytes' high halves.
    """
    blocks, limit = to_blocks(x), 127 if bits == 8 else 7.5
    scales = (blocks.abs().amax(-1, keepdim=True) / limit).bfloat16()
    steps = blocks.mul_(_inverse(scales)).clamp_(-limit, limit)
    if bits == 8:
        codes = steps.round_().char().view(torch.uint8)
    else:
        low, high = (steps + limit).round_().byte().chunk(2, -1)
        codes = low | high << 4
    return torch.cat([codes.flatten(-2), scales.view(torch.uint8).flatten(-2)], -1)


def unpack_entries(entries: Tensor, head_dim: int, dtype: torch.dtype) -> Tensor:
    """Keys or values [..., D] in `dtype`, from any way in which a cache stores them."""
    if entries.dtype != torch.uint8:
        return entries.to(dtype)
    count = ceil_div(head_dim, BLOCK)
    codes, scales = entries[..., : -2 * count].unflatten(-1, (count, -1)), entries[..., -2 * count :]
    steps = (
        codes.view(torch.int8).float() if entry_bits(entries, head_dim) == 8 else _split_nibbles(codes).float() - 7.5
    )
    return from_blocks(steps.mul_(scales.contiguous().view(torch.bfloat16)[..., None]), head_dim).to(dtype)
