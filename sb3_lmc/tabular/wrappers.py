"""Finding the wrappers and replaced methods that may change what an env does."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common import vec_env

from sb3_lmc.persistence.env_state import layers_of

# These only watch, or limit time. The last is what importing rl-zoo turns every time limit into.
_WATCHERS = {"Monitor", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"}
_WATCHERS |= {"TimeLimit", "PatchedTimeLimit"}
_LIBRARIES = ("gymnasium.", "stable_baselines3.", "rl_zoo3.")
_VEC_WATCHERS = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)


def patched_methods(layer: Any) -> list[str]:
    """The methods that were replaced on this one object."""
    return [name for name, value in vars(layer).items() if callable(value) and callable(getattr(type(layer), name, 0))]


def _only_watches(layer: Any) -> bool:
    kind = type(layer)
    return kind.__name__ in _WATCHERS and kind.__module__.startswith(_LIBRARIES) and not patched_methods(layer)


def vector_changers(env: vec_env.VecEnv) -> list[str]:
    """The names of the VecEnv's own layers that may change what its envs do."""
    *outer, core = layers_of(env)
    names = [type(layer).__name__ for layer in outer if type(layer) not in _VEC_WATCHERS or patched_methods(layer)]
    # Ours is the quicker DummyVecEnv that a DQN agent's `get_env()` returns.
    is_ours = isinstance(core, vec_env.DummyVecEnv) and type(core).__module__.startswith("sb3_lmc.")
    plain = is_ours or type(core) in (vec_env.DummyVecEnv, vec_env.SubprocVecEnv)
    return names if plain and not patched_methods(core) else [*names, type(core).__name__]


def changers(env: gym.Env) -> list[gym.Wrapper]:
    """The wrappers of an env in this process that may change what it does, from the outside in."""
    return [layer for layer in layers_of(env)[:-1] if not _only_watches(layer)]


def changer_names(env: gym.Env) -> list[str]:
    """The class names of an env's `changers`. Unlike the wrappers, they can be sent from a worker process."""
    return [type(layer).__name__ for layer in changers(env)]
