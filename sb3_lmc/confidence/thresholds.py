"""Thresholds β(n) such that, with high probability, n KL(p̂‖p) ≤ β(n) for every n and every row of counts."""

import math
from typing import Any, NamedTuple

import numpy as np

from sb3_lmc.common.checks import number
from sb3_lmc.confidence.balls import read_counts
from sb3_lmc.jit.kernels import kernel

MENARD, KAUFMANN, MIXTURE = range(3)


class Threshold(NamedTuple):
    """A threshold's formula and constants.

    :param kind: MENARD (BPI-UCBVI and RF-Express), KAUFMANN (the UCRL agents) or MIXTURE.
    :param n_outcomes: K, the number of outcomes that a row could have.
    :param log_union: log(1/d), where d is the chance that one row's bound ever fails.
    :param log_star: The same for BPI-UCBVI's β*, which β may not fall below. Other rules have none.
    """

    kind: int
    n_outcomes: int
    log_union: float
    log_star: float = -math.inf


@kernel()
def rates(kind: int, n_outcomes: int, log_union: float, log_star: float, n: float, seen: int) -> tuple[float, float]:
    """β(n)/n and β*(n)/n for a row with n samples of k = `seen` different outcomes.

    MENARD    log(1/d) + K log(8e(n+1))
    KAUFMANN  log(1/d) + (K-1) log(e(1 + n/(K-1)))
    MIXTURE   log(k(k+1)/d) + log C(K,k) + log[Γ(n + k/2) Γ(1/2) / (Γ(k/2) Γ(n + 1/2))]
    β*        `log_star` + log(8e(n+1))
    """
    growth = math.log(8 * math.e * (n + 1))
    if kind == MENARD:
        beta = n_outcomes * growth
    elif kind == KAUFMANN:
        beta = (n_outcomes - 1) * (1 + math.log1p(n / max(n_outcomes - 1, 1)))
    else:
        supports = math.lgamma(n_outcomes + 1) - math.lgamma(seen + 1) - math.lgamma(n_outcomes - seen + 1)
        # Past 1e7 the difference of lgammas loses its digits, so its upper bound takes over.
        if n > 1e7:
            regret = (seen - 1) / 2 * math.log(n + (seen + 1) / 4)
        else:
            regret = math.lgamma(n + seen / 2) - math.lgamma(n + 0.5)
        beta = math.log(seen * (seen + 1.0)) + supports + regret + math.lgamma(0.5) - math.lgamma(seen / 2)
    star = log_star + growth
    return max(log_union + beta, star) / n, star / n


def kl_radius(counts: Any, delta: float) -> float:
    """The mixture threshold's radius c, for which KL(p̂‖p) ≤ c holds after every sample at once.

    :param counts: (K,) counts of every possible outcome, unseen ones included. Their frequencies are p̂.
    :param delta: The chance that this may ever fail.
    """
    counts = read_counts(counts)
    log_union, total = -math.log(number("delta", delta, above=0, below=1)), float(counts.sum())
    if not total:
        return math.inf
    return rates(MIXTURE, len(counts), log_union, -math.inf, total, int(np.count_nonzero(counts)))[0]
