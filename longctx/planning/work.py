"""The arithmetic, the reading and the sending that a model takes."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from longctx.config.arithmetic import ceil_div
from longctx.config.mesh import Mesh
from longctx.config.schema import DataConfig
from longctx.models.base import LanguageModel
from longctx.models.costs import Costs
from longctx.models.layers import ExpertLinear, Router
from longctx.models.lora import lora_targets
from longctx.models.quantization import quantized_weights
from longctx.models.splits import ParallelStyle
from longctx.sharding.state_dict import module_splits, tensor_parallel_specs
from longctx.tasks import Task

CUDA_RUNTIME_BYTES = 480 * 2**20  # CUDA's context and workspaces
_Matrix = torch.nn.Linear | Router | ExpertLinear


def count_parameters(model: LanguageModel) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def count_trained(model: LanguageModel, task: Task) -> int:
    in_full = sum(model.get_parameter(name).numel() for name in task.trained_parameters(model))
    return in_full + count_factors(model, task)


def count_factors(model: LanguageModel, task: Task) -> int:
    """The entries of the task's adapter."""
    if (lora := task.adapter) is None:
        return 0
    return lora.rank * sum(module.in_features + module.out_features for module in lora_targets(model, lora).values())


def training_flops_per_token(model: LanguageModel, seq_len: int, task: Task | None = None) -> float:
    """Forward and backward, not counting what is recomputed. Under an adapter, frozen matrices take no gradient."""
    costs = model.costs(seq_len)
    full = 3 * (_weight_flops(model, costs) + costs.mixing_flops)
    if task is None or task.adapter is None:
        return full
    trained = {model.get_parameter(name) for name in task.trained_parameters(model)}
    frozen = {name: module for name, module in _matrices(model).items() if module.weight not in trained}
    return full - _flops_in(frozen, costs) + 6 * count_factors(model, task)


def prefill_flops(model: LanguageModel, context: int) -> float:
    costs, head = model.costs(context), 2 * model.head.weight.numel()
    once = head + _weight_flops(model, costs, only=costs.prefill_skips) + costs.prefill_skipped_flops
    return (_weight_flops(model, costs) + costs.mixing_flops - once) * context + once


def weight_bytes(model: LanguageModel, dtype: torch.dtype, only: Collection[Tensor] | None = None) -> int:
    """The size of the parameters, or of `only` some, where those that are not quantized have `dtype`."""
    return sum(size for each, size in _sizes(model, dtype).items() if only is None or each in only)


def cache_bytes(model: LanguageModel, context: int, dtype: torch.dtype) -> int:
    return model.cache_size(context, dtype).total(context)


def decode_bytes(model: LanguageModel, context: int, batch: int, weights: torch.dtype, cache: torch.dtype) -> int:
    """The least that one decoding step reads: the matrices, and every row's cache, once."""
    held, reads = cache_bytes(model, context, cache), model.step_reads(batch)
    shares = {module.weight: reads.matrices.get(name, 1) for name, module in _matrices(model).items()}
    matrices = sum(shares.get(each, 0) * size for each, size in _sizes(model, weights).items())
    return round(matrices + batch * held * reads.cache)


def local_parameters(model: LanguageModel, tensor_ranks: int) -> dict[str, int]:
    """Entries of each parameter on one rank of tensor parallelism."""
    specs = tensor_parallel_specs(model, tensor_ranks)
    return {name: math.prod(specs[name].shape(parameter.shape)) for name, parameter in model.named_parameters()}


def bytes_sent(model: LanguageModel, data: DataConfig, mesh: Mesh, dtype: torch.dtype, task: Task) -> dict[str, int]:
    """What one rank sends in an optimizer step, if gathering n bytes sends n (ranks - 1) / ranks."""
    config, sequences = model.config, data.global_batch_size // mesh.dp_size
    own, factors = local_parameters(model, mesh.tp_size), count_factors(model, task)
    sharing = mesh.dp_size * mesh.cp_size
    trained = task.trained_parameters(model)
    gradients = sum(own[name] for name in trained) + factors
    gathered = sum(own.values()) - sum(own[name] for name in quantized_weights(model, trained)) + factors
    if mesh.replicated:  # one all-reduce of fp32 gradients, which is a scatter and a gather
        weights = 2 * 4 * gradients
    else:  # for each micro-batch, the weights are gathered twice and fp32 gradients scattered
        weights = ceil_div(sequences, data.micro_batch(mesh.dp_size)) * (2 * dtype.itemsize * gathered + 4 * gradients)

    # Each branch of a layer ends in a row-parallel module. It all-reduces its output, and its input's gradient.
    # The embedding's output and the gradient of the head's input are two more.
    passes, splits = model.costs(data.seq_len).passes, module_splits(model)
    branches = sum(passes(name) for name, split in splits.items() if split.style is ParallelStyle.ROWWISE)
    sums = branches * (3 if config.activation_checkpointing else 2) + 2
    activations = 2 * sums * sequences * data.seq_len // mesh.cp_size * config.dim * dtype.itemsize

    # What a cache would hold is gathered, and its gradient scattered.
    cache = model.cache_size(data.seq_len, dtype)
    edges = mesh.cp_size * (cache.in_windows // 2 + cache.in_states)
    past = 2 * sequences * (cache.per_token * data.seq_len + edges) // mesh.tp_size
    sizes = {"weights": (weights, sharing), "tensor": (activations, mesh.tp_size), "context": (past, mesh.cp_size)}
    return {name: size * (ranks - 1) // ranks for name, (size, ranks) in sizes.items()}


def _weight_flops(model: LanguageModel, costs: Costs, only: tuple[str, ...] = ("",)) -> int:
    return _flops_in({name: module for name, module in _matrices(model).items() if name.startswith(only)}, costs)


def _flops_in(matrices: Mapping[str, _Matrix], costs: Costs) -> int:
    return sum(costs.passes(name) * _flops_of(module) for name, module in matrices.items())


def _flops_of(module: _Matrix) -> int:
    return round(2 * module.weight.numel() * (module.active_share if isinstance(module, ExpertLinear) else 1))


def _matrices(model: LanguageModel) -> dict[str, _Matrix]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _Matrix)}


def _sizes(model: LanguageModel, dtype: torch.dtype) -> dict[Tensor, int]:
    formats = quantized_weights(model)
    return {
        each: formats[name].nbytes(each.shape) if name in formats else each.numel() * dtype.itemsize
        for name, each in model.named_parameters()
    }
