"""Numbered frames of one shape: as they are, or compressed without loss."""

import bisect
import itertools
import math
from typing import Any

import lz4.block
import numpy as np

# Smaller frames are not compressed. Their networks are small, so decompressing a batch would cost more than an update.
MIN_PACKED_BYTES = 4096
# Python's header on a compressed frame, the allocator's, and the list's pointer.
_OVERHEAD = 64


class PlainFrames:
    """Frames in a list of arrays. Adding an array copies nothing, which matters at gigabytes.

    :param shape: One frame's.
    :param dtype: Its entries'.
    :param expected: Address space for this many frames is reserved, and becomes memory as it fills.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, expected: int) -> None:
        self.shape, self.dtype, self.expected = shape, dtype, expected
        self.blocks: list[np.ndarray] = []
        self.starts, self.count = [0], 0

    def bytes_each(self, examples: np.ndarray | None) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def put(self, number: int, contents: bytes) -> None:
        """Replace the frame of this `number`, or add it as the next."""
        if number == self.starts[-1]:
            size = max(self.expected - number, number // 8 + 1)
            self.blocks.append(np.zeros((size, *self.shape), self.dtype))
            self.starts.append(number + size)
        block = bisect.bisect_right(self.starts, number) - 1
        self.blocks[block][number - self.starts[block]] = np.frombuffer(contents, self.dtype).reshape(self.shape)
        self.count = max(self.count, number + 1)

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """A frame for each of `numbers`, in a new array."""
        if len(self.blocks) == 1:
            return self.blocks[0].take(numbers, axis=0)
        frames = np.empty((*numbers.shape, *self.shape), self.dtype)
        for block, start in zip(self.blocks, self.starts, strict=False):
            inside = (start <= numbers) & (numbers < start + len(block))
            frames[inside] = block.take(numbers[inside] - start, axis=0)
        return frames

    def state_dict(self) -> dict[str, Any]:
        return {"blocks": [block[: self.count - start] for block, start in zip(self.blocks, self.starts, strict=False)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.blocks = list(state["blocks"])
        self.starts = [0, *itertools.accumulate(map(len, self.blocks))]
        self.count = self.starts[-1]


def _packed(contents: bytes) -> bytes:
    # On Atari this level saves a fifth more than the default, for 30 µs a frame, and unpacks faster.
    return lz4.block.compress(contents, mode="high_compression", compression=3)


class PackedFrames:
    """Frames of bytes, each compressed by LZ4 on its own.

    :param shape: One frame's.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.size = shape, math.prod(shape)
        self.packed: list[bytes] = []
        self.total = 0

    def bytes_each(self, examples: np.ndarray | None) -> int:
        """The memory to allow for a frame. With no `examples` it is the worst case, and otherwise an estimate.

        The estimate comes from the frames stored so far, or from the `examples` if there are none yet.

        A game's first screens are its emptiest, so this is never below a third of the frame. It moves in large steps,
        since the buffer measures the free memory whenever it grows.
        """
        size: float = self.size
        if examples is not None and self.packed:
            size = self.total / len(self.packed)
        elif examples is not None:
            size = max(len(_packed(frame.tobytes())) for frame in examples)
        twelfths = min(max(math.ceil(12 * size / self.size), 4), 12)
        return self.size * twelfths // 12 + _OVERHEAD

    def put(self, number: int, contents: bytes) -> None:
        """Replace the frame of this `number`, or add it as the next."""
        if number == len(self.packed):
            self.packed.append(b"")
        earlier, self.packed[number] = self.packed[number], _packed(contents)
        self.total += len(self.packed[number]) - len(earlier)

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """A frame for each of `numbers`, in a new array."""
        wanted, packed = numbers.ravel().tolist(), self.packed
        frames = {number: lz4.block.decompress(packed[number]) for number in set(wanted)}
        joined = bytearray().join(map(frames.__getitem__, wanted))
        return np.frombuffer(joined, np.uint8).reshape(*numbers.shape, *self.shape)

    def state_dict(self) -> dict[str, Any]:
        return {"lz4": self.packed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the frames in `state`, or compress those that `PlainFrames` saved."""
        if "lz4" in state:
            self.packed = state["lz4"]
        else:
            self.packed = [_packed(frame.tobytes()) for block in state["blocks"] for frame in block]
        self.total = sum(map(len, self.packed))


def frame_list(shape: tuple[int, ...], dtype: np.dtype, expected: int) -> PlainFrames | PackedFrames:
    """An empty list for about `expected` frames, which compresses them if they are large images."""
    if dtype == np.uint8 and math.prod(shape) >= MIN_PACKED_BYTES:
        return PackedFrames(shape)
    return PlainFrames(shape, dtype, expected)
