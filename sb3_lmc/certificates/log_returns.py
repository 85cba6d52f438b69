"""Bounds on the remaining return of a log's episodes, and on the value of the policy that played them."""

import numpy as np

from sb3_lmc.certificates.logs import Log
from sb3_lmc.certificates.results import LoggingValue
from sb3_lmc.common.checks import InputError
from sb3_lmc.confidence.betting import lower_bound_on_mean
from sb3_lmc.tabular.assumptions import Assumptions


def limits_to_go(known: Assumptions, return_range: tuple[float, float] | None) -> np.ndarray:
    """(H,2): the least and the greatest return from each step on, for an episode that has got that far."""
    (least, greatest), steps = known.reward_range, np.arange(known.horizon)
    limits = np.outer(known.horizon - steps, [min(least, 0), max(greatest, 0)])
    if return_range is not None:
        if return_range[0] > limits[0, 1] or return_range[1] < limits[0, 0]:
            raise InputError(f"No episode with rewards in `reward_range` could return a value in {return_range}.")
        # The steps so far have paid between `least` and `greatest` each.
        limits[:, 0] = np.maximum(limits[:, 0], return_range[0] - steps * greatest)
        limits[:, 1] = np.minimum(limits[:, 1], return_range[1] - steps * least)
    return limits


def logging_value(log: Log, known: Assumptions, limits: np.ndarray, delta: float) -> LoggingValue:
    """Check every reward and return against its range, and bound the mean return of the policy that wrote the log.

    An episode that was cut short counts with the least that it could still have earned in the lower bound, and with
    the most in the upper.
    """
    if (outside := np.flatnonzero(~known.inside(log.reward))).size:
        at = outside[log.position[outside].argmin()]
        problem = f"the reward {log.reward[at]:.9g} is outside `reward_range` {known.reward_range}."
        raise log.sheet.error(log.position[at], f"{problem} Give a range that holds every reward.")
    starts, (least, greatest) = log.starts, limits[0].tolist()
    lasts, returns = np.append(starts[1:], len(log.step)) - 1, np.add.reduceat(log.reward, starts)
    steps_left = np.where(log.final[lasts], 0, known.horizon - 1 - log.step[lasts])
    lows, highs = returns + steps_left * known.low, returns + steps_left * max(known.reward_range[1], 0)
    rounding = 1e-6 * (greatest - least + max(-least, greatest))
    if (wrong := np.flatnonzero((lows > greatest + rounding) | (highs < least - rounding))).size:
        at = wrong[log.position[lasts[wrong]].argmin()]
        problem = f"the episode that ends here returned {returns[at]:.9g}, outside `return_range`."
        raise log.sheet.error(log.position[lasts[at]], f"{problem} Give a range that holds every possible return.")
    span = (greatest - least) or 1.0
    low = least + span * lower_bound_on_mean(((lows - least) / span).clip(0, 1), delta / 2)
    high = greatest - span * lower_bound_on_mean(((greatest - highs) / span).clip(0, 1), delta / 2)
    return LoggingValue(float(returns.mean()), low, high, len(starts), int(np.count_nonzero(steps_left)))
