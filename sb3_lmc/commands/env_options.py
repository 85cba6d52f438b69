"""Making the environment that a command line describes."""

import argparse
import importlib
import sys
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_lmc.common.checks import InputError, integer
from sb3_lmc.episodic.stepping import episode_limit, finite_states
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.tabular.base import check_tables
from sb3_lmc.tabular.known_model import NOT_VOUCHED_FOR, NoModelError, is_vouched_for, read_model
from sb3_lmc.zoo.env_arguments import read_env_kwargs


def _registered(env_id: str) -> str:
    """The id in Gymnasium's registry, for one that may begin with MODULE: or lack its version."""
    module, _, env_id = env_id.rpartition(":")
    if module:
        sys.path += [""] * ("" not in sys.path)  # The user's module may be in the current folder.
        importlib.import_module(module)
    namespace, name, version = parse_env_id(env_id)
    return get_env_id(namespace, name, find_highest_version(namespace, name) if version is None else version)


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of some options that the user gave. The rest are left to the defaults that they have in Python."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def make_env(env_id: str, kwargs: dict[str, Any]) -> gym.Env:
    """The env, as `gym.make` gives it."""
    try:
        registered = _registered(env_id)
        kwargs = read_env_kwargs(registered, kwargs)
        env = gym.make(registered, **kwargs)
    except InputError:
        raise
    except (gym.error.Error, ImportError, TypeError, ValueError, KeyError) as error:
        raise InputError(f"{env_id} can't be made: {error}") from error
    return env


def finite_problem(options: argparse.Namespace) -> tuple[DummyVecEnv, FiniteMDP | None, dict[str, Any]]:
    """The env, its transition model if that can be used, and the agent's settings from that model and the options."""
    horizon = None if options.horizon is None else integer("horizon", options.horizon, at_least=1)
    env = DummyVecEnv([lambda: make_env(options.env_id, options.env_kwargs or {})])
    index = finite_states(env)
    if index is None:
        raise InputError(
            f"A gap to the best policy needs finitely many states, not continuous observations such as "
            f"{env.observation_space.__class__.__name__}{env.observation_space.shape}. Discretise them in a wrapper, "
            "or ask for the value of a --model with --return-range."
        )
    model, rejected = None, False
    if steps := horizon or episode_limit(env):
        check_tables(steps, index.n_states, int(getattr(env.action_space, "n", 1)))
        try:
            read_model(env, steps)
            if not (options.simulate or is_vouched_for(env)):
                raise NoModelError(NOT_VOUCHED_FOR.replace("`simulate`", "--simulate"))
            model = read_model(env, steps, tested=True)
        except NoModelError as error:
            # An untrusted model must not supply the settings either. With --simulate, the agent raises the error.
            if rejected := (env.has_attr("mdp") or env.has_attr("P")) and not options.simulate:
                if options.reward_range is None and not options.reward_free:
                    raise InputError(f"Give --reward-range. It can't be looked up: {error}.") from error
                print(f"The env is stepped, and its model is not used: {error}.", file=sys.stderr)
    shown = None if options.hide_model else model
    settings = {
        "horizon": horizon,
        "reward_range": options.reward_range,
        "reward_noise": options.reward_noise or (shown is not None and shown.random_rewards),
        "stationary": options.stationary or (shown is not None and shown.stationary),
        "simulate": options.simulate or (shown is not None and not options.step),
        "fixed_start": options.fixed_start or None,
        "read_model": not (options.hide_model or rejected),
    }
    return env, model, settings
