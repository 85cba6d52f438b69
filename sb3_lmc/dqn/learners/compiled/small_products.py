"""Small float32 matrix products, a block of the result at a time in vector registers.

With AVX2, OpenBLAS first copies both matrices into packed form, which for a small layer rivals the product.
A block that would cross the matrix's edge repeats the last row or column, so there is no code for remainders.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sb3_lmc.jit.kernels import tuple_intrinsic
from sb3_lmc.jit.routines import Floats, routine

# The first entry, the distance between stored rows, and a flag that `blas.matmul` explains.
Matrix = tuple[Floats, int, bool]

LANES = 8
# Each kind of block keeps its sums in 12 of the 16 registers.
_WIDE_ROWS, WIDE_COLUMNS = 6, 2 * LANES
_DOT_ROWS, _DOT_COLUMNS = 3, 4

_FLOAT, _VECTOR = ir.FloatType(), ir.VectorType(ir.FloatType(), LANES)
_ZEROS = ir.Constant(_VECTOR, None)


class _Writer:
    """Writes the instructions of one block."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, pointer: Any, offset: Any, stride: Any = 1) -> Any:
        offset, stride = (cgutils.intp_t(x) if isinstance(x, int) else x for x in (offset, stride))
        return self.builder.gep(pointer, [self.builder.mul(offset, stride)])

    def lines(self, pointer: Any, stride: Any, count: int, available: Any) -> list[Any]:
        """The starts of `count` rows or columns, of which those past the `available` ones repeat the last."""
        last, builder = self.builder.sub(available, cgutils.intp_t(1)), self.builder
        numbers = map(cgutils.intp_t, range(count))
        return [self.at(pointer, builder.select(builder.icmp_signed("<", i, last), i, last), stride) for i in numbers]

    def load(self, pointer: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    def store(self, value: Any, pointer: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    def pick(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), LANES), lanes))

    def spread(self, value: Any) -> Any:
        vector = self.builder.insert_element(
            ir.Constant(ir.VectorType(value.type, LANES), None), value, ir.IntType(32)(0)
        )
        return self.pick(vector, vector, [0] * LANES)

    def add_product(self, total: Any, first: Any, second: Any) -> None:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        self.builder.store(self.builder.call(function, [first, second, self.builder.load(total)]), total)

    def add_neighbours(self, first: Any, second: Any) -> Any:
        """In each half, the sums of `first`'s two pairs of lanes and then of `second`'s."""
        even = [0, 2, 8, 10, 4, 6, 12, 14]
        return self.builder.fadd(self.pick(first, second, even), self.pick(first, second, [lane + 1 for lane in even]))


@tuple_intrinsic
def _wide_block(builder: Any, *parts: Any) -> None:
    out, out_stride, add, left, row_stride, step, right, right_stride, rows, depth = parts
    code = _Writer(builder)
    places = [code.at(row, half * LANES) for row in code.lines(out, out_stride, _WIDE_ROWS, rows) for half in (0, 1)]
    totals = [cgutils.alloca_once_value(builder, builder.select(add, code.load(place), _ZEROS)) for place in places]
    lefts = code.lines(left, row_stride, _WIDE_ROWS, rows)
    with cgutils.for_range(builder, depth) as loop:
        halves = [code.load(code.at(code.at(right, loop.index, right_stride), half * LANES)) for half in (0, 1)]
        for i, row in enumerate(lefts):
            factor = code.spread(builder.load(code.at(row, loop.index, step)))
            for half in (0, 1):
                code.add_product(totals[2 * i + half], factor, halves[half])
    for total, place in zip(totals, places, strict=True):
        code.store(builder.load(total), place)


@tuple_intrinsic
def _dot_block(builder: Any, *parts: Any) -> None:
    out, out_stride, add, left, left_stride, right, right_stride, rows, columns, odd, groups = parts
    code = _Writer(builder)
    lefts, rights = (
        code.lines(left, left_stride, _DOT_ROWS, rows),
        code.lines(right, right_stride, _DOT_COLUMNS, columns),
    )
    # The first `odd` entries start the sums, and whole vectors follow.
    lanes = ir.Constant(ir.VectorType(ir.IntType(32), LANES), list(range(LANES)))
    used = builder.icmp_signed("<", lanes, code.spread(builder.trunc(odd, ir.IntType(32))))
    firsts = [[builder.select(used, code.load(line), _ZEROS) for line in lines] for lines in (lefts, rights)]
    totals = [[cgutils.alloca_once_value(builder, builder.fmul(x, y)) for y in firsts[1]] for x in firsts[0]]
    with cgutils.for_range(builder, groups) as loop:
        factors = [code.load(code.at(code.at(row, odd), loop.index, LANES)) for row in lefts]
        for j, column in enumerate(rights):
            entries = code.load(code.at(code.at(column, odd), loop.index, LANES))
            for i, factor in enumerate(factors):
                code.add_product(totals[i][j], factor, entries)
    results = []
    for row, own in zip(code.lines(out, out_stride, _DOT_ROWS, rows), totals, strict=True):
        a, b, c, d = map(builder.load, own)
        halves = code.add_neighbours(code.add_neighbours(a, b), code.add_neighbours(c, d))
        sums = builder.fadd(halves, code.pick(halves, halves, [4, 5, 6, 7, 0, 1, 2, 3]))
        for j, place in enumerate(code.lines(row, 1, _DOT_COLUMNS, columns)):
            before = builder.select(add, builder.load(place), _FLOAT(0))
            results.append((builder.fadd(before, builder.extract_element(sums, ir.IntType(32)(j))), place))
    # Repeated entries must all be read before any is written.
    for value, place in results:
        builder.store(value, place)


@routine()
def wide_product(out: Matrix, left: Matrix, right: Matrix, shape: tuple[int, int, int]) -> None:
    """`matmul` for a plain `right` with n >= WIDE_COLUMNS. To add to `out`, n must be a multiple of that."""
    m, k, n = shape
    row_stride, step = (1, left[1]) if left[2] else (left[1], 1)
    for start in range(0, n, WIDE_COLUMNS):
        j = min(start, n - WIDE_COLUMNS)
        for i in range(0, m, _WIDE_ROWS):
            place, rows = out[0] + i * out[1] + j, left[0] + i * row_stride
            _wide_block((place, out[1], out[2], rows, row_stride, step, right[0] + j, right[1], m - i, k))


@routine()
def dot_product(out: Matrix, left: Matrix, right: Matrix, shape: tuple[int, int, int]) -> None:
    """`matmul` for a plain `left` and a transposed `right`, with k >= LANES."""
    m, k, n = shape
    odd = (k - 1) % LANES + 1
    for j in range(0, n, _DOT_COLUMNS):
        columns = right[0] + j * right[1]
        for i in range(0, m, _DOT_ROWS):
            place, rows = out[0] + i * out[1] + j, left[0] + i * left[1]
            _dot_block((place, out[1], out[2], rows, left[1], columns, right[1], m - i, n - j, odd, (k - odd) // LANES))
