"""Refuses, with the fix, the envs that a DQN agent can't learn in."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_lmc.buffers import actions
from sb3_lmc.buffers.columns import parts_of
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.settings import CommonSettings

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def without_text(env: Any) -> Any:
    """A Gymnasium env without the parts of its Dict observation that aren't numbers, such as MiniGrid's mission."""
    space = getattr(env, "observation_space", None)
    if not (isinstance(env, gym.Env) and isinstance(space, spaces.Dict)):
        return env
    kept = [key for key, part in space.items() if isinstance(part, (*NUMERIC, spaces.Tuple, spaces.Dict))]
    if not kept or len(kept) == len(space):
        return env
    left_out = ", ".join(repr(key) for key in space if key not in kept)
    warnings.warn(f"The agent reads only numbers, so it leaves {left_out} out of the observation.", stacklevel=1)
    return gym.wrappers.FilterObservation(env, kept)


def check_spaces(env: Any) -> None:
    """Look at an env's spaces before SB3 wraps it, which fails obscurely on these."""
    if isinstance(space := getattr(env, "action_space", None), spaces.Space):
        actions.check_space(space)
    for key, part in parts_of(getattr(env, "observation_space", None)).items():
        if isinstance(part, spaces.Space) and not isinstance(part, NUMERIC):
            nested = isinstance(part, spaces.Tuple | spaces.Dict)
            fix = "FlattenObservation" if nested or key is None else "FilterObservation, to leave it out"
            raise InputError(
                f"The observation{'' if key is None else f' {key!r}'} is a {type(part).__name__}, which a Q network "
                f"can't read. Wrap the env in gymnasium.wrappers.{fix}."
            )


def check_normaliser(env: VecEnv, normaliser: VecNormalize | None, observations: Any) -> None:
    """Replay stores raw observations, and normalises them as it samples. Check that this gives `observations`."""
    if normaliser is None or normaliser is env or not normaliser.norm_obs:
        return
    again: Any = normaliser.normalize_obs(normaliser.get_original_obs())
    ours, theirs = (one if isinstance(one, dict) else {None: one} for one in (observations, again))
    if ours.keys() != theirs.keys() or not all(np.array_equal(ours[key], theirs[key], equal_nan=True) for key in ours):
        raise InputError(
            "A wrapper outside `VecNormalize` changes the observations, so replay can't give what the agent saw. Put "
            "`VecNormalize` outermost, as in `VecNormalize(VecFrameStack(env, 4))`, or give it `norm_obs=False`. "
            "For channels-last images, put `VecTransposeImage` inside it."
        )


def check_scaling(normaliser: VecNormalize | None, settings: CommonSettings, counts: bool) -> None:
    """Refuse a `VecNormalize` that would undo the agent's own scaling.

    :param counts: Whether the agent counts its observations.
    """
    if normaliser is None:
        return
    if settings.input_code == "tiles" and normaliser.norm_obs:
        warnings.warn(
            "Tile coding needs a state's observation to stay the same. `VecNormalize` keeps changing it, so old "
            "states look new and deep exploration fails. Use `VecNormalize(env, norm_obs=False)`.",
            stacklevel=2,
        )
    if normaliser.norm_obs and (settings.input_code == "auto" or counts):
        raise InputError(
            "This agent scales and counts observations itself, and needs them to stay as they are. "
            "Leave out `VecNormalize`, or give it `norm_obs=False`."
        )
    if normaliser.norm_reward and settings.normalize_rewards:
        raise InputError("Rewards would be normalised twice. Set `normalize_rewards=False`, or `norm_reward=False`.")
