"""Stacked observations, with each frame stored once."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecTransposeImage

from sb3_lmc.buffers.columns import parts_of
from sb3_lmc.buffers.frame_lists import frame_list

# Below this, a frame is hardly larger than the numbers that would point to it.
MIN_FRAME_BYTES = 64


def frame_stacks(env: VecEnv | None) -> dict[Any, tuple[int, int]]:
    """The (axis, depth) of each stack that a `VecFrameStack` in `env` makes, by Dict key or else under None."""
    if not isinstance(env, VecEnvWrapper):
        return {}
    parts, stacks = parts_of(env.observation_space), frame_stacks(env.venv)
    if isinstance(env, VecFrameStack):
        stackers = getattr(env.stacked_obs, "sub_stacked_observations", {None: env.stacked_obs})
        stacks = {key: (stacker.repeat_axis, stacker.n_stack) for key, stacker in stackers.items()}
    elif isinstance(env, VecTransposeImage) and not env.skip:
        moved = getattr(env, "image_space_keys", [None])
        stacks = {key: ((axis + 1) % 3 if key in moved else axis, depth) for key, (axis, depth) in stacks.items()}
    return {key: stack for key, stack in stacks.items() if _worth_sharing(parts.get(key), *stack)}


def _worth_sharing(space: spaces.Space | None, axis: int, depth: int) -> bool:
    # A wrapper above the stack may have changed the space.
    if not isinstance(space, spaces.Box) or axis >= len(space.shape) or space.shape[axis] % depth:
        return False
    return depth > 1 and space.low.nbytes >= depth * MIN_FRAME_BYTES


class FrameColumn:
    """Observations that are `depth` frames joined along `axis`. A row holds the numbers of its frames.

    A frame is shared when its bytes equal those of a recent one. That assumes nothing about resets, lost lives or the
    order of the envs, so any sequence of observations reads back exactly; at worst it takes more room.

    :param space: The stacks' space.
    :param expected_rows: About how many observations a full column holds.
    :param axis: The axis of `space` along which the frames are joined.
    :param depth: The frames in a stack.
    :param n_envs: How many envs take turns to write.
    """

    def __init__(self, space: spaces.Space, expected_rows: int, axis: int, depth: int, n_envs: int) -> None:
        assert space.shape is not None
        self.shape, self.dtype = space.shape, np.dtype(space.dtype)
        self.axis, self.depth, self.expected_rows = axis % len(space.shape), depth, expected_rows
        self.frame_shape = tuple(size // depth if i == self.axis else size for i, size in enumerate(self.shape))
        self.table = np.zeros((0, depth), np.int32)
        self.frames = frame_list(self.frame_shape, self.dtype, expected_rows)
        self.references: list[int] = []
        self.free: list[int] = []
        # The frames seen last, oldest first. An episode's end brings an env two stacks before the others get a turn.
        self.recent: dict[bytes, int] = {}
        self.contents_of: dict[int, bytes] = {}
        self.most_recent = 2 * (depth + 1) * n_envs
        self.blank = bytes(math.prod(self.frame_shape) * self.dtype.itemsize)

    def expected_bytes(self, examples: np.ndarray | None) -> int:
        newest = None if examples is None else np.split(examples, self.depth, 1 + self.axis)[-1]
        return self.expected_rows * (self.frames.bytes_each(newest) + 4 * self.depth + 8)

    def write(self, row: int, observation: np.ndarray) -> None:
        if row >= len(self.table):
            self.table = np.concatenate([self.table, np.zeros((row + 1024, self.depth), np.int32)])
        frames = np.split(np.asarray(observation, self.dtype), self.depth, self.axis)
        self.table[row] = [self._share(frame.tobytes()) for frame in frames]

    def _share(self, contents: bytes) -> int:
        number = self.recent.pop(contents, None)
        if number is None:
            number = self._store(contents)
        self.references[number] += 1
        self.recent[contents], self.contents_of[number] = number, contents
        if len(self.recent) > self.most_recent:
            # The blank that pads a stack after a reset stays known, however long the episode.
            oldest = next(known for known in self.recent if known != self.blank)
            del self.contents_of[self.recent.pop(oldest)]
        return number

    def _store(self, contents: bytes) -> int:
        if not self.free:
            self.free.append(len(self.references))
            self.references.append(0)
        number = self.free.pop()
        self.frames.put(number, contents)
        return number

    def erase(self, row: int) -> None:
        """Let the frames that only this row has be overwritten."""
        for number in self.table[row].tolist():
            self.references[number] -= 1
            if self.references[number] == 0:
                self.free.append(number)
                if number in self.contents_of:
                    del self.recent[self.contents_of.pop(number)]

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The observations in these rows, as a new array."""
        frames = self.frames.take(self.table.take(rows, axis=0))
        return np.moveaxis(frames, 1, 1 + self.axis).reshape(len(rows), *self.shape)

    def state_dict(self) -> dict[str, Any]:
        return {"table": self.table, **self.frames.state_dict(), "references": self.references, "free": self.free}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.table, self.references, self.free = state["table"], state["references"], state["free"]
        self.frames.load_state_dict(state)
        self.recent, self.contents_of = {}, {}
