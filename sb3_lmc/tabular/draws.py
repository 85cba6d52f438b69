"""Binomial draws of any size inside numba kernels.

Passing a NumPy generator into a kernel costs more than simulating a small episode, so the kernels carry four
words of xoshiro256++ state, which the agent's own generator fills.
"""

import math

import numpy as np

from sb3_lmc.jit.kernels import kernel


@kernel(inline="always")
def _rotate(word: np.uint64, bits: int) -> np.uint64:
    return (word << np.uint64(bits)) | (word >> np.uint64(64 - bits))


@kernel()
def uniform(words: np.ndarray) -> float:
    """A uniform number in [0, 1)."""
    result = _rotate(words[0] + words[3], 23) + words[0]
    shifted = words[1] << np.uint64(17)
    words[2] ^= words[0]
    words[3] ^= words[1]
    words[1] ^= words[2]
    words[0] ^= words[3]
    words[2] ^= shifted
    words[3] = _rotate(words[3], 45)
    return (result >> np.uint64(11)) * 2.0**-53


@kernel()
def _gamma(words: np.ndarray, shape: float) -> float:
    """Marsaglia and Tsang's method for a shape of 1 or more, with its test arranged not to cancel at shape 1e18."""
    centre = shape - 1 / 3
    while True:
        normal = math.sqrt(-2 * math.log(1 - uniform(words))) * math.cos(2 * math.pi * uniform(words))
        t = normal / math.sqrt(9 * centre)
        if t > -1:
            log_odds = normal**2 / 2 + centre * (3 * (math.log1p(t) - t) - 3 * t**2 - t**3)
            if math.log(1 - uniform(words)) < log_odds:
                return centre * (1 + t) ** 3


@kernel()
def binomial(words: np.ndarray, n: int, p: float) -> int:
    """How many of n uniform numbers fall below p, with no normal approximation.

    The r-th smallest of them is Beta(r, n+1-r), and the rest are uniform on either side of it. Drawing it for
    r ≈ np leaves a binomial whose mean is about the square root of this one's, so a few rounds reach a small one.
    """
    if p >= 1:
        return n
    if n == 1:
        return int(uniform(words) < p)
    # The answer is always `known + sign * Binomial(n, p)`.
    known, sign = 0, 1
    while True:
        if p > 0.5:
            known, sign, p = known + sign * n, -sign, 1 - p
        if n * p < 20:
            break
        rank = int(n * p)
        below = _gamma(words, float(rank))
        pivot = below / (below + _gamma(words, float(n + 1 - rank)))
        if pivot <= p:
            known, n, p = known + sign * rank, n - rank, (p - pivot) / (1 - pivot)
        else:
            n, p = rank - 1, p / pivot
    hits, mass, left = 0, math.exp(n * math.log1p(-p)), uniform(words)
    while left >= mass > 0 and hits < n:
        left -= mass
        mass *= (n - hits) / (hits + 1) * p / (1 - p)
        hits += 1
    return known + sign * hits
