"""Vectors and raw pointers for Numba, which has neither. LLVM splits a vector over the registers that the CPU has."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from longctx.kernels.cpu import bounds
from longctx.kernels.cpu.instructions import (
    F32,
    I8,
    I16,
    I32,
    broadcast,
    call,
    elementwise,
    filled,
    from_bf16,
    from_fp16,
    read,
    rounded,
    shuffle,
    to_bf16,
    to_fp16,
    write,
)
from longctx.kernels.cpu.target import FEATURES

LANES = 16 if "avx512f" in FEATURES else 8

# Numba has no 16-bit floats, so two integer types stand for them.
FP32, BF16, FP16, INT8 = types.float32, types.uint16, types.int16, types.int8
# How a weight or a cache is stored.
IN_FP32, IN_BF16, IN_FP16, IN_INT8, IN_INT4 = range(5)

_STORED = {FP32: F32, BF16: I16, FP16: I16, INT8: I8}
Typed = tuple[Any, Callable[..., Any]] | None
with_literals = intrinsic(prefer_literal=True)  # a vector's size is a constant


class Vector(types.Type):
    def __init__(self, size: int) -> None:
        super().__init__(f"float32x{size}")
        self.size = size


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, ir.VectorType(F32, numba_type.size))


class CheckedPointer(types.CPointer):
    """A pointer whose indexing goes through the bounds check."""


register_model(CheckedPointer)(models.PointerModel)


@lower_builtin(operator.getitem, CheckedPointer, types.Integer)
def _checked_get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    element = context.get_value_type(signature.return_type)
    return builder.extract_element(read(builder, args[0], args[1], element, 1), I32(0))


@lower_builtin(operator.setitem, CheckedPointer, types.Integer, types.Any)
def _checked_set(context: Any, builder: Any, signature: Any, args: Any) -> None:
    write(builder, args[0], args[1], broadcast(builder, args[2], 1))


def _widened(builder: Any, base: Any, index: Any, dtype: Any, size: int) -> Any:
    values = read(builder, base, index, _STORED[dtype], size)
    if dtype == INT8:
        return builder.sitofp(values, ir.VectorType(F32, size))
    return values if dtype == FP32 else {BF16: from_bf16, FP16: from_fp16}[dtype](builder, values)


def _narrowed(builder: Any, values: Any, dtype: Any) -> Any:
    if dtype == INT8:
        return builder.trunc(rounded(builder, values), ir.VectorType(I8, values.type.count))
    return values if dtype == FP32 else {BF16: to_bf16, FP16: to_fp16}[dtype](builder, values)


def _totals(builder: Any, vectors: list[Any]) -> Any:
    while len(vectors) > 1:  # adding neighbours halves the vectors, and keeps them in order
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            builder.fadd(*(shuffle(builder, *pair, range(odd, 2 * LANES, 2)) for odd in (0, 1))) for pair in pairs
        ]
    return vectors[0]


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Typed:
    result = (CheckedPointer if bounds.ENABLED else types.CPointer)(dtype.dtype)
    return result(types.intp, dtype), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(result)
    )


@with_literals
def load(typing: Any, base: Any, index: Any, size: Any) -> Typed:
    """base[index : index + size], as fp32."""
    count = size.literal_value
    return Vector(count)(base, types.intp, size), lambda _, builder, __, args: _widened(
        builder, args[0], args[1], base.dtype, count
    )


@intrinsic
def load_one(typing: Any, base: Any, index: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(_widened(builder, args[0], args[1], base.dtype, 1), I32(0))

    return FP32(base, types.intp), emit


@intrinsic
def store(typing: Any, base: Any, index: Any, values: Any) -> Typed:
    """Write a vector or one number at base[index], rounded to the pointer's type."""
    is_vector = isinstance(values, Vector)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        wide = args[2] if is_vector else broadcast(builder, args[2], 1)
        write(builder, args[0], args[1], _narrowed(builder, wide, base.dtype))

    return types.void(base, types.intp, values if is_vector else FP32), emit


def _prefetching(locality: int, base: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1))

    return types.void(base, types.intp), emit


@intrinsic
def prefetch(typing: Any, base: Any, index: Any) -> Typed:
    """Start fetching base[index] into the second-level cache. It is harmless past the end of the memory."""
    return _prefetching(2, base)


@intrinsic
def prefetch_once(typing: Any, base: Any, index: Any) -> Typed:
    """`prefetch` for what is read once. On AMD's CPUs, which alone have SSE4a, it then spares the third-level cache."""
    return _prefetching(0 if "sse4a" in FEATURES else 2, base)


@with_literals
def splat(typing: Any, value: Any, size: Any) -> Typed:
    count = size.literal_value
    return Vector(count)(FP32, size), lambda _, builder, __, args: broadcast(builder, args[0], count)


def _operands(a: Any, *others: Any) -> tuple[Any, Callable[[Any, Any], list[Any]]]:
    """The signature of an operation on a vector and on vectors or numbers, and the function that broadcasts those."""

    def as_vectors(builder: Any, args: Any) -> list[Any]:
        return [each if isinstance(each.type, ir.VectorType) else broadcast(builder, each, a.size) for each in args]

    return a(a, *(each if isinstance(each, Vector) else FP32 for each in others)), as_vectors


def _define(operation: Any, instruction: str) -> None:
    """Let the operator take a vector on its left, and a vector or a number on its right."""
    type_callable(operation)(lambda _: lambda a, b: _operands(a, b)[0] if isinstance(a, Vector) else None)

    @lower_builtin(operation, Vector, types.Any)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*_operands(*signature.args)[1](builder, args))


for _operation, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define(getattr(operator, _operation), _instruction)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Typed:
    """a * b + c."""
    signature, as_vectors = _operands(a, b, c)
    return signature, lambda _, builder, __, args: elementwise(builder, "fmuladd", *as_vectors(builder, args))


@intrinsic
def clamp(typing: Any, a: Any, low: Any, high: Any) -> Typed:
    signature, as_vectors = _operands(a, low, high)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values, lows, highs = as_vectors(builder, args)
        values = builder.select(builder.fcmp_ordered("<", values, lows), lows, values)
        return builder.select(builder.fcmp_ordered(">", values, highs), highs, values)

    return signature, emit


@intrinsic
def absolute(typing: Any, a: Any) -> Typed:
    return a(a), lambda _, builder, __, args: elementwise(builder, "fabs", *args)


@intrinsic
def total(typing: Any, a: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, f"llvm.vector.reduce.fadd.v{a.size}f32", F32, F32(-0.0), args[0], fastmath=("reassoc",))

    return FP32(a), emit


@intrinsic
def largest(typing: Any, a: Any) -> Typed:
    """The largest element. It may miss a NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = args[0]
        while (half := values.type.count // 2) > 0:
            low, high = (shuffle(builder, values, values, range(start, start + half)) for start in (0, half))
            values = builder.select(builder.fcmp_ordered(">", low, high), low, high)
        return builder.extract_element(values, I32(0))

    return FP32(a), emit


@intrinsic
def above(typing: Any, a: Any, limit: Any) -> Typed:
    """A bit for each of up to 64 elements, which is set if that is above `limit` or is NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.fcmp_unordered(">", args[0], broadcast(builder, args[1], a.size))
        return builder.zext(builder.bitcast(flags, ir.IntType(a.size)), ir.IntType(64))

    return types.int64(a, FP32), emit


@intrinsic
def masked_outside(typing: Any, a: Any, start: Any, stop: Any) -> Typed:
    """a[start:stop] in its place, and -inf around it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = ir.VectorType(I32, a.size)(list(range(a.size)))
        low, high = (broadcast(builder, builder.trunc(each, I32), a.size) for each in args[1:])
        inside = builder.and_(builder.icmp_signed(">=", places, low), builder.icmp_signed("<", places, high))
        return builder.select(inside, args[0], filled(args[0], -math.inf))

    return a(a, types.intp, types.intp), emit


@intrinsic
def count_bits(typing: Any, bits: Any) -> Typed:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Typed:
    """The place of the lowest bit that is set."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def exp(typing: Any, a: Any) -> Typed:
    """To two units in the last place: 2^n times a polynomial of the remainder. Below -87 it is 0, above 88 infinite."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = args[0]
        n, rest = elementwise(builder, "rint", builder.fmul(x, filled(x, 1 / math.log(2)))), x
        for part in (0.693359375, math.log(2) - 0.693359375):
            rest = elementwise(builder, "fmuladd", n, filled(x, -part), rest)
        result = filled(x, 1 / math.factorial(7))
        for power in reversed(range(7)):
            result = elementwise(builder, "fmuladd", result, rest, filled(x, 1 / math.factorial(power)))
        bits = builder.fptosi(builder.fadd(n, filled(x, 127.0)), ir.VectorType(I32, a.size))
        result = builder.fmul(result, builder.bitcast(builder.shl(bits, filled(bits, 23)), x.type))
        result = builder.select(builder.fcmp_ordered("<", x, filled(x, -87.0)), filled(x, 0.0), result)
        return builder.select(builder.fcmp_ordered(">", x, filled(x, 88.0)), filled(x, math.inf), result)

    return a(a), emit


@intrinsic
def hadamard(typing: Any, a: Any) -> Typed:
    """Multiply by the normalised Hadamard matrix, which is its own inverse."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, places = args[0], range(a.size)
        for bit in (1 << level for level in range(a.size.bit_length() - 1)):
            signs = x.type([-1.0 if place & bit else 1.0 for place in places])
            x = elementwise(builder, "fmuladd", x, signs, shuffle(builder, x, x, (place ^ bit for place in places)))
        return builder.fmul(x, filled(x, a.size**-0.5))

    return a(a), emit


@intrinsic
def dots(typing: Any, x: Any, rows: Any, index: Any, width: Any) -> Typed:
    """The dot products of x with the LANES rows that start at rows[index]. `width` is a multiple of LANES."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, rows, index, width = args
        sums = [cgutils.alloca_once_value(builder, ir.VectorType(F32, LANES)([0.0] * LANES)) for _ in range(LANES)]
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(LANES)) as (column, _):
            left, place = read(builder, x, column, F32, LANES), builder.add(index, column)
            for each in sums:
                right, place = read(builder, rows, place, F32, LANES), builder.add(place, width)
                builder.store(elementwise(builder, "fmuladd", left, right, builder.load(each)), each)
        return _totals(builder, [builder.load(each) for each in sums])

    return Vector(LANES)(x, rows, types.intp, types.intp), emit


@intrinsic
def totals(typing: Any, rows: Any, index: Any) -> Typed:
    """The sum of each of the LANES rows of LANES numbers that start at rows[index]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = (builder.add(args[1], args[1].type(row * LANES)) for row in range(LANES))
        return _totals(builder, [read(builder, args[0], place, F32, LANES) for place in places])

    return Vector(LANES)(rows, types.intp), emit


@intrinsic
def folded_products(typing: Any, a: Any, b: Any) -> Typed:
    """LANES numbers whose sum is the dot product of two longer vectors."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [[shuffle(builder, x, x, range(at, at + LANES)) for x in args] for at in range(0, a.size, LANES)]
        return reduce(
            lambda sums, pair: elementwise(builder, "fmuladd", *pair, sums), parts[1:], builder.fmul(*parts[0])
        )

    return Vector(LANES)(a, b), emit


@intrinsic
def unzip(typing: Any, a: Any) -> Typed:
    """The even elements, and the odd ones."""
    halves = types.UniTuple(Vector(a.size // 2), 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [shuffle(builder, args[0], args[0], range(odd, a.size, 2)) for odd in (0, 1)]
        return context.make_tuple(builder, halves, parts)

    return halves(a), emit


@intrinsic
def interleave(typing: Any, a: Any, b: Any) -> Typed:
    places = [place + odd * a.size for place in range(a.size) for odd in (0, 1)]
    return Vector(2 * a.size)(a, b), lambda _, builder, __, args: shuffle(builder, args[0], args[1], places)


@intrinsic
def nearest(typing: Any, a: Any) -> Typed:
    return a(a), lambda _, builder, __, args: elementwise(builder, "rint", *args)
