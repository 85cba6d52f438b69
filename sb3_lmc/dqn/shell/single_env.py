"""Steps the envs of a `DummyVecEnv` without SB3's deep copies, which cost more than a compiled action does."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_lmc.networks.edits import overridden

_OF_STEPPING = ("step", "step_async", "step_wait", "_save_obs", "_obs_from_buf")
_OF_AN_ENDING = ("episode", "terminal_observation")
_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


def _copied(value: Any) -> Any:
    """`copy.deepcopy`, with shortcuts for the usual contents of an info. A full one is slower than a simple env."""
    if type(value) is dict:
        if _IMMUTABLE.issuperset(map(type, value.values())):
            return value.copy()
        if _IMMUTABLE.issuperset(type(part) for key, part in value.items() if key not in _OF_AN_ENDING):
            return {key: _copied(part) if key in _OF_AN_ENDING else part for key, part in value.items()}
    return value.copy("K") if type(value) is np.ndarray and not value.dtype.hasobject else copy.deepcopy(value)


def copied(observations: Any) -> Any:
    """A batch that an env can't change. Some vector envs write each step's into the same arrays."""
    if isinstance(observations, dict):
        return {key: part.copy() for key, part in observations.items()}
    return observations.copy("K")


def step_all(envs: Any, actions: np.ndarray) -> VecEnvStepReturn:
    """What `envs.step(actions)` returns, for a `DummyVecEnv` whose observations are arrays."""
    observations, rewards, dones, infos = envs.buf_obs[None], envs.buf_rews, envs.buf_dones, envs.buf_infos
    envs.actions, dones[:] = actions, False
    for index, env in enumerate(envs.envs):
        observation, rewards[index], terminated, truncated, info = env.step(actions[index])
        info["TimeLimit.truncated"], infos[index] = truncated and not terminated, info
        if terminated or truncated:
            dones[index], info["terminal_observation"] = True, observation
            observation, envs.reset_infos[index] = env.reset()
        observations[index] = observation
    copies = [info.copy() if len(info) == 1 else _copied(info) for info in infos]
    return observations.copy(), rewards.copy(), dones.copy(), copies


class SingleEnv(DummyVecEnv):
    """The VecEnv that we put around one env. It takes any number, and is a faster form of `DummyVecEnv`."""

    def step_wait(self) -> VecEnvStepReturn:
        if None not in self.buf_obs:
            return super().step_wait()
        if self.num_envs > 1:
            return step_all(self, self.actions)
        env, observations = self.envs[0], self.buf_obs[None]  # type: ignore[index]
        observation, reward, terminated, truncated, info = env.step(self.actions[0])
        info = _copied(info) if info else {}
        info["TimeLimit.truncated"] = truncated and not terminated
        if done := bool(terminated or truncated):
            info["terminal_observation"] = copy.copy(observation)
            observation, self.reset_infos[0] = env.reset()
        observations[0], self.buf_rews[0], self.buf_dones[0] = observation, reward, done
        return observations.copy(), self.buf_rews.copy(), self.buf_dones.copy(), [info]


def _is_plain(env: Any) -> bool:
    return type(env) is DummyVecEnv and None in env.buf_obs and not overridden(env, *_OF_STEPPING)


def _step_transposed(env: Any, actions: np.ndarray) -> VecEnvStepReturn:
    """The step of the wrapper that SB3 puts around a `DummyVecEnv` of images."""
    observations, rewards, dones, infos = step_all(env.venv, actions)
    for info in itertools.compress(infos, dones.tolist()):
        info["terminal_observation"] = env.transpose_observations(info["terminal_observation"])
    return env.transpose_observations(observations), rewards, dones, infos


def quickest_step(env: VecEnv) -> Callable[[np.ndarray], VecEnvStepReturn]:
    """A function that does what `env.step` does."""
    if _is_plain(env):
        return functools.partial(step_all, env)
    if type(env) is VecTransposeImage and not overridden(env, *_OF_STEPPING) and _is_plain(env.venv):
        return functools.partial(_step_transposed, env)
    return env.step
