"""How the observations of one space are laid out in memory."""

import math
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces


def parts_of(space: Any) -> dict[Any, Any]:
    """The parts of a Dict space by key, or any other space under None."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


class Column(Protocol):
    """Numbered rows, each holding one observation. The store decides which rows are in use."""

    def expected_bytes(self, examples: np.ndarray | None) -> int:
        """The memory that a full column takes if its observations are like `examples`, or with None at worst."""

    def write(self, row: int, observation: np.ndarray) -> None: ...

    def erase(self, row: int) -> None:
        """The row is no longer in use."""

    def read(self, rows: np.ndarray) -> np.ndarray: ...

    def state_dict(self) -> dict[str, Any]:
        """The contents as plain data."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def hot_position(observation: np.ndarray) -> int:
    """Where a one-hot array has its 1. That is its size if it is all zeros, and -1 if it is anything else."""
    flat = observation.reshape(-1)
    position = int(flat.argmax())
    nonzero = np.count_nonzero(flat != 0)
    if nonzero == 0:
        return flat.size
    return position if nonzero == 1 and flat[position] == 1 else -1


class ArrayColumn:
    """Whole observations or, for as long as every one has been one-hot, only the position of each 1.

    :param space: The space of one observation.
    :param expected_rows: Memory for this many rows is reserved at the first write. More is added on demand.
    """

    def __init__(self, space: spaces.Space, expected_rows: int) -> None:
        assert space.shape is not None
        self.shape = space.shape
        self.dtype = np.dtype(space.dtype)
        self.size = math.prod(self.shape)
        self.expected_rows = expected_rows
        self.one_hot = isinstance(space, spaces.Box | spaces.MultiBinary) and self.size > 1
        self.used = 0
        self.data = np.zeros(0, np.int32) if self.one_hot else np.zeros((0, *self.shape), self.dtype)

    def expected_bytes(self, examples: np.ndarray | None) -> int:
        """The memory that a full column takes, which is little if the `examples` are one-hot."""
        compact = self.one_hot and examples is not None and min(map(hot_position, examples)) >= 0
        return self.expected_rows * (4 if compact else self.size * self.dtype.itemsize)

    def write(self, row: int, observation: np.ndarray) -> None:
        """Put an `observation` into a `row`. The first that isn't one-hot turns all rows into whole observations."""
        position = hot_position(observation) if self.one_hot else -1
        if self.one_hot and position < 0:
            self.data, self.one_hot = self.read(np.arange(self.used)), False
        if row >= len(self.data):
            grown = np.zeros((max(self.expected_rows, row + 1 + row // 4), *self.data.shape[1:]), self.data.dtype)
            grown[: self.used] = self.data[: self.used]
            self.data = grown
        self.data[row] = position if self.one_hot else observation
        self.used = max(self.used, row + 1)

    def erase(self, row: int) -> None:
        """Nothing to free: the next write reuses the row."""

    def read(self, rows: np.ndarray) -> np.ndarray:
        stored = self.data.take(rows, axis=0)
        if not self.one_hot:
            return stored
        dense = np.zeros((len(rows), self.size), self.dtype)
        hot = np.flatnonzero(stored < self.size)
        dense[hot, stored[hot]] = 1
        return dense.reshape(len(rows), *self.shape)

    def state_dict(self) -> dict[str, Any]:
        return {"one_hot": self.one_hot, "data": self.data[: self.used]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` gave, or refuse one that doesn't fit the space."""
        self.one_hot, self.data, self.used = state["one_hot"], state["data"], len(state["data"])
        fits = self.data.shape[1:] == (() if self.one_hot else self.shape)
        if not fits or (self.one_hot and ((self.data < 0) | (self.data > self.size)).any()):
            raise ValueError("its observations don't fit their space")
