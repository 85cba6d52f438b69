"""The thresholds of `sb3_lmc.confidence`, cached in the rows of counts. Their names import from here too."""

import math

import numpy as np

from sb3_lmc.confidence.thresholds import KAUFMANN, MENARD, MIXTURE, Threshold, rates  # noqa: F401
from sb3_lmc.jit.kernels import kernel


@kernel()
def update_rates(kind: int, n_outcomes: int, log_union: float, log_star: float, rows: np.ndarray) -> None:
    """Bring the cached rates of the rows whose counts changed up to date."""
    for i in range(len(rows)):
        row = rows[i]
        if row.rated != row.total:
            row.rate, row.star_rate = rates(kind, n_outcomes, log_union, log_star, float(row.total), row.seen)
            row.leak, row.rated = -math.expm1(-row.rate), row.total
