"""The interface of a novelty measure, and counts of three kinds."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sb3_lmc.common.checks import InputError, integer
from sb3_lmc.exploration.observations import MOST_CODES, are_discrete, as_rows, hashes, parts, recur, stir
from sb3_lmc.jit.kernels import kernel

# Counts share one table, so their memory doesn't grow. Observations that collide look a little older than they are.
TABLE_SIZE = 2**22


class Novelty(ABC):
    """Says how new observations are. Each method takes a batch: an array, or a dict of arrays, with a row for each.

    `MEASURES` holds the built-in ones, under the names that an agent's `novelty` takes.
    """

    @abstractmethod
    def observe(self, observations: Any) -> None:
        """These observations have been seen once more."""

    @abstractmethod
    def bonus(self, observations: Any) -> np.ndarray:
        """A number for each of the observations that is never negative, and falls with familiarity as 1/visits does."""

    def calibrate(self, sample: Any) -> bool:
        """Look at a sample of the replay, early in training. Return True to be shown the whole replay again."""
        return False

    def distinct(self) -> float | None:
        """How many different states have been seen, if that is known."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What is saved with the model: by default, all attributes."""
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back the state that `state_dict` gave."""
        vars(self).update(state)


class ExactCounts(Novelty):
    """1/N, where N counts the observations with these very bytes."""

    def __init__(self) -> None:
        self.table, self.per_row = np.zeros(TABLE_SIZE, np.int64), 1

    def places(self, observations: Any) -> np.ndarray:
        """(rows, any number): where in the table each of the observations is counted."""
        return hashes(observations).view(np.int64)[:, None] & (TABLE_SIZE - 1)

    def observe(self, observations: Any) -> None:
        places = self.places(observations)  # first, since it may calibrate, which replaces the table
        np.add.at(self.table, places, 1)

    def bonus(self, observations: Any) -> np.ndarray:
        each = 1 / np.maximum(self.table.take(self.places(observations)), 1)
        return each[:, 0] if each.shape[1] == 1 else each.mean(1)

    def distinct(self) -> float:
        return np.count_nonzero(self.table) / self.per_row

    def state_dict(self) -> dict[str, Any]:
        used = np.flatnonzero(self.table).astype(np.int32)
        return super().state_dict() | {"table": (used, self.table[used])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        used, counts = state["table"]
        super().load_state_dict(state | {"table": np.zeros(TABLE_SIZE, np.int64)})
        self.table[used] = counts

    def __getstate__(self) -> dict[str, Any]:
        return ExactCounts.state_dict(self)  # An instance is pickled with its model, and the table is nearly all zeros.

    def __setstate__(self, state: dict[str, Any]) -> None:
        ExactCounts.load_state_dict(self, state)


@kernel(_nrt=False)
def _cell_places(shares: np.ndarray, bins: int, shifts: np.ndarray, places: np.ndarray) -> None:
    """`shares` is (rows, grids, coordinates): each number's place in its range, from 0 to 1."""
    for i in range(len(shares)):
        for grid in range(len(shifts)):
            digest = stir(np.uint64(1), np.uint64(grid + 2))
            for d in range(shifts.shape[1]):
                cell = min(max(np.floor(shares[i, grid, d] * bins + shifts[grid, d]), -1e15), 1e15)
                digest = stir(digest, np.uint64(np.int64(cell)))
            places[i, grid] = stir(digest, np.uint64(1)) % np.uint64(TABLE_SIZE)


class CellCounts(ExactCounts):
    """For real numbers: the mean of 1/N over several grids, each on a few random coordinates, and randomly shifted.

    :param seed: Decides each grid's coordinates and shift.
    :param grids: How many grids count each observation.
    :param coordinates: How many coordinates a grid has.
    :param bins: The cells across a coordinate's range in the last sample that `calibrate` saw.
    """

    def __init__(self, seed: int = 0, grids: int = 16, coordinates: int = 3, bins: int = 8) -> None:
        super().__init__()
        self.seed, self.per_row = integer("seed", seed, at_least=0), integer("grids", grids, at_least=1)
        self.coordinates, self.bins = integer("coordinates", coordinates, at_least=1), integer("bins", bins, at_least=1)
        self.low, self.high = np.float32(np.inf), np.float32(-np.inf)

    def calibrate(self, sample: Any) -> bool:
        rows, rng = as_rows(sample), np.random.default_rng(self.seed)
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        self.chosen = np.stack([rng.permutation(rows.shape[1])[: self.coordinates] for _ in range(self.per_row)])
        self.shifts, self.table = rng.random(self.chosen.shape), np.zeros(TABLE_SIZE, np.int64)
        return True

    def places(self, observations: Any) -> np.ndarray:
        if np.ndim(self.low) == 0:
            self.calibrate(observations)
        shares = (as_rows(observations) - self.low) / np.where(self.high > self.low, self.high - self.low, 1)
        places = np.empty((len(shares), self.per_row), np.int64)
        _cell_places(shares.take(self.chosen, 1), self.bins, self.shifts, places)
        return places


def _is_image(part: np.ndarray) -> bool:
    return part.dtype == np.uint8 and part.ndim == 4 and min(part.shape[2:]) >= 16


class FrameCounts(ExactCounts):
    """For video: counts of images shrunk to 8 by 11 cells of 8 grey levels, as in Go-Explore (Ecoffet et al. 2021).

    Images have their channels first. Any other part of the observation is left out.
    """

    def places(self, observations: Any) -> np.ndarray:
        shrunk = {}
        for number, image in enumerate(filter(_is_image, parts(observations))):
            rows, columns = (
                np.arange(cells) * size // cells for cells, size in zip((8, 11), image.shape[2:], strict=True)
            )
            sums = np.add.reduceat(np.add.reduceat(image.sum(1, dtype=np.int32), rows, 1), columns, 2)
            areas = np.outer(np.diff(rows, append=image.shape[2]), np.diff(columns, append=image.shape[3]))
            shrunk[number] = (sums // (32 * image.shape[1] * areas)).astype(np.uint8)
        if not shrunk:
            raise InputError('`novelty="frames"` needs uint8 images of 16 pixels a side or more. Use "auto".')
        return super().places(shrunk)


class AutomaticCounts(Novelty):
    """Exact counts for codes and for integers or images that recur, `FrameCounts` for video, else `CellCounts`.

    :param seed: That of `CellCounts`.
    """

    def __init__(self, seed: int = 0) -> None:
        self.seed, self.name = seed, "exact"
        self.measure: Novelty = ExactCounts()

    def calibrate(self, sample: Any) -> bool:
        # A large grid of codes has the form of an image, but would shrink to a single shade.
        if any(_is_image(part) and part.max() >= MOST_CODES for part in parts(sample)):
            name = "exact" if recur(sample) else "frames"
        else:
            name = "exact" if are_discrete(sample) else "cells"
        if changed := name != self.name:
            self.name, self.measure = name, MEASURES[name](self.seed)
        return self.measure.calibrate(sample) or changed

    def observe(self, observations: Any) -> None:
        self.measure.observe(observations)

    def bonus(self, observations: Any) -> np.ndarray:
        return self.measure.bonus(observations)

    def distinct(self) -> float | None:
        return self.measure.distinct()

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "name": self.name, "measure": self.measure.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.name, self.measure = state["seed"], state["name"], MEASURES[state["name"]](state["seed"])
        self.measure.load_state_dict(state["measure"])


# Each name's measure, from a seed.
MEASURES: dict[str, Any] = {
    "auto": AutomaticCounts,
    "exact": lambda _: ExactCounts(),
    "cells": CellCounts,
    "frames": lambda _: FrameCounts(),
}
