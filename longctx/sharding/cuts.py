"""Which part of each tensor each rank holds."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor

from longctx.errors import ConfigError
from longctx.models.base import LanguageModel
from longctx.models.splits import Along, Split


class Cut(NamedTuple):
    """Rank r holds `size` entries of axis `dim`, from starts[r]. Entries past the tensor's end are padding."""

    dim: int
    size: int
    starts: tuple[int | None, ...]  # None where a rank holds nothing

    @classmethod
    def blocks(cls, dim: int, length: int, ranks: int) -> "Cut":
        size = -(-length // ranks)
        return cls(dim, size, tuple(range(0, size * ranks, size)))

    @classmethod
    def copies(cls, length: int, ranks: int) -> "Cut":
        return cls(0, length, (0,) * ranks)

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return (*whole[: self.dim], self.size, *whole[self.dim + 1 :])

    def part(self, whole: Tensor, rank: int) -> Tensor:
        """A view of the rank's part, without padding."""
        start = self.starts[rank]
        assert start is not None
        return whole[(slice(None),) * self.dim + (slice(start, start + self.size),)]

    def padded_part(self, whole: Tensor, rank: int) -> Tensor:
        part = self.part(whole, rank)
        if missing := self.size - part.shape[self.dim]:
            return torch.cat([part, part.new_zeros(self._replace(size=missing).shape(part.shape))], self.dim)
        return part

    def join(self, read: Callable[[int], Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The inverse of `padded_part`. Every copy of a shared part is read, so that a damaged one is noticed."""
        whole = torch.empty(shape, dtype=dtype)
        for rank, start in enumerate(self.starts):
            if start is not None:
                place = self.part(whole, rank)
                place.copy_(read(rank).narrow(self.dim, 0, place.shape[self.dim]))
        return whole


def module_splits(model: LanguageModel) -> dict[str, Split]:
    rules = model.splits().items()
    return {name: split for name, _ in model.named_modules() for pattern, split in rules if fnmatchcase(name, pattern)}


def tensor_cuts(model: LanguageModel, ranks: int) -> dict[str, Cut]:
    """The cut of every parameter under tensor parallelism."""
    splits, cuts = module_splits(model), {}
    for name, parameter in model.named_parameters():
        split = splits.get(name.rpartition(".")[0])
        if split is None or (split.along is Along.COLUMNS and parameter.ndim == 1):  # that bias is added after the sum
            cuts[name] = Cut.copies(len(parameter), ranks)
        elif split.shareable and split.units < ranks:
            size = len(parameter) // split.units
            cuts[name] = Cut(0, size, tuple(rank * split.units // ranks * size for rank in range(ranks)))
        else:
            dim = int(split.along is Along.COLUMNS)
            cuts[name] = Cut.blocks(dim, parameter.shape[dim], ranks)
    return cuts


def flat_cuts(model: LanguageModel, ranks: int) -> dict[str, Cut]:
    return {name: Cut.blocks(0, len(parameter), ranks) for name, parameter in model.named_parameters()}


def tensor_sizes(model: LanguageModel) -> list[int]:
    """The numbers of ranks among which the model can be split by heads and neurons."""
    splits = set(model.splits().values())
    most = min(split.units for split in splits if not split.shareable)
    return [ranks for ranks in range(1, most + 1) if all(split.divides(ranks) for split in splits)]


def check_divides(model: LanguageModel, ranks: int, otherwise: str) -> None:
    if uneven := dict.fromkeys(
        f"{split.units} {split.of}" for split in model.splits().values() if not split.divides(ranks)
    ):
        raise ConfigError(
            f"{' and '.join(uneven)} cannot be split among {ranks} ranks. "
            f"Sizes that work: {', '.join(map(str, tensor_sizes(model)))}. {otherwise}"
        )
