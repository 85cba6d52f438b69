"""Confidence bounds from a set of counts, however they were gathered. Values are for rewards rescaled to [0, 1]."""

import copy
import dataclasses
import functools
import math

import numpy as np

from sb3_lmc.confidence.balls import largest_mean
from sb3_lmc.confidence.thresholds import Threshold, rates
from sb3_lmc.tabular import backups, gap_backups
from sb3_lmc.tabular.assumptions import Assumptions
from sb3_lmc.tabular.counts import Counts, update_rates

_GREEDY = np.zeros((0, 0, 0))
# 2⁶⁴ over the golden ratio, whose multiples spread evenly.
_GOLDEN = 0x9E3779B97F4A7C15


@functools.lru_cache(1)
def _no_limits(horizon: int) -> np.ndarray:
    return np.tile([-math.inf, math.inf], (horizon, 1))


@dataclasses.dataclass
class QBounds:
    """(H,S,A) bounds on Q* or on one policy's Q, and the (H,S) tables that are greedy on each."""

    lower: np.ndarray
    upper: np.ndarray
    pessimistic: np.ndarray
    optimistic: np.ndarray


@dataclasses.dataclass
class Gaps:
    """The (H,S) bounds G on a policy's gap, what they were made from, and the `bound` from the start."""

    bound: float
    by_state: np.ndarray
    stays: np.ndarray
    upper: np.ndarray
    lower: np.ndarray
    policy: np.ndarray


class Evidence:
    """The confidence sets for the current counts. If all contain the truth, every bound here holds for every policy.

    :param lumped: The state that stands for all of a log's unlisted states, or -1. The reward for reaching it is
        unknown.
    :param limits: (H,2): the least and the greatest return from each step on, in the env's units, if they are known.
    """

    def __init__(
        self,
        counts: Counts,
        known: Assumptions,
        threshold: Threshold,
        lumped: int = -1,
        limits: np.ndarray | None = None,
    ) -> None:
        self.counts, self.known, self._lumped = counts, known, lumped
        self._limits = _no_limits(known.horizon) if limits is None else known.rescaled(limits)
        self._data = (counts.rows, counts.entries, counts.bases)
        self._shape = (known.horizon, known.n_states, known.n_actions)
        self.first_states = counts.starts.nonzero()[0]
        seen = counts.starts[self.first_states].astype(float)
        self._episodes = float(seen.sum())
        self.first_shares = seen / (self._episodes or 1.0)
        self._size_balls(threshold)

    def _size_balls(self, threshold: Threshold) -> None:
        update_rates(*threshold, self.counts.rows)
        # β/n and β*/n for the start.
        self.start_rates = (0.0, 0.0)
        if self._episodes and not self.known.fixed_start:
            self.start_rates = rates(*threshold, self._episodes, len(self.first_states))

    def from_start(self, values: np.ndarray) -> float:
        """The largest mean of (S,) values over the start's ball."""
        states = self.first_states
        if not len(states):
            return float(values.max())
        if self.known.fixed_start:
            return values.item(states[0])
        return largest_mean(self.first_shares, values[states], len(states), values.max(), self.start_rates[0])

    def q_bounds(self, policy: np.ndarray = _GREEDY) -> QBounds:
        """Bounds on Q*, or on the Q of a policy of (H,S,A) probabilities."""
        known, (lower, upper) = self.known, np.empty((2, *self._shape))
        pessimistic, optimistic = np.zeros((2, *self._shape[:2]), np.int64)
        backups.bpi_ucrl(
            *(*self._data, known.low, 1 / known.span, known.n_outcomes, known.terminates, known.outcome_rewards),
            *(self._lumped, self._limits, policy, upper, lower, optimistic, pessimistic),
        )
        return QBounds(lower, upper, pessimistic, optimistic)

    def estimate(self, policy: np.ndarray = _GREEDY) -> float:
        """The return of a policy, or the best one, in the empirical model. An untried action there gets the least."""
        exact, rows, known = copy.copy(self), self.counts.rows.copy(), self.known
        rows["rate"], rows["leak"] = 1e-30, 0.0
        exact._data = (rows, *self._data[1:])
        q = exact.q_bounds(policy).lower[0]
        values = (q * policy[0]).sum(axis=1) if len(policy) else q.max(axis=1)
        return known.low * known.horizon + known.span * float(self.first_shares @ values[self.first_states])

    def probabilities(self, table: np.ndarray) -> np.ndarray:
        """An (H,S) table of actions as (H,S,A) probabilities."""
        return (table[..., None] == np.arange(self.known.n_actions)).astype(float)

    def gaps(self, policy: np.ndarray, upper: np.ndarray, lower: np.ndarray) -> Gaps:
        """Bound a policy's gap, given `upper` on Q* and `lower` on its own Q."""
        gaps, stays = np.empty(self._shape[:2]), np.zeros(self._shape)
        gap_backups.gap_bounds(*self._data, self.known.n_outcomes, upper, lower, policy, gaps, stays)
        return Gaps(self.from_start(gaps[0]), gaps, stays, upper, lower, policy)

    def attribution(self, gaps: Gaps) -> np.ndarray:
        """For each row of the counts, about how much of `gaps.bound` is due to its lack of data."""
        known = self.known
        values = np.zeros((known.horizon + 1, known.n_states + 1, 3))
        values[:-1, :-1, gap_backups.GAP] = gaps.by_state
        values[:-1, :-1, gap_backups.UP] = gaps.upper.max(axis=2)
        values[:-1, :-1, gap_backups.LO] = np.einsum("hsa,hsa->hs", gaps.policy, gaps.lower)
        values[:, -1, 1:] = -known.low / known.span * np.arange(known.horizon, -1, -1)[:, None]
        starts = np.zeros(known.n_states)
        starts[self.first_states] = self.first_shares
        starts[gaps.by_state[0].argmax()] -= math.expm1(-self.start_rates[0])
        return gap_backups.attribution(
            *(*self._data, known.low, 1 / known.span),
            *(gaps.upper, gaps.lower, gaps.policy, values, gaps.stays, starts),
        )

    def most_informative(self, gaps: Gaps, otherwise: np.ndarray) -> np.ndarray:
        """The (H,S) table whose next episode should lower `gaps.bound` most. A tie goes to `otherwise`.

        A ball shrinks as a power of its count n, so one more sample removes about 1/n of its row's contribution. That
        accounts only for the terms that determine the bound now, and in a grid world many others are nearly as large.
        So half of the time this returns `otherwise`. A hash of the episode count decides which half, so that a loaded
        agent makes the same choice.
        """
        if int(self._episodes) * _GOLDEN % 2**64 >> 63:
            return otherwise
        gains = self.attribution(gaps) / (self.counts.rows["total"] + 0.5)
        return self._plan(gains, 0.0, otherwise)

    def best_estimated(self, otherwise: np.ndarray) -> np.ndarray:
        """The (H,S) table that is optimal in the empirical model, where an untried action pays the least."""
        return self._plan(np.where(self.counts.rows["total"], 0.0, self.known.reward_range[0]), 1.0, otherwise)

    def _plan(self, row_rewards: np.ndarray, paid: float, otherwise: np.ndarray) -> np.ndarray:
        table = otherwise.copy()
        gap_backups.plan_empirical(*self._data, self.known.n_actions, row_rewards, paid, table)
        return table
