"""Starting the processes of a job, and the few things that they have to agree on. One process needs none of it."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from longctx.errors import CheckpointError, ConfigError, LongctxError
from longctx.sharding.watchdog import RankProcess, Watchdog
from longctx.system.hardware import pick_device
from longctx.system.threads import divide_threads

_Value = TypeVar("_Value")
_STARTER = "LONGCTX_FIRST_RANK_PID"
_watchdog: Watchdog | None = None


def launch(device: str, devices: int, nodes: int = 1, timeout_minutes: float = 30) -> torch.device:
    """Join the job that torchrun or SLURM started, or else start it by running this command again for each rank."""
    first, world, started = pick_device(device), devices * nodes, _started_by_cluster()
    if world == 1 and started is None:
        return first
    if first.type == "mps":
        raise ConfigError("On mps, a model runs in one process. Drop --world-size and --devices, or use --device cpu.")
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
        from lightning.fabric.strategies import DDPStrategy

        quiet_lightning()
        if started is None and os.environ.get("LOCAL_RANK", "0") == "0":
            os.environ[_STARTER] = str(os.getpid())  # it may be dead by the time that the others can ask the system
            divide_threads(devices)
        elif started is None:
            threading.Thread(
                target=_exit_with, args=(int(os.environ.get(_STARTER, os.getppid())),), daemon=True
            ).start()
        timeout = timedelta(minutes=timeout_minutes)
        strategy, plugins = DDPStrategy(timeout=timeout), cluster_plugins(world)
        plugins[0].validate_settings(devices, nodes)
        Fabric(accelerator=first.type, devices=devices, num_nodes=nodes, strategy=strategy, plugins=plugins).launch()
        _start_watchdog(timeout)
    assert world_size() == world
    return torch.device("cuda", torch.cuda.current_device()) if first.type == "cuda" else first


def _start_watchdog(timeout: timedelta) -> None:
    global _watchdog
    # A connection of its own, which no collective holds up. A job that torchrun restarts gets new keys.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
    names, processes = zip(*all_gather_object((uuid.uuid4().hex, RankProcess.own())), strict=True)
    _watchdog = Watchdog(dist.PrefixStore(f"longctx/{names[0]}", store), rank(), processes)


def leave(status: int) -> None:
    """End a rank of a job. A status other than 0 ends all of them."""
    if _watchdog is not None:
        _watchdog.leave(status)


def fail(error: BaseException) -> None:
    """Show this rank's error, and end all ranks of the job."""
    if _watchdog is not None:
        _watchdog.fail(error)


def quiet_lightning() -> None:
    """Call this after importing Lightning, which sets its own level."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


def cluster_plugins(world: int) -> list[Any]:
    """Lightning would guess by the SLURM job's name, and take a job of one task for one whose ranks srun started."""
    from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment

    from longctx.sharding.slurm import SrunEnvironment

    if world == 1 or not _started_by_cluster():
        return [LightningEnvironment()]
    return [TorchElasticEnvironment() if "TORCHELASTIC_RUN_ID" in os.environ else SrunEnvironment()]


def _started_by_cluster() -> int | None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
    return tasks if tasks > 1 and "SLURM_PTY_PORT" not in os.environ else None  # of `srun --pty`, one has the shell


def _exit_with(parent: int) -> None:
    """Exit once `parent` is gone. Rank 0 watches the ranks that it started, but cannot end them if it is killed."""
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
    # The others may be far from done, or waiting for this rank in a collective of `work`.
    with _watchdog.failing_soon(mistake) if _watchdog and mistake else nullcontext():
        mistakes = all_gather_object(mistake)
    if first := next(filter(None, mistakes), None):
        stop_all(first)
    return result


def stop_all(error: Exception) -> NoReturn:
    """Raise an error that all ranks know. The others wait for rank 0 to report it, and take its status."""
    raise error if rank() == 0 else SystemExit(0)


def on_rank_zero(work: Callable[[], _Value]) -> _Value:
    """Do `work` once, while the others wait, and give all of them its result."""
    return cast(_Value, all_gather_object(on_every_rank(lambda: work() if rank() == 0 else None))[0])


def check_same_model(name: str) -> None:
    """Each rank looks for a run's newest checkpoint by itself, and a run that is training may save one meanwhile."""
    if len(names := set(all_gather_object(name))) > 1:
        stop_all(CheckpointError(f"The ranks opened {' and '.join(sorted(names))}. Name one of them, not its run."))
