"""Putting a model where a command was asked to run it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.engines.base import Engine, Placement
from longctx.engines.native import NativeEngine
from longctx.engines.vllm import VllmEngine
from longctx.loading import build_on_ranks


@contextmanager
def open_engine(checkpoint: Checkpoint, placement: Placement) -> Iterator[Engine]:
    if placement.engine == "vllm":
        with TemporaryDirectory(prefix="longctx-vllm-") as folder:
            yield VllmEngine(checkpoint, placement, Path(folder))
    else:
        sizes = {"parts": placement.world_size, "copies": placement.devices}
        yield NativeEngine(build_on_ranks(checkpoint, placement.device, **sizes))
