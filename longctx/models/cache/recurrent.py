"""The state of gated retention."""

import torch
from torch import Tensor

from longctx.kernels import Backend, gated_retention
from longctx.models.cache.layer import CacheSize, FixedSizeCache


class RecurrentState(FixedSizeCache):
    """[B, H, Dk, Dv] in fp32, with `entries` numbers for each row."""

    key = "state"

    def __init__(self, entries: int = 0) -> None:
        self._entries = entries

    def retain(
        self, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, backend: Backend, autotune: bool = False
    ) -> Tensor:
        """`gated_retention` of q, k, v [B, T, H, D] and `log_gate` [B, T, H], from the state, which it advances."""
        out, self._buffer = gated_retention(q, k, v, log_gate, self._buffer, backend, autotune)
        return out

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        return CacheSize(in_states=4 * self._entries)
