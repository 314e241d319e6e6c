"""Dot products of four bytes in each 32-bit lane, in the best instructions that the CPU has.

The first operand is unsigned codes, and the second is signed. These functions write LLVM's instructions.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from longctx.kernels.cpu.instructions import I8, I16, I32, call, filled, joined, shuffle
from longctx.kernels.cpu.target import FEATURES

_BITS = 512 if "avx512bw" in FEATURES else 256
WORDS = _BITS // 32  # in a vector
HAS_VNNI = ("avx512vnni" if _BITS == 512 else "avxvnni") in FEATURES
HAS_PAIR_DOTS = "avx2" in FEATURES
# Without VNNI, such a CPU adds each two byte products in 16 bits. With 8-bit codes, that is exact if the signed
# pair's sum is within 128.
ADDS_PAIRS = HAS_PAIR_DOTS and not HAS_VNNI
# ARM's sdot takes signed bytes only, so there 8-bit codes count from their middle, 128. With i8mm, usdot takes any.
CENTERS_CODES = "dotprod" in FEATURES and "i8mm" not in FEATURES
_SIGN_BITS, _ARM_BYTES = 0x80808080, ir.VectorType(I8, 16)
_X86 = {512: "llvm.x86.avx512.{}.512", 256: "llvm.x86.avx2.{}"}[_BITS]
_WORD_PAIRS, _BYTE_PAIRS = map(_X86.format, ("pmaddw.d", "pmaddubs.w") if _BITS == 512 else ("pmadd.wd", "pmadd.ub.sw"))
_WORDS, _HALVES, _BYTES = (ir.VectorType(each, _BITS // each.width) for each in (I32, I16, I8))


def add_dots(builder: Any, sums: Sequence[Any], steps: Iterable[Iterable[tuple[Any, Any]]], bits: int) -> list[Any]:
    """Each of at most eight steps has a pair of operands for each of the sums. The codes have so many `bits`.

    Lazy steps are written in their order, which keeps few registers in use. Mind ADDS_PAIRS and CENTERS_CODES.
    """
    if ADDS_PAIRS and bits < 8:  # all their products fit 16 bits
        short = [_HALVES([0] * _HALVES.count)] * len(sums)
        for step in steps:
            short = [
                _pinned(builder, builder.add(own, _pair_sums(builder, *pair)))
                for own, pair in zip(short, step, strict=True)
            ]
        return [_add_halves(builder, *each) for each in zip(sums, short, strict=True)]
    for step in steps:
        add = _add_centered if CENTERS_CODES and bits == 8 else _add_dot
        sums = [add(builder, own, *pair) for own, pair in zip(sums, step, strict=True)]
    return list(sums)


def add_any_dots(builder: Any, sums: Any, codes: Any, x: Any) -> Any:
    """One step of 8-bit codes with any signed bytes, for vectors of a multiple of WORDS."""
    add = _add_widened if ADDS_PAIRS else _add_uncentered if CENTERS_CODES else _add_dot
    return joined(builder, [add(builder, *own) for own in _split(builder, (sums, codes, x), WORDS)])


def add_pair_dots(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Add the products of two signed 16-bit integers in each lane. It needs HAS_PAIR_DOTS."""

    def add(sums: Any, a: Any, b: Any) -> Any:
        if HAS_VNNI:
            return call(builder, f"llvm.x86.avx512.vpdpwssd.{_BITS}", _WORDS, sums, a, b)
        halves = (builder.bitcast(each, _HALVES) for each in (a, b))
        return builder.add(sums, call(builder, _WORD_PAIRS, _WORDS, *halves))

    return joined(builder, [add(*own) for own in _split(builder, (sums, a, b), WORDS)])


def _split(builder: Any, vectors: Sequence[Any], size: int) -> Iterator[list[Any]]:
    for first in range(0, vectors[0].type.count, size):
        yield [shuffle(builder, each, each, range(first, first + size)) for each in vectors]


def _add_dot(builder: Any, sums: Any, codes: Any, x: Any) -> Any:
    if HAS_VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{_BITS}", _WORDS, sums, codes, x)
    if ADDS_PAIRS:
        return _pinned(builder, _add_halves(builder, sums, _pair_sums(builder, codes, x)))
    if "dotprod" in FEATURES:
        return joined(builder, [_arm_dot(builder, *own) for own in _split(builder, (sums, codes, x), 4)])
    for byte in range(4):
        left = builder.and_(builder.lshr(codes, filled(sums, 8 * byte)), filled(sums, 255))
        right = builder.ashr(builder.shl(x, filled(sums, 24 - 8 * byte)), filled(sums, 24))
        sums = builder.add(sums, builder.mul(left, right))
    return sums


def _arm_dot(builder: Any, sums: Any, codes: Any, x: Any) -> Any:
    name, operands = "sdot" if CENTERS_CODES else "usdot", (builder.bitcast(each, _ARM_BYTES) for each in (codes, x))
    return call(builder, f"llvm.aarch64.neon.{name}.v4i32.v16i8", sums.type, sums, *operands)


def _add_centered(builder: Any, sums: Any, codes: Any, x: Any) -> Any:
    return _add_dot(builder, sums, builder.xor(codes, filled(codes, _SIGN_BITS)), x)


def _add_uncentered(builder: Any, sums: Any, codes: Any, x: Any) -> Any:
    middles = _add_dot(builder, filled(sums, 0), filled(codes, _SIGN_BITS), x)  # of -128 each
    return builder.sub(_add_centered(builder, sums, codes, x), middles)


def _pinned(builder: Any, x: Any) -> Any:
    """`x`, through an empty instruction. LLVM would regroup the additions around it, and run out of registers."""
    return builder.asm(ir.FunctionType(x.type, [x.type]), "", "=v,0", [x], side_effect=True)


def _pair_sums(builder: Any, codes: Any, x: Any) -> Any:
    return call(builder, _BYTE_PAIRS, _HALVES, builder.bitcast(codes, _BYTES), builder.bitcast(x, _BYTES))


def _add_halves(builder: Any, sums: Any, halves: Any) -> Any:
    return builder.add(sums, call(builder, _WORD_PAIRS, _WORDS, halves, filled(halves, 1)))


def _add_widened(builder: Any, sums: Any, codes: Any, x: Any) -> Any:
    codes, x = builder.bitcast(codes, _HALVES), builder.bitcast(x, _HALVES)
    eight = filled(x, 8)
    even = builder.and_(codes, filled(x, 255)), builder.ashr(builder.shl(x, eight), eight)
    odd = builder.lshr(codes, eight), builder.ashr(x, eight)
    return builder.add(sums, builder.add(*(call(builder, _WORD_PAIRS, _WORDS, *pair) for pair in (even, odd))))
