"""An estimate of a policy's value from a log, with an interval that is approximate and no guarantee.

The estimate is the policy's value in the empirical model. A policy that was chosen on the same log looks better there
than it is. Cross-validation measures that bias, and the estimate is lowered by it. The interval comes from the delta
method.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from sb3_lmc.certificates.logs import Log
from sb3_lmc.certificates.named_policy import NamedPolicy
from sb3_lmc.certificates.results import Approximation
from sb3_lmc.common.memory import require_memory
from sb3_lmc.jit.kernels import kernel
from sb3_lmc.tabular.assumptions import Assumptions

FOLDS = 5
# The folds share most of their data, so their spread understates the error of the bias correction. This fraction of the
# correction is added as a further standard error.
_CORRECTION_ERROR = 1 / 4
# What to assume where the log has no data: the least possible return, that of an average row, or the greatest.
_WORST, _TYPICAL, _BEST = range(3)


class _Layout(NamedTuple):
    """A log's counts in sparse form. A row is a (step, state, action), with an entry for each target that it led to.

    A target is a state, or n_states for the end of the episode, or n_states + 1 for a state that isn't known.

    :param first_row: For each step, where its rows begin. They end at `end_row`.
    :param offsets: Where each row's entries begin.
    """

    first_row: np.ndarray
    end_row: np.ndarray
    state: np.ndarray
    offsets: np.ndarray
    target: np.ndarray


@kernel()
def _back_up(
    layout: _Layout,
    count: np.ndarray,
    paid: np.ndarray,
    probs: np.ndarray,
    cell: np.ndarray,
    limits: np.ndarray,
    assume: int,
    values: np.ndarray,
) -> None:
    """Fill the (H + 1, S + 2) `values` of a policy, given each entry's `count` and the total that it `paid`.

    The policy takes a row's action with the probability `probs[step, cell[row]]`, or never if that cell is -1.
    """
    n_states = values.shape[1] - 2
    covered = np.empty(n_states)
    for step in range(len(limits) - 1, -1, -1):
        now, after = values[step], values[step + 1]
        now.fill(0.0)
        covered.fill(0.0)
        total, weight = 0.0, 0.0
        for row in range(layout.first_row[step], layout.end_row[step]):
            earned, n = 0.0, 0.0
            for entry in range(layout.offsets[row], layout.offsets[row + 1]):
                earned += paid[entry] + count[entry] * after[layout.target[entry]]
                n += count[entry]
            total, weight = total + earned, weight + n
            if n and cell[row] >= 0:
                chance = probs[step % len(probs), cell[row]]
                now[layout.state[row]] += chance * earned / n
                covered[layout.state[row]] += chance
        unknown = total / weight if weight else after[n_states + 1]
        if assume != _TYPICAL:
            unknown = limits[step, 1] if assume == _BEST else limits[step, 0]
        for state in range(n_states):
            now[state] += (1 - covered[state]) * unknown
        now[n_states + 1] = unknown


@kernel()
def _influence(
    layout: _Layout,
    count: np.ndarray,
    paid: np.ndarray,
    probs: np.ndarray,
    cell: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The policy's expected visits to each row, and for each entry its TD errors, weighted by those visits."""
    visits, errors = np.zeros(len(cell)), np.zeros(len(count))
    here, ahead = starts.copy(), np.zeros(len(starts))
    for step in range(len(values) - 1):
        after = values[step + 1]
        ahead.fill(0.0)
        for row in range(layout.first_row[step], layout.end_row[step]):
            mass = here[layout.state[row]] * probs[step % len(probs), cell[row]] if cell[row] >= 0 else 0.0
            if mass:
                earned, n = 0.0, 0.0
                for entry in range(layout.offsets[row], layout.offsets[row + 1]):
                    earned += paid[entry] + count[entry] * after[layout.target[entry]]
                    n += count[entry]
                visits[row] += mass
                for entry in range(layout.offsets[row], layout.offsets[row + 1]):
                    errors[entry] += mass * (paid[entry] / count[entry] + after[layout.target[entry]] - earned / n)
                    ahead[layout.target[entry]] += mass * count[entry] / n
        here, ahead = ahead, here
    return visits, errors


class EmpiricalModel:
    """The frequencies and mean rewards of a whole log, over all of its states.

    :param limits: (H,2): the least and the greatest return from each step on.
    """

    def __init__(self, log: Log, known: Assumptions, limits: np.ndarray) -> None:
        self._log, self._known, self._limits = log, known, limits
        horizon, n_states, n_actions = known.horizon, len(log.states), len(log.actions)
        what = f"A table of {horizon:,} steps and the log's {n_states:,} states"
        require_memory(8 * horizon * n_states, what, "Group the states, or use a shorter horizon")
        self._values = np.zeros((horizon + 1, n_states + 2))
        layers = np.arange(horizon) // (max(horizon - 1, 1) if known.stationary else 1)
        row, keys = pd.factorize((layers[log.step] * n_states + log.state) * n_actions + log.action, sort=True)
        target = np.where(log.final, n_states, np.where(log.exact, log.next_state, n_states + 1))
        self._entry, entries = pd.factorize(row * (n_states + 2) + target, sort=True)
        self._row, target = np.divmod(entries, n_states + 2)
        layer, state, self._action = np.unravel_index(keys, (horizon, n_states, n_actions))
        offsets = np.searchsorted(self._row, np.arange(len(keys) + 1))
        first_row, end_row = np.searchsorted(layer, layers), np.searchsorted(layer, layers + 1)
        self._layout = _Layout(first_row, end_row, np.ascontiguousarray(state), offsets, target)
        self._totals = self._tally(np.ones(len(row)))
        self._episodes = len(log.starts)
        self._starts = np.bincount(log.state[log.starts], minlength=n_states + 2) / self._episodes

    def _tally(self, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.bincount(self._entry, used), np.bincount(self._entry, used * self._log.reward)

    def _table(self, policy: NamedPolicy) -> tuple[np.ndarray, np.ndarray]:
        """A policy as the kernels take it."""
        columns = {name: at for at, name in enumerate(policy.actions)}
        state = policy.places(self._log.states)[self._layout.state]
        action = np.array([columns.get(name, -1) for name in self._log.actions])[self._action]
        probs = np.ascontiguousarray(policy.probabilities, float).reshape(len(policy.probabilities), -1)
        return probs, np.where((state < 0) | (action < 0), -1, state * len(columns) + action)

    def _value(self, table: tuple[np.ndarray, np.ndarray], totals: tuple[np.ndarray, np.ndarray], assume: int) -> float:
        _back_up(self._layout, *totals, *table, self._limits, assume, self._values)
        return float(self._starts @ self._values[0])

    def optimism(self, policies: Sequence[NamedPolicy], used: np.ndarray) -> list[float]:
        """The selection bias of each policy: its value on the `used` rows, which chose it, minus that on the others.

        One fold has too little data to build a model from. So its value is inferred from that of the whole log, which
        to first order is the mean of the folds' values.
        """
        totals, tables = self._tally(used), map(self._table, policies)
        return [
            FOLDS * (self._value(one, totals, _TYPICAL) - self._value(one, self._totals, _TYPICAL)) for one in tables
        ]

    def _variance(self, table: tuple[np.ndarray, np.ndarray]) -> float:
        """The sampling variance of the value that was last backed up, which must be this policy's."""
        (count, paid), firsts = self._totals, self._values[0]
        visits, errors = _influence(self._layout, count, paid, *table, self._values, self._starts)
        scatter = np.bincount(self._entry, (self._log.reward - (paid / count)[self._entry]) ** 2)
        squares = np.bincount(self._row, count * errors**2 + visits[self._row] ** 2 * scatter)
        n, visited = np.bincount(self._row, count), visits > 1e-12
        # A row with few samples may show no spread by chance, so each gets one more sample with a typical error.
        typical = (squares[visited] / (n * visits)[visited]).sum() / (visits.sum() or 1.0) + self._known.span**2 / 4
        from_starts = self._starts @ (firsts - self._starts @ firsts) ** 2 / max(self._episodes - 1, 1)
        return float(((squares + visits**2 * typical) / n**2).sum() + from_starts)

    def approximate(
        self, policy: NamedPolicy, by_fold: np.ndarray | None, delta: float, low: float, high: float
    ) -> Approximation:
        """Estimate a policy's value.

        :param by_fold: The `optimism` in each fold, if the log chose the policy.
        :param low: The guaranteed lower bound. The result is clipped to the range from `low` to `high`.
        """
        table, optimism, doubt = self._table(policy), 0.0, 0.0
        if by_fold is not None:
            optimism = max(float(by_fold.mean()), 0.0)
            doubt = float(by_fold.var(ddof=1)) / FOLDS + (_CORRECTION_ERROR * optimism) ** 2
        worst, best, value = (self._value(table, self._totals, assume) for assume in (_WORST, _BEST, _TYPICAL))
        margin = -ndtri(delta / 2) * math.sqrt(self._variance(table) + doubt)
        found = np.array([value, min(worst, value) - margin, max(best, value) + margin]) - optimism
        value, low, high = found.clip(low, high).tolist()
        return Approximation(value, low, high)
