"""The three layouts of a shard folder: what each rank's file holds, and under which names."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from longctx.checkpoints.key_tables import export_weights, import_weights
from longctx.checkpoints.weights import LazyTensor, Weights
from longctx.errors import ConfigError, suggest
from longctx.models.base import LanguageModel
from longctx.models.keys import KeyTable
from longctx.models.splits import ParallelStyle
from longctx.sharding.state_dict import (
    ShardSpec,
    check_divides,
    flat_specs,
    module_splits,
    tensor_parallel_specs,
    tensor_sizes,
)

LAYOUTS = ("tensor", "flat", "flash-attn")
_FLASH_VOCABULARY_MULTIPLE = 8


@dataclass(frozen=True)
class ShardLayout:
    model: LanguageModel  # a meta model
    ranks: int
    specs: dict[str, ShardSpec]
    table: KeyTable = field(default_factory=KeyTable)
    repeats: dict[str, str] = field(default_factory=dict)  # tensors stored a second time, under another name
    left_over: dict[str, int] = field(default_factory=dict)  # first rows that no rank holds, kept for `merge`

    def split(self, weights: Weights, rank: int) -> Weights:
        def read(name: str) -> Tensor:
            return self.specs[name].padded_shard(weights[name].read()[self.left_over.get(name, 0) :], rank)

        shapes = self._shapes(rank)
        sources = {name: self.repeats.get(name, name) for name in shapes}
        parts = {
            name: LazyTensor(shapes[name], weights[source].dtype, partial(read, source))
            for name, source in sources.items()
        }
        return export_weights(parts, self.table, self.model.config.n_layers)

    def rest(self, weights: Weights) -> Weights:
        return {name: LazyTensor.of(weights[name].read()[:rows]) for name, rows in self.left_over.items()}

    def native_parts(self, file: Weights, rank: int, source: object) -> Weights:
        return import_weights(file, self.table, self._shapes(rank), self.model.config.n_layers, source)

    def merge(self, parts: list[Weights], rest: Weights) -> Weights:
        def read(name: str) -> Tensor:
            shape, dtype = self._sharded_shape(name), parts[0][name].dtype
            full = self.specs[name].merge(lambda rank: parts[rank][name].read(), shape, dtype)
            return torch.cat([rest[name].read(), full]) if name in self.left_over else full

        named = self.model.named_parameters()
        return {
            name: LazyTensor(tuple(parameter.shape), parts[0][name].dtype, partial(read, name))
            for name, parameter in named
        }

    def _sharded_shape(self, name: str) -> tuple[int, ...]:
        rows, *others = self.model.get_parameter(name).shape
        return rows - self.left_over.get(name, 0), *others

    def _shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        shapes = {
            name: spec.shape(self._sharded_shape(name))
            for name, spec in self.specs.items()
            if spec.starts[rank] is not None
        }
        return shapes | {name: shapes[source] for name, source in self.repeats.items()}


def shard_layout(name: str, model: LanguageModel, ranks: int) -> ShardLayout:
    if name not in LAYOUTS:
        raise ConfigError(f"Unknown layout {name}. {suggest(name, LAYOUTS)}")
    if name == "flat":
        return ShardLayout(model, ranks, flat_specs(model, ranks))
    if name == "flash-attn":
        return _flash_attn(model, ranks)
    check_divides(model, ranks, "--layout flat takes any size.")
    return ShardLayout(model, ranks, tensor_parallel_specs(model, ranks))


def _flash_attn(model: LanguageModel, ranks: int) -> ShardLayout:
    form, config = model.flash_attn_format(), model.config
    if form is None:
        raise ConfigError(f"--layout flash-attn holds GPT-2 and OPT, not {config.family}. Use --layout tensor or flat.")
    vocabulary = config.vocab + -config.vocab % _FLASH_VOCABULARY_MULTIPLE
    sizes = [size for size in tensor_sizes(model) if vocabulary % size == 0] if form.splittable else [1]
    if ranks not in sizes:
        raise ConfigError(
            f"flash-attn cannot split this model among {ranks} ranks: its heads, neurons and padded vocabulary of "
            f"{vocabulary:,} must divide, and it may have no embed_dim. Sizes that work: {', '.join(map(str, sizes))}. "
            "--layout flat takes any size."
        )
    specs = tensor_parallel_specs(model, ranks) | {form.positions: ShardSpec.blocks(1, config.dim, ranks)}
    for module, split in module_splits(model).items():
        if split.style is ParallelStyle.VOCAB and f"{module}.weight" in specs:
            specs[f"{module}.weight"] = ShardSpec.blocks(0, vocabulary, ranks)
        if (
            split.style is ParallelStyle.ROWWISE
        ):  # flash-attn adds this bias before the sum, so only one rank may have it
            specs[f"{module}.bias"] = specs[f"{module}.bias"]._replace(starts=(0, *[None] * (ranks - 1)))
    left_over = {form.positions: form.unused_positions} if form.unused_positions else {}
    return ShardLayout(model, ranks, specs, form.table, form.tied_head, left_over)
