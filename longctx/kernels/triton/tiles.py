"""Reading, writing and multiplying tiles of strided tensors."""

# Triton gives annotations a meaning of its own, so its functions have none for mypy.
# mypy: disable-error-code="no-untyped-def"

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

SMALLEST_TILE = tl.constexpr(16)  # of a product


class Matrices(NamedTuple):
    """A tensor [I, J, rows, columns] as a kernel takes it. Any strides will do."""

    data: Any
    rows: int
    columns: int
    i_stride: int
    j_stride: int
    row_stride: int
    column_stride: int


def matrices(x: Tensor) -> Matrices:
    """Missing axes are added in front."""
    *_, rows, columns = 1, *x.shape
    return Matrices(x, rows, columns, *(0,) * (4 - x.ndim), *x.stride())


def by_head(x: Tensor) -> Matrices:
    """For each row and head: [B, T, H, D] as a matrix of tokens by features, or [B, T, H] as one row of tokens."""
    return matrices(x.transpose(1, 2) if x.ndim == 4 else x.mT.unsqueeze(2))


def tile_size(size: int) -> int:
    return max(triton.next_power_of_2(size), SMALLEST_TILE.value)


@triton.jit
def program_index():
    return tl.program_id(0).to(tl.int64)


@triton.jit
def indices(tile, SIZE: tl.constexpr):
    """Along one axis 32 bits are enough, and they save registers."""
    return tile.to(tl.int32) * SIZE + tl.arange(0, SIZE)


@triton.jit
def _first_row(x, i, j, columns):
    """`i` and `j` are 64-bit already, as is all that derives from `program_index`."""
    return x.data + (i * x.i_stride + j * x.j_stride) + columns.to(tl.int64) * x.column_stride


@triton.jit
def _locate(x, i, j, rows, columns):
    rows, columns = rows[:, None], columns[None, :]
    return _first_row(x, i, j, columns) + rows.to(tl.int64) * x.row_stride, (rows < x.rows) & (columns < x.columns)


@triton.jit
def load(x, i, j, rows, columns):
    """Zeros stand for what lies past the end."""
    pointers, inside = _locate(x, i, j, rows, columns)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store(x, i, j, rows, columns, tile):
    pointers, inside = _locate(x, i, j, rows, columns)
    tl.store(pointers, tile.to(x.data.dtype.element_ty), inside)


@triton.jit
def load_row(x, i, j, columns):
    """For matrices of one row."""
    return tl.load(_first_row(x, i, j, columns), columns < x.columns, other=0.0)


@triton.jit
def store_row(x, i, j, columns, values):
    tl.store(_first_row(x, i, j, columns), values.to(x.data.dtype.element_ty), columns < x.columns)


@triton.jit
def add_product(total, a, b):
    """total + a @ b. For fp32 the default, TF32, would keep 10 bits of each operand; three such products keep 21."""
    return tl.dot(a, b, total, input_precision="tf32x3")
