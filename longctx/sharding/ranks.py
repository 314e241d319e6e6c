"""Starting the processes of a job, and the few things that they have to agree on. Alone, none of it does anything."""

import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from longctx.errors import ConfigError, LongctxError
from longctx.hardware import pick_device

_Value = TypeVar("_Value")


def launch(device: str, devices: int, nodes: int = 1) -> torch.device:
    """Join the job that torchrun or SLURM started or else start it, by running this command once more for each rank."""
    first, world = pick_device(device), devices * nodes
    started = int(os.environ.get("WORLD_SIZE") or (os.environ.get("SLURM_STEP_NUM_TASKS") if world > 1 else 0) or world)
    if started != world:
        raise ConfigError(
            f"{started} processes were started, but the command asks for {devices} on each of {nodes} nodes. "
            "Make the two agree: trainer.devices and trainer.num_nodes, or --world-size or --devices."
        )
    if world == 1:
        return first
    pick_device(f"{first.type}:{devices - 1}")
    if not dist.is_initialized():
        from lightning.fabric import Fabric

        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        Fabric(accelerator=first.type, devices=devices, num_nodes=nodes, strategy="ddp").launch()
    return torch.device("cuda", torch.cuda.current_device()) if first.type == "cuda" else first


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def from_all(value: _Value) -> list[_Value]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def total(x: torch.Tensor) -> torch.Tensor:
    """In place, the sum over all ranks."""
    if world_size() > 1:
        dist.all_reduce(x)
    return x


def on_first_rank(work: Callable[[], _Value]) -> _Value:
    """Do `work` once, while the others wait, and give all of them its result."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [work()]
        except LongctxError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], LongctxError):
        # The first rank reports it. A failing status from another would have the launcher kill that one first.
        raise outcome[0] if rank() == 0 else SystemExit(0)
    return outcome[0]
