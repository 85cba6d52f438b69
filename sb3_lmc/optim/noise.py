"""Standard normal noise as a pure function of a key and a position, so that a generator's state is two integers.

Positions 2k and 2k + 1 are the Box-Muller pair of one 64-bit hash of k. The radius gets 40 bits, so the tails reach
7.5 standard deviations. Polynomials stand in for log, sin and cos, which lets the loops vectorise.
"""

import math

import numpy as np

from sb3_lmc.jit.kernels import kernel
from sb3_lmc.jit.routines import Floats, routine
from sb3_lmc.optim._intrinsics import as_float, as_int, multiply_add, polynomial, stack_array

# Kernels work through long arrays in chunks that stay in the first-level cache.
CHUNK = 1024
# Pairs are drawn in whole groups, which leaves no scalar remainder. An odd position needs one group more.
_GROUP = 32
SCRATCH = CHUNK + 2 * _GROUP
_PAIRS = SCRATCH // 2

# SplitMix64's increment and multipliers.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)

# Chebyshev interpolants, highest power first, each good to about float32's rounding:
# -2 log(1 + f) / f for 1 + f in [sqrt(1/2), sqrt(2)]; sin(πt/2) / t and cos(πt/2) in t², for t in [-1, 1].
_LOG = tuple(
    np.array([0.19790702, -0.32252496, 0.34556413, -0.39826697, 0.49937814, -0.66669214, 1.0000075, -1.9999999], "f4")
)
_SIN = tuple(np.array([0.0001516717, -0.0046741436, 0.07968992, -0.6459638, 1.5707964], "f4"))
_COS = tuple(np.array([0.0008581345, -0.020810515, 0.25365067, -1.2336982, 0.99999994], "f4"))
_ROOT_HALF_BITS = 0x3F3504F3


@kernel(fastmath=False)
def _mix(state: np.uint64, salt: np.uint64) -> np.uint64:
    """SplitMix64's output function. The salt keeps two keys' streams from being shifts of each other."""
    state = (state ^ (state >> np.uint64(30))) * _FIRST
    state = (state ^ (state >> np.uint64(27)) ^ salt) * _SECOND
    return state ^ (state >> np.uint64(31))


@kernel(fastmath=False, forceinline=True)
def _box_muller(low: np.int32, high: np.int32) -> tuple[np.float32, np.float32]:
    """Two independent normals from two random words: 23 bits give half a circle, and 41 a signed radius."""
    signed = np.float32(high) + multiply_add(np.float32(np.int32(low & 511)), np.float32(2.0**-9), np.float32(2.0**-10))
    # The uniform |signed| / 2^31 is (1 + fraction) 2^-halvings.
    bits = np.int32(as_int(abs(signed)) - _ROOT_HALF_BITS)
    halvings = np.float32(np.int32(31 - (bits >> 23)))
    fraction = as_float(np.int32((bits & 0x7FFFFF) + _ROOT_HALF_BITS)) - np.float32(1)
    square = multiply_add(halvings, np.float32(2 * math.log(2)), fraction * polynomial(_LOG, fraction))
    radius = np.copysign(np.sqrt(square), signed)
    turn = np.float32(np.int32(low | 511)) * np.float32(2.0**-31)
    return radius * polynomial(_COS, turn * turn), radius * turn * polynomial(_SIN, turn * turn)


@routine()
def draw_chunk(scratch: Floats, key: int, counter: int, size: int) -> int:
    """Put `size` <= CHUNK normals from position `counter` on in the float32[SCRATCH] `scratch`; return their start."""
    skip = counter & 1
    pairs = (size + skip + 2 * _GROUP - 1) // (2 * _GROUP) * _GROUP
    salt = _mix(np.uint64(key) + _GOLDEN, _GOLDEN)
    state = salt + np.uint64(counter >> 1) * _GOLDEN
    # Two loops, because 64-bit hashing in the second would halve its vector width.
    hashes = stack_array(_PAIRS, np.uint64)
    for pair in range(pairs):
        hashes[pair] = _mix(state, salt)
        state += _GOLDEN
    words = hashes.view(np.int32)
    for pair in range(pairs):
        scratch[2 * pair], scratch[2 * pair + 1] = _box_muller(words[2 * pair], words[2 * pair + 1])
    return skip


@kernel(fastmath=False, _nrt=False)
def fill_normal(out: np.ndarray, key: int, counter: int) -> None:
    """Fill the 1-D contiguous `out` with the normals at positions `counter`, `counter` + 1, ... of stream `key`.

    Advance `counter` by `out.size` for fresh ones. How a stream is cut into calls doesn't change it.
    """
    scratch = stack_array(SCRATCH, np.float32)
    for start in range(0, out.size, CHUNK):
        part = out[start : start + CHUNK]
        normals = scratch[draw_chunk(scratch, key, counter + start, part.size) :]
        for i in range(part.size):
            part[i] = normals[i]
