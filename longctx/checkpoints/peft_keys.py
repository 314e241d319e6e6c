"""An adapter's tensors under the names that peft gives them on the transformers model, in either direction.

transformers may fuse what we keep apart, as GPT-2's `c_attn` does q, k and v. Their adapters are then written as one,
with the A's stacked and a block-diagonal B. A fused adapter from peft is read as one for each part, with the same A.
"""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longctx.checkpoints.adapter import Adapter, Factors
from longctx.checkpoints.key_tables import Shapes, export_weights, import_weights, keys_of_tensors
from longctx.checkpoints.weights import LazyTensor, Weights, check_weights
from longctx.errors import CheckpointError, ConfigError, abridge
from longctx.models.keys import Key, KeyTable

_PREFIX = "base_model.model."
_A, _B = ".lora_A.weight", ".lora_B.weight"
_COPY = re.compile(r"\.(modules_to_save|original_module)\.")


class PeftNames(NamedTuple):
    """The model as peft sees it, in which a tied matrix has both of its names."""

    table: KeyTable
    shapes: Shapes
    layers: int

    @property
    def keys(self) -> list[Key]:
        return keys_of_tensors(self.table, self.shapes, self.layers)

    def adapted(self, modules: Collection[str]) -> dict[str, Key]:
        """The foreign modules that hold any of these."""
        return {
            _module(key.foreign): key
            for key in self.keys
            if any(_module(name) in modules for name in key.native) and key.foreign.endswith(".weight")
        }

    def saved(self, trained: Collection[str]) -> list[Key]:
        """All tensors of the foreign modules that hold any of these weights: peft saves modules whole."""
        keys = self.keys
        modules = {_module(key.foreign) for key in keys if any(name in trained for name in key.native)}
        return [key for key in keys if _module(key.foreign) in modules]


def check_exportable(adapter: Adapter, names: PeftNames) -> None:
    if both := names.adapted(adapter.factors).keys() & {_module(key.foreign) for key in names.saved(adapter.trained)}:
        raise ConfigError(
            f"transformers fuses several projections in {abridge(both, 1)}, and peft cannot adapt one of them and "
            "train another in full. Change task.lora.targets or task.lora.extra_params."
        )


def export_tensors(
    adapter: Adapter, weights: Weights, trained: Collection[str], names: PeftNames
) -> tuple[Weights, dict[str, Factors], list[str]]:
    """The tensors of peft's file, the factors among them by foreign module, and the modules that are saved in full."""
    factors, in_full = _fused_factors(adapter, names), [name for key in names.saved(trained) for name in key.native]
    saved = export_weights({name: weights[name] for name in in_full}, names.table, names.layers)
    pairs = {module + end: lazy for module, each in factors.items() for end, lazy in ((_A, each.a), (_B, each.b))}
    file = {_PREFIX + name: lazy for name, lazy in (pairs | saved).items()}
    return file, factors, list(dict.fromkeys(map(_module, saved)))


def _fused_factors(adapter: Adapter, names: PeftNames) -> dict[str, Factors]:
    """The factors by foreign module. The parts of a fused module share one rank and one alpha."""
    exported = {}
    for module, key in names.adapted(adapter.factors).items():
        parts = [adapter.factors.get(_module(name)) for name in key.native]
        blocks = [
            torch.zeros(names.shapes[name][0], 0) if part is None else part.b.read()
            for name, part in zip(key.native, parts, strict=True)
        ]
        a = torch.cat([part.a.read() for part in parts if part])
        alpha = sum(part.alpha for part in parts if part)
        exported[module] = Factors(LazyTensor.of(a), LazyTensor.of(torch.block_diag(*blocks)), alpha)
    return exported


def saved_vocabulary(file: Weights, names: PeftNames, matrices: Collection[str]) -> int | None:
    """The number of tokens in the adapter's own copy of any of these native `matrices`, which may have been resized."""
    found = _by_foreign_name(file, names.table)
    saved = (found[key.foreign].shape for key in names.keys if key.native[0] in matrices and key.foreign in found)
    return next((shape[0] for shape in saved if shape), None)


def import_tensors(
    file: Weights,
    names: PeftNames,
    alpha_of: Callable[[str, int], float],
    modules: Collection[str],
    trained_apart: bool,
    source: object,
) -> tuple[dict[str, Factors], Weights]:
    """Native factors, and the weights that replace the base's. A tensor that fits nowhere is an error.

    `modules` are the native ones that may have factors. If they were `trained_apart`, all of them do.
    """
    found = _by_foreign_name(file, names.table)
    factors: dict[str, Factors] = {}
    for module, key in names.adapted(modules).items():
        if pair := {module + end: found.pop(module + end) for end in (_A, _B) if module + end in found}:
            rows, inputs = [names.shapes[name][0] for name in key.native], names.shapes[key.native[0]][1]
            rank = pair[module + _A].shape[0] if module + _A in pair else pair[module + _B].shape[-1]
            check_weights(pair, {module + _A: (rank, inputs), module + _B: (sum(rows), rank)}, source)
            fused = Factors(pair[module + _A], pair[module + _B], alpha_of(module, rank))
            factors |= _parts(fused, dict(zip(map(_module, key.native), rows, strict=True)), modules, trained_apart)

    saved = [key for key in names.keys if key.foreign in found]
    if unknown := found.keys() - {key.foreign for key in saved}:
        raise CheckpointError(
            f"{source} holds {abridge(unknown, 3)}, which the base has no place for. Check that it is the adapter's "
            "own base. An adapter on the embedding or the head has to be merged with peft first."
        )
    if not factors or (trained_apart and factors.keys() != set(modules)):
        raise CheckpointError(f"{source} lacks LoRA factors. Fetch or copy the adapter again.")
    shapes = {name: names.shapes[name] for key in saved for name in key.native}
    return factors, import_weights(found, names.table, shapes, names.layers, source)


def _by_foreign_name(file: Weights, table: KeyTable) -> Weights:
    """Beside a module that it trained in full, peft may save its two wrapped copies, which repeat it and the base."""
    found = {
        table.renamed(name.removeprefix(_PREFIX)).replace(".base_layer.", "."): lazy for name, lazy in file.items()
    }
    return {name: lazy for name, lazy in found.items() if not (_COPY.search(name) and _COPY.sub(".", name) in found)}


def _parts(fused: Factors, rows: dict[str, int], modules: Collection[str], trained_apart: bool) -> dict[str, Factors]:
    chosen = [module for module in rows if module in modules]
    rank, parts = fused.rank // len(chosen) if trained_apart else fused.rank, {}
    for index, module in enumerate(chosen):
        start = sum(list(rows.values())[: list(rows).index(module)])
        outputs, inner = slice(start, start + rows[module]), slice(index * rank, (index + 1) * rank)
        inner = inner if trained_apart else slice(None)
        a = LazyTensor((rank, fused.a.shape[1]), torch.float32, partial(_read, fused.a, inner, slice(None)))
        b = LazyTensor((rows[module], rank), torch.float32, partial(_read, fused.b, outputs, inner))
        parts[module] = Factors(a, b, fused.alpha * rank / fused.rank)
    return parts


def _read(lazy: LazyTensor, rows: slice, columns: slice) -> Tensor:
    return lazy.read()[rows, columns].float()


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0]
