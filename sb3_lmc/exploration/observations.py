"""Reads batches of numeric observations: as rows of numbers, as hashes, and as the kinds of thing in them."""

import itertools
import math
from typing import Any

import numpy as np

from sb3_lmc.common.checks import InputError
from sb3_lmc.jit.kernels import kernel

# Kinds of thing share this many numbers, so that a table of them is bounded. It is a power of two.
KINDS = 2**18


def parts(observations: Any) -> list[Any]:
    """The arrays of a batch, in the order of their keys if it is a dict."""
    return [observations[key] for key in sorted(observations)] if isinstance(observations, dict) else [observations]


def as_rows(observations: Any) -> np.ndarray:
    """A batch as a (rows, numbers) float32 array."""
    if isinstance(observations, dict):
        return np.concatenate(list(map(as_rows, parts(observations))), 1)
    return np.ascontiguousarray(observations, np.float32).reshape(len(observations), -1)


def is_image(shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether one observation of this shape and dtype has the form of an image, with its channels first."""
    return np.dtype(dtype) == np.uint8 and len(shape) == 3 and min(shape[1:]) >= 16


class Layout:
    """Lays the parts of an observation side by side, in the order of their names, as one row of coordinates.

    :param forms: The shape and the dtype of each part, by its name. That of an observation that is not a dict is None.
    :param with_images: Whether images are among the coordinates.
    :ivar slices: Where each part is in a row.
    """

    def __init__(self, forms: dict[Any, tuple[tuple[int, ...], str]], with_images: bool = True) -> None:
        self.forms, self.with_images = forms, with_images
        self.images = [name for name in sorted(forms) if is_image(*forms[name])]
        self.names = [name for name in sorted(forms) if with_images or name not in self.images]
        self.shapes = {name: forms[name][0] for name in self.names}
        ends = [0, *itertools.accumulate(map(math.prod, self.shapes.values()))]
        self.slices = {name: slice(*pair) for name, pair in zip(self.names, itertools.pairwise(ends), strict=True)}
        self.width = ends[-1]

    @classmethod
    def of(cls, observations: Any, with_images: bool = True) -> "Layout":
        """The layout of a batch."""
        named = observations if isinstance(observations, dict) else {None: observations}
        return cls({name: (part.shape[1:], part.dtype.name) for name, part in named.items()}, with_images)

    @staticmethod
    def part(observations: Any, name: Any) -> Any:
        """One part of a batch."""
        return observations if name is None else observations[name]

    def rows(self, observations: Any, origin: np.ndarray | None = None) -> np.ndarray:
        """A batch as (rows, width) float64 numbers or, with this `origin` taken off, as float32 ones."""
        dtype = np.float64 if origin is None or origin.any() else np.float32
        arrays = [np.asarray(self.part(observations, name), dtype) for name in self.names]
        arrays = [array.reshape(len(array), -1) for array in arrays] or [
            np.zeros((len(parts(observations)[0]), 0), dtype)
        ]
        rows = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, 1)
        self._check_width(rows)
        if origin is None:
            return rows
        return np.ascontiguousarray(rows - origin if dtype is np.float64 else rows, np.float32)

    def _check_width(self, rows: np.ndarray) -> None:
        if rows.shape[1] != self.width:
            raise InputError(f"An observation has {rows.shape[1]} numbers, and the agent takes {self.width}.")

    def check(self, rows: np.ndarray) -> None:
        """Refuse rows of another width, or that hold NaN or infinity, and say where."""
        self._check_width(rows)
        if not (finite := np.isfinite(rows)).all():
            raise InputError(
                f"An observation holds {rows[~finite][0]} in {self.in_words(~finite.all(0))}. Fix the env, or replace "
                "such values in a wrapper."
            )

    def split(self, rows: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
        """The parts of these rows that have any `wanted` coordinate, in their own shapes."""
        pairs = [(place, self.shapes[name]) for name, place in self.slices.items() if wanted[place].any()]
        return [rows[:, place].reshape(len(rows), *shape) for place, shape in pairs]

    def in_words(self, chosen: np.ndarray) -> str:
        """Some coordinates, by the names of their parts and their places in the flattened part."""
        found = []
        for name, place in self.slices.items():
            indices, title = np.flatnonzero(chosen[place]).tolist(), "the observation" if name is None else repr(name)
            if len(indices) == place.stop - place.start:
                found.append(title)
            elif indices:
                found.append(
                    f"{'entries ' + str(indices) if len(indices) <= 8 else f'{len(indices)} entries'} of {title}"
                )
        return " and ".join(found)


@kernel(_nrt=False, forceinline=True)
def stir(digest: np.uint64, word: np.uint64) -> np.uint64:
    digest = (digest ^ word) * np.uint64(0x9E3779B97F4A7C15)
    return digest ^ (digest >> np.uint64(29))


@kernel(_nrt=False)
def _hash_rows(rows: np.ndarray, digests: np.ndarray) -> None:
    """Stir each row of bytes into its digest, eight at a time."""
    whole = rows.shape[1] // 8 * 8
    for i in range(len(rows)):
        row, digest = rows[i], digests[i]
        for word in row[:whole].view(np.uint64):
            digest = stir(digest, word)
        for j in range(whole, len(row)):
            digest = stir(digest, np.uint64(row[j]))
        digests[i] = stir(stir(digest, np.uint64(1)), np.uint64(2))


def hashes(observations: Any) -> np.ndarray:
    """A uint64 for each row, equal for rows with equal bytes, and the same in every process."""
    arrays = parts(observations)
    digests = np.empty(len(arrays[0]), np.uint64)
    digests.fill(1)
    for part in arrays:
        _hash_rows(np.ascontiguousarray(part).reshape(len(part), -1).view(np.uint8), digests)
    return digests


def recur(observations: Any) -> bool:
    """Whether a batch has at least two rows for each different one."""
    digests = hashes(observations)
    return 2 * len(np.unique(digests)) <= len(digests)


def _channel_axis(shape: list[int]) -> int:
    """The axis beside a square, which a stack of frames can make the longest. Otherwise the shortest."""
    if len(shape) == 3 and (shape[0] == shape[1]) != (shape[1] == shape[2]):
        return 2 if shape[0] == shape[1] else 0
    return len(shape) - 1 - shape[::-1].index(min(shape))


def kinds_in(observations: Any) -> np.ndarray:
    """What each observation shows, wherever it is: a row of numbers below `KINDS`, with repeats.

    In a grid, a kind is what a cell holds. Of three axes or more, one lists a cell's channels, so a pixel's kind is
    its colour. A vector has no cells, so there a kind is one value at one coordinate.
    """
    found = []
    for number, part in enumerate(parts(observations)):
        shape = [length for length in part.shape[1:] if length > 1]
        cells = part.reshape(len(part), *shape)
        if len(shape) > 2:
            cells = cells.swapaxes(1 + _channel_axis(shape), -1)
        keys = hashes(cells.reshape(-1, cells.shape[-1] if len(shape) > 2 else 1)).reshape(len(part), -1)
        if len(shape) < 2:
            keys += np.arange(keys.shape[1], dtype=np.uint64)
        found.append(keys + np.uint64(number * 7919) if number else keys)
    return (found[0] if len(found) == 1 else np.concatenate(found, 1)).view(np.int64) & (KINDS - 1)
