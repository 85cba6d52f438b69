"""What stands between an agent and its innermost environment."""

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


def remote_layers(env: vec_env.VecEnv) -> list[list[str]]:
    """For each env in another process, the names of its wrappers and then its own.

    An env prints as <Wrapper<Wrapper<Env<id>>>>, which is the one view of its layers that always crosses processes.
    """
    layers = []
    for text in env.env_method("__str__"):
        names = text.rstrip(">").split("<")[1:] or [text]
        layers.append([*names[:-1], names[-1].removesuffix(" instance")] if " " in names[-1] else names[:-1] or names)
    return layers


def hidden_change(env: vec_env.VecEnv) -> str | None:
    """What may change the envs of a SubprocVecEnv, or can't be seen from here."""
    every = remote_layers(env)
    for layers in every:
        if names := [name for name in layers[:-1] if name not in _WATCHERS]:
            return f"the wrapper {names[0]} may change what the env's model says"
        if sum(name.endswith("TimeLimit") for name in layers[:-1]) > 1:
            return "the env has an inner time limit, which can't be read from another process"
    # A name proves little, so the wrappers' modules are looked up too.
    for layers, outermost, spec in zip(every, env.get_attr("__class__"), env.get_attr("spec"), strict=True):
        if spec is None and len(layers) > 2:
            return "the env's inner wrappers can't be identified from another process"
        modules = [one.entry_point for one in spec.additional_wrappers] if spec else []
        if not all(name.startswith(_LIBRARIES) for name in modules + [outermost.__module__] * (len(layers) > 1)):
            return "a wrapper of your own may change what the env's model says"
    return None
