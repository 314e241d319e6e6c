"""What the cache of one layer provides. Only its own file knows its buffers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class CacheSize(NamedTuple):
    """Bytes for one sequence."""

    per_token: int = 0  # what each further token adds
    in_windows: int = 0  # keys and values that stop growing
    in_states: int = 0  # recurrent states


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


class LayerCache(Protocol):
    def reserve(self, length: int) -> None:
        """Expect sequences of this length, so that growing to it takes one allocation."""

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        """What it would hold after `context` tokens of a model that computes in `dtype`."""

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None: ...

    def history(self, row: int) -> dict[str, Tensor]:
        """Views of what a row keeps for every token and never changes. The first axis is the token's."""

    def snapshot(self, row: int) -> dict[str, Tensor]:
        """Views of the rest of a row's state, which cannot be rewound. Empty if the history is all of it."""

    def load_rows(self, rows: Sequence[RowState], device: torch.device) -> None:
        """Fill an empty cache with copies of these rows."""

    @property
    def nbytes(self) -> int: ...
