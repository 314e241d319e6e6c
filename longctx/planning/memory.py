"""The memory that training takes, and settings under which it fits."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from longctx.config.arithmetic import ceil_div
from longctx.config.compose import compose
from longctx.config.mesh import Mesh
from longctx.config.overrides import Override, apply_overrides
from longctx.config.presets import CONF_DIR, presets_in
from longctx.config.schema import Experiment
from longctx.display.units import format_bytes
from longctx.errors import ResourceError
from longctx.kernels.cross_entropy import loss_bytes
from longctx.models.base import LanguageModel
from longctx.models.lora import lora_targets
from longctx.models.quantization import quantized_weights, quantizer_for
from longctx.models.registry import meta_model
from longctx.planning.work import CUDA_RUNTIME_BYTES, count_factors, count_parameters, local_parameters
from longctx.sharding.state_dict import tensor_sizes
from longctx.system.allocator import LARGEST_MMAP_THRESHOLD
from longctx.system.hardware import DTYPES, available_memory, pick_device, training_dtype
from longctx.tasks import Task, task_for

# On a CPU: Python, PyTorch, Lightning, and Numba for validation.
_RUNTIME_BYTES = {"cpu": 660 * 2**20, "cuda": CUDA_RUNTIME_BYTES}
_PEFT_BYTES, _NUMBA_BYTES = 50 * 2**20, 125 * 2**20  # on a CPU
# Freed activations that the allocator cannot hand out again at once, as a share of those that are live.
_FRAGMENTATION = {"cpu": 0.4, "cuda": 0.1}
_RANKS_ON_A_NODE = 8
_MAX_RANKS = 1024


def training_memory(
    model: LanguageModel, task: Task, mesh: Mesh, micro_batch: int, device: torch.device
) -> dict[str, int]:
    """Peak bytes of one rank, by use."""
    seq_len, dtype = task.experiment.data.seq_len, training_dtype(task.experiment.trainer.precision, device)
    config, costs, tokens = model.config, model.costs(seq_len), micro_batch * ceil_div(seq_len, mesh.cp_size)
    head = ceil_div(config.vocab, mesh.tp_size), model.head.in_features
    extra = costs.dropout_scores * (device.type == "cpu") + _adapter_activations(model, task, dtype)
    # Tensor parallelism splits all that a layer keeps but the inputs and outputs of its two norms.
    layers = [4 * config.dim + (size + extra - 4 * config.dim) // mesh.tp_size for size in costs.activations]
    # The backward pass of one layer needs about as much again as that layer stored.
    stored = len(layers) * config.dim + max(layers) if config.activation_checkpointing else sum(layers)
    activations = tokens * (stored + max(layers) + 6 * config.dim) * dtype.itemsize
    if mesh.cp_size > 1:  # the gathered keys and values, the part in use, and the gradients of both
        activations += 4 * micro_batch * seq_len * model.cache_size(seq_len, dtype).per_token // mesh.tp_size
    if dtype != torch.float32:  # the residual stream stays fp32, and each projection that learns keeps its own cast
        width = 2 if config.activation_checkpointing else 4 if task.adapter else 10
        activations += tokens * width * config.dim * len(layers)

    head_learns = any(model.get_parameter(name) is model.head.weight for name in task.trained_parameters(model))
    quantizes_head = (quantizer := quantizer_for(config)) is not None and quantizer.converts_head
    dequantized = math.prod(head) * dtype.itemsize * quantizes_head * (not head_learns)
    on_cpu = device.type == "cpu"
    runtime = _RUNTIME_BYTES[device.type] + _PEFT_BYTES * (on_cpu and task.adapter is not None)
    returned = round(activations * _share_returned(model, seq_len, tokens * dtype.itemsize)) if on_cpu else 0
    activations += int((activations - returned) * _FRAGMENTATION[device.type])
    if not task.tunes:  # it first validates after a step, when those activations are gone
        runtime -= min(_NUMBA_BYTES, returned)
    return _parameter_memory(model, task, mesh, dtype) | {
        "activations": activations,
        "loss": loss_bytes(tokens, head, dtype, device, head_learns) + dequantized,
        "runtime": runtime,
    }


def _share_returned(model: LanguageModel, seq_len: int, column_bytes: int) -> float:
    """The share of a CPU's activations that go back to the system when freed. Each column has `column_bytes`."""
    config, costs = model.config, model.costs(seq_len)
    if config.activation_checkpointing:
        return 1
    # About half of a layer's tensors are as wide as the model, and half as its MLP. Dropout adds three of scores.
    half, scores = max(costs.activations) / 2, costs.dropout_scores
    sizes_and_widths = (half, config.dim), (half, 3 * config.dim), (scores, scores / 3)
    large = sum(size for size, width in sizes_and_widths if width * column_bytes >= LARGEST_MMAP_THRESHOLD)
    return large / (2 * half + scores)


def _adapter_activations(model: LanguageModel, task: Task, dtype: torch.dtype) -> int:
    """Per token and layer, the copies of their inputs that LoRA's factors keep: cast, or dropped out with a mask."""
    if (lora := task.adapter) is None:
        return 0
    copies = 1.5 if lora.dropout else dtype != torch.float32
    return round(copies * sum(each.in_features for each in lora_targets(model, lora).values()) / model.config.n_layers)


def _parameter_memory(model: LanguageModel, task: Task, mesh: Mesh, dtype: torch.dtype) -> dict[str, int]:
    """What learns is fp32, with a gradient and two moments. An adapter's base may be narrower, or quantized."""
    config, sizes, names = model.config, local_parameters(model, mesh.tp_size), task.trained_parameters(model)
    formats = quantized_weights(model, names)
    quantized = sum(each.nbytes(model.get_parameter(name).shape) for name, each in formats.items())
    sizes = {name: size for name, size in sizes.items() if name not in formats}
    in_full = sum(sizes[name] for name in names)
    trained, frozen = in_full + count_factors(model, task), sum(sizes.values()) - in_full
    stored = torch.float32 if task.adapter is None else DTYPES.get(config.dtype, dtype)

    in_layers = sum(size for name, size in sizes.items() if "layers." in name)
    in_use = 1 - in_layers * (1 - min(2 / config.n_layers, 1)) / sum(sizes.values())  # all but the other layers
    if mesh.weight_shards > 1:  # FSDP gathers the embedding, the head and two layers, and scatters their gradients
        copies = in_use * 2 * ((trained + frozen) * dtype.itemsize + trained * 4)
    else:  # weights that are cast for a product are kept for its backward pass
        kept = in_use if config.activation_checkpointing else 1
        copies = kept * (trained * (dtype != torch.float32) + frozen * (dtype != stored)) * dtype.itemsize
        copies += 4 * trained * (mesh.replicated and mesh.ranks > 1)  # DDP's buckets
    own = ceil_div(trained, mesh.weight_shards)
    return {
        "weights": 4 * own + stored.itemsize * ceil_div(frozen, mesh.weight_shards) + quantized,
        "gradients": 4 * own,
        "optimizer": 8 * own,
        "working_copies": round(copies),
    }


def memory_of(experiment: Experiment, device: torch.device) -> dict[str, int]:
    task, mesh = task_for(experiment), experiment.mesh
    micro_batch = experiment.data.micro_batch(mesh.dp_size)
    return training_memory(meta_model(task.planned_config()), task, mesh, micro_batch, device)


def smallest_layout(experiment: Experiment, size: int, device: torch.device) -> str:
    """Overrides for the least power of two of devices of `size` bytes, one sequence at a time. FSDP comes first."""
    task, data = task_for(experiment), experiment.data
    model = meta_model(task.planned_config())
    tensors = [1] if model.config.is_quantized else tensor_sizes(model)
    powers = [2**n for n in range(_MAX_RANKS.bit_length())]
    for ranks, context, tensor in product(powers, powers, powers[: _RANKS_ON_A_NODE.bit_length()]):
        mesh = Mesh(ranks // (context * tensor), context, tensor)
        divides = mesh.dp_size > 0 and data.global_batch_size % mesh.dp_size == 0 and context <= data.seq_len
        if divides and tensor in tensors and sum(training_memory(model, task, mesh, 1, device).values()) <= size:
            settings = {
                "strategy": "single" if ranks == 1 else "cp" if context > 1 else "fsdp_tp" if tensor > 1 else "fsdp",
                "strategy.context_parallel": context,
                "strategy.tensor_parallel": tensor,
                "trainer.devices": min(ranks, _RANKS_ON_A_NODE),
                "trainer.num_nodes": ceil_div(ranks, _RANKS_ON_A_NODE),
            }
            layout = " ".join(f"{key}={value}" for key, value in settings.items() if value != 1)
            return f"{layout} data.micro_batch_size=1"
    return f"none of up to {_MAX_RANKS:,} devices; try model.activation_checkpointing=true or a shorter data.seq_len"


def check_training_fits(experiment: Experiment) -> None:
    """Stop a run that would exhaust memory, and name settings that would not."""
    if not experiment.trainer.check_memory:
        return
    device = pick_device(experiment.trainer.accelerator)
    needed, available = _memory_of(experiment, device), available_memory(device)
    if needed <= available:
        return
    fitting = (
        (change, size) for change, smaller in _smaller(experiment) if (size := _memory_of(smaller, device)) <= available
    )
    change, size = next(fitting, (None, 0))
    advice = (
        f"This would fit, in {format_bytes(size)}: {change}" if change else "No smaller form of this model would fit."
    )
    if change and experiment.stages:
        advice += "\nWhere a stage has its own seq_len or micro_batch_size, make that change in `stages`."
    raise ResourceError(
        f"Training needs about {format_bytes(needed)} of memory, and {format_bytes(available)} is available on the "
        f"{'GPU' if device.type == 'cuda' else 'CPU'}.\n{advice}\n"
        "`longctx plan` with the same overrides shows where the memory goes, and with --device-memory, how many "
        "devices it would take. trainer.check_memory=false starts anyway."
    )


def _memory_of(experiment: Experiment, device: torch.device) -> int:
    """The memory of one GPU rank, or of all the CPU ranks of a node."""
    return sum(memory_of(experiment, device).values()) * (experiment.devices if device.type == "cpu" else 1)


def _smaller(experiment: Experiment) -> Iterator[tuple[str, Experiment]]:
    """Overrides that save memory, from those that leave the result alone to those that change the model."""

    def attempt(changes: dict[str, Any]) -> tuple[str, Experiment]:
        smaller = Experiment.parse(apply_overrides(experiment.to_dict(), map(Override._make, changes.items())))
        return " ".join(f"{key.removesuffix('.name')}={value}" for key, value in changes.items()), smaller

    task, data = task_for(experiment), experiment.data
    micro_batch, seq_len, config = data.micro_batch(experiment.mesh.dp_size), data.seq_len, task.planned_config()
    changes: dict[str, Any] = {}
    while micro_batch > 1:
        changes["data.micro_batch_size"] = micro_batch = micro_batch // 2
        yield attempt(changes)
    if not config.activation_checkpointing:
        changes["model.activation_checkpointing"] = "true"
        yield attempt(changes)
    if task.with_frozen_base is not None:
        yield attempt(adapted := changes | task.with_frozen_base)
        if experiment.mesh.tp_size == 1:  # quantized weights cannot be split
            yield attempt(adapted | {"model.quantization": "nf4"})
    while seq_len > 256:
        seq_len //= 2
        yield attempt(changes | {"data.seq_len": seq_len})
    if experiment.checkpoint is None:  # a wide model cut to two layers would fit, and be no model that anyone wants
        others = {name: compose([Override("model", name)]) for name in presets_in(CONF_DIR, "model")}
        sizes = {
            name: count_parameters(meta_model(task_for(other).planned_config()))
            for name, other in others.items()
            if other.model["family"] == config.family
        }
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            yield f"model={name}, with its own settings", others[name]
