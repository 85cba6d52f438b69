"""The state key: what counts as the same state, for counts, episodic bonuses and the loop breaker."""

from typing import Any

import numpy as np

from sb3_lmc.exploration.coordinates import FEW_LEVELS, Description
from sb3_lmc.exploration.image_cells import ImageCells, untimed_pixels
from sb3_lmc.exploration.influence import ONE_WAY, UNMOVED
from sb3_lmc.exploration.levels import LevelTable
from sb3_lmc.exploration.observations import Layout, hashes, recur

_COARSE_CELLS = 16  # across a real coordinate's range, so that states recur within an episode
_IMAGE_WEIGHT = 100  # An image counts as this many coordinates.


def _read_image(then: np.ndarray, steps: Any, earlier: ImageCells | None) -> tuple[ImageCells | None, bool]:
    """The finest form in which these images recur, with None for their own bytes, and whether there is such a form.

    :param steps: The images before them, the actions between and their times, or None.
    """
    # A large grid of categories has the form of an image, but would shrink to a single shade.
    if then.max() < FEW_LEVELS:
        return None, True

    def of_the_state(cells: ImageCells) -> ImageCells:
        return cells if steps is None else cells.with_roles(steps[0], then, steps[1], steps[2], earlier)

    pixels = untimed_pixels(then, steps and steps[2])
    fine = of_the_state(ImageCells.fine(then, earlier, pixels))
    if pixels is None and fine.counted().all() and recur(then):
        return None, True
    return (fine, True) if recur(fine(then)) else (of_the_state(ImageCells.coarse(pixels)), False)


class StateKey:
    """Levels count exactly, real numbers by their cell, and an image in the finest form in which images recur.

    Build one with `StateKey.of`. These arguments are plain data, which `state_dict` gives back.

    :param forms: The shape and the dtype of each part, by its name.
    :param with_images: Whether images are among the coordinates. They are counted as images anyway.
    :param described: The fields of the coordinates' `Description`.
    :param counted: Which coordinates are part of the state, and `exact` which of those are counted by their level.
    :param images: For each image, whether it is counted in a form that tells states apart.
    :param cells: The fields of the `ImageCells` of each image that is not counted by its bytes.
    :param categorical: The part of `exactness` that is for states made of many things at once, such as a view of a
        grid. The rest is for states that are an index, in any form.
    :ivar reals: The coordinates that are counted by cells.
    :ivar exactness: From 0 for real numbers to 1 for levels: how far states can be told apart exactly.
    """

    def __init__(
        self,
        forms: dict[Any, tuple[tuple[int, ...], str]],
        with_images: bool,
        described: dict[str, Any],
        counted: np.ndarray,
        exact: np.ndarray,
        images: dict[Any, bool],
        categorical: float = 0.0,
        cells: dict[Any, tuple] | None = None,
    ) -> None:
        self.cells = {name: ImageCells.coarse() for name, is_sharp in images.items() if not is_sharp}
        self.cells |= {name: ImageCells(*fields) for name, fields in (cells or {}).items()}
        self.layout, self.description = Layout(forms, with_images), (description := Description(**described))
        self.counted, self.exact, self.images, self.categorical = counted, exact, images, categorical
        self.origin, self.reals = description.origin() * counted, np.flatnonzero(counted & ~exact)
        self.low = (description.low - self.origin)[self.reals].astype(np.float32)
        self.span = np.maximum(description.high - description.low, 1e-30)[self.reals].astype(np.float32)
        self.jittered = exact & description.jittered
        jittered = [one if flag else one[:0] for one, flag in zip(description.levels, self.jittered, strict=True)]
        self.table = LevelTable(jittered, self.origin) if self.jittered.any() else None
        self.is_whole = bool(exact.all() and self.table is None and not self.cells)
        sharp = np.count_nonzero(exact & (description.counts() > 1)) + _IMAGE_WEIGHT * sum(images.values())
        blurred = len(self.reals) + _IMAGE_WEIGHT * (len(images) - sum(images.values()))
        self.exactness = float(sharp / (sharp + blurred)) ** 2 if blurred else 1.0

    @classmethod
    def of(
        cls,
        layout: Layout,
        description: Description,
        counted: np.ndarray,
        sample: Any,
        steps: tuple[Any, np.ndarray, np.ndarray | None] | None = None,
        earlier: "StateKey | None" = None,
    ) -> "StateKey":
        """The key that counts these coordinates, and any images. A `sample` of observations shows what recurs.

        :param steps: The observations before the sample's, the actions between, and each one's step in its episode if
            that is known. They show which parts of an image to leave out.
        :param earlier: The key so far. What it has found of an image is kept where the sample agrees.
        """
        counted, counts, rows = (
            counted.copy(),
            description.counts(),
            layout.rows(sample, description.origin() * counted),
        )
        for name in set(layout.images) & set(layout.names):
            counted[layout.slices[name]] = False
        many = counted & (counts > FEW_LEVELS)
        exact = counted & (counts > 0) & (~many | (many.any() and recur(rows[:, many])))
        images = {}
        cells: dict[Any, tuple] = {}
        for name in layout.images:
            own_steps, known = steps and (layout.part(steps[0], name), *steps[1:]), earlier.cells if earlier else {}
            found, images[name] = _read_image(layout.part(sample, name), own_steps, known.get(name))
            cells |= {name: tuple(found)} if found else {}
        key = cls(layout.forms, layout.with_images, description.state_dict(), counted, exact, images, cells=cells)
        levels = key._levels(rows)
        unusual = np.count_nonzero(levels != np.median(levels, 0), 1).mean() + _IMAGE_WEIGHT * len(images)
        key.categorical = key.exactness * float(np.clip(unusual - 1, 0, 1))
        return key

    def state_dict(self) -> dict[str, Any]:
        """The arguments from which `StateKey(**state)` makes it again."""
        state = {name: getattr(self, name) for name in ("counted", "exact", "images", "categorical")}
        return state | {
            "forms": self.layout.forms,
            "with_images": self.layout.with_images,
            "cells": {name: tuple(cells) for name, cells in self.cells.items()},
            "described": self.description.state_dict(),
        }

    def signature(self) -> tuple:
        """Keys with equal signatures give the same hash to the same state."""
        arrays = (self.exact, self.jittered, self.reals, self.origin, np.array(self.is_whole))
        of_images = [cells.levels * cells.counted()[:, None] for cells in self.cells.values()]
        of_images += [cells.pixels for cells in self.cells.values() if cells.pixels is not None]
        return (*(array.tobytes() for array in (*arrays, *of_images)), *self.images.items())

    def _levels(self, rows: np.ndarray) -> np.ndarray:
        rows = rows if self.table is None else np.where(self.jittered, self.table.nearest(rows), rows)
        return np.where(self.exact, rows, np.float32(0))

    def _with_images(self, rows: np.ndarray, observations: Any) -> dict[int, np.ndarray]:
        found = self.layout.split(rows, self.counted)
        for name in self.images:
            pixels = self.layout.part(observations, name)
            found.append(self.cells[name](pixels) if name in self.cells else pixels)
        return dict(enumerate(found or [np.zeros((len(rows), 1), np.uint8)]))

    def coarse(self, observations: Any) -> Any:
        """A batch with nothing but its state in it, in the shapes of its parts. A real number becomes its cell."""
        if self.is_whole:
            return observations
        rows = self.layout.rows(observations, self.origin)
        state = self._levels(rows)
        state[:, self.reals] = np.floor((rows[:, self.reals] - self.low) / self.span * _COARSE_CELLS) + 0
        return self._with_images(state, observations)

    def fine(self, observations: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """For each of a batch: a hash of its levels and images, and its real numbers if it has any."""
        if self.is_whole:
            return hashes(observations), None
        rows = self.layout.rows(observations, self.origin)
        digests = hashes(self._with_images(self._levels(rows), observations))
        return digests, rows[:, self.reals] if len(self.reals) else None

    def summary(self, roles: np.ndarray | None) -> str:
        """In words, what is counted and what is left out."""
        groups = {"counts exactly": self.exact, "counts by cells": self.counted & ~self.exact}
        if roles is not None:
            groups["leaves out, since its actions don't move them,"] = ~self.counted & (roles == UNMOVED)
            groups["leaves out, since they only move one way,"] = ~self.counted & (roles == ONE_WAY)
        found = [f"{verb} {self.layout.in_words(group)}" for verb, group in groups.items() if group.any()]
        for name in self.images:
            how = "exactly"
            if cells := self.cells.get(name):
                left_out = np.count_nonzero(~cells.counted().reshape(cells.grid).all(0))
                how = f"shrunk to {cells.grid[1]} by {cells.grid[2]} cells"
                how += f", less {left_out} that its actions don't change" * bool(left_out)
                if cells.pixels is not None:
                    how += f", without {np.count_nonzero(~cells.pixels.all(0))} pixels that only show the time"
            found.append(f"counts {'the image' if name is None else repr(name)} {how}")
        return f"The explorer {'; '.join(found)}."
