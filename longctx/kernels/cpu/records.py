"""Named records, which Python writes and compiled code reads.

A record is a `NamedTuple` of `int`, `float` and other records. Every number takes eight bytes.
"""

import struct
from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import starmap
from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from longctx.kernels.cpu import bounds

Address: TypeAlias = int


def address(x: Tensor | NDArray[Any]) -> Address:
    """Return where `x` starts. Whoever passes that to a kernel keeps `x` alive until the kernel returns."""
    if isinstance(x, np.ndarray):
        if bounds.ENABLED:
            bounds.allow(x.ctypes.data, x.nbytes)
        return x.ctypes.data
    if bounds.ENABLED:
        bounds.allow(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes())
    return x.data_ptr()


class Table:
    """Records of one class, end to end in memory."""

    def __init__(self, records: Sequence[tuple[Any, ...]]) -> None:
        self.count, self.address, self.bytes = len(records), 0, array("B")
        if records:
            layout, is_nested = _layout(type(records[0]))
            self.bytes = array("B", b"".join(starmap(layout.pack, map(_numbers, records) if is_nested else records)))
            self.address, size = self.bytes.buffer_info()
            if bounds.ENABLED:
                bounds.allow(self.address, size)


def reader_of(kind: type) -> Any:
    """Return the function with which compiled code reads record `index` of a table of this `kind`."""
    result, size = numba_type(kind), size_of(kind)

    @intrinsic
    def read_record(typing: Any, table: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first = builder.inttoptr(args[0], context.get_value_type(result).as_pointer())
            return builder.load(bounds.emit_check(builder, first, builder.gep(first, [args[1]]), size), align=1)

        return result(types.intp, types.intp), emit

    return read_record


def size_of(kind: type) -> int:
    return _layout(kind)[0].size


def numba_type(kind: type) -> Any:
    if kind in (int, float):
        return types.intp if kind is int else types.float64
    return types.BaseTuple.from_types(list(map(numba_type, kind.__annotations__.values())), kind)


@cache
def _layout(kind: type) -> tuple[struct.Struct, bool]:
    fields = kind.__annotations__.values()
    codes = "".join({int: "q", float: "d"}.get(each) or _layout(each)[0].format for each in fields)
    return struct.Struct(codes), len(codes) > len(fields)


def _numbers(record: tuple[Any, ...]) -> Iterator[float]:
    for field in record:
        yield from _numbers(field) if isinstance(field, tuple) else (field,)
