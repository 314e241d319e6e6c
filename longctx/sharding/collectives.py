"""PyTorch's collectives with their gradients, as tensor and context parallelism need them."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard


def to_local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """Gather a DTensor. Every rank that holds a shard of it must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def copy_to_tp_region(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The identity, whose backward pass all-reduces the gradient."""
    if not (torch.is_grad_enabled() and x.requires_grad):
        return x
    return DTensor.from_local(x, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])


def all_reduce(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum over the ranks, whose backward pass is the identity."""
    if not torch.is_grad_enabled():
        torch.distributed.all_reduce(x := x.contiguous(), group=mesh.get_group())
        return x
    return DTensor.from_local(x, mesh, [Partial()], run_check=False).full_tensor()


def all_gather(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Stack every rank's `x` to [ranks, ...], for work that is the same on all ranks."""
    return DTensor.from_local(x[None], mesh, [Shard(0)], run_check=False).full_tensor()


def all_gather_with_partial_grad(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """`all_gather` for work that differs between the ranks, whose gradients are therefore summed."""
    return DTensor.from_local(x[None], mesh, [Shard(0)], run_check=False).full_tensor(grad_placements=[Partial()])
