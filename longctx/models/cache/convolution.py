"""The state of a short causal convolution."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from longctx.models.cache.layer import CacheSize, RowState
from longctx.models.layout import Layout


class ConvState:
    """The last `kernel_size - 1` real inputs of each row, [B, kernel_size - 1, dim]."""

    def __init__(self, dim: int, kernel_size: int) -> None:
        self.dim, self.kernel_size = dim, kernel_size
        self._inputs: Tensor | None = None

    def update(self, x: Tensor, layout: Layout) -> Tensor:
        """Take in x [B, T, dim], and return it with the inputs that came before, or zeros, in front."""
        reach = self.kernel_size - 1
        inputs = torch.cat([x.new_zeros(len(x), reach, self.dim) if self._inputs is None else self._inputs, x], 1)
        rows = zip(inputs, layout.counts, strict=True)
        self._inputs = torch.stack([row[count : count + reach] for row, count in rows])
        return inputs

    def reserve(self, length: int) -> None:
        """The state has one size at every length."""

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        return CacheSize(in_states=(self.kernel_size - 1) * self.dim * dtype.itemsize)

    def state_dict(self) -> dict[str, Tensor]:
        return {} if self._inputs is None else {"inputs": self._inputs}

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        self._inputs = state["inputs"].to(device, copy=True)

    def history(self, row: int) -> dict[str, Tensor]:
        return {}

    def snapshot(self, row: int) -> dict[str, Tensor]:
        assert self._inputs is not None
        return {"inputs": self._inputs[row]}

    def load_rows(self, rows: Sequence[RowState], device: torch.device) -> None:
        self._inputs = torch.stack([row.snapshot["inputs"].to(device) for row in rows])

    @property
    def nbytes(self) -> int:
        return 0 if self._inputs is None else self._inputs.nbytes
