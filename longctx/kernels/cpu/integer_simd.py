"""The blocks of 8-bit and 4-bit codes that weights, activations and caches are made of."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from longctx.kernels.cpu.dot_products import CENTERS_CODES, WORDS, add_dots
from longctx.kernels.cpu.instructions import (
    F32,
    I8,
    I32,
    broadcast,
    call,
    filled,
    joined,
    read,
    rounded,
    shuffle,
    write,
)
from longctx.kernels.cpu.simd import Typed, Vector, with_literals
from longctx.kernels.quantized import BLOCK, GROUP

# Four rows by so many outputs are a tile, whose sums fill half of the registers or a quarter.
TILE_OUTPUTS = 2 * WORDS

# A block of activations is these 32-bit words: its 8-bit codes, its scale, and what the offsets of 8-bit and of 4-bit
# weights add to a dot product with it, negated.
SCALE_WORD = BLOCK // 4
_OFFSET_WORDS = {8: SCALE_WORD + 1, 4: SCALE_WORD + 2}
BLOCK_WORDS = SCALE_WORD + 3


def _block_sums(builder: Any, weight: Any, at: Any, x: Any, rows: Sequence[Any], bits: int, outputs: int) -> list[Any]:
    def x_word(row: Any, index: int) -> Any:
        word = read(builder, x, builder.add(row, row.type(index)), I32, 1)
        return broadcast(builder, builder.extract_element(word, I32(0)), WORDS)

    def pairs(step: int) -> Iterator[tuple[Any, Any]]:
        places = (builder.add(at, at.type(step % bits * GROUP + first)) for first in range(0, outputs, WORDS))
        parts = [read(builder, weight, place, I32, WORDS) for place in places]
        if bits == 4:
            shifted = (builder.lshr(codes, filled(codes, step // 4 * 4)) for codes in parts)
            parts = [builder.and_(codes, filled(codes, 0x0F0F0F0F)) for codes in shifted]
        for row in rows:
            yield from zip(parts, repeat(x_word(row, step)))

    each = outputs // WORDS
    offsets = [word for row in rows for word in [x_word(row, _OFFSET_WORDS[bits])] * each]
    steps = sorted(range(BLOCK // 4), key=lambda step: step % bits)  # the halves of a byte one after the other
    sums = add_dots(builder, offsets, map(pairs, steps), bits)
    integers = (joined(builder, sums[first : first + each]) for first in range(0, len(sums), each))
    return [builder.sitofp(own, ir.VectorType(F32, outputs)) for own in integers]


@with_literals
def block_dots(typing: Any, weight: Any, at: Any, x: Any, x_at: Any, bits: Any) -> Typed:
    """The GROUP integer dot products of the block of weights at weight[at] with the block of activations at x[x_at].

    Both pointers are to 32-bit words. `QuantizedMatrix` describes the weights' layout.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _block_sums(builder, args[0], args[1], args[2], [args[3]], bits.literal_value, GROUP)[0]

    return Vector(GROUP)(weight, types.intp, x, types.intp, bits), emit


@with_literals
def tile_dots(typing: Any, weight: Any, at: Any, x: Any, places: Any, bits: Any) -> Typed:
    """`block_dots` for TILE_OUTPUTS outputs, and for the activations at each of four places."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = [builder.extract_value(args[3], row) for row in range(4)]
        sums = _block_sums(builder, args[0], args[1], args[2], rows, bits.literal_value, TILE_OUTPUTS)
        return context.make_tuple(builder, signature.return_type, sums)

    return types.UniTuple(Vector(TILE_OUTPUTS), 4)(weight, types.intp, x, places, bits), emit


@intrinsic
def store_activations(typing: Any, x: Any, at: Any, values: Any) -> Typed:
    """Round `values`, which lie within 127 of zero, and write all of their block at x[at] but its scale."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x, at, codes = args[0], args[1], rounded(builder, args[2])
        write(builder, x, at, builder.trunc(codes, ir.VectorType(I8, BLOCK)))
        code_sum = call(builder, f"llvm.vector.reduce.add.v{BLOCK}i32", I32, codes)
        for bits, word in _OFFSET_WORDS.items():
            offset = builder.mul(code_sum, I32(0 if bits == 8 and CENTERS_CODES else -(2 ** (bits - 1))))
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
