"""Everything that a model remembers of the sequences it has read."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from longctx.errors import ConfigError
from longctx.kernels import Backend, gated_retention


class LayerCache(Protocol):
    def reserve(self, length: int) -> None:
        """Expect sequences of this length, so that growing to it takes one allocation."""

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None: ...

    @property
    def nbytes(self) -> int: ...


class RecurrentState:
    def __init__(self) -> None:
        self.state: Tensor | None = None

    def retain(
        self, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, backend: Backend, autotune: bool = False
    ) -> Tensor:
        """Gated retention that goes on from the state, and advances it."""
        out, self.state = gated_retention(q, k, v, log_gate, self.state, backend, autotune)
        return out

    def reserve(self, length: int) -> None:
        """The state has one size at every length."""

    def state_dict(self) -> dict[str, Tensor]:
        return {} if self.state is None else {"state": self.state}

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        self.state = state["state"].to(device, copy=True)

    @property
    def nbytes(self) -> int:
        return 0 if self.state is None else self.state.nbytes


class KVCache:
    """Keys and values of real tokens only: row b fills slots [0, lengths[b]), so padding takes no room."""

    def __init__(self, window: int | None = None) -> None:
        self.window = window
        self.lengths: list[int] = []
        self._reserved = 0
        # [2, B, slots, H, D], stored head by head, because decoding reads one head's keys from end to end.
        self._buffer: Tensor | None = None

    def reserve(self, length: int) -> None:
        self._reserved = max(self._reserved, length if self.window is None else min(length, 2 * self.window))

    def append(self, k: Tensor, v: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor, list[int]]:
        """Add the first counts[b] tokens of row b. Return all keys and values, and each row's first new slot."""
        starts = self.lengths or [0] * len(counts)
        self.lengths = stops = [start + count for start, count in zip(starts, counts, strict=True)]
        used = max(stops)
        keys, values = self._with_room(k, used).unbind()
        if min(starts) == max(starts) and min(counts) == k.shape[1]:
            keys[:, starts[0] : used], values[:, starts[0] : used] = k, v
        else:
            for row, (start, stop) in enumerate(zip(starts, stops, strict=True)):
                keys[row, start:stop], values[row, start:stop] = k[row, : stop - start], v[row, : stop - start]
        if self.window is not None and used >= 2 * self.window:
            self._keep_last(self.window, k)
        return keys[:, :used], values[:, :used], starts

    def buffer_with_spare_slot(self) -> Tensor | None:
        """For a kernel that writes one token a row itself. None if that token needs `append` to make room."""
        needed = max(self.lengths, default=0) + 1
        if self._buffer is None or needed > self._buffer.shape[2] or (self.window and needed >= 2 * self.window):
            return None
        return self._buffer

    def state_dict(self) -> dict[str, Tensor]:
        if self._buffer is None:
            return {}
        keys, values = self._buffer[:, :, : max(self.lengths)]
        return {"keys": keys, "values": values, "lengths": torch.tensor(self.lengths)}

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        keys, self.lengths = state["keys"], state["lengths"].tolist()
        buffer = self._with_room(keys[:, :0].to(device), keys.shape[1])
        buffer[0, :, : keys.shape[1]], buffer[1, :, : keys.shape[1]] = keys, state["values"]

    @property
    def nbytes(self) -> int:
        return 0 if self._buffer is None else self._buffer.nbytes

    def _with_room(self, like: Tensor, needed: int) -> Tensor:
        old = self._buffer
        if old is not None and old.shape[2] >= needed:
            return old
        held = 0 if old is None else old.shape[2]
        # Growing by a share keeps the copying linear when no length was announced.
        slots = self._reserved if self._reserved >= needed else max(needed, held + held // 4)
        self._buffer = _allocate(like, slots)
        if old is not None:
            self._buffer[:, :, :held] = old
        return self._buffer

    def _keep_last(self, count: int, like: Tensor) -> None:
        assert self._buffer is not None
        old, self._buffer = self._buffer, _allocate(like, 2 * count)
        for row, length in enumerate(self.lengths):
            self._buffer[:, row, : min(length, count)] = old[:, row, max(length - count, 0) : length]
        self.lengths = [min(length, count) for length in self.lengths]


def _allocate(like: Tensor, slots: int) -> Tensor:
    batch, _, heads, width = like.shape
    return like.new_zeros(2, batch, heads, slots, width).transpose(2, 3)


class Cache:
    """The state of a batch of sequences. A model only reads and advances it, and keeps none of its own."""

    def __init__(self, layers: Sequence[LayerCache], capacity: int | None = None) -> None:
        if capacity is not None and capacity < 1:
            raise ConfigError(f"A cache's capacity is a number of tokens, at least 1, not {capacity}.")
        self.layers = list(layers)
        self.capacity = capacity
        self.lengths: list[int] = []  # per row, the real tokens read
        self.positions: list[int] = []  # per row, those of them that belong to the open document
        self.documents: list[int] = []  # per row, that document's id, if ids were given
        self.reserve(capacity or 0)

    def reserve(self, length: int) -> None:
        for layer in self.layers:
            layer.reserve(length)

    def lengths_after(self, counts: Sequence[int]) -> list[int]:
        """Check that the cache can take counts[b] more tokens in row b."""
        if self.lengths and len(counts) != len(self.lengths):
            raise ConfigError(f"The cache holds {len(self.lengths)} rows and the input {len(counts)}. Use a new cache.")
        lengths = [old + new for old, new in zip(self.lengths or [0] * len(counts), counts, strict=True)]
        if self.capacity is not None and max(lengths) > self.capacity:
            raise ConfigError(
                f"{max(lengths):,} tokens do not fit a cache of capacity {self.capacity:,}. "
                "Give new_cache a larger capacity, or none to let it grow."
            )
        return lengths

    @property
    def nbytes(self) -> int:
        """Bytes allocated, which may be more than those in use."""
        return sum(layer.nbytes for layer in self.layers)

    def state_dict(self) -> dict[str, Tensor]:
        state = {name: torch.tensor(getattr(self, name)).long() for name in ("lengths", "positions", "documents")}
        for index, layer in enumerate(self.layers):
            state |= {f"layers.{index}.{name}": tensor for name, tensor in layer.state_dict().items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        """Fill an empty cache."""
        lengths = self.lengths_after(state["lengths"].tolist()) if len(state["lengths"]) else []
        self.lengths, self.positions, self.documents = lengths, state["positions"].tolist(), state["documents"].tolist()
        for index, layer in enumerate(self.layers):
            prefix = f"layers.{index}."
            if own := {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}:
                layer.load_state_dict(own, device)
