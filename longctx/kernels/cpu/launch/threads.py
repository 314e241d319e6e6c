"""Numba's threads, and the notice that it is compiling."""

import logging
import sys
import threading
from functools import cache
from typing import Any

import numba
import torch
from numba.core import event
from numba.core.registry import CPUDispatcher

from longctx.system.threads import usable_threads

log = logging.getLogger(__name__)

# With OpenMP, Numba shares PyTorch's threads. A second pool would fight them for the cores, and halve the speed.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
_told = threading.local()
_last: dict[int, int] = {}  # the shares for the count that was set last, which a new Python thread inherits


class _FirstCompilation(event.Listener):
    """Explains the wait. Loading a kernel from the disk cache raises no such event."""

    announced = False

    def on_start(self, _: object) -> None:
        if not self.announced:
            self.announced = True
            log.info("Compiling CPU kernels that have not been used here before. They are kept for later runs.")

    def on_end(self, _: object) -> None: ...


event.register("numba:compile", _FirstCompilation())


class _TakingTurns(CPUDispatcher):
    """A kernel that one Python thread calls at a time."""

    _turn = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        with self._turn:
            return super().__call__(*arguments)


@cache
def _guard_workqueue() -> None:
    """Without OpenMP or TBB, Numba has a pool of its own, which aborts the process if two threads use it at once."""
    if numba.threading_layer() == "workqueue":
        log.warning("Numba finds no OpenMP, so the CPU kernels are slower. On Linux, install libgomp.")
        loops = (vars(module) for name, module in list(sys.modules.items()) if name.startswith("longctx.kernels.cpu."))
        for each in (x for names in loops for x in names.values() if isinstance(x, CPUDispatcher)):
            each.__class__ = _TakingTurns


def thread_count() -> int:
    """Return into how many shares a kernel divides its work. On a busy machine fewer threads take the same shares."""
    if (threads := torch.get_num_threads()) != getattr(_told, "threads", None):
        _told.shares, _told.threads = _last.get(threads, threads), None
    if (threads := usable_threads(_told.shares)) != _told.threads:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # also as starting Numba's pool resets OpenMP's count
        _guard_workqueue()
        _told.threads = threads
        _last.clear()
        _last[threads] = _told.shares
    return _told.shares
