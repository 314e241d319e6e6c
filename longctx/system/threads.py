"""Threads for a machine that others use too.

OpenMP's threads spin while they wait for each other. So when one has lost its core, the others waste theirs. What is
set here holds for the whole process, so the command line asks for it and the Python API does not.
"""

import os
import time

import psutil

from longctx.system.cgroups import cpu_limit

_COUNT = "OMP_NUM_THREADS"
_SHORT_SPIN = 300  # libgomp's own 300,000 last for milliseconds
_WAIT, _INTERVAL, _RETRY = 0.05, 0.25, 10.0  # in seconds
_NEGLIGIBLE = 0.35  # of a core

_added: set[str] = set()
_load: "_Load | None" = None


class _Load:
    """The cores that other programs have left to this one while it worked. Those of a lower priority do not count."""

    def __init__(self) -> None:
        self.cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        self._free, self._last_asked = len(self.cores), (time.monotonic(), time.process_time())
        self._since = self._tried_all = time.monotonic()
        self._used = self._used_by_others()

    def free_cores(self) -> int:
        (then, worked), (now, works) = self._last_asked, (time.monotonic(), time.process_time())
        self._last_asked, has_waited = (now, works), now - then > max(_WAIT, 10 * (works - worked))
        if has_waited or now - self._since >= _INTERVAL:
            free = self.measure()
            if now - self._tried_all > _RETRY:  # on a host that is always full, only this wins its share back
                self._free, self._tried_all = len(self.cores), now
            elif not has_waited:
                self._free = free
        return self._free

    def measure(self) -> int:
        """Return the cores that have been free since the last measurement."""
        since, used = self._since, self._used
        self._since, self._used = time.monotonic(), self._used_by_others()
        return max(int(len(self.cores) - (self._used - used) / (self._since - since) + _NEGLIGIBLE), 1)

    def _used_by_others(self) -> float:
        cores = (times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self.cores)
        is_nice = hasattr(os, "nice") and os.nice(0) > 0  # then its own time is counted as theirs is
        return sum(times.user + times.system + (times.nice if is_nice else 0) for times in cores) - time.process_time()


def keep_to_cpu_quota() -> None:
    """Call it before PyTorch is imported, which would start a thread for each of the host's cores."""
    limit = cpu_limit()
    if limit is not None and limit < (psutil.cpu_count(logical=False) or 1):
        _add(_COUNT, max(int(limit), 1))


def spin_briefly_if_busy() -> None:
    """For training, whose sums would change with the number of threads. Call it before PyTorch is imported.

    On an idle machine, waking the threads would cost more than their spinning does.
    """
    if not {_COUNT, "OMP_WAIT_POLICY"} & users_environment().keys():
        load = _Load()
        time.sleep(2 * _WAIT)
        if load.measure() < min(len(load.cores), psutil.cpu_count(logical=False) or 1):
            _add("GOMP_SPINCOUNT", _SHORT_SPIN)


def leave_busy_cores() -> None:
    """For inference: have `usable_threads` follow the machine's load, unless the user has set their number."""
    global _load
    _load = None if _COUNT in users_environment() else _Load()


def usable_threads(wanted: int) -> int:
    return wanted if _load is None else min(wanted, _load.free_cores())


def divide_threads(processes: int) -> None:
    """Lightning divides the cores among its ranks, but would take a count that is set here for the user's own."""
    if _COUNT in _added:
        import torch

        torch.set_num_threads(max(int(os.environ[_COUNT]) // processes, 1))
        os.environ[_COUNT] = str(torch.get_num_threads())


def users_environment() -> dict[str, str]:
    """For other programs, which have their own defaults."""
    return {name: value for name, value in os.environ.items() if name not in _added}


def _add(name: str, value: int) -> None:
    if name not in os.environ:
        os.environ[name] = str(value)
        _added.add(name)
