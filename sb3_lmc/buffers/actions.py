"""Numbers the actions of a discrete space from 0, as Q-values and replay count them."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lmc.common.checks import InputError

MAX_COMBINATIONS = 4096
SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class ActionNumbers:
    """Each combination of a `MultiDiscrete` or `MultiBinary` space is one action. The last entry varies fastest.

    :param space: Discrete, MultiDiscrete or MultiBinary.
    :ivar count: How many actions there are.
    :ivar table: Each number's action, or None for a `Discrete` space, whose actions are the numbers plus `start`.
    """

    def __init__(self, space: spaces.Space) -> None:
        if not isinstance(space, SPACES):
            raise InputError(f"The actions must be Discrete, MultiDiscrete or MultiBinary, and these are {space}.")
        self.table: np.ndarray | None = None
        self.shape = space.shape or ()
        if isinstance(space, spaces.Discrete):
            self.count, self.start = int(space.n), int(space.start)
            return
        multi = isinstance(space, spaces.MultiDiscrete)
        self.sizes = space.nvec.ravel().tolist() if multi else [2] * math.prod(self.shape)  # type: ignore[union-attr]
        self.count, self.start = math.prod(self.sizes), 0
        if self.count > MAX_COMBINATIONS:
            raise InputError(
                f"A DQN agent learns a value for each combination of actions, up to {MAX_COMBINATIONS:,}, and this "
                "space has more. Wrap the env to offer only the combinations that matter, or use PPO."
            )
        self.lowest = np.ravel(getattr(space, "start", 0))
        self.choices = np.indices(self.sizes).reshape(len(self.sizes), -1).T
        self.table = (self.choices + self.lowest).astype(space.dtype).reshape(self.count, *self.shape)

    def actions(self, numbers: np.ndarray) -> np.ndarray:
        """The env's actions for these numbers."""
        if self.table is not None:
            return self.table[numbers]
        return numbers + self.start if self.start else numbers

    def numbers(self, actions: Any) -> np.ndarray:
        """The number of each of the env's actions, as a vector."""
        if self.table is None:
            return np.asarray(actions, np.int64).reshape(-1) - self.start
        choices = np.asarray(actions, np.int64).reshape(-1, len(self.sizes)) - self.lowest
        return np.ravel_multi_index(tuple(choices.T), self.sizes)

    def joint_masks(self, masks: np.ndarray) -> np.ndarray:
        """Masks over combinations, from an axis for each entry, or from sb3-contrib's: the entries side by side."""
        if self.table is not None and len(self.sizes) > 1 and list(masks.shape[-len(self.sizes) :]) == self.sizes:
            return masks.reshape(*masks.shape[: -len(self.sizes)], -1)
        if self.table is None or masks.shape[-1:] != (sum(self.sizes),):
            return masks
        return np.logical_and.reduce(masks[..., self.choices + np.cumsum([0, *self.sizes[:-1]])], -1)
