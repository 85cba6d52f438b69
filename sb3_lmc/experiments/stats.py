"""Means over seeds with 95% intervals, and the choice of a grid's best setting."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special
import scipy.stats

from sb3_lmc.experiments.results import Cell, Run

RESAMPLES = 2000
# With fewer seeds a bootstrap interval is far too narrow: of two seeds it covers the mean half of the time.
BOOTSTRAP_FROM = 10
_CURVE_POINTS = 200


def _estimate(values: Any, trim: float = 0) -> tuple[Any, Any, Any]:
    """The mean over axis 0 without the share `trim` at each end, and the two ends of its 95% interval."""
    values, seeds = np.asarray(values, float), len(values)
    cut = int(trim * seeds)
    ordered, kept = np.sort(values, axis=0), seeds - 2 * cut
    centre = ordered[cut : seeds - cut].mean(axis=0)
    if seeds == 1 or np.isnan(values).any():
        return values.mean(axis=0), centre * math.nan, centre * math.nan
    if seeds < BOOTSTRAP_FROM:
        # Student's t interval, in the form that Yuen (1974) gives for a trimmed mean.
        squares = seeds * ordered.clip(ordered[cut], ordered[-1 - cut]).var(axis=0)
        radius = scipy.special.stdtrit(kept - 1, 0.975) * np.sqrt(squares / (kept * (kept - 1)))
        return centre, centre - radius, centre + radius
    statistic = functools.partial(scipy.stats.trim_mean, proportiontocut=trim) if trim else np.mean
    options = {"n_resamples": RESAMPLES, "batch": 500, "method": "percentile", "rng": 0}
    return centre, *scipy.stats.bootstrap((values,), statistic, **options).confidence_interval


def mean(values: Sequence[float]) -> tuple[float, ...]:
    """The mean and the ends of its 95% interval. One value has no interval."""
    return tuple(map(float, _estimate(values)))


def interquartile_mean(values: Sequence[float]) -> tuple[float, ...]:
    """The same for the mean without the lowest and the highest quarter, each rounded down."""
    return tuple(map(float, _estimate(values, 0.25)))


def summarise(runs: Sequence[Run]) -> dict[str, float]:
    """The figures of one row of a report."""

    def column(name: str) -> list[float]:
        return [getattr(run, name) for run in runs] or [math.nan]

    row: dict[str, float] = {"seeds": len(runs)}
    row.update(zip(("mean", "mean_low", "mean_high"), mean(column("score")), strict=True))
    row.update(zip(("iqm", "iqm_low", "iqm_high"), interquartile_mean(column("score")), strict=True))
    row.update(zip(("regret", "regret_low", "regret_high"), mean(column("regret")), strict=True))
    row.update(
        {name: sum(column(name)) / max(len(runs), 1) for name in ("final", "solved", "certified", "cpu_seconds")}
    )
    # A median stays finite while most seeds solve the task.
    row["episodes_to_solve"] = float(np.median(column("episodes_to_solve")))
    return row


def _smoothed(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of each value and those before it, up to `window` in all."""
    if window == 1:
        return values
    sums = np.convolve(values, np.ones(min(window, len(values))))[: len(values)]
    return sums / np.minimum(np.arange(len(values)) + 1, window)


def _curve_steps(runs: Sequence[Run]) -> np.ndarray:
    """The steps of the runs' evaluations, without those that the next one follows within half of the usual interval.

    Training often ends a few steps after a regular evaluation. The two differ by noise, which would draw a spike.
    """
    longest = max((run.timesteps for run in runs), key=len)
    least, first = np.median(np.diff(longest, prepend=0)) / 2, max(run.timesteps[0] for run in runs)
    kept: list[float] = []
    for step in np.unique(np.concatenate([run.timesteps for run in runs]))[::-1]:
        if step >= first and (not kept or kept[-1] - step >= least):
            kept.append(step)
    return np.array(kept[::-1])[np.unique(np.linspace(0, len(kept) - 1, _CURVE_POINTS).round().astype(int))]


def mean_curve(
    runs: Sequence[Run], name: str, smooth: int = 1
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Steps, and the mean of `returns` or `regrets` there with its interval. A run that ended keeps its last value.

    :param smooth: Each run's curve is first replaced by its moving average over this many evaluations.
    """
    steps = _curve_steps(runs)
    curves = [_smoothed(getattr(run, name), smooth)[np.searchsorted(run.timesteps, steps, "right") - 1] for run in runs]
    return steps, *_estimate(curves)


def best_setting(cells: Sequence[Cell], tuning_seeds: set[int]) -> Cell | None:
    """The best of one agent's settings on the tuning seeds. The first in the grid wins a tie.

    Settings are compared on the tuning seeds that they have all finished, if there are any. One that crashed on a
    tuning seed is passed over, unless all did.
    """
    started = [cell for cell in cells if any(run.seed in tuning_seeds for run in cell.runs)]
    candidates = [cell for cell in started if tuning_seeds.isdisjoint(cell.failed)] or started
    shared = tuning_seeds.intersection(*({run.seed for run in cell.runs} for cell in candidates)) or tuning_seeds

    def merit(cell: Cell) -> tuple[float, ...]:
        runs = [run for run in cell.runs if run.seed in shared]
        score = np.nan_to_num(np.mean([run.score for run in runs]), nan=-np.inf)
        if not cell.env["stop_when_solved"]:
            return (score,)
        episodes = [run.episodes_to_solve for run in runs if math.isfinite(run.episodes_to_solve)]
        return len(episodes) / len(runs), -sum(episodes) / max(len(episodes), 1), score

    return max(candidates, key=merit, default=None)
