"""How the loops are compiled."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import cfunc, njit, types
from numba.extending import intrinsic

from longctx.kernels.cpu import bounds
from longctx.kernels.cpu.records import Address, numba_type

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
# The bounds checks call this process's own functions, and share one registry.
_CACHED = _THREADED = not bounds.ENABLED

_COMPILED: list[Any] = []  # their code lives as long as they do

inline = njit(inline="always", **_OPTIONS)
# Without reference counts, which threads would contend for. Such a function cannot allocate.
helper = njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)
# A helper that LLVM copies into each call, where constant arguments unroll its loops. Numba still types it only once.
specialized = njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)


def kernel(*, parallel: bool = False) -> Callable[[Any], Any]:
    """For a function that Python calls. It is cached on disk, and with `parallel` its `prange` loops use threads.

    Numba's analysis of a parallel function fails on nested records, so those stay in the helpers that it calls.
    """

    def compile_lazily(function: Any) -> Any:
        # Numba renews a cached function only when its own file changes, and this one may call into any of ours.
        function.__qualname__ += f"_{_SOURCES:08x}"
        threading = parallel and _THREADED and _ONLY_PRANGE | {"prange": True}
        return njit(cache=_CACHED, nogil=True, parallel=threading, **_OPTIONS)(function)

    return compile_lazily


@njit(no_cpython_wrapper=True, **_OPTIONS)
def keep_alive(array: Any) -> None:
    """Numba frees an array after its last use, and using its address does not count. This does."""


def address_of(function: Any, variant: object = "") -> Address:
    """Compile by itself, for `call_at`, a function whose one argument is a record.

    Numba optimises a callee again inside each caller, all the way up. For the large loops that took most of a minute.
    """
    function.__qualname__ += f"_{variant}_{_SOURCES:08x}"
    options = {name: value for name, value in _OPTIONS.items() if name != "no_cfunc_wrapper"}
    signature = types.void(numba_type(function.__annotations__["task"]))
    _COMPILED.append(cfunc(signature, cache=_CACHED, **options)(function))
    return _COMPILED[-1].address


@intrinsic
def call_at(typing: Any, address: Any, task: Any) -> Any:
    """Call the function at `address` with a record."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        declared = context.get_value_type(numba_type(task.instance_class))
        assert args[1].type == declared, f"the fields of {task} are not of the types that its class declares"
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [declared]).as_pointer()), [args[1]])

    return types.void(types.intp, task), emit
