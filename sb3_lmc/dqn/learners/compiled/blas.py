"""Matrix products inside kernels, on parts of flat float32 arrays.

`np.dot` would need a contiguous view of each MLP's part, and a compiled variant for each transposition.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config
from numba.core import cgutils
from numba.extending import get_cython_function_address

from sb3_lmc.dqn.learners.compiled.small_products import LANES, WIDE_COLUMNS, Matrix, dot_product, wide_product
from sb3_lmc.jit.kernels import tuple_intrinsic
from sb3_lmc.jit.routines import routine

# Kernels refer to the routine by name, since an address would not be valid in the next process's cache.
_SYMBOL = "sb3_lmc_sgemm"
binding.add_symbol(_SYMBOL, get_cython_function_address("scipy.linalg.cython_blas", "sgemm"))


@tuple_intrinsic
def _sgemm(builder: Any, *parts: Any) -> None:
    """Call BLAS with a tuple of its 13 arguments, each passed by reference as Fortran expects."""
    places = [part if part.type.is_pointer else cgutils.alloca_once_value(builder, part) for part in parts]
    pointers = [builder.bitcast(place, cgutils.voidptr_t) for place in places]
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
    builder.call(cgutils.get_or_insert_function(builder.module, kind, _SYMBOL), pointers)


_PLAIN, _TRANSPOSED, _ONE = np.uint8(ord("N")), np.uint8(ord("T")), np.float32(1)
_FEATURES = binding.get_host_cpu_features()
_FOR_THIS_CPU = config.ENABLE_AVX and config.CPU_NAME is None  # type: ignore[attr-defined]
# Our products kept up with BLAS at the largest size timed, 2**22 multiplications. With AVX-512, BLAS has its own.
_SMALL = 2**23 if _FOR_THIS_CPU and _FEATURES.get("avx2") and not _FEATURES.get("avx512f") else 0


@routine()
def matmul(out: Matrix, left: Matrix, right: Matrix, shape: tuple[int, int, int]) -> None:
    """For `shape` (m, k, n): out (m, n) = left (m, k) @ right (k, n), all stored by rows.

    Each matrix is (its first entry, distance between stored rows, flag). The flag of `left` and
    `right` says that its transpose is what is stored. That of `out` says to add to what is there.
    """
    m, k, n = shape
    small = m * k * n < _SMALL
    if small and not right[2] and n >= WIDE_COLUMNS and not (out[2] and n % WIDE_COLUMNS):
        wide_product(out, left, right, shape)
    elif small and right[2] and not left[2] and k >= LANES:
        dot_product(out, left, right, shape)
    else:
        flip_left, flip_right = _TRANSPOSED if left[2] else _PLAIN, _TRANSPOSED if right[2] else _PLAIN
        lda, ldb, ldc, keep = np.int32(right[1]), np.int32(left[1]), np.int32(out[1]), np.float32(out[2])
        rows, columns, depth = np.int32(n), np.int32(m), np.int32(k)
        # BLAS stores by columns, so it computes the transposed product.
        _sgemm((flip_right, flip_left, rows, columns, depth, _ONE, right[0], lda, left[0], ldb, keep, out[0], ldc))
