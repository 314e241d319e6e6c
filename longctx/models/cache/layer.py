"""What the cache of one layer provides. Only its own file knows its buffers."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class CacheSize(NamedTuple):
    """Bytes for one sequence."""

    per_token: int = 0  # what each further token adds
    in_windows: int = 0  # keys and values that stop growing
    in_states: int = 0  # recurrent states


class LayerCache(Protocol):
    def reserve(self, length: int) -> None:
        """Expect sequences of this length, so that growing to it takes one allocation."""

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        """What it would hold after `context` tokens of a model that computes in `dtype`."""

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None: ...

    @property
    def nbytes(self) -> int: ...
