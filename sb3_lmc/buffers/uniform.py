"""`Generator.integers` without its fixed cost, which is that of drawing some thousands of numbers."""

import ctypes
import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types

from sb3_lmc.common.jit import JIT_IS_OFF
from sb3_lmc.common.routines import Integers, routine


def _declare_next(typing: Any, function: Any, state: Any) -> Any:
    """The next 32 bits of a NumPy bit generator, from the addresses in its `ctypes` interface."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(8).as_pointer()])
        bits = builder.call(builder.inttoptr(values[0], kind.as_pointer()), [builder.inttoptr(values[1], kind.args[0])])
        return builder.zext(bits, ir.IntType(64))

    return types.int64(types.int64, types.int64), generate


_next_bits: Any = extending.intrinsic(_declare_next)


@routine()
def _fill(out: Integers, size: int, limit: int, function: int, state: int) -> None:
    """Lemire's method, as NumPy has it, for 1 < `limit` < 2^31."""
    unfair = (1 << 32) % limit
    for i in range(size):
        product = _next_bits(function, state) * limit
        while product & 0xFFFFFFFF < unfair:
            product = _next_bits(function, state) * limit
        out[i] = product >> 32


@functools.lru_cache(maxsize=8)
def _addresses(bits: np.random.BitGenerator) -> tuple[Any, int]:
    return ctypes.cast(bits.ctypes.next_uint32, ctypes.c_void_p).value, bits.ctypes.state_address


def uniform_integers(rng: np.random.Generator, limit: int, shape: tuple[int, int]) -> np.ndarray:
    """What `rng.integers(limit, size=shape)` gives, and with the same effect on `rng`."""
    if JIT_IS_OFF or type(rng) is not np.random.Generator or not 1 < limit < 2**31:
        return rng.integers(limit, size=shape)
    out = np.empty(shape, np.int64)
    _fill(out, out.size, limit, *_addresses(rng.bit_generator))
    return out
