"""Reduces an image to a grid of brightness levels that sensor noise and an on-screen counter don't change."""

from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import convolve1d

from sb3_lmc.exploration.coordinates import Description
from sb3_lmc.exploration.influence import MOVED, STATE, roles, timed
from sb3_lmc.jit.kernels import kernel

_SHADES, _FINE_STEP, _COARSE_STEP = 256, 16, 32
_FINE_CELLS, _SMALLEST_SIDE = 16, 4  # A mean of 4 by 4 pixels has a quarter of their noise.
_PIXEL_NOISE = 16  # Two readings of one pixel may differ by this much.
_COARSE_GRID = (8, 11)  # Go-Explore's (Ecoffet et al. 2021)
# How much a cell's mean counts against a threshold that is up to 6 shades away from it.
_NEARNESS = 0.1 ** np.abs(np.arange(-6, 6) + 0.5)


@kernel(_nrt=False)
def _add_up(images: np.ndarray, rows: np.ndarray, edges: np.ndarray, sums: np.ndarray) -> None:
    """`rows` has the cell of each row of pixels, and `edges` the first column of each cell and then the width."""
    for i in range(len(images)):
        for channel in range(images.shape[1]):
            for y in range(images.shape[2]):
                line, out = images[i, channel, y], sums[i, channel % sums.shape[1], rows[y]]
                for cell in range(len(out)):
                    total = 0
                    for x in range(edges[cell], edges[cell + 1]):
                        total += line[x]
                    out[cell] += total


def bands(cells: int, size: int) -> np.ndarray:
    """The cell of each pixel along one axis."""
    return np.searchsorted(np.arange(cells) * size // cells, np.arange(size), "right") - 1


def cell_means(images: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """The whole-number mean of each cell of a (channels, rows, columns) grid. One channel takes in all the image's."""
    rows, columns = bands(grid[1], images.shape[2]), bands(grid[2], images.shape[3])
    sums = np.zeros((len(images), *grid), np.int32)
    _add_up(np.ascontiguousarray(images), rows, np.searchsorted(columns, np.arange(grid[2] + 1)), sums)
    return sums // (images.shape[1] // grid[0] * np.outer(np.bincount(rows), np.bincount(columns)))


def _levels_between_clusters(means: np.ndarray, earlier: np.ndarray | None) -> np.ndarray:
    """(cells, shades): the level of each shade. Each threshold lies where the (images, cells) means are sparsest.

    A regular threshold that fell inside a cluster would let noise decide the level.
    """
    cells = means.shape[1]
    counts = np.bincount((means + _SHADES * np.arange(cells)).ravel(), minlength=cells * _SHADES).reshape(cells, -1)
    near = convolve1d(counts.astype(float), _NEARNESS, mode="constant")  # at a threshold just above each shade
    if earlier is not None:  # A threshold that is still clear of the data stays, and so do the counts.
        near[:, :-1][(np.diff(earlier) > 0) & (near[:, :-1] < 0.01)] = -1
    windows = near[:, _FINE_STEP // 2 : -_FINE_STEP // 2].reshape(cells, -1, _FINE_STEP)
    off_centre = 1e-9 * np.abs(np.arange(_FINE_STEP) - _FINE_STEP // 2)
    thresholds = (windows + off_centre).argmin(2) + np.arange(_FINE_STEP // 2, _SHADES - _FINE_STEP, _FINE_STEP)
    return (np.arange(_SHADES)[:, None] > thresholds[:, None]).sum(2, dtype=np.uint8)


def untimed_pixels(images: np.ndarray, times: np.ndarray | None) -> np.ndarray | None:
    """Which pixels don't just show the time, or None if none does. A cell may hold both a clock and a player."""
    if times is None:
        return None
    clock = timed(images.reshape(len(images), -1).astype(np.int16), times, _PIXEL_NOISE).reshape(images.shape[1:])
    # Where nothing else moves, as on a fixed track, the time is the state.
    return ~clock if clock.any() and (np.ptp(images, axis=0)[~clock] > 2 * _PIXEL_NOISE).any() else None


def _blanked(images: np.ndarray, pixels: np.ndarray | None) -> np.ndarray:
    return images if pixels is None else images * pixels


class ImageCells(NamedTuple):
    """Call it on a batch of channel-first images for their (images, *grid) levels."""

    grid: tuple[int, ...]
    """The channels, rows and columns of the cells."""
    levels: np.ndarray
    """(cells, 256): the level of each mean brightness."""
    roles: np.ndarray
    """Each cell's, as `influence.roles` finds them. A cell that is not part of the state has the level 0."""
    pixels: np.ndarray | None = None
    """Which pixels are read, if not all. The others count as black."""

    @classmethod
    def coarse(cls, pixels: np.ndarray | None = None) -> "ImageCells":
        """8 by 11 cells of 8 grey levels."""
        cells = _COARSE_GRID[0] * _COARSE_GRID[1]
        levels = np.tile((np.arange(_SHADES) // _COARSE_STEP).astype(np.uint8), (cells, 1))
        return cls((1, *_COARSE_GRID), levels, np.full(cells, STATE), pixels)

    @classmethod
    def fine(cls, images: np.ndarray, earlier: "ImageCells | None", pixels: np.ndarray | None) -> "ImageCells":
        """About 16 cells along the shorter side, of 16 levels in each channel, fitted to these images."""
        side = max(-(-min(images.shape[2:]) // _FINE_CELLS), _SMALLEST_SIDE)
        grid = (images.shape[1], images.shape[2] // side, images.shape[3] // side)
        means = cell_means(_blanked(images, pixels), grid).reshape(len(images), -1)
        levels = _levels_between_clusters(means, earlier.levels if earlier and earlier.grid == grid else None)
        return cls(grid, levels, np.full(len(levels), STATE), pixels)

    def with_roles(
        self, now: Any, then: Any, actions: np.ndarray, times: np.ndarray | None, earlier: "ImageCells | None"
    ) -> "ImageCells":
        """These cells, less those that change whatever the agent does. If no other cell varies, all stay."""
        before, after = (self(images).reshape(len(images), -1).astype(float) for images in (now, then))
        levels = tuple(map(np.unique, np.concatenate([before, after]).T))
        described = Description(levels, np.zeros(len(levels), bool), after.min(0), after.max(0))
        known = earlier.roles if earlier and earlier.grid == self.grid else None
        found = roles(described, before, after, actions, known, times)
        return self._replace(roles=found) if (described.counts()[found <= MOVED] > 1).any() else self

    def counted(self) -> np.ndarray:
        """Which cells are part of the state."""
        return self.roles <= MOVED

    def __call__(self, images: np.ndarray) -> np.ndarray:
        means = cell_means(_blanked(images, self.pixels), self.grid).reshape(len(images), len(self.levels))
        levels = self.levels.take(means + _SHADES * np.arange(len(self.levels))) * self.counted()
        return levels.reshape(len(images), *self.grid)
