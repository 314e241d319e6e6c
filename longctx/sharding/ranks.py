"""Starting the processes of a job, and the few things that they have to agree on. Alone, none of it does anything."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from longctx.errors import CheckpointError, ConfigError, LongctxError
from longctx.system.hardware import pick_device

_Value = TypeVar("_Value")
_STARTER = "LONGCTX_FIRST_RANK_PID"


def launch(device: str, devices: int, nodes: int = 1) -> torch.device:
    """Join the job that torchrun or SLURM started, or else start it by running this command again for each rank."""
    first, world, started = pick_device(device), devices * nodes, _started_by_cluster()
    if world == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        return first
    if started not in (None, world):
        raise ConfigError(
            f"{started} processes were started, but the command asks for {devices} on each of {nodes} nodes. "
            "Make the two agree: trainer.devices and trainer.num_nodes, or --world-size or --devices."
        )
    if started is None and nodes > 1 and "NODE_RANK" not in os.environ:
        raise ConfigError(f"trainer.num_nodes={nodes}, but nothing starts the other nodes. Use torchrun or srun.")
    pick_device(f"{first.type}:{devices - 1}")
    if world > 1 and not dist.is_initialized():
        from lightning.fabric import Fabric

        quiet_lightning()
        if started is None and os.environ.get("LOCAL_RANK", "0") == "0":
            os.environ[_STARTER] = str(os.getpid())  # it may be dead by the time that the others can ask the system
        elif started is None:
            threading.Thread(
                target=_exit_with, args=(int(os.environ.get(_STARTER, os.getppid())),), daemon=True
            ).start()
        plugins = cluster_plugins(world)
        Fabric(accelerator=first.type, devices=devices, num_nodes=nodes, strategy="ddp", plugins=plugins).launch()
    assert world_size() == world
    return torch.device("cuda", torch.cuda.current_device()) if first.type == "cuda" else first


def leave(status: int) -> None:
    """End a rank without Python's shutdown, which aborts if a gloo thread is still releasing a collective's tensors."""
    if dist.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def quiet_lightning() -> None:
    """Call this after importing Lightning, which sets its own level."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


def cluster_plugins(world: int) -> list[Any]:
    """Left to itself, Lightning takes any SLURM job for one whose ranks srun has started."""
    from lightning.fabric.plugins.environments import LightningEnvironment

    return [] if world > 1 and _started_by_cluster() else [LightningEnvironment()]


def _started_by_cluster() -> int | None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
    return tasks if tasks > 1 else None


def _exit_with(parent: int) -> None:
    """Rank 0 watches the ones that it started. Without this, nothing would end them if it were killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather_object(value: _Value) -> list[_Value]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def all_reduce(x: torch.Tensor) -> torch.Tensor:
    """Sum `x` over all ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(x)
    return x


def on_every_rank(work: Callable[[], _Value]) -> _Value:
    """Do `work` everywhere. If one rank meets a user's mistake, all of them stop, and the first reports it."""
    if world_size() == 1:
        return work()
    mistake = None
    try:
        result = work()
    except (LongctxError, OSError) as error:
        mistake = error
    if first := next(filter(None, all_gather_object(mistake)), None):
        stop_all(first)
    return result


def stop_all(error: Exception) -> NoReturn:
    """Raise an error that all ranks know. The others exit quietly, or the launcher would kill rank 0 first."""
    raise error if rank() == 0 else SystemExit(0)


def on_rank_zero(work: Callable[[], _Value]) -> _Value:
    """Do `work` once, while the others wait, and give all of them its result."""
    return cast(_Value, all_gather_object(on_every_rank(lambda: work() if rank() == 0 else None))[0])


def check_same_model(name: str) -> None:
    """Each rank looks for a run's newest checkpoint by itself, and a run that is training may save one meanwhile."""
    if len(names := set(all_gather_object(name))) > 1:
        stop_all(CheckpointError(f"The ranks opened {' and '.join(sorted(names))}. Name one of them, not its run."))
