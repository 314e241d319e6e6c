"""From a checkpoint to a model spread over ranks. It is built on the meta device and filled one tensor at a time."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from longctx.checkpoints.assembly import assemble
from longctx.checkpoints.checkpoint import Checkpoint
from longctx.kernels.transfer import to_device
from longctx.models.base import LanguageModel
from longctx.models.registry import materialize, meta_model
from longctx.sharding import ranks
from longctx.sharding.collectives import to_local
from longctx.sharding.shard_folder import own_file
from longctx.sharding.state_dict import tensor_parallel_specs
from longctx.sharding.tensor_parallel import distribute_parameters, split_modules, sum_input_gradients


class Meshes(NamedTuple):
    """The ranks that share weights through FSDP, and those that split each layer."""

    weights: DeviceMesh
    tensor: DeviceMesh


def for_training(checkpoint: Checkpoint, meshes: Meshes, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    # FSDP gathers the weights in `dtype`. The residual stream stays fp32 all the same, as on one device.
    assembly = assemble(replace(checkpoint, config=checkpoint.config.replace(compute_dtype="fp32")))
    model = assembly.model
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(assembly.parameters[name].dtype)
    assembly.freeze()
    if meshes.tensor.size() > 1:
        split_modules(model, meshes.tensor)
        distribute_parameters(model, meshes.tensor)
        sum_input_gradients(model, meshes.tensor)
    if meshes.weights.size() > 1:
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # The embedding and the head stay in the root unit: they may be tied, and the loss reads the head's weight.
        for unit in (*model.layers_in_order(), model):
            fully_shard(unit, mesh=meshes.weights, mp_policy=precision)
        for method in ("loss", "token_losses", "prefill"):
            register_fsdp_forward_method(model, method)
    model.to_empty(device=device)
    model.tie_weights()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            value = assembly.parameters[name].read().to(device)
            if isinstance(parameter, DTensor):
                value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
            to_local(parameter).copy_(to_local(value))
    for name in assembly.quantized:
        assembly.quantize(name, device)
    return model


def for_inference(checkpoint: Checkpoint, device: torch.device) -> LanguageModel:
    """Split over all ranks. Weights are mapped from their files, so a rank reads only its own part."""
    # In a group of their own, a layer's sums cannot meet the message of a rank that has stopped at a mistake.
    mesh, rank = DeviceMesh.from_group(torch.distributed.new_group(), device.type), ranks.rank()
    model = meta_model(checkpoint.config)
    specs, file = tensor_parallel_specs(model, mesh.size()), own_file(Path(checkpoint.name), rank, mesh.size())

    def part(name: str) -> Tensor:
        full = checkpoint.weights[name]
        if file is None:
            return specs[name].shard(full.read(), rank)
        unpadded = len(specs[name].shard(model.get_parameter(name), rank))
        return file[name].read()[:unpadded].to(full.dtype)

    split_modules(model, mesh)
    return materialize(model, ((name, part(name)) for name in specs), device).eval()


def local_gradients(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    return [to_local(parameter.grad) for parameter in parameters if parameter.grad is not None]


def gradient_norm(parameters: Iterable[nn.Parameter]) -> float:
    """The global norm of the gradients, however they are spread over the ranks."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    squares = torch.stack([torch.linalg.vector_norm(to_local(gradient)) for gradient in gradients]).double().square()
    # Summed over all ranks, each entry would count once for every rank that holds a copy of it.
    shares = torch.tensor([_shard_count(gradient) / ranks.world_size() for gradient in gradients], dtype=torch.float64)
    return ranks.all_reduce(squares @ to_device(shares, squares.device)).sqrt().item()


def _shard_count(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward one, FSDP leaves the root's weights gathered, in the compute dtype."""
    if isinstance(model, FSDPModule):
        model.reshard()
