"""Action masks, by sb3-contrib's convention: the env has a method `action_masks()`, true where an action is legal."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from torch import Tensor

from sb3_lmc.buffers.actions import ActionNumbers, columns_of
from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.vector import FINAL_MASK
from sb3_lmc.episodic.stepping import env_attribute

_FOR_FACTORED = 'choices, with the dimensions concatenated. A mask over combinations needs `action_heads="joint"`'


class FinalActionMask(gym.Wrapper):
    """Puts the mask into `info` when an episode is truncated, since a VecEnv resets before it can be read.

    The agents add it themselves, except inside a `SubprocVecEnv`. It goes outside any time limit.

    :param env: Has a method `action_masks()`, itself or through its wrappers.
    """

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """The env's step, with the mask in its info at a truncation."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = {**info, FINAL_MASK: np.array(self.env.get_wrapper_attr("action_masks")())}
        return observation, reward, terminated, truncated, info


def with_final_mask(env: gym.Env, inner: Callable[[gym.Env], gym.Env] | None = None) -> gym.Env:
    """`env` in the wrapper `inner`, and then in `FinalActionMask` if it has masks."""
    env = inner(env) if inner else env
    return FinalActionMask(env) if env.has_wrapper_attr("action_masks") else env


def keep_final_masks(env: VecEnv) -> None:
    """Wrap the envs that are in this process in `FinalActionMask`."""
    inner = env.unwrapped
    if isinstance(inner, DummyVecEnv):
        inner.envs[:] = [one if isinstance(one, FinalActionMask) else FinalActionMask(one) for one in inner.envs]


def _name(env: VecEnv) -> str:
    return getattr(env_attribute(env, "spec"), "id", None) or type(env_attribute(env, "unwrapped") or env).__name__


def checked_masks(masks: Any, rows: int, numbering: ActionNumbers, env: VecEnv | None = None) -> np.ndarray:
    """Masks as a (rows, actions) boolean array. One mask may stand for all rows."""
    array, actions = numbering.joint_masks(np.asarray(masks, dtype=bool)), numbering.count
    if array.size not in (actions, rows * actions) or array.shape[-1:] != (actions,):
        wanted = _FOR_FACTORED if numbering.groups else "actions"
        problem = f"has shape {array.shape}. Give one value for each of the {actions} {wanted}"
    elif not (array[..., columns_of(numbering.groups)] if numbering.groups else array).any(-1).all():
        problem = "has no legal action. Allow at least one, or end the episode in that state"
    else:
        return np.broadcast_to(array.reshape(-1, actions), (rows, actions)).copy()
    raise InputError(f"An action mask {'given to `predict`' if env is None else f'from {_name(env)}'} {problem}.")


def joint_masks(masks: Tensor, numbering: ActionNumbers) -> Tensor:
    """A batch of masks, in any form that `predict` takes, as (rows, actions) booleans. This can be exported."""
    shape, masks = [int(size) for size in masks.shape[1:]], masks.bool()
    if numbering.table is not None and shape == [sum(numbering.sizes)]:
        columns = torch.as_tensor(numbering.choices + np.cumsum([0, *numbering.sizes[:-1]]), device=masks.device)
        return masks[:, columns].long().sum(-1) == len(numbering.sizes)
    if shape != [numbering.count] and (numbering.table is None or shape != numbering.sizes):
        raise InputError(f"The masks have shape {tuple(masks.shape)}. Give (batch, {numbering.count}) booleans.")
    return masks.flatten(1)


def current_masks(env: VecEnv, numbering: ActionNumbers) -> np.ndarray:
    """Each env's legal actions, as (envs, actions)."""
    return checked_masks(env.env_method("action_masks"), env.num_envs, numbering, env)


def masks_of_next(
    env: VecEnv, masks: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]], numbering: ActionNumbers
) -> np.ndarray:
    """The masks at each transition's next observation, given the `masks` read after the VecEnv's own resets."""
    result = masks.copy()
    for index in np.flatnonzero(dones):
        if FINAL_MASK in infos[index]:
            result[index] = checked_masks(infos[index][FINAL_MASK], 1, numbering, env)[0]
        elif infos[index].get("TimeLimit.truncated", False):
            raise InputError(
                f"{_name(env)} reached a time limit and was reset before its last action mask could be read. "
                "Wrap each env in `sb3_lmc.dqn.FinalActionMask`, as with `make_vec_env(..., wrapper_class=...)`."
            )
        else:
            result[index] = True
    return result


class WithMasks:
    """Stands in for the buffer in SB3's `_store_transition`, which knows nothing of masks.

    :param buffer: The real one.
    :param masks: The legal actions before the step.
    :param next_masks: Those after it.
    """

    def __init__(self, buffer: Any, masks: np.ndarray, next_masks: np.ndarray) -> None:
        self.buffer, self.masks = buffer, (masks, next_masks)

    def add(self, *transition: Any) -> None:
        self.buffer.add(*transition, *self.masks)
