"""The greatest expectation over the distributions that the data leave plausible."""

import math
from typing import Any

import numpy as np

from sb3_lmc.common.checks import InputError, number
from sb3_lmc.jit.kernels import kernel
from sb3_lmc.mdp.outcomes import finite_array


@kernel(forceinline=True, _nrt=False)
def largest_mean_given_leak(
    weights: np.ndarray, values: np.ndarray, size: int, unseen: float, radius: float, leak: float
) -> float:
    """`largest_mean`, given `leak` = 1 - exp(-radius), the most probability that unseen outcomes can have.

    Most rows of most problems need no search: the values seen are equal, or the best ν is `unseen` itself.
    """
    best, worst = values[0], values[0]
    for i in range(1, size):
        best, worst = max(best, values[i]), min(worst, values[i])
    if best == worst:
        return best + max(unseen - best, 0.0) * leak
    if unseen > best:
        # Distances from ν are taken relative to the first, which saves its logarithm.
        distance, logs, ratios = unseen - values[0], -radius, weights[0]
        for i in range(1, size):
            ratio = distance / (unseen - values[i])
            logs -= weights[i] * math.log(ratio)
            ratios += weights[i] * ratio
        kept = math.exp(logs)
        # The dual is convex, and its slope at this end is 1 minus this product.
        if kept * ratios <= 1:
            return unseen - distance * kept
    return largest_mean(weights, values, size, unseen, radius)


@kernel(_nrt=False)
def largest_mean(weights: np.ndarray, values: np.ndarray, size: int, unseen: float, radius: float) -> float:
    """max { p·f : KL(q‖p) ≤ c }, from above.

    q and f are the first `size` `weights` and `values`, c is `radius`, and `unseen` is f at the outcomes where
    q is 0 (-inf if there are none). By duality the maximum is the least, over ν ≥ max f, of

        ν - exp(Σ q log(ν - f) - c)

    Every such ν gives an upper bound, so a search that stops early is still sound. The best ν solves
    ψ = Σ q log(ν - f) + log Σ q/(ν - f) = c. This runs Newton's method on log ψ against log(ν - max seen f),
    in terms relative to ν - q·f that don't cancel when c is as small as 1e-18.
    """
    mean, best = 0.0, -math.inf
    for i in range(size):
        mean += weights[i] * values[i]
        best = max(best, values[i])
    variance = 0.0
    for i in range(size):
        variance += weights[i] * (values[i] - mean) ** 2
    top = max(best, unseen)
    if variance < 1e-24:
        return best - (top - best) * math.expm1(-radius)

    spread = math.sqrt(variance)
    least = max(top - best, 1e-14 * spread)
    # The exact answer for two outcomes that are equally likely.
    margin = max(spread * (1 / math.sqrt(-math.expm1(-2 * radius)) - 1), least)
    # log1p costs more than log, and only a tiny ball needs its digits.
    tiny, turns_left = radius < 1e-5, 30
    while True:
        # ν = best + margin = mean + distance
        distance = margin + max(best - mean, 0.0)
        logs, first, second, unit = 0.0, 0.0, 0.0, 1 / distance
        for i in range(size):
            ratio, shift = (margin + (best - values[i])) * unit, (mean - values[i]) * unit
            logs += weights[i] * (math.log1p(shift) if tiny and ratio > 0.5 else math.log(ratio))
            quotient = shift / ratio
            first += weights[i] * shift * quotient
            second += weights[i] * quotient**2
        if not turns_left:
            break
        psi = logs + (math.log1p(first) if tiny else math.log(1 + first))
        slope = margin * unit * (second - first**2) / (1 + first)
        if not (psi > 0 and slope > 0):
            break
        change = min(max(math.log(psi / radius) * psi / slope, -8.0), 8.0)
        if abs(change) < 1e-3 or (change < 0 and margin == least):
            break
        # Newton's method squares the error, so a step this short needs no check.
        turns_left = turns_left - 1 if abs(change) > 0.1 else 0
        margin = max(margin * math.exp(change), least)
    return min(top, mean - distance * math.expm1(logs - radius))


def read_counts(counts: Any) -> np.ndarray:
    """Read one count for each possible outcome."""
    array = finite_array("counts", counts)
    if array.ndim != 1 or not array.size or (array < 0).any():
        raise InputError("`counts` must be a flat list with a number of 0 or more for each possible outcome.")
    return array


def mean_bounds(counts: Any, values: Any, radius: float) -> tuple[float, float]:
    """The least and the greatest mean of `values`, over all distributions p with KL(p̂‖p) ≤ `radius`.

    :param counts: (K,) counts, whose frequencies are p̂. An outcome that was never seen has 0, and stays possible.
    :param values: (K,) values, one for each outcome.
    :param radius: The size of the ball, such as `kl_radius` gives.
    """
    counts, values = read_counts(counts), finite_array("values", values)
    if values.shape != counts.shape:
        raise InputError(f"`values` must have the shape of `counts`, {counts.shape}, not {values.shape}.")
    radius = max(number("radius", radius, at_least=0, allow_inf=True), 1e-30)
    seen = counts > 0
    if not seen.any() or math.isinf(radius):
        return float(values.min()), float(values.max())
    # The search's tolerances are for values of about unit size.
    least, span = float(values.min()), float(np.ptp(values)) or 1.0
    weights, unit = counts[seen] / counts.sum(), (values - least) / span
    down, up = (largest_mean(weights, f[seen], len(weights), f.max(), radius) for f in (-unit, unit))
    return least - span * down, least + span * up
