"""What the cache of one layer provides. Only its own file knows its buffers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

# For each row's next token: the first slot that it sees, one past the last, and the slot that it takes.
RowSlots = list[tuple[int, int, int]]
NextSlots = dict[Any, RowSlots]  # by KV cache


class CacheSize(NamedTuple):
    """Bytes for one sequence."""

    per_token: int = 0  # what each further token adds
    in_windows: int = 0  # keys and values that stop growing
    in_states: int = 0  # recurrent states

    def total(self, context: int) -> int:
        return self.per_token * context + self.in_windows + self.in_states


class RowState(NamedTuple):
    """One sequence, apart from its batch. Joining, splitting, copying and cutting back caches all go through this."""

    length: int  # in tokens
    history: Sequence[Mapping[str, Tensor]]  # consecutive parts, which together cover `length` tokens
    snapshot: Mapping[str, Tensor]  # taken at `length`

    def below(self, prefix: str) -> "RowState":
        """The tensors whose names start with `prefix`, without it."""
        return RowState(self.length, [below(part, prefix) for part in self.history], below(self.snapshot, prefix))


def below(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


class LayerCache(ABC):
    """The defaults suit a state that has one size at every length."""

    def reserve(self, length: int) -> None:  # noqa: B027
        """Expect sequences of this length, so that growing to it takes one allocation."""

    def pad_with_noise(self, length: int) -> None:  # noqa: B027
        """Go from one token a row to `length`, with random entries for the others."""

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        """What it would hold after `context` tokens of a model that computes in `dtype`."""
        return CacheSize()

    def next_slots(self, pasts: Sequence[int], dtype: torch.dtype) -> NextSlots | None:
        """What a CUDA graph needs for one more token a row, in `dtype`. None if that token needs the usual call."""
        return None

    def finish_step(self) -> None:  # noqa: B027
        """Count the token that a fused kernel or a CUDA graph has written."""

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None: ...

    def history(self, row: int) -> dict[str, Tensor]:
        """Views of what a row keeps for every token and never changes. The first axis is the token's."""
        return {}

    @abstractmethod
    def snapshot(self, row: int) -> dict[str, Tensor]:
        """Views of the rest of a row's state, which cannot be rewound. Empty if the history is all of it."""

    @abstractmethod
    def load_rows(self, rows: Sequence[RowState], device: torch.device) -> None:
        """Fill an empty cache with copies of these rows."""

    @property
    def nbytes(self) -> int:
        """The bytes that it has allocated."""
        return 0


class FixedSizeCache(LayerCache):
    """A state that is one tensor [B, ...], of the same size at every length."""

    key: ClassVar[str]  # its name in a state dict
    _buffer: Tensor | None = None

    def state_dict(self) -> dict[str, Tensor]:
        return {} if self._buffer is None else {self.key: self._buffer}

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        self._buffer = state[self.key].to(device, copy=True).contiguous()

    def snapshot(self, row: int) -> dict[str, Tensor]:
        return {self.key: self.state_dict()[self.key][row]}

    def load_rows(self, rows: Sequence[RowState], device: torch.device) -> None:
        self._buffer = torch.stack([row.snapshot[self.key].to(device) for row in rows])

    @property
    def nbytes(self) -> int:
        return 0 if self._buffer is None else self._buffer.nbytes
