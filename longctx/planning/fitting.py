"""Whether training fits in memory, and the settings or the devices with which it would."""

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
from longctx.models.registry import meta_model
from longctx.planning.memory import memory_of, training_memory
from longctx.planning.work import count_parameters
from longctx.sharding.state_dict import tensor_sizes
from longctx.system.hardware import available_memory, pick_device
from longctx.tasks import task_for

_RANKS_ON_A_NODE = 8
_MAX_RANKS = 1024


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
    needed, available = _device_bytes(experiment, device), available_memory(device)
    if needed <= available:
        return
    fitting = (
        (change, size)
        for change, smaller in _smaller(experiment)
        if (size := _device_bytes(smaller, device)) <= available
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


def _device_bytes(experiment: Experiment, device: torch.device) -> int:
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
