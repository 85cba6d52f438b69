"""Finds the nearest level of every coordinate in a batch."""

from collections.abc import Sequence

import numpy as np

from sb3_lmc.jit.routines import Floats, Int32s, routine

# Coordinates with up to this many levels are compared with all of theirs, side by side. The others are bisected.
_SIDE_BY_SIDE = 16


@routine()
def locate(row: Floats, width: int, bounds: tuple[Floats, int, Floats, Int32s, Int32s, int], out: Int32s) -> None:
    """For each of a row's coordinates, the place of its nearest level in a `LevelTable`, whose `bounds` these are."""
    upper, depth, flat, starts, wide, n_wide = bounds
    for d in range(width):
        out[d] = starts[d]
    for k in range(depth):  # no branches, so that it is vectorised
        edges = upper + k * width
        for d in range(width):
            out[d] += np.int32(row[d] > edges[d])
    for w in range(n_wide):
        d = wide[w]
        low, high = np.int64(starts[d]), np.int64(starts[d + 1] - 1)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if row[d] > flat[middle] else (low, middle)
        out[d] = low


@routine()
def _locate_all(
    rows: Floats, size: int, width: int, bounds: tuple[Floats, int, Floats, Int32s, Int32s, int], out: Int32s
) -> None:
    for i in range(size):
        locate(rows + i * width, width, bounds, out + i * width)


class LevelTable:
    """All the levels of all coordinates, one coordinate after another. One that has none holds a place with a 0.

    :param levels: Each coordinate's, in order.
    :param origin: What is taken off each coordinate, here and in the rows that are looked up.
    :ivar values: Each place's level.
    :ivar upper: For each place, the largest value that is nearest to its level.
    :ivar starts: Each coordinate's first place, and then the number of places.
    """

    def __init__(self, levels: Sequence[np.ndarray], origin: np.ndarray) -> None:
        shifted = [one - zero if len(one) else np.zeros(1) for one, zero in zip(levels, origin, strict=True)]
        counts, self.origin = np.array(list(map(len, shifted))), origin
        self.starts = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        self.values = np.concatenate(shifted).astype(np.float32)
        self.owners = np.repeat(np.arange(len(counts)), counts)
        self.upper = np.append(self.values[:-1] / 2 + self.values[1:] / 2, np.float32(np.inf))
        self.upper[self.starts[1:] - 1] = np.inf
        depth = counts[counts <= _SIDE_BY_SIDE].max(initial=1) - 1
        places = np.minimum(self.starts[:-1] + np.arange(depth)[:, None], self.starts[1:] - 1)
        wide = np.flatnonzero(counts > _SIDE_BY_SIDE).astype(np.int32)
        self.bounds = (self.upper[places].ravel(), int(depth), self.upper, self.starts, wide, len(wide))

    def places(self, rows: np.ndarray) -> np.ndarray:
        """The place of the nearest level, for each entry of (rows, D) float32 observations."""
        if rows.dtype != np.float32 or rows.shape[1:] != self.origin.shape:
            raise ValueError(f"The table takes {len(self.origin)} float32 numbers a row, not {rows.shape}.")
        found = np.empty(rows.shape, np.int32)
        _locate_all(rows.ravel(), len(rows), rows.shape[1], self.bounds, found.ravel())
        return found

    def nearest(self, rows: np.ndarray) -> np.ndarray:
        """The nearest levels themselves."""
        return self.values.take(self.places(rows))
