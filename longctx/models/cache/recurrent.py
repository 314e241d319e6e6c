"""The state of gated retention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longctx.kernels import Backend, gated_retention
from longctx.models.cache.layer import CacheSize, FixedSizeCache, NextSlots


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

    def retain_in_place(
        self, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, backend: Backend, autotune: bool = False
    ) -> Tensor:
        """`retain` for a CUDA graph, which reads the next step's state where it read this one."""
        assert self._buffer is not None
        out, state = gated_retention(q, k, v, log_gate, self._buffer, backend, autotune)
        self._buffer.copy_(state)
        return out

    def next_slots(self, pasts: Sequence[int], dtype: torch.dtype) -> NextSlots | None:
        is_writable = self._buffer is not None and (
            torch.is_inference_mode_enabled() or not self._buffer.is_inference()
        )
        return {} if is_writable else None

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        return CacheSize(in_states=4 * self._entries)
