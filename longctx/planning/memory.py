"""The memory that training takes."""

import math

import torch

from longctx.config.arithmetic import ceil_div
from longctx.config.mesh import Mesh
from longctx.config.schema import Experiment
from longctx.kernels.cross_entropy import loss_bytes
from longctx.models.base import LanguageModel
from longctx.models.lora import lora_targets
from longctx.models.quantization import quantized_weights, quantizer_for
from longctx.models.registry import meta_model
from longctx.planning.work import CUDA_RUNTIME_BYTES, count_factors, local_parameters
from longctx.system.allocator import LARGEST_MMAP_THRESHOLD
from longctx.system.hardware import DTYPES, training_dtype
from longctx.tasks import Task, task_for

# On a CPU: Python, PyTorch, Lightning, and Numba for validation.
_RUNTIME_BYTES = {"cpu": 660 * 2**20, "cuda": CUDA_RUNTIME_BYTES}
_PEFT_BYTES, _NUMBA_BYTES = 50 * 2**20, 125 * 2**20  # on a CPU
# Freed activations that the allocator cannot hand out again at once, as a share of those that are live.
_FRAGMENTATION = {"cpu": 0.4, "cuda": 0.1}


def training_memory(
    model: LanguageModel, task: Task, mesh: Mesh, micro_batch: int, device: torch.device
) -> dict[str, int]:
    """Peak bytes of one rank, by use."""
    seq_len, dtype = task.experiment.data.seq_len, training_dtype(task.experiment.trainer.precision, device)
    config, costs, tokens = model.config, model.costs(seq_len), micro_batch * ceil_div(seq_len, mesh.cp_size)
    head = ceil_div(config.vocab, mesh.tp_size), model.head.in_features
    scores = costs.dropout_scores * 4 // dtype.itemsize * (device.type == "cpu")  # SDPA keeps them in fp32
    extra = scores + _adapter_activations(model, task, dtype)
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
    returned = round(activations * _share_returned(model, seq_len, tokens * dtype.itemsize, scores)) if on_cpu else 0
    activations += int((activations - returned) * _FRAGMENTATION[device.type])
    if not task.tunes:  # it first validates after a step, when those activations are gone
        runtime -= min(_NUMBA_BYTES, returned)
    return _parameter_memory(model, task, mesh, dtype) | {
        "activations": activations,
        "loss": loss_bytes(tokens, head, dtype, device, head_learns) + dequantized,
        "runtime": runtime,
    }


def _share_returned(model: LanguageModel, seq_len: int, column_bytes: int, scores: int) -> float:
    """The share of a CPU's activations that go back to the system when freed. Each column has `column_bytes`."""
    config, costs = model.config, model.costs(seq_len)
    if config.activation_checkpointing:
        return 1
    # About half of a layer's tensors are as wide as the model, and half as its MLP. Dropout adds three of scores.
    half = max(costs.activations) / 2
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
