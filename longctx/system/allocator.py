"""Tuning the C allocator for tensors."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_MMAP_THRESHOLD, _SMALL_MMAP_THRESHOLD = 32 * 2**20, 2**19
_reusing = False


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks. By default it returns them, and every step faults the same pages in again.

    This holds for the whole process, so the command line asks for it and the Python API does not.
    """
    global _reusing
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt, _reusing = ctypes.CDLL(None).mallopt, True
        mallopt(_M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Suspend `reuse_freed_memory`, where memory counts for more than time.

    Small blocks that stay pin the freed ones around them, so activation checkpointing would save little otherwise.
    """
    if _reusing:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _SMALL_MMAP_THRESHOLD)
    try:
        yield
    finally:
        if _reusing:
            reuse_freed_memory()
