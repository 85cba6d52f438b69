"""How large a task's rewards are, by measures that one huge reward doesn't move far."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

_USUAL_SHARE = 0.9
# Until a size has been seen three times, it counts as at most this many times the largest that has.
_OUTLIER = 16
_WIDEST = 128  # No reward is more units than this, however small the usual one is.


@dataclass
class RewardSizes:
    """The sizes of the rewards so far, after any offset."""

    count: int = 0
    peaks: tuple[float, ...] = ()
    """The three largest that are not 0, in falling order."""
    midway: float = 0.0
    final: float = 0.0
    """The largest after which an episode went on, and the largest that ended one. Outliers count as `largest`."""
    median: float = 0.0
    density: float = 0.0
    """The median of those that are not 0, and their share, in the last sample that `measure` saw."""

    @staticmethod
    def offset(rewards: np.ndarray, gamma: float) -> float:
        """The value of earning the usual reward for ever, if nine steps in ten pay the same. Otherwise 0.

        Less that offset, -1 a step until a goal becomes one rare reward at the goal. The best policy is the same.
        """
        values, counts = np.unique(rewards, return_counts=True)
        is_usual = counts.max() >= _USUAL_SHARE * len(rewards) and gamma < 1
        return float(np.float32(values[counts.argmax()] / (1 - gamma))) if is_usual else 0.0

    def take_in(self, rewards: np.ndarray, are_final: np.ndarray, offset: float) -> None:
        """Take in new rewards, from which the share of `offset` has been taken off."""
        sizes, self.count = np.abs(rewards), self.count + len(rewards)
        if sizes.max() <= min(self.midway, self.final or np.inf, *self.peaks[2:] or [0]) and (
            self.final or not are_final.any()
        ):
            return
        sizes = np.where((sizes > 1e-6 * abs(offset)) & (sizes < np.inf), sizes, 0)  # Less is what rounding has left.
        self.peaks = tuple(
            size for size in sorted([*self.peaks, *np.sort(sizes)[-3:].tolist()], reverse=True)[:3] if size
        )
        sizes = np.minimum(sizes, self.largest())
        # A size that was taken at its word while it was the only one may turn out to be an outlier.
        midway, final = (size if size <= self.largest() else 0.0 for size in (self.midway, self.final))
        self.midway = max(midway, float(sizes.max(where=~are_final, initial=0)))
        self.final = max(final, float(sizes.max(where=are_final, initial=0)))

    def measure(self, rewards: np.ndarray) -> None:
        """Take the median and the density from a sample of all the rewards."""
        if len(sizes := np.abs(rewards[np.isfinite(rewards) & (rewards != 0)])):
            self.median, self.density = float(np.median(sizes)), len(sizes) / len(rewards)

    def largest(self) -> float:
        """The largest size that is taken at its word."""
        return min(self.peaks[0], _OUTLIER * self.peaks[-1]) if self.peaks else 0.0

    def has_outlier(self) -> bool:
        """Whether a reward has been larger than that."""
        return bool(self.peaks) and self.peaks[0] > self.largest()

    def typical(self, n_steps: int) -> float:
        """The size of a typical n-step return that is not 0."""
        return max(min(self.median, self.largest()) * (1 + (n_steps - 1) * self.density), self.largest() / _WIDEST)

    def top(self, final_units: float) -> float:
        """The unit in which no reward on the way exceeds 1, and no final one `final_units`."""
        return max(self.midway, self.final / final_units)

    def state_dict(self) -> dict[str, Any]:
        """The fields, from which `RewardSizes(**state)` makes it again."""
        return dataclasses.asdict(self)
