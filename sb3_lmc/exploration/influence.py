"""Tells the coordinates that are part of the agent's state from clocks, noise and gauges that only run down.

1. A coordinate that changes on under a tenth of the steps is state. It may be a door that nobody has opened yet.
2. Another is moved by the agent if, at a given value of its own, its change depends on any dimension of the action.
3. So is one whose change depends on the value of one that the agent moves, as a position's does on a velocity. This
   is not asked of a real number that forgets its value at each step.
4. One that the agent moves is state, unless nearly all of its changes go one way, as a battery's do.
5. Nor is a pair that turns by itself, as a clock's sine and cosine do. To rule 2 it might seem moved.
6. Nor, despite rule 1, is one that changes only at one particular step of a coordinate that is left out, whatever the
   action. The higher digits of a counter do.
7. Nor, despite all of these, is one that has the same value at the same step of every episode. That is a clock in any
   encoding, such as one-hot, or digits that are drawn on a screen.

Dependence is a χ² test at p < 1e-6, made within each of the coordinate's own values. So it also holds for actions that
are not random: a policy may react to a die, but the next throw doesn't depend on the action.
"""

import numpy as np
from scipy.special import chdtrc, rel_entr

from sb3_lmc.exploration.coordinates import FEW_LEVELS, Description

# The roles of a coordinate.
STATE, MOVED, ONE_WAY, UNMOVED = range(4)
_OFTEN, _BINS, _SIGNIFICANCE, _ONE_WAY_SHARE = 0.1, 6, 1e-6, 0.95
_MOST_CAUSES = 24  # that rule 3 tries in one pass
_FEWEST_STEPS = 500  # With fewer, the tests would miss too much, and all coordinates count as state.
_MOST_PAIRED, _FEWEST_CARRIES = 512, 4
_FEWEST_AGREEMENTS, _MOST_DISAGREEMENT = 16, 0.02  # Noise may now and then give a clock the wrong level.


def _binned(values: np.ndarray, most: int) -> np.ndarray:
    """A number from 0 for each value: that of the value itself if there are at most `most`, or else of its quantile."""
    distinct, numbers = np.unique(values, return_inverse=True)
    return (
        numbers if len(distinct) <= most else np.searchsorted(np.quantile(values, np.arange(1, _BINS) / _BINS), values)
    )


def _depends(effect: np.ndarray, cause: np.ndarray, strata: np.ndarray) -> bool:
    shape = (strata.max() + 1, effect.max() + 1, cause.max() + 1)
    table = np.bincount(np.ravel_multi_index((strata, effect, cause), shape), minlength=np.prod(shape)).reshape(shape)
    rows, columns, totals = table.sum(2), table.sum(1), table.sum((1, 2))
    expected = rows[:, :, None] * columns[:, None] / np.maximum(totals, 1)[:, None, None]
    # One step in a rare cell can make Pearson's statistic huge, and many nearly empty cells inflate the likelihood
    # ratio. The smaller of the two has neither fault.
    pearson = ((table - expected) ** 2 / np.maximum(expected, 1e-12)).sum((1, 2)) * (1 - 1 / np.maximum(totals, 1))
    statistic = np.minimum(pearson, 2 * rel_entr(table, expected).sum((1, 2))).sum()
    choices = np.maximum(np.count_nonzero(rows, 1) - 1, 0) * np.maximum(np.count_nonzero(columns, 1) - 1, 0)
    return bool(choices.any() and chdtrc(choices.sum(), statistic) < _SIGNIFICANCE)


def _snapped(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return levels[np.searchsorted(levels[1:] / 2 + levels[:-1] / 2, values)] if len(levels) else values


def _turning(now: np.ndarray, then: np.ndarray, among: list[int]) -> list[int]:
    """The coordinates in pairs whose changes are exactly linear in the pair's own values."""
    values, changes = (rows - rows.mean(0) for rows in (now[:, among], then[:, among] - now[:, among]))
    values, changes = (rows / np.maximum(np.linalg.norm(rows, axis=0), 1e-300) for rows in (values, changes))
    overlap, other = values.T @ values, changes.T @ values
    own = other.diagonal()[:, None]
    # The share of the row's change that its own value and the column's explain.
    explained = (own**2 + other**2 - 2 * own * other * overlap) / np.maximum(1 - overlap**2, 1e-9)
    return [d for d, found in zip(among, (np.minimum(explained, explained.T) > 0.999).any(1), strict=True) if found]


def _carried(now: np.ndarray, then: np.ndarray, found: np.ndarray, choices: list[np.ndarray]) -> list[int]:
    """The coordinates of rule 6, from observations that are snapped to their levels."""
    changed = now != then
    carried: list[int] = []
    causes = np.flatnonzero(found == UNMOVED)
    left = set(np.flatnonzero((found == STATE) & (changed.sum(0) >= _FEWEST_CARRIES)).tolist())
    while len(causes):
        steps, new = now[:, causes] + 1j * then[:, causes], []
        for d in left:
            at = steps[changed[:, d]]
            shared = (at == at[0]).all(0) & (at[0].real != at[0].imag)
            chances = (steps[:, shared] == at[0, shared]).mean(0) ** (len(at) - 1)
            effect, everywhere = changed[:, d].astype(int), np.zeros(len(now), int)
            if (chances < _SIGNIFICANCE).any() and not any(_depends(effect, one, everywhere) for one in choices):
                new.append(d)
        carried, causes, left = carried + new, np.array(new), left - set(new)
    return carried


def timed(values: np.ndarray, times: np.ndarray, tolerance: int = 0) -> np.ndarray:
    """Whether rule 7 holds for each column of `values`. It compares pairs of rows that have the same time.

    :param times: Each row's step in its episode, or -1 where that is not known.
    :param tolerance: The largest difference that may be noise.
    """
    order = np.argsort(times, kind="stable")
    pairs = np.flatnonzero((np.diff(times[order]) == 0) & (times[order[1:]] >= 0))
    one, other = values[order[pairs]], values[order[pairs + 1]]
    agree = np.abs(one - other) <= tolerance
    # A door that is nearly always shut agrees too, so only agreement on an unusual value is evidence.
    usual = np.quantile(values[:: len(values) // 128 + 1], 0.5, 0, method="lower")
    evidence = (agree & (np.abs(one - usual) > 2 * tolerance)).sum(0)
    return (evidence >= _FEWEST_AGREEMENTS) & ((~agree).sum(0) <= _MOST_DISAGREEMENT * evidence)


def roles(
    description: Description,
    now: np.ndarray,
    then: np.ndarray,
    actions: np.ndarray,
    earlier: np.ndarray | None = None,
    times: np.ndarray | None = None,
) -> np.ndarray:
    """Each coordinate's role, from (transitions, D) observations before and after these actions.

    :param earlier: The roles that earlier data gave. A coordinate that the agent has been seen to move stays so.
    :param times: Each transition's, as `timed` takes them.
    """
    found = np.full(now.shape[1], STATE)
    if len(now) < _FEWEST_STEPS:
        return found if earlier is None else earlier
    values, changes, strata, one_way, white = {}, {}, {}, set(), set()
    snapped = np.empty((2, *now.shape), order="F")
    for d, levels in enumerate(description.levels):
        snapped[:, :, d] = before, after = _snapped(now[:, d], levels), _snapped(then[:, d], levels)
        change = after - before
        if (moves := np.count_nonzero(change)) >= _OFTEN * len(now):
            # A clock's steps differ by rounding, which depends on the time.
            steps = np.round(change / np.median(np.abs(change[change != 0])) * 50)
            values[d], changes[d] = before, _binned(steps, _BINS)
            strata[d] = _binned(
                before, len(levels) if len(levels) <= FEW_LEVELS or len(actions) > 8 * len(levels) else 0
            )
            one_way |= {d} if max(np.sum(change > 0), np.sum(change < 0)) >= _ONE_WAY_SHARE * moves else set()
            white |= {d} if np.var(change) > 1.5 * np.var(before) else set()
    clocks = [] if times is None else np.flatnonzero(timed(snapped[1], times)).tolist()
    for d in _turning(now, then, sorted(values.keys() - white)[:_MOST_PAIRED]) + clocks:
        found[d] = UNMOVED
        values.pop(d, None)
    moved = {d for d in values if earlier is not None and earlier[d] in (MOVED, ONE_WAY)}
    choices = [_binned(column, FEW_LEVELS) for column in actions.reshape(len(actions), -1).T]
    moved |= {d for d in values.keys() - moved if any(_depends(changes[d], one, strata[d]) for one in choices)}
    # Within a quantile, a real number's own value still bears on its change. Levels are tested one by one.
    new, noise = sorted(moved), {d for d in white if not 0 < len(description.levels[d]) <= FEW_LEVELS}
    while new:
        causes, left = [_binned(values[d], _BINS) for d in new[:_MOST_CAUSES]], sorted(values.keys() - moved - noise)
        new = [d for d in left if any(_depends(changes[d], cause, strata[d]) for cause in causes)]
        moved |= set(new)
    for d in values:
        found[d] = UNMOVED if d not in moved else ONE_WAY if d in one_way else MOVED
    found[_carried(snapped[0], snapped[1], found, choices)] = UNMOVED
    return found


def state_coordinates(description: Description, found: np.ndarray) -> np.ndarray:
    """Which coordinates count, given their roles. If none that varies would, the nearest kind takes their place."""
    varies = description.counts() != 1
    return found <= next((role for role in (MOVED, ONE_WAY) if (varies & (found <= role)).any()), UNMOVED)
