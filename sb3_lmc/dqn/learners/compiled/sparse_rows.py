"""The product of a sparse vector and a matrix, with the sums kept in vector registers."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sb3_lmc.jit.kernels import tuple_intrinsic
from sb3_lmc.jit.routines import Floats, Integers, routine

_COLUMNS = 64
_BLOCK = ir.VectorType(ir.FloatType(), _COLUMNS)


@tuple_intrinsic
def _sum_block(builder: Any, out: Any, matrix: Any, stride: Any, positions: Any, values: Any, count: Any) -> None:
    place, lane = builder.bitcast(out, _BLOCK.as_pointer()), ir.IntType(32)
    total = cgutils.alloca_once_value(builder, builder.load(place, align=4))
    with cgutils.for_range(builder, count) as loop:
        position, value = (builder.load(builder.gep(entries, [loop.index])) for entries in (positions, values))
        with builder.if_then(builder.fcmp_unordered("!=", value, value.type(0)), likely=True):
            row = builder.bitcast(builder.gep(matrix, [builder.mul(position, stride)]), _BLOCK.as_pointer())
            factor = builder.insert_element(_BLOCK(None), value, lane(0))
            factor = builder.shuffle_vector(factor, factor, ir.VectorType(lane, _COLUMNS)(None))
            builder.store(builder.fadd(builder.load(total), builder.fmul(factor, builder.load(row, align=4))), total)
    builder.store(builder.load(total), place, align=4)


@routine()
def sum_rows(out: Floats, matrix: Floats, width: int, positions: Integers, values: Floats, count: int) -> None:
    """Add to `out` the matrix's rows at `count` positions, each times its value. A value of 0 is skipped."""
    whole = width - width % _COLUMNS
    for start in range(0, whole, _COLUMNS):
        _sum_block((out + start, matrix + start, width, positions, values, count))
    for k in range(count if whole < width else 0):
        row, value = matrix + positions[k] * width, values[k]
        for j in range(whole, width if value != 0 else 0):
            out[j] += value * row[j]
