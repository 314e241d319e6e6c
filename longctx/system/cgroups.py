"""The limits that a container, SLURM or systemd has set for this process. Any group above its own may hold one."""

from collections.abc import Iterator
from pathlib import Path

_ROOT, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_limit() -> int | None:
    """Return bytes, or None without a limit."""
    return min((numbers[0] for numbers in _limits("memory", "memory.max", "memory.limit_in_bytes")), default=None)


def cpu_limit() -> float | None:
    """Return how many cores' time the process may use, or None without a limit."""
    limits = _limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((quota / period for quota, period in limits), default=None)


def _limits(controller: str, name: str, *names_in_version_1: str) -> Iterator[list[int]]:
    for folder in _folders(controller):
        words = [word for each in (name, *names_in_version_1) for word in _text_of(folder / each).split()]
        if words and words[0].isdigit():  # no limit is "max" or -1
            yield list(map(int, words))


def _folders(controller: str) -> Iterator[Path]:
    for line in _text_of(_OWN_GROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            group = Path(path.lstrip("/"))
            yield from (_ROOT / controllers / each for each in (group, *group.parents))


def _text_of(path: Path) -> str:
    """A file that is missing, or that a sandbox hides, sets no limit."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
