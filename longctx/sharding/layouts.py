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
    merge_state_dicts,
    module_splits,
    shard_state_dict,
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
    unsharded_rows: dict[str, int] = field(default_factory=dict)  # first rows that no rank holds, kept for `merge`

    def split(self, weights: Weights, rank: int) -> Weights:
        kept = weights | {name: weights[name].rows(slice(rows, None)) for name, rows in self.unsharded_rows.items()}
        shards = shard_state_dict(kept, self.specs, rank)
        shards |= {name: shards[source] for name, source in self.repeats.items()}
        return export_weights(shards, self.table, self.model.config.n_layers)

    def rest(self, weights: Weights) -> Weights:
        return {name: LazyTensor.of(weights[name].read()[:rows]) for name, rows in self.unsharded_rows.items()}

    def native_parts(self, file: Weights, rank: int, source: object) -> Weights:
        return import_weights(file, self.table, self._shapes(rank), self.model.config.n_layers, source)

    def merge(self, shards: list[Weights], rest: Weights) -> Weights:
        merged = merge_state_dicts(shards, self.specs, {name: self._sharded_shape(name) for name in self.specs})

        def with_first_rows(name: str) -> Tensor:
            return torch.cat([rest[name].read(), merged[name].read()])

        return merged | {
            name: LazyTensor(
                tuple(self.model.get_parameter(name).shape), merged[name].dtype, partial(with_first_rows, name)
            )
            for name in self.unsharded_rows
        }

    def _sharded_shape(self, name: str) -> tuple[int, ...]:
        rows, *others = self.model.get_parameter(name).shape
        return rows - self.unsharded_rows.get(name, 0), *others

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
        if split.style is ParallelStyle.ROWWISE:  # flash-attn adds this bias before the sum, so one rank alone has it
            specs[f"{module}.bias"] = specs[f"{module}.bias"]._replace(starts=(0, *[None] * (ranks - 1)))
    unsharded_rows = {form.positions: form.unused_positions} if form.unused_positions else {}
    return ShardLayout(model, ranks, specs, form.table, form.tied_head, unsharded_rows)
