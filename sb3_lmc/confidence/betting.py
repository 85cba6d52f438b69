"""A confidence sequence for the mean of independent samples in [0, 1], by betting (Waudby-Smith and Ramdas)."""

import math
from typing import Any

import numpy as np
from scipy.special import logsumexp

from sb3_lmc.common.checks import InputError, number
from sb3_lmc.jit.kernels import kernel
from sb3_lmc.mdp.outcomes import finite_array

MIN_WIDTH = 1e-5
# The most of its wealth that a bettor can lose on one sample.
_RISK = 0.75
# For a batch of samples: the shares of its wealth that each of several bettors stakes, and the grid of the samples.
_FRACTIONS, _GRID = 0.99 / 3.0 ** np.arange(8), 10**5


@kernel()
def _bet(wealth: np.ndarray, low: int, high: int, sample: float, stake: float, goal: float) -> tuple[int, int]:
    """Settle the bets on the candidates from `low` to `high`, and return those two, moved inwards.

    Column i is the candidate mean m = i / cells. Row 0 bets that the mean is above it, and row 1 below:

        K+ ← K+ (1 + min(λ, 0.75/m) (x - m))        K- ← K- (1 - min(λ, 0.75/(1 - m)) (x - m))

    K+ falls and K- rises with m, so a candidate that is dropped takes all those beyond it along, on the grid or not.
    Each end is still bet on from the other side, so that a mean which drifts ends in a contradiction.
    """
    cell = 1 / (wealth.shape[1] - 1)
    above, below = wealth[0, low : high + 1], wealth[1, low : high + 1]
    for i in range(len(above)):
        mean = min((low + i) * cell, 1.0)
        above[i] *= 1 + min(stake, _RISK / mean) * (sample - mean)
        below[i] *= 1 - min(stake, _RISK / (1 - mean)) * (sample - mean)
    raised, lowered = low, high
    while raised < high and wealth[0, raised + 1] >= goal:
        raised += 1
    while lowered > low and wealth[1, lowered - 1] >= goal:
        lowered -= 1
    return raised, lowered


class BettingSequence:
    """An interval that, with probability 1 - `delta`, holds the mean after every sample at once.

    :param delta: The chance that the interval may ever miss.
    :param width: Tune the bets to reach an interval of this width as soon as possible. Without it, they are tuned for
        no particular width.
    """

    def __init__(self, delta: float, width: float | None = None) -> None:
        self._goal = 2 / number("delta", delta, at_least=1e-300, below=1)
        self._width = None if width is None else number("width", width, at_least=MIN_WIDTH)
        self._cells = min(max(10**4, math.ceil(100 / (self._width or 1))), 10**6)
        self._wealth = np.ones((2, self._cells + 1))
        self._low, self._high = 0, self._cells
        self.count, self._total = 0, 0.0
        # The variance starts from one made-up sample of mean 1/2 and variance 1/4.
        self._squares = 0.25

    @property
    def contradicted(self) -> bool:
        """Whether every candidate mean was rejected. If the samples share a mean, that has probability ≤ `delta`."""
        return self._low >= self._high

    @property
    def interval(self) -> tuple[float, float]:
        """The least and the greatest mean left, rounded outwards. It is (0, 1) once `contradicted`."""
        return (0.0, 1.0) if self.contradicted else (self._low / self._cells, self._high / self._cells)

    def add(self, sample: float) -> None:
        """Bet on one more sample, with a stake that depends on the earlier ones only.

        :param sample: A number in [0, 1].
        """
        if not 0 <= sample <= 1:
            raise InputError(f"Sample {self.count + 1} is {sample}. Rescale the samples to lie in [0, 1].")
        self.count += 1
        variance = self._squares / self.count
        if self._width is None:
            stake = math.sqrt(2 * math.log(self._goal) / (variance * self.count * math.log1p(self.count)))
        else:
            stake = self._width / 2 / (variance + self._width**2 / 4)
        if not self.contradicted:
            self._low, self._high = _bet(self._wealth, self._low, self._high, float(sample), stake, self._goal)
        self._total += sample
        self._squares += (sample - (0.5 + self._total) / (self.count + 1)) ** 2


def betting_bounds(samples: Any, delta: float, width: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The lower and the upper end of a `BettingSequence` after each sample.

    :param samples: Numbers in [0, 1], in the order in which they came.
    :param delta: The chance that any of the intervals may miss.
    :param width: The width of interval to tune the bets for, if there is one.
    """
    sequence, values = BettingSequence(delta, width), finite_array("samples", samples).ravel()
    bounds = np.empty((2, len(values)))
    for index, sample in enumerate(values.tolist()):
        sequence.add(sample)
        bounds[:, index] = sequence.interval
    return bounds[0], bounds[1]


def lower_bound_on_mean(samples: np.ndarray, delta: float) -> float:
    """A lower bound on the mean of a whole batch of independent samples in [0, 1], whatever their order.

    Several bettors each stake a fixed share c of their wealth, which at the mean m ends as Π (1 - c + c x/m). Their
    average reaches 1/δ with probability at most δ, also if m is only the average of the samples' own means.
    """
    values, counts = np.unique(np.floor(samples * _GRID) / _GRID, return_counts=True)
    low, high, goal = 0.0, 1.0, math.log(len(_FRACTIONS) / delta)
    for _ in range(24):
        mean = (low + high) / 2
        wealth = logsumexp(np.log1p(np.outer(_FRACTIONS, values / mean - 1)) @ counts)
        low, high = (mean, high) if wealth >= goal else (low, mean)
    return low
