"""State dicts by rank: which shard of each tensor a rank holds, and splitting and merging by that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from longctx.checkpoints.key_tables import Shapes
from longctx.checkpoints.weights import LazyTensor, Weights
from longctx.config.arithmetic import ceil_div
from longctx.errors import ConfigError
from longctx.models.base import LanguageModel
from longctx.models.lora import factor_names, lora_modules
from longctx.models.splits import ParallelStyle, Split


class ShardSpec(NamedTuple):
    """Rank r holds `size` entries of axis `dim`, from starts[r]. Entries past the tensor's end are padding."""

    dim: int
    size: int
    starts: tuple[int | None, ...]  # None where a rank holds nothing

    @classmethod
    def blocks(cls, dim: int, length: int, ranks: int) -> Self:
        size = ceil_div(length, ranks)
        return cls(dim, size, tuple(range(0, size * ranks, size)))

    @classmethod
    def replicated(cls, length: int, ranks: int) -> Self:
        return cls(0, length, (0,) * ranks)

    def shape(self, full: tuple[int, ...]) -> tuple[int, ...]:
        return (*full[: self.dim], self.size, *full[self.dim + 1 :])

    def shard(self, full: Tensor, rank: int) -> Tensor:
        """A view of the rank's part, without padding."""
        start = self.starts[rank]
        assert start is not None
        return full[(slice(None),) * self.dim + (slice(start, start + self.size),)]

    def padded_shard(self, full: Tensor, rank: int) -> Tensor:
        shard = self.shard(full, rank)
        if missing := self.size - shard.shape[self.dim]:
            return torch.cat([shard, shard.new_zeros(self._replace(size=missing).shape(shard.shape))], self.dim)
        return shard

    def merge(self, read: Callable[[int], Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The inverse of `padded_shard`. Every copy of a shared part is read, so that a damaged one is noticed."""
        full = torch.empty(shape, dtype=dtype)
        for rank, start in enumerate(self.starts):
            if start is not None:
                place = self.shard(full, rank)
                place.copy_(read(rank).narrow(self.dim, 0, place.shape[self.dim]))
        return full


def module_splits(model: LanguageModel) -> dict[str, Split]:
    """The split of each module that holds a weight. Of an adapter's factors, one is split as its base is."""
    splits = model.splits()
    for name in lora_modules(model):
        if (split := splits.pop(name, None)) is not None:
            a, b = (factor.removesuffix(".weight") for factor in factor_names(name))
            divided, whole = (a, b) if split.style is ParallelStyle.ROWWISE else (b, a)
            splits |= {f"{name}.base_layer": split, divided: split, whole: replace(split, style=ParallelStyle.HEADWISE)}
    return splits


def tensor_parallel_specs(model: LanguageModel, ranks: int) -> dict[str, ShardSpec]:
    """The `ShardSpec` of every parameter under tensor parallelism."""
    splits, specs = module_splits(model), {}
    for name, parameter in model.named_parameters():
        split = splits.get(name.rpartition(".")[0])
        # A row-wise bias is added after the sum.
        is_late_bias = split is not None and split.style is ParallelStyle.ROWWISE and parameter.ndim == 1
        if split is None or split.style is ParallelStyle.HEADWISE or is_late_bias:
            specs[name] = ShardSpec.replicated(len(parameter), ranks)
        elif split.shareable and split.units < ranks:
            size = len(parameter) // split.units
            specs[name] = ShardSpec(0, size, tuple(rank * split.units // ranks * size for rank in range(ranks)))
        else:
            dim = int(split.style is ParallelStyle.ROWWISE)
            specs[name] = ShardSpec.blocks(dim, parameter.shape[dim], ranks)
    return specs


def flat_specs(model: LanguageModel, ranks: int) -> dict[str, ShardSpec]:
    return {name: ShardSpec.blocks(0, len(parameter), ranks) for name, parameter in model.named_parameters()}


def tensor_sizes(model: LanguageModel) -> list[int]:
    """The numbers of ranks among which the model can be split by heads and neurons."""
    if model.config.extra_parts:
        return [1]
    splits = set(model.splits().values())
    most = min(split.units for split in splits if not split.shareable)
    return [ranks for ranks in range(1, most + 1) if all(split.divides(ranks) for split in splits)]


def check_divides(model: LanguageModel, ranks: int, otherwise: str) -> None:
    if ranks > 1 and (parts := model.config.extra_parts):
        raise ConfigError(
            f"Tensor parallelism does not work on a model with {parts[0]}, so its size must be 1. {otherwise}"
        )
    if uneven := dict.fromkeys(
        f"{split.units} {split.of}" for split in model.splits().values() if not split.divides(ranks)
    ):
        raise ConfigError(
            f"{' and '.join(uneven)} cannot be split among {ranks} ranks. "
            f"Sizes that work: {', '.join(map(str, tensor_sizes(model)))}. {otherwise}"
        )


def shard_state_dict(weights: Weights, specs: Mapping[str, ShardSpec], rank: int) -> Weights:
    """The rank's padded shards of the tensors that it holds a part of."""

    def read(name: str) -> Tensor:
        return specs[name].padded_shard(weights[name].read(), rank)

    return {
        name: LazyTensor(spec.shape(weights[name].shape), weights[name].dtype, partial(read, name))
        for name, spec in specs.items()
        if spec.starts[rank] is not None
    }


def merge_state_dicts(shards: Sequence[Weights], specs: Mapping[str, ShardSpec], shapes: Shapes) -> Weights:
    """The inverse of `shard_state_dict`, for the shards of all ranks and the `shapes` of the full tensors."""

    def read(name: str) -> Tensor:
        return specs[name].merge(lambda rank: shards[rank][name].read(), shapes[name], shards[0][name].dtype)

    return {name: LazyTensor(shape, shards[0][name].dtype, partial(read, name)) for name, shape in shapes.items()}
