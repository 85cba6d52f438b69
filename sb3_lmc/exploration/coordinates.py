"""One description of each coordinate of an observation, measured from data. The encoder and the state key both read it.

A coordinate is constant, or has levels, or is real. Nothing here depends on its dtype, its scale or its offset.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_lmc.exploration.levels import LevelTable

# Up to this many levels are categories, and may have jitter. More, up to the next number, must be exact.
FEW_LEVELS, _MOST_LEVELS = 32, 1024
# A range leaves out this share of the values at each end, if they are far from the rest.
_OUTLIERS = 0.02
_ROUNDING = 1e-4
_NO_LEVELS = np.zeros(0)


def _exact_levels(values: np.ndarray, known: np.ndarray) -> np.ndarray | None:
    """The distinct values, if they recur. The share that is seen only once estimates the chance of a new one."""
    distinct, counts = np.unique(values, return_counts=True)
    levels, once = np.union1d(distinct, known), np.count_nonzero(counts == 1)
    if len(levels) <= (FEW_LEVELS if len(known) else 2) and 2 * len(distinct) <= len(values) + 2:
        return levels
    return levels if len(levels) <= _MOST_LEVELS and once <= len(values) / (8 if len(known) else 16) else None


def _differ_by_rounding(levels: np.ndarray) -> bool:
    """Whether these are a few levels that sums have reached in several ways, as 0.1 + 0.2 and 0.3 are."""
    gaps = np.diff(levels)
    wide = gaps[gaps > _ROUNDING * gaps.max(initial=0)]
    return bool(2 <= len(wide) < min(len(gaps), FEW_LEVELS) and wide.min() > wide.max() / 100 and (levels % 1).any())


def _jittered_levels(now: np.ndarray, then: np.ndarray, known: np.ndarray) -> np.ndarray | None:
    """A value from each cluster, if the clusters are narrow beside their gaps and what varies within them is noise."""
    values = np.sort(np.concatenate([now, then, known]))
    gaps = np.diff(values)
    widest = np.sort(gaps)[::-1][: FEW_LEVELS + 1]
    for gap in widest[:-1][widest[:-1] > 4 * widest[1:]][::-1]:
        clusters = np.split(values, np.flatnonzero(gaps >= gap) + 1)
        is_narrow = 4 * max(cluster[-1] - cluster[0] for cluster in clusters) <= gap
        if is_narrow and not _differ_by_rounding(np.array([cluster[0] for cluster in clusters])):
            break
    else:
        return None
    # A level that is known keeps its value, so that whatever has counted or learned it still finds it.
    levels = np.array([next(iter(known[(one[0] <= known) & (known <= one[-1])]), np.median(one)) for one in clusters])
    first, second = (one - levels[np.searchsorted(levels[1:] / 2 + levels[:-1] / 2, one)] for one in (now, then))
    # A signal changes less in a step than it varies. So does rounding, but that is tiny.
    return levels if np.var(second - first) >= np.var(first) or np.abs(first).max() < _ROUNDING * gap else None


@dataclass(frozen=True)
class Description:
    """What the data have shown of each of D coordinates. Each field has an entry for each."""

    levels: tuple[np.ndarray, ...]
    """In order. A constant has one, and a real number none."""
    jittered: np.ndarray
    """Whether its values lie near its levels, and not on them."""
    low: np.ndarray
    high: np.ndarray
    """Its range so far. That of a real or jittered one leaves out rare values that are far from the rest."""

    @classmethod
    def of(
        cls, now: np.ndarray, then: np.ndarray, earlier: "Description | None" = None, only: Any = None
    ) -> "Description":
        """Describe the (transitions, D) float64 observations before and after some steps.

        :param earlier: Its levels and ranges are kept, though these data may not show them.
        :param only: The coordinates to look at again, if not all.
        """
        if earlier is None:
            far = np.full(now.shape[1], np.inf)
            earlier = cls((_NO_LEVELS,) * len(far), np.zeros(len(far), bool), far, -far)
        columns = np.arange(now.shape[1]) if only is None else only
        both = np.sort(np.concatenate([now[:, columns], then[:, columns]]).T)
        cut = int(_OUTLIERS * both.shape[1])
        reach = both[:, -1 - cut] - both[:, cut]
        levels, jittered = list(earlier.levels), earlier.jittered.copy()
        low, high = earlier.low.copy(), earlier.high.copy()
        for row, d in enumerate(columns.tolist()):
            # A step's next observation is the next step's own, so counting both would make every value recur.
            found = None if jittered[d] else _exact_levels(then[:, d], levels[d])
            if found is not None and _differ_by_rounding(found):
                found = None
            if found is not None:
                firsts = np.setdiff1d(now[:, d], found)
                found = np.union1d(found, firsts) if len(firsts) else found
                lowest, highest = found[0], found[-1]
            else:
                found = _jittered_levels(now[:, d], then[:, d], levels[d])
                jittered[d] = found is not None
                is_near = np.abs(both[row] - both[row, both.shape[1] // 2]) <= 3 * reach[row]
                kept = both[row][is_near] if reach[row] else both[row]
                lowest, highest = kept[0], kept[-1]
            levels[d] = _NO_LEVELS if found is None else found
            low[d], high[d] = min(low[d], lowest), max(high[d], highest)
        return cls(tuple(levels), jittered, low, high)

    def counts(self) -> np.ndarray:
        """How many levels each coordinate has."""
        return np.array(list(map(len, self.levels)), int)

    def origin(self) -> np.ndarray:
        """What to take off each coordinate before a cast to float32: 0, unless the cast would lose its variation."""
        size, span = np.maximum(np.abs(self.low), np.abs(self.high)), self.high - self.low
        is_far = size > 1024 * np.where(span > 0, span, 1)
        coarse = np.where(is_far, self.low, 0).astype(np.float32).astype(float)
        return coarse + np.where(is_far, self.low - coarse, 0).astype(np.float32)  # Two float32s hold it exactly.

    def state_dict(self) -> dict[str, Any]:
        """The fields, from which `Description(**state)` makes it again."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


class Surprises:
    """Finds the values that a description doesn't cover.

    :param of_levels: Whether a new level counts, also within a coordinate's range.
    """

    def __init__(self, description: Description, of_levels: bool) -> None:
        counts, span = description.counts(), description.high - description.low
        self.is_exact = (counts > 0) & ~description.jittered
        margin = np.where(self.is_exact, 0, span / 2)
        self.low, self.high = description.low - margin, description.high + margin
        self.table = LevelTable(description.levels, description.origin()) if of_levels and counts.any() else None
        quarters = [np.diff(one).min() / 4 if len(one) > 1 else 0 for one in description.levels]
        self.tolerance = np.where(counts > 0, np.where(description.jittered, quarters, 0), np.inf)
        self.has_range = (counts == 0) | (self.table is None)

    def among(self, rows: np.ndarray) -> tuple[np.ndarray, int]:
        """In (rows, D) float64 observations: the coordinates with a new level, and how many rows leave a real range."""
        outside = ((rows < self.low) | (rows > self.high)) & self.has_range
        new = outside & self.is_exact
        if self.table is not None:
            shifted = (rows - self.table.origin).astype(np.float32)
            new = np.abs(self.table.nearest(shifted) - shifted) > self.tolerance
        if not (outside.any() or new.any()):
            return np.zeros(0, int), 0
        return np.flatnonzero(new.any(0)), int(np.count_nonzero((outside & ~self.is_exact).any(1)))
