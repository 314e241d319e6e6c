"""Vectors and raw pointers for Numba, which has neither. LLVM lowers them to whatever the CPU has."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8

# Numba has no 16-bit floats, so two integer types stand for them.
FP32, BF16, FP16 = types.float32, types.uint16, types.int16

_I32 = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_Typed = tuple[Any, Callable[..., Any]]


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


vector = _Vector()


def _call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **flags)


def _widened(builder: Any, address: Any, dtype: Any, lanes: int) -> Any:
    """Load `lanes` stored values as fp32. bf16 is the upper half of an fp32."""

    def of(element: Any) -> Any:
        return ir.VectorType(element, lanes)

    stored = {FP32: ir.FloatType(), BF16: ir.IntType(16), FP16: ir.HalfType()}[dtype]
    values = builder.load(builder.bitcast(address, of(stored).as_pointer()), align=2)
    if dtype == BF16:
        return builder.bitcast(builder.shl(builder.zext(values, of(_I32)), of(_I32)([16] * lanes)), of(ir.FloatType()))
    return builder.fpext(values, of(ir.FloatType())) if dtype == FP16 else values


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> _Typed:
    result = types.CPointer(dtype.dtype)
    return result(address, dtype), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(result)
    )


@intrinsic
def load(typing: Any, base: Any, index: Any) -> _Typed:
    """base[index : index + LANES], as fp32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _widened(builder, builder.gep(args[0], [args[1]]), base.dtype, LANES)

    return vector(base, types.intp), emit


@intrinsic
def load_one(typing: Any, base: Any, index: Any) -> _Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(_widened(builder, builder.gep(args[0], [args[1]]), base.dtype, 1), _I32(0))

    return FP32(base, types.intp), emit


@intrinsic
def prefetch(typing: Any, base: Any, index: Any) -> _Typed:
    """Start fetching base[index] into the second-level cache. It is harmless past the end of the memory."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))

    return types.void(base, types.intp), emit


@intrinsic
def zeros(typing: Any) -> _Typed:
    return vector(), lambda *_: _VECTOR([0.0] * LANES)


@intrinsic
def splat(typing: Any, value: Any) -> _Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), args[0], _I32(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)([0] * LANES))

    return vector(FP32), emit


@intrinsic
def store(typing: Any, base: Any, index: Any, value: Any) -> _Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], builder.bitcast(builder.gep(args[0], [args[1]]), _VECTOR.as_pointer()), align=4)

    return types.void(types.CPointer(FP32), types.intp, vector), emit


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> _Typed:
    """a * b + c."""
    name = f"llvm.fmuladd.v{LANES}f32"
    return vector(a, b, c), lambda context, builder, _, args: _call(builder, name, _VECTOR, *args)


@intrinsic
def total(typing: Any, a: Any) -> _Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return _call(builder, name, ir.FloatType(), ir.FloatType()(-0.0), args[0], fastmath=("reassoc",))

    return FP32(a), emit
