"""The state of gated retention."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from longctx.kernels import Backend, gated_retention
from longctx.models.cache.layer import CacheSize, RowState


class RecurrentState:
    """[B, H, Dk, Dv] in fp32, with `entries` numbers for each row."""

    def __init__(self, entries: int = 0) -> None:
        self._entries = entries
        self._state: Tensor | None = None

    def retain(
        self, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, backend: Backend, autotune: bool = False
    ) -> Tensor:
        """Gated retention that goes on from the state, and advances it."""
        out, self._state = gated_retention(q, k, v, log_gate, self._state, backend, autotune)
        return out

    def reserve(self, length: int) -> None:
        """The state has one size at every length."""

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        return CacheSize(in_states=4 * self._entries)

    def state_dict(self) -> dict[str, Tensor]:
        return {} if self._state is None else {"state": self._state}

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        self._state = state["state"].to(device, copy=True)

    def history(self, row: int) -> dict[str, Tensor]:
        return {}

    def snapshot(self, row: int) -> dict[str, Tensor]:
        assert self._state is not None
        return {"state": self._state[row]}

    def load_rows(self, rows: Sequence[RowState], device: torch.device) -> None:
        self._state = torch.stack([row.snapshot["state"].to(device) for row in rows])

    @property
    def nbytes(self) -> int:
        return 0 if self._state is None else self._state.nbytes
