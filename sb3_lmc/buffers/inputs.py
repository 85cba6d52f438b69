"""Reads the arguments of a buffer's `add`, in each form that SB3's buffers take, before anything is stored."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.buffers.columns import parts_of
from sb3_lmc.buffers.store import Observation
from sb3_lmc.common.checks import InputError


class TransitionReader:
    """Checks the arguments of `add`, and converts them to one form.

    With one env the batch axis may be left out, and a reward or `done` may be a plain number.

    :param space: The space of one observation.
    :param numbering: Converts the env's actions to numbers.
    :param n_envs: The transitions in each call.
    """

    def __init__(self, space: spaces.Space, numbering: ActionNumbers, n_envs: int) -> None:
        self.forms = {key: ((n_envs, *(part.shape or ())), part.dtype) for key, part in parts_of(space).items()}
        self.numbering, self.n_envs = numbering, n_envs
        self.plain = (*self.forms.get(None, (None, None)), (n_envs,))

    def read(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> tuple:
        """Both observations, and lists of each env's action as a number, its reward, and whether its episode ended."""
        shape, dtype, each = self.plain
        if (
            type(obs) is type(next_obs) is type(action) is type(reward) is type(done) is np.ndarray
            and obs.shape == next_obs.shape == shape
            and obs.dtype is next_obs.dtype is dtype
            and reward.shape == done.shape == each == (len(infos),)
            and reward.dtype.kind == "f"
        ):  # as a VecEnv gives them
            if self.numbering.groups:
                return obs, next_obs, self._choices(action), reward.tolist(), done.tolist()
            if action.shape == each and 0 <= min(numbers := action.tolist()) <= max(numbers) < self.numbering.count:
                return obs, next_obs, numbers, reward.tolist(), done.tolist()
        return self._observations(obs), self._observations(next_obs), *self._outcomes(action, reward, done, infos)

    def _observations(self, given: Any) -> Observation:
        if None in self.forms:
            return self._part(None, given)
        if not isinstance(given, dict) or given.keys() != self.forms.keys():
            raise InputError(f"`add` needs observations with the keys {list(self.forms)}.")
        return {key: self._part(key, part) for key, part in given.items()}

    def _part(self, key: Any, given: Any) -> np.ndarray:
        shape, dtype = self.forms[key]
        array = np.asarray(given, dtype)
        if array.shape == shape:
            return array
        if array.size == math.prod(shape) and array.shape in (shape[1:], (*shape, 1)):
            return array.reshape(shape)
        raise InputError(f"`add` needs a batch of observations of shape {shape}, not {array.shape}.")

    def _choices(self, action: Any) -> np.ndarray:
        """Factored actions, as (envs, dimensions)."""
        groups, given = self.numbering.groups, np.asarray(action)
        if given.size != self.n_envs * len(groups):
            raise InputError(f"`add` needs {len(groups)} choices for each of {self.n_envs} envs, not {given.shape}.")
        choices = given.reshape(self.n_envs, -1)
        if np.count_nonzero((choices < 0) | (choices >= groups)):
            raise InputError(f"`add` counts the {list(groups)} choices of the dimensions from 0, and got {given}.")
        return choices

    def _numbers(self, action: Any) -> list[int]:
        actions, table = np.asarray(action), self.numbering.table
        if table is not None and (actions.size > self.n_envs or (actions.ndim > 1 and table[0].size == 1)):
            actions = self.numbering.numbers(actions)
        if len(numbers := actions.ravel().tolist()) != self.n_envs:
            raise InputError(f"`add` needs an action, a reward and a `done` for each of {self.n_envs} envs.")
        if min(numbers) < 0 or max(numbers) >= self.numbering.count:
            raise InputError(f"`add` counts actions from 0 to {self.numbering.count - 1}, and got {numbers}.")
        return numbers

    def _outcomes(self, action: Any, reward: Any, done: Any, infos: Any) -> tuple[Any, list, list]:
        actions = self._choices(action) if self.numbering.groups else self._numbers(action)
        rewards, dones = np.asarray(reward), np.asarray(done)
        if not self.n_envs == rewards.size == dones.size:
            if {rewards.size, dones.size} - {1, self.n_envs}:
                raise InputError(f"`add` needs an action, a reward and a `done` for each of {self.n_envs} envs.")
            rewards, dones = np.resize(rewards, self.n_envs), np.resize(dones, self.n_envs)
        if len(infos) != self.n_envs or isinstance(infos, dict):
            raise InputError(f"`add` needs `infos` as a list of {self.n_envs} dicts, one for each env.")
        if rewards.dtype.kind not in "fiub":
            rewards = rewards.astype(np.float32)
        return actions, rewards.ravel().tolist(), dones.ravel().tolist()

    def masks(self, given: Any) -> np.ndarray | None:
        """The `given` masks as a boolean (envs, actions) array, or None."""
        shape = (self.n_envs, self.numbering.count)
        if given is not None and np.shape(given) != shape:
            raise InputError(f"`add` needs masks of shape {shape}, not {np.shape(given)}.")
        return None if given is None else np.asarray(given, bool)
