"""Setting OpenMP up for a machine that others use too."""

import os

import psutil

from longctx.system.cgroups import cpu_limit

# A thread that waits spins so many times before it sleeps. With libgomp's 300,000, it holds a core for milliseconds
# while the thread that it waits for has none.
_SPINS = 3000
_COUNT = "OMP_NUM_THREADS"
_added: set[str] = set()


def share_the_machine() -> None:
    """This holds for the whole process, and only before PyTorch is imported, so the command line asks for it."""
    if "OMP_WAIT_POLICY" not in os.environ:
        _add("GOMP_SPINCOUNT", _SPINS)
    limit = cpu_limit()
    if limit is not None and limit < (psutil.cpu_count(logical=False) or 1):
        _add(_COUNT, max(int(limit), 1))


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
