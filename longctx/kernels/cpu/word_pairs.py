"""Products of 16-bit integers, two to a 32-bit word. x86 makes twice as many of them in a cycle as of floats."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from longctx.kernels.cpu.dot_products import add_pair_dots
from longctx.kernels.cpu.instructions import F32, I32, broadcast, elementwise, filled, read, rounded, write
from longctx.kernels.cpu.simd import Typed, Vector, with_literals


@intrinsic
def store_pairs(typing: Any, base: Any, index: Any, first: Any, second: Any) -> Typed:
    """Round two vectors to 16 bits, and write them as words from base[index] on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        low, high = rounded(builder, args[2]), rounded(builder, args[3])
        words = builder.or_(builder.and_(low, filled(low, 0xFFFF)), builder.shl(high, filled(high, 16)))
        write(builder, args[0], args[1], words)

    return types.void(base, types.intp, first, second), emit


@with_literals
def four_pair_dots(typing: Any, a: Any, a_stride: Any, a_step: Any, b: Any, count: Any, size: Any) -> Typed:
    """For i below 4, the sum over j of the word a[i * a_stride + j * a_step] times row j of b [count, size]."""
    lanes = size.literal_value
    result = types.UniTuple(Vector(lanes), 4)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, a_stride, a_step, b, count, _ = args
        sums = [cgutils.alloca_once_value(builder, ir.VectorType(I32, lanes)([0] * lanes)) for _ in range(4)]
        with cgutils.for_range(builder, count) as loop:
            row = read(builder, b, builder.mul(loop.index, count.type(lanes)), I32, lanes)
            place = builder.mul(loop.index, a_step)
            for each in sums:
                word = broadcast(builder, builder.extract_element(read(builder, a, place, I32, 1), I32(0)), lanes)
                builder.store(add_pair_dots(builder, builder.load(each), row, word), each)
                place = builder.add(place, a_stride)
        floats = [builder.sitofp(builder.load(each), ir.VectorType(F32, lanes)) for each in sums]
        return context.make_tuple(builder, result, floats)

    return result(a, types.intp, types.intp, b, types.intp, size), emit


@intrinsic
def rough_exp2(typing: Any, a: Any) -> Typed:
    """2^a to 14 bits, for `a` within 100 of zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = elementwise(builder, "rint", args[0])
        rest, result = builder.fsub(args[0], whole), filled(whole, math.log(2) ** 4 / 24)
        for power in reversed(range(4)):
            term = filled(whole, math.log(2) ** power / math.factorial(power))
            result = elementwise(builder, "fmuladd", result, rest, term)
        exponent = builder.fptosi(builder.fadd(whole, filled(whole, 127.0)), ir.VectorType(I32, a.size))
        return builder.fmul(result, builder.bitcast(builder.shl(exponent, filled(exponent, 23)), whole.type))

    return a(a), emit
