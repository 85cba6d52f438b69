"""The compiled matrix products against NumPy's, at every kind of edge."""

import numpy as np
import pytest

from sb3_lmc.dqn.learners.compiled.blas import matmul
from sb3_lmc.dqn.learners.compiled.small_products import dot_product, wide_product


def stored(matrix, flag, transposed):
    """The matrix with NaN between its rows and after them, where a stray read or write shows."""
    rows = matrix.T if transposed else matrix
    room = np.full((len(rows) + 7, rows.shape[1] + 3), np.nan, np.float32)
    room[: len(rows), : rows.shape[1]] = rows
    return room.reshape(-1), room.shape[1], flag


def check(product, shape, add, flip_left, flip_right):
    m, k, n = shape
    rng = np.random.default_rng(shape)
    # Small integers make every order of summing exact.
    before, left, right = (rng.integers(-9, 10, size) for size in ((m, n), (m, k), (k, n)))
    out = stored(before if add else np.full((m, n), np.nan), add, False)
    product(out, stored(left, flip_left, flip_left), stored(right, flip_right, flip_right), shape)
    np.testing.assert_array_equal(out[0], stored(add * before + left @ right, add, False)[0], str(shape))


def shapes(seed, least):
    return map(tuple, (least + np.random.default_rng(seed).integers(0, [14, 26, 35], (150, 3))).tolist())


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("flip_left", [False, True])
def test_wide_product(add, flip_left):
    for m, k, n in shapes(0, [1, 1, 16]):
        check(wide_product, (m, k, n - add * (n % 16)), add, flip_left, False)


@pytest.mark.parametrize("add", [False, True])
def test_dot_product(add):
    for shape in shapes(1, [1, 8, 1]):
        check(dot_product, shape, add, False, True)


@pytest.mark.parametrize("flags", list(np.ndindex(2, 2, 2)), ids=str)
def test_matmul_takes_every_shape(flags):
    for shape in [*shapes(2, [1, 1, 1]), (200, 210, 220)]:
        check(matmul, shape, *map(bool, flags))
