"""Reads batches of observations of any numeric space: as rows of numbers, as hashes, and for the kind that they are."""

from typing import Any

import numpy as np

from sb3_lmc.jit.kernels import kernel

# Whole numbers are taken for category codes while a part of the observation shows no more different ones than this.
MOST_CODES = 32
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


def are_whole(part: np.ndarray) -> bool:
    return part.dtype.kind != "f" or bool((part == np.floor(part)).all())


def are_codes(part: np.ndarray) -> bool:
    """Whether a batch of one part holds categories, and not amounts such as pixels or positions."""
    is_index = part.size == len(part) and part.dtype.kind != "f"
    return are_whole(part) and (is_index or len(np.unique(part)) <= MOST_CODES)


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


def are_discrete(observations: Any) -> bool:
    """Whether a batch can be counted exactly: each part holds codes, or holds integers in rows that recur."""
    others = [part for part in parts(observations) if not are_codes(part)]
    return not others or (all(part.dtype.kind != "f" for part in others) and recur(observations))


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
