"""How the loops are compiled."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

# Sums may be reordered. Infinities and NaN keep their meaning.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}
_ONLY_PRANGE = dict.fromkeys(
    ("comprehension", "inplace_binop", "numpy", "reduction", "setitem", "stencil", "fusion"), False
)
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

_COMPILED: list[Any] = []  # their code lives as long as they do

inline = njit(inline="always", **_OPTIONS)
# Without reference counts, which threads would contend for. Such a function cannot allocate.
helper = njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)
# A helper that LLVM copies into each call, where constant arguments unroll its loops. Numba still types it only once.
specialized = njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)


def kernel(*, parallel: bool = False) -> Callable[[Any], Any]:
    """For a function that Python calls. It is cached on disk, and with `parallel` its `prange` loops use threads."""

    def compile_lazily(function: Any) -> Any:
        # Numba renews a cached function only when its own file changes, and this one may call into any of ours.
        function.__qualname__ += f"_{_SOURCES:08x}"
        return njit(cache=True, nogil=True, parallel=parallel and _ONLY_PRANGE | {"prange": True}, **_OPTIONS)(function)

    return compile_lazily


@njit(no_cpython_wrapper=True, **_OPTIONS)
def keep_alive(array: Any) -> None:
    """Numba frees an array after its last use, and using its address does not count. This does."""


def address_of(function: Any, variant: object = "") -> int:
    """Compile a function of integers by itself, for `call_at`.

    Numba optimises a callee again inside each caller, all the way up. For the large loops that took most of a minute.
    """
    function.__qualname__ += f"_{variant}_{_SOURCES:08x}"
    options = {name: value for name, value in _OPTIONS.items() if name != "no_cfunc_wrapper"}
    _COMPILED.append(cfunc(types.void(*[types.intp] * function.__code__.co_argcount), cache=True, **options)(function))
    return _COMPILED[-1].address


@intrinsic
def call_at(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the function at `address` with a tuple of integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [args[0].type] * len(arguments))
        builder.call(builder.inttoptr(args[0], function.as_pointer()), cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.intp, types.UniTuple(types.intp, len(arguments))), emit
