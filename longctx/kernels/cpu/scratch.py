"""Scratch memory in named parts.

A kernel has one function that carves its parts from an address, and returns their record and the address after them.
Carving from MEASURE gives the size to allocate, so the layout is written once.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from longctx.kernels.cpu import bounds
from longctx.kernels.cpu.jit import inline
from longctx.kernels.cpu.records import Address

MEASURE = -(2**40)
# In bytes. Any closer, and one thread's hardware prefetcher keeps taking the next thread's scratch.
THREAD_GAP = 4096
_CACHE_LINE = 64


@intrinsic
def _allow(typing: Any, start: Any, size: Any) -> Any:
    return types.void(types.intp, types.intp), lambda _, builder, __, args: bounds.emit_allow(builder, *args)


@intrinsic
def take_turn(typing: Any, counter: Any) -> Any:
    """Count up the int64 at this address, which threads share, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        one = args[0].type(1)
        return builder.atomic_rmw("add", builder.inttoptr(args[0], one.type.as_pointer()), one, "monotonic")

    return types.intp(types.intp), emit


@inline
def carve(start: Address, words: int) -> tuple[Address, Address]:
    """Return a part of this many 32-bit words, and the start of the next one."""
    _allow(start, 4 * words)
    return start, start + (4 * words + _CACHE_LINE - 1) // _CACHE_LINE * _CACHE_LINE


@inline
def allocate(size: int) -> tuple[Any, Address]:
    """Return a zeroed buffer, for `keep_alive`, and the start of `size` aligned bytes in it."""
    buffer = np.zeros(size + _CACHE_LINE, np.uint8)
    start: Any = np.intp(buffer.ctypes.data)
    return buffer, (start + _CACHE_LINE - 1) // _CACHE_LINE * _CACHE_LINE
