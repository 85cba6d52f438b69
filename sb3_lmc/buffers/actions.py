"""Numbers the actions of any space from 0, as Q-values and replay count them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lmc.common.checks import InputError

MAX_COMBINATIONS = MAX_LEVELS = 4096
MOST_JOINT = 36  # With more combinations than this, "auto" heads are factored.
SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)


@functools.lru_cache(maxsize=16)
def columns_of(groups: tuple[int, ...]) -> np.ndarray:
    """(D, the largest group): the positions of each dimension's choices, when all dimensions are concatenated.

    A smaller group repeats its last choice. `argmax` gives the first of equal values, so it never names a repeat.
    """
    sizes = np.array(groups)[:, None]
    return np.cumsum(sizes, 0) - sizes + np.minimum(np.arange(max(groups)), sizes - 1)


def check_space(space: Any) -> None:
    """Refuse actions that can't be numbered."""
    if not isinstance(space, SPACES):
        raise InputError(
            f"The actions must be Discrete, MultiDiscrete, MultiBinary or a Box, and these are {space}. Offer them as "
            "one of those, with gymnasium.wrappers.TransformAction."
        )
    if isinstance(space, spaces.Box) and not (
        space.is_bounded() and float(np.abs([space.low, space.high]).max()) < 1e30
    ):
        raise InputError(
            f"Continuous actions are cut into levels between their bounds, and those of {space} are not finite. Give "
            "the range that matters: `gymnasium.wrappers.TransformAction(env, lambda action: action, Box(low, high))`."
        )


def level_counts(space: Any, bins: int | Sequence[Any] | None) -> list[int]:
    """How many choices each dimension has. For a Box that is `bins`, or fewer if an integer Box has fewer values."""
    check_space(space)
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    if bins is None:
        raise InputError(f"The actions are {space}, and must be cut into levels. Give `action_bins`.")
    if np.ndim(bins) and np.size(bins) != space.low.size:
        raise InputError(
            f"`action_bins` has {np.size(bins)} numbers, and the actions have {space.low.size} dimensions. Give one "
            "number, or one for each."
        )
    widths = space.high.ravel().astype(float) - space.low.ravel()
    values = np.where(widths > 0, np.inf, 1) if space.dtype.kind == "f" else widths + 1
    return np.minimum(np.ravel(bins), values).astype(int).tolist()


def _levels(space: Any, sizes: list[int]) -> np.ndarray:
    """The env's value for each choice, with the dimensions concatenated."""
    if not isinstance(space, spaces.Box):
        starts = np.broadcast_to(np.ravel(getattr(space, "start", 0)), len(sizes))
        return np.concatenate([start + np.arange(size) for start, size in zip(starts, sizes, strict=True)])
    low, high = (bound.ravel().astype(float) for bound in (space.low, space.high))
    levels = np.concatenate(list(map(np.linspace, low, high, sizes)))
    return levels if space.dtype.kind == "f" else levels.round()


class ActionNumbers:
    """Converts between the env's actions and the numbers that the Q network and the replay buffer use.

    Joint heads give each combination of choices one number, in which the last dimension varies fastest.
    Factored heads give an action as D numbers: the choice in each dimension. A Box's choices are evenly spaced levels
    that include both bounds.

    :param space: Discrete, MultiDiscrete, MultiBinary or a Box.
    :param bins: For a Box, the levels of each dimension, as one number or one for each.
    :param heads: "joint", "factored", or "auto" for joint ones while there are few combinations.
    :ivar count: How many values a network gives: one for each combination, or for each choice of each dimension.
    :ivar groups: For factored heads, each dimension's number of choices. Otherwise empty.
    :ivar table: For joint heads, each number's action. None for a `Discrete` space, which adds `start` instead.
    """

    groups: tuple[int, ...] = ()

    def __init__(self, space: Any, bins: int | Sequence[Any] | None = None, heads: str = "joint") -> None:
        self.sizes, self.shape = level_counts(space, bins), space.shape or ()
        self.table: np.ndarray | None = None
        self.count, self.start = math.prod(self.sizes), int(space.start) if isinstance(space, spaces.Discrete) else 0
        if isinstance(space, spaces.Discrete):
            return
        self.levels, self.offsets = _levels(space, self.sizes).astype(space.dtype), np.cumsum([0, *self.sizes[:-1]])
        self.is_cut = isinstance(space, spaces.Box)
        if len(self.sizes) > 1 and (heads == "factored" or (heads == "auto" and self.count > MOST_JOINT)):
            self.groups, self.count = tuple(self.sizes), sum(self.sizes)
            return
        if self.count > MAX_COMBINATIONS:
            raise InputError(
                f"Joint heads learn a value for each combination of actions, up to {MAX_COMBINATIONS:,}, and this "
                'space has more. Use `action_heads="factored"`, with the default or the explore preset.'
            )
        self.choices = np.indices(self.sizes).reshape(len(self.sizes), -1).T
        self.table = self.levels[self.choices + self.offsets].reshape(self.count, *self.shape)

    @property
    def numbered_space(self) -> spaces.Space:
        """The space of the numbers."""
        return spaces.MultiDiscrete(self.sizes) if self.groups else spaces.Discrete(self.count)

    def actions(self, numbers: np.ndarray) -> np.ndarray:
        """The env's actions for a batch of numbers."""
        if self.groups:
            return self.levels[numbers + self.offsets].reshape(-1, *self.shape)
        if self.table is not None:
            return self.table[numbers]
        return numbers + self.start if self.start else numbers

    def numbers(self, actions: Any) -> np.ndarray:
        """The numbers for a batch of the env's actions. A real number counts as its nearest level."""
        if self.table is None and not self.groups:
            return np.asarray(actions, np.int64).reshape(-1) - self.start
        given = np.asarray(actions, float).reshape(-1, len(self.sizes))
        if self.is_cut:
            choices = np.abs(given[..., None] - self.levels[columns_of(tuple(self.sizes))]).argmin(2)
        else:
            choices = given.astype(np.int64) - self.levels[self.offsets].astype(np.int64)
        return choices if self.groups else np.ravel_multi_index(tuple(choices.T), self.sizes)

    def outputs(self, numbers: np.ndarray) -> np.ndarray:
        """Which of a network's values these actions take, on a last axis: one, or one for each dimension."""
        return numbers + self.offsets if self.groups else numbers[..., None]

    def joint_masks(self, masks: np.ndarray) -> np.ndarray:
        """Masks over combinations, from masks with an axis for each dimension, or sb3-contrib's concatenated ones."""
        if self.table is not None and len(self.sizes) > 1 and list(masks.shape[-len(self.sizes) :]) == self.sizes:
            return masks.reshape(*masks.shape[: -len(self.sizes)], -1)
        if self.table is None or masks.shape[-1:] != (sum(self.sizes),):
            return masks
        return np.logical_and.reduce(masks[..., self.choices + np.cumsum([0, *self.sizes[:-1]])], -1)
