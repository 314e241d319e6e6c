"""Integer dot products in the best instructions that the CPU has: VNNI, AVX-512, AVX2, or LLVM's portable ones."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from longctx.kernels.cpu.simd import (
    F32,
    FEATURES,
    I8,
    I16,
    I32,
    Typed,
    Vector,
    broadcast,
    call,
    filled,
    read,
    rounded,
    shuffle,
    with_literals,
    write,
)
from longctx.kernels.quantized import BLOCK, GROUP

_BITS = 512 if "avx512bw" in FEATURES else 256
WORDS = _BITS // 32  # in a register
HAS_VNNI = ("avx512vnni" if _BITS == 512 else "avxvnni") in FEATURES
_X86 = {512: "llvm.x86.avx512.{}.512", 256: "llvm.x86.avx2.{}"}[_BITS]
_PAIR_SUMS = _X86.format("pmaddw.d" if _BITS == 512 else "pmadd.wd")

# A block of activations is these 32-bit words: its 8-bit codes, its scale, and what the offsets of 8-bit and of 4-bit
# weights add to a dot product with it, negated.
SCALE_WORD = BLOCK // 4
_OFFSET_WORDS = {8: SCALE_WORD + 1, 4: SCALE_WORD + 2}
BLOCK_WORDS = SCALE_WORD + 3


def add_dots(builder: Any, sums: Any, pairs: Sequence[tuple[Any, Any]], bits: int) -> Any:
    """Add to each 32-bit lane, for each pair, the dot product of four unsigned codes and four signed bytes.

    The codes have so many `bits`, and there are at most eight pairs.
    """
    if bits < 8 and "avx2" in FEATURES and not HAS_VNNI:  # with 8 bits, these sums would not fit 16
        name, halves = _X86.format("pmaddubs.w" if _BITS == 512 else "pmadd.ub.sw"), ir.VectorType(I16, 2 * WORDS)
        octets = ([builder.bitcast(each, ir.VectorType(I8, 4 * WORDS)) for each in pair] for pair in pairs)
        short = reduce(builder.add, [call(builder, name, halves, *pair) for pair in octets])
        return builder.add(sums, call(builder, _PAIR_SUMS, sums.type, short, filled(short, 1)))
    for codes, x in pairs:
        sums = _dot_bytes(builder, sums, codes, x)
    return sums


def _dot_bytes(builder: Any, sums: Any, codes: Any, x: Any) -> Any:
    words, halves = sums.type, ir.VectorType(I16, 2 * WORDS)
    if HAS_VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{_BITS}", words, sums, codes, x)
    if "avx2" not in FEATURES:
        for byte in range(4):
            left = builder.and_(builder.lshr(codes, filled(sums, 8 * byte)), filled(sums, 255))
            right = builder.ashr(builder.shl(x, filled(sums, 24 - 8 * byte)), filled(sums, 24))
            sums = builder.add(sums, builder.mul(left, right))
        return sums
    codes, x = builder.bitcast(codes, halves), builder.bitcast(x, halves)
    eight = filled(x, 8)
    even = call(
        builder, _PAIR_SUMS, words, builder.and_(codes, filled(x, 255)), builder.ashr(builder.shl(x, eight), eight)
    )
    odd = call(builder, _PAIR_SUMS, words, builder.lshr(codes, eight), builder.ashr(x, eight))
    return builder.add(sums, builder.add(even, odd))


def joined(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        parts = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def dot_words(builder: Any, sums: Any, codes: Any, x: Any) -> Any:
    """`add_dots` of one pair with 8-bit codes, for vectors that take several registers."""
    registers = (range(first, first + WORDS) for first in range(0, sums.type.count, WORDS))
    parts = ([shuffle(builder, each, each, places) for each in (sums, codes, x)] for places in registers)
    return joined(builder, [_dot_bytes(builder, own[0], own[1], own[2]) for own in parts])


@with_literals
def block_dots(typing: Any, weight: Any, at: Any, x: Any, x_at: Any, bits: Any) -> Typed:
    """The GROUP integer dot products of the block of weights at weight[at] with the block of activations at x[x_at].

    Both pointers are to 32-bit words. `QuantizedMatrix` describes the weights' layout.
    """
    width = bits.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        weight, at, x, x_at, _ = args

        def x_word(index: int) -> Any:
            word = read(builder, x, builder.add(x_at, x_at.type(index)), I32, 1)
            return broadcast(builder, builder.extract_element(word, I32(0)), WORDS)

        parts = [x_word(_OFFSET_WORDS[width])] * (GROUP // WORDS)
        for step in range(BLOCK // 4):
            for index, sums in enumerate(parts):
                place = builder.add(at, at.type(step % width * GROUP + index * WORDS))
                codes = read(builder, weight, place, I32, WORDS)
                if width == 4:
                    codes = builder.and_(builder.lshr(codes, filled(codes, step // 4 * 4)), filled(codes, 0x0F0F0F0F))
                parts[index] = add_dots(builder, sums, [(codes, x_word(step))], width)
        return builder.sitofp(joined(builder, parts), ir.VectorType(F32, GROUP))

    return Vector(GROUP)(weight, types.intp, x, types.intp, bits), emit


@intrinsic
def store_activations(typing: Any, x: Any, at: Any, values: Any) -> Typed:
    """Round `values`, which lie within 127 of zero, and write all of their block at x[at] but its scale."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x, at, codes = args[0], args[1], rounded(builder, args[2])
        write(builder, x, at, builder.trunc(codes, ir.VectorType(I8, BLOCK)))
        code_sum = call(builder, f"llvm.vector.reduce.add.v{BLOCK}i32", I32, codes)
        for bits, word in _OFFSET_WORDS.items():
            offset = builder.mul(code_sum, I32(-(2 ** (bits - 1))))
            write(builder, x, builder.add(at, at.type(word)), broadcast(builder, offset, 1))

    return types.void(x, types.intp, values), emit


@intrinsic
def transpose_codes(typing: Any, codes: Any, stride: Any, out: Any) -> Typed:
    """Lay a block of signed 8-bit codes from each of GROUP entries, `stride` bytes apart, out as a block of weights."""
    steps = BLOCK // 4

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        codes, stride, out = args
        for first in range(0, GROUP, WORDS):
            places = (builder.mul(stride, stride.type(first + row)) for row in range(WORDS))
            entries, each = [read(builder, codes, place, I32, steps) for place in places], WORDS // steps
            words = [joined(builder, entries[start : start + each]) for start in range(0, WORDS, each)]
            for _ in range(steps.bit_length() - 1):  # each round moves one bit of a word's index to the front
                pairs = list(zip(words[::2], words[1::2], strict=True))
                words = [shuffle(builder, a, b, range(odd, 2 * WORDS, 2)) for odd in (0, 1) for a, b in pairs]
            for step, word in enumerate(words):
                write(builder, out, I32(step * GROUP + first), builder.xor(word, filled(word, 0x80808080)))

    return types.void(codes, types.intp, out), emit


@with_literals
def load_scales(typing: Any, scales: Any, stride: Any, entries: Any) -> Typed:
    """Two bf16 scales from each of the `entries`, which are `stride` bytes apart: the first ones, and the second."""
    count = entries.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scales, stride, _ = args
        pairs = ir.VectorType(I32, count)(ir.Undefined)
        for row in range(count):
            pair = read(builder, scales, builder.mul(stride, stride.type(row)), I32, 1)
            pairs = builder.insert_element(pairs, builder.extract_element(pair, I32(0)), I32(row))
        halves = builder.shl(pairs, filled(pairs, 16)), builder.and_(pairs, filled(pairs, 0xFFFF0000))
        floats = [builder.bitcast(half, ir.VectorType(F32, count)) for half in halves]
        return context.make_tuple(builder, signature.return_type, floats)

    return types.UniTuple(Vector(count), 2)(scales, types.intp, entries), emit


@intrinsic
def load_nibbles(typing: Any, base: Any, index: Any) -> Typed:
    """A block of 4-bit codes: the low halves of the bytes from base[index], and then their high halves."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = builder.zext(read(builder, args[0], args[1], I8, BLOCK // 2), ir.VectorType(I32, BLOCK // 2))
        low, high = builder.and_(pairs, filled(pairs, 15)), builder.lshr(pairs, filled(pairs, 4))
        return builder.sitofp(shuffle(builder, low, high, range(BLOCK)), ir.VectorType(F32, BLOCK))

    return Vector(BLOCK)(base, types.intp), emit


@intrinsic
def store_nibbles(typing: Any, base: Any, index: Any, values: Any) -> Typed:
    """Round `values`, which lie in [0, 15], and write them as `load_nibbles` reads them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        codes, half = rounded(builder, args[2]), BLOCK // 2
        low, high = (shuffle(builder, codes, codes, range(start, start + half)) for start in (0, half))
        pairs = builder.or_(low, builder.shl(high, filled(high, 4)))
        write(builder, args[0], args[1], builder.trunc(pairs, ir.VectorType(I8, half)))

    return types.void(base, types.intp, values), emit
