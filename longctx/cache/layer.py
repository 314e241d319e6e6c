"""What one layer keeps of one sequence."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

# Named state. Keys and values are a list of consecutive slabs, and anything else is a list of one tensor.
# What a cache has handed out this way is never written again, so any number of caches may share it.
Parts = Mapping[str, Sequence[Tensor]]


class CacheSize(NamedTuple):
    """Bytes for one sequence."""

    per_token: int = 0  # what each further token adds
    in_windows: int = 0  # keys and values that stop growing
    in_states: int = 0  # recurrent states

    @classmethod
    def sum_of(cls, sizes: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*sizes, strict=True)))

    def total(self, context: int) -> int:
        return self.per_token * context + self.in_windows + self.in_states


class LayerCache(ABC):
    """A shallow copy of one, after `load`, is independent of the original."""

    @abstractmethod
    def batch(self, caches: Sequence[Self]) -> Any:
        """Return what the layer gets in a step of these sequences."""

    def history(self) -> Parts:
        """Return the slabs that have a slot for every token, and so can be cut anywhere."""
        return {}

    @abstractmethod
    def snapshot(self) -> Parts:
        """Return the rest of the state, which cannot be rewound."""

    @abstractmethod
    def load(self, parts: Parts, length: int) -> None:
        """Replace the state with the history and the snapshot of `length` tokens, without copying them."""

    def inherit(self, original: Self) -> None:  # noqa: B027
        """Having loaded the state of `original`, or a start of it, share what that has derived from it."""

    def take_back(self, count: int) -> None:  # noqa: B027
        """Forget the last tokens of the history in place. Only a sequence without a snapshot is asked to."""

    def reserve(self, length: int) -> None:  # noqa: B027
        """Expect the sequence to reach this length, so that growing to it takes one allocation."""

    def size(self, context: int, dtype: torch.dtype) -> CacheSize:
        """Return the most that it holds after `context` tokens of a model that computes in `dtype`."""
        return CacheSize()

    @property
    def nbytes(self) -> int:
        """The bytes that it keeps allocated, shared ones included."""
        return 0


def below(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the items whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}
