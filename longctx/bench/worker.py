"""A process for each side of a comparison, so that each has its own peak memory and the sides can take turns."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import psutil
import torch

from longctx.bench.workloads import Job, Measurement, import_engine, workload
from longctx.errors import ResourceError
from longctx.system.allocator import reuse_freed_memory
from longctx.system.threads import leave_busy_cores

# The state of a worker's process.
_work: Callable[[], Measurement]
_after_imports: int


class Worker(ProcessPoolExecutor):
    def __init__(self, job: Job) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._job = job

    def warm_up(self) -> None:
        self._call(_start, self._job)
        self.measure()

    def measure(self) -> Measurement:
        return self._call(_measure)

    def peak_bytes(self) -> int:
        """On a CPU, resident memory above its level after imports. On a GPU, what PyTorch allocated."""
        return self._call(_peak_bytes, self._job.device)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self.submit(function, *arguments).result()
        except BrokenProcessPool:
            job = self._job
            raise ResourceError(
                f"{job.side.engine} was killed at length {job.length:,}, most likely for lack of memory. "
                "Try a shorter --length, or --no-peer."
            ) from None


def _start(job: Job) -> None:
    global _work, _after_imports
    reuse_freed_memory()  # for the peer too
    if job.work != "train":
        leave_busy_cores()
    import_engine(job)
    _after_imports = psutil.Process().memory_info().rss
    _work = workload(job)


def _measure() -> Measurement:
    return _work()


def _peak_bytes(device: str) -> int:
    if device != "cpu":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # there, getrusage would report the parent's peak if that was higher
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM")) - _after_imports
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - _after_imports
