"""The few machine operations that the kernels need and numba doesn't offer. They work only inside kernels."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from sb3_lmc.jit.kernels import JIT_IS_OFF

# numba's own annotation counts the typing context among a caller's arguments.
intrinsic: Any = extending.intrinsic


@intrinsic(prefer_literal=True)
def stack_array(typing: Any, size: Any, dtype: Any) -> Any:
    """An uninitialised array of constant size in the calling kernel's stack frame, which it must not outlive."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        item = context.get_data_type(kind.dtype)
        data = cgutils.alloca_once(builder, item, size=size.literal_value)
        data.align = 64
        width = context.get_abi_sizeof(item)
        array = context.make_array(kind)(context, builder)
        populate_array(array, data, [cgutils.intp_t(size.literal_value)], [cgutils.intp_t(width)], width, None)
        return array._getvalue()

    return kind(size, dtype), generate


def _multiply_add(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    real = arguments[0].type
    function = builder.module.declare_intrinsic("llvm.fmuladd", [real], ir.FunctionType(real, [real] * 3))
    return builder.call(function, arguments)


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a b + c, in one instruction where the CPU has it. Unlike fast math it always rounds the same way."""
    return a(a, a, a), _multiply_add


@intrinsic
def polynomial(typing: Any, coefficients: Any, x: Any) -> Any:
    """Horner's rule by `multiply_add`, for a tuple of coefficients with the highest power first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, *rest = cgutils.unpack_tuple(builder, arguments[0])
        for coefficient in rest:
            total = _multiply_add(context, builder, signature, [total, arguments[1], coefficient])
        return total

    return x(coefficients, x), generate


@intrinsic
def flush(typing: Any, value: Any, tiny: Any) -> Any:
    """`value`, or 0 if its size is below `tiny`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        real = arguments[0].type
        size = builder.call(builder.module.declare_intrinsic("llvm.fabs", [real]), arguments[:1])
        return builder.select(builder.fcmp_ordered("<", size, arguments[1]), real(0), arguments[0])

    return value(value, value), generate


def _reinterpret(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def as_int(typing: Any, value: Any) -> Any:
    """The bits of a float32."""
    return types.int32(types.float32), _reinterpret


@intrinsic
def as_float(typing: Any, bits: Any) -> Any:
    """The float32 with these bits."""
    return types.float32(types.int32), _reinterpret


if JIT_IS_OFF:
    globals().update(
        stack_array=np.empty,
        multiply_add=lambda a, b, c: a * b + c,
        flush=lambda value, tiny: value - value if abs(value) < tiny else value,
        polynomial=np.polyval,
        as_int=lambda value: np.float32(value).view(np.int32),
        as_float=lambda bits: np.int32(bits).view(np.float32),
    )
