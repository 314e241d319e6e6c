"""Putting a model where a command was asked to run it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.inference.engine import Engine, EngineConfig
from longctx.inference.native import NativeEngine
from longctx.inference.vllm import VllmEngine
from longctx.loading.distributed import build_on_ranks


@contextmanager
def open_engine(checkpoint: Checkpoint, engine_config: EngineConfig) -> Iterator[Engine]:
    if engine_config.engine == "vllm":
        with TemporaryDirectory(prefix="longctx-vllm-") as folder:
            yield VllmEngine(checkpoint, engine_config, Path(folder))
    else:
        sizes = {"tp_size": engine_config.world_size, "dp_size": engine_config.devices}
        yield NativeEngine(build_on_ranks(checkpoint, engine_config.device, **sizes))
