"""PyTorch's collectives, named for the gradient that each needs."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard


def to_local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """Every rank that holds a part of `tensor` must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def copy_to_tp_region(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """`x`, which all ranks have, for work that differs between them. Their gradients are summed."""
    if not (torch.is_grad_enabled() and x.requires_grad):
        return x
    return DTensor.from_local(x, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])


def all_reduce(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum over the ranks, for work that is the same on all of them."""
    if not torch.is_grad_enabled():
        torch.distributed.all_reduce(x := x.contiguous(), group=mesh.get_group())
        return x
    return DTensor.from_local(x, mesh, [Partial()], run_check=False).full_tensor()


def all_gather(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Every rank's `x`, [ranks, ...], for work that is the same on all of them."""
    return DTensor.from_local(x[None], mesh, [Shard(0)], run_check=False).full_tensor()


def all_gather_with_partial_grad(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Every rank's `x`, [ranks, ...], for work that differs between them. Their gradients are summed."""
    return DTensor.from_local(x[None], mesh, [Shard(0)], run_check=False).full_tensor(grad_placements=[Partial()])
