"""Functions that write LLVM's instructions for vectors."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from longctx.kernels.cpu import bounds
from longctx.kernels.cpu.target import FEATURES, IS_ARM

F32, I32, I16, I8 = ir.FloatType(), ir.IntType(32), ir.IntType(16), ir.IntType(8)
# Elsewhere LLVM would call a library that Numba does not link, and abort.
_CONVERTS_FP16 = IS_ARM or "f16c" in FEATURES
_INFINITY, _FP16_INFINITY = 0x7F800000, 0x7C00


def call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **flags)


def elementwise(builder: Any, name: str, *arguments: Any) -> Any:
    return call(builder, f"llvm.{name}.v{arguments[0].type.count}f32", arguments[0].type, *arguments)


def filled(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


def shuffle(builder: Any, a: Any, b: Any, places: Iterable[int]) -> Any:
    places = list(places)
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(places))(places))


def joined(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        parts = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def broadcast(builder: Any, value: Any, size: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, size)(ir.Undefined), value, I32(0))
    return shuffle(builder, first, first, [0] * size)


def _vector_at(builder: Any, base: Any, index: Any, vector: Any) -> Any:
    bits = getattr(vector.element, "width", 32)
    place = builder.bitcast(builder.gep(base, [index]), vector.as_pointer())
    return bounds.emit_check(builder, base, place, vector.count * bits // 8)


def read(builder: Any, base: Any, index: Any, element: Any, size: int) -> Any:
    return builder.load(_vector_at(builder, base, index, ir.VectorType(element, size)), align=1)


def write(builder: Any, base: Any, index: Any, values: Any) -> None:
    builder.store(values, _vector_at(builder, base, index, values.type), align=1)


def rounded(builder: Any, values: Any) -> Any:
    """The nearest 32-bit integers."""
    return builder.fptosi(elementwise(builder, "rint", values), _like(values, I32))


def _like(values: Any, element: Any) -> Any:
    return ir.VectorType(element, values.type.count)


def _without_low_bits(builder: Any, bits: Any, count: int) -> Any:
    """Rounds to the nearest, and ties to even, as PyTorch does."""
    odd = builder.and_(builder.lshr(bits, filled(bits, count)), filled(bits, 1))
    return builder.lshr(builder.add(builder.add(bits, odd), filled(bits, 2 ** (count - 1) - 1)), filled(bits, count))


def from_bf16(builder: Any, halves: Any) -> Any:
    bits = builder.zext(halves, _like(halves, I32))
    return builder.bitcast(builder.shl(bits, filled(bits, 16)), _like(halves, F32))


def to_bf16(builder: Any, values: Any) -> Any:
    bits = builder.bitcast(values, _like(values, I32))
    return builder.trunc(_without_low_bits(builder, bits, 16), _like(values, I16))


def from_fp16(builder: Any, halves: Any) -> Any:
    words, floats = _like(halves, I32), _like(halves, F32)
    if _CONVERTS_FP16:
        return builder.fpext(builder.bitcast(halves, _like(halves, ir.HalfType())), floats)
    bits = builder.zext(halves, words)
    size = builder.and_(bits, filled(bits, 0x7FFF))
    moved = builder.shl(size, filled(size, 13))
    scaled = builder.bitcast(moved, floats)
    finite = builder.bitcast(builder.fmul(scaled, filled(scaled, 2.0**112)), words)  # the exponents' biases differ
    special = builder.icmp_unsigned(">=", size, filled(size, _FP16_INFINITY))
    result = builder.select(special, builder.or_(moved, filled(moved, _INFINITY)), finite)
    return builder.bitcast(builder.or_(result, builder.shl(builder.xor(bits, size), filled(bits, 16))), floats)


def to_fp16(builder: Any, values: Any) -> Any:
    words, halves = _like(values, I32), _like(values, I16)
    if _CONVERTS_FP16:
        return builder.bitcast(builder.fptrunc(values, _like(values, ir.HalfType())), halves)
    bits, size = builder.bitcast(values, words), elementwise(builder, "fabs", values)
    size_bits = builder.bitcast(size, words)
    result = _without_low_bits(builder, builder.sub(size_bits, filled(bits, 112 << 23)), 13)
    for comparison, limit, other in (
        ("<", 113 << 23, rounded(builder, builder.fmul(size, filled(size, 2.0**24)))),  # subnormal
        (">=", 143 << 23, filled(bits, _FP16_INFINITY)),
        (">", _INFINITY, filled(bits, 0x7E00)),  # NaN
    ):
        result = builder.select(builder.icmp_unsigned(comparison, size_bits, filled(bits, limit)), other, result)
    return builder.trunc(builder.or_(result, builder.lshr(builder.xor(bits, size_bits), filled(bits, 16))), halves)
