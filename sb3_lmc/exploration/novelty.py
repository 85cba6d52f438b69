"""The interface of a novelty measure, and counts of three kinds."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sb3_lmc.common.checks import InputError, integer
from sb3_lmc.exploration.coordinates import Description
from sb3_lmc.exploration.image_cells import ImageCells
from sb3_lmc.exploration.observations import Layout, as_rows, hashes, is_image, parts, stir
from sb3_lmc.exploration.state_key import StateKey
from sb3_lmc.jit.kernels import kernel

# Counts share one table, so their memory doesn't grow. Observations that collide look a little older than they are.
TABLE_SIZE = 2**22
_SHRINK = ImageCells.coarse()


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


class FrameCounts(ExactCounts):
    """For video: counts of images shrunk to 8 by 11 cells of 8 grey levels, as in Go-Explore (Ecoffet et al. 2021).

    Images have their channels first. Any other part of the observation is left out.
    """

    def places(self, observations: Any) -> np.ndarray:
        images = [_SHRINK(part) for part in parts(observations) if is_image(part.shape[1:], part.dtype)]
        if not images:
            raise InputError('`novelty="frames"` needs uint8 images of 16 pixels a side or more. Use "auto".')
        return super().places(dict(enumerate(images)))


class AutomaticCounts(CellCounts):
    """Counts by a state key: levels and images exactly, together with the cell of the real numbers in each grid.

    An agent gives it the agent's own key. Without one, `calibrate` makes a key that leaves nothing out.

    :param seed: That of `CellCounts`.
    """

    def __init__(self, seed: int = 0) -> None:
        super().__init__(seed)
        self.key: StateKey | None = None
        self.has_own_key, self.grids = True, self.per_row

    def use_key(self, key: StateKey) -> bool:
        """Count by this `key` from now on. Return whether the counts so far were dropped, since they don't fit it."""
        earlier, self.key, self.has_own_key = self.key, key, False
        if (
            earlier is not None
            and earlier.signature() == key.signature()
            and np.allclose(key.span, self.high - self.low, 0.1, 0)
        ):
            return False
        self.table, self.per_row = np.zeros(TABLE_SIZE, np.int64), self.grids if len(key.reals) else 1
        self.low, self.high = key.low, key.low + key.span
        return super().calibrate(np.stack([key.low, key.low + key.span])) if len(key.reals) else True

    def calibrate(self, sample: Any) -> bool:
        if not self.has_own_key:
            return False
        rows = (layout := Layout.of(sample, with_images=False)).rows(sample)
        everything = np.ones(layout.width, bool)
        dropped = self.use_key(StateKey.of(layout, Description.of(rows[::-1], rows), everything, sample))
        self.has_own_key = True
        return dropped

    def places(self, observations: Any) -> np.ndarray:
        if self.key is None:
            self.calibrate(observations)
        assert self.key is not None
        digests, reals = self.key.fine(observations)
        return (digests.view(np.int64)[:, None] + (0 if reals is None else super().places(reals))) & (TABLE_SIZE - 1)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"key": self.key.state_dict() if self.key and self.has_own_key else None}

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(state["seed"])  # type: ignore[misc]
        self.load_state_dict(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "table" in state:  # Counts from before there were keys can't be told by one.
            super().load_state_dict(state | {"key": state["key"] and StateKey(**state["key"])})


# Each name's measure, from a seed.
MEASURES: dict[str, Any] = {
    "auto": AutomaticCounts,
    "exact": lambda _: ExactCounts(),
    "cells": CellCounts,
    "frames": lambda _: FrameCounts(),
}
