"""The bounds-checked mode, which LONGCTX_CHECK_BOUNDS=1 turns on before the kernels are imported.

Every tensor and every part of a scratch buffer that a kernel gets is then a known region. A load or a store must stay
in the region that its pointer started in. One that does not is counted, and goes to a spare buffer instead.
"""

import os
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cfunc, types

ENABLED = os.environ.get("LONGCTX_CHECK_BOUNDS") == "1"

# The registry is these counters, the spare buffer's address, and then a start and a stop for each region.
_REGIONS, _VIOLATIONS, _SPARE, _FIRST = range(4)
_MOST_REGIONS = 2**16
_SIGNATURE = types.intp(types.CPointer(types.intp), types.intp, types.intp, types.intp)
_registry, _spare = np.zeros(_FIRST + 2 * _MOST_REGIONS * ENABLED, np.intp), np.zeros(1024, np.uint8)
_registry[_SPARE] = _spare.ctypes.data


def _allow(registry: Any, _: int, address: int, size: int) -> int:
    """Add a region. Those that it overlaps have been freed."""
    end = _FIRST
    for at in range(_FIRST, _FIRST + 2 * registry[_REGIONS], 2):
        if (registry[at + 1] <= address or address + size <= registry[at]) and end < 2 * _MOST_REGIONS:
            registry[end], registry[end + 1] = registry[at], registry[at + 1]
            end += 2
    registry[end], registry[end + 1] = address, address + size
    registry[_REGIONS] = (end - _FIRST) // 2 + 1
    return address


def _check(registry: Any, base: int, address: int, size: int) -> int:
    for at in range(_FIRST + 2 * registry[_REGIONS] - 2, _FIRST - 1, -2):
        if registry[at] <= min(base, address) and max(base + 1, address + size) <= registry[at + 1]:
            return address
    registry[_VIOLATIONS] += 1
    return registry[_SPARE]


@cache
def _compiled(function: Any) -> Any:
    return cfunc(_SIGNATURE)(function)


def _call(builder: Any, function: Any, *arguments: Any) -> Any:
    word = ir.IntType(64)
    target = builder.inttoptr(word(_compiled(function).address), ir.FunctionType(word, [word] * 4).as_pointer())
    return builder.call(target, [word(_registry.ctypes.data), *arguments])


def allow(address: int, size: int) -> None:
    """Let the kernels use these bytes."""
    if size:
        _compiled(_allow).ctypes(_registry.ctypes.data_as(_compiled(_allow).ctypes.argtypes[0]), 0, address, size)


def emit_allow(builder: Any, address: Any, size: Any) -> None:
    if ENABLED:
        _call(builder, _allow, address, address, size)


def emit_check(builder: Any, base: Any, place: Any, size: int) -> Any:
    """Return the pointer to use for `size` bytes at `place`, which was computed from the pointer `base`."""
    if not ENABLED:
        return place
    word = ir.IntType(64)
    address = _call(builder, _check, builder.ptrtoint(base, word), builder.ptrtoint(place, word), word(size))
    return builder.inttoptr(address, place.type)


def take_violations() -> int:
    """Return the number of accesses out of bounds since the last call."""
    count, _registry[_VIOLATIONS] = int(_registry[_VIOLATIONS]), 0
    return count
