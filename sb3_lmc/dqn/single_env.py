"""The VecEnv that we put around one env. SB3's deep copies cost more than a compiled action does."""

import copy

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn


class SingleEnv(DummyVecEnv):
    """A `DummyVecEnv` of one env whose observations are arrays. It returns the same values."""

    def step_wait(self) -> VecEnvStepReturn:
        env, observations = self.envs[0], self.buf_obs[None]  # type: ignore[index]
        observation, reward, terminated, truncated, info = env.step(self.actions[0])
        info = copy.deepcopy(info) if info else {}
        info["TimeLimit.truncated"] = truncated and not terminated
        if done := bool(terminated or truncated):
            info["terminal_observation"] = copy.copy(observation)
            observation, self.reset_infos[0] = env.reset()
        observations[0], self.buf_rews[0] = observation, reward
        return observations.copy(), self.buf_rews.copy(), np.array([done]), [info]


def skip_copies(env: VecEnv) -> None:
    """Turn the `DummyVecEnv` inside `env` into a `SingleEnv`, if it can be one. Never call it on a user's VecEnv."""
    core = env.unwrapped
    if core.num_envs == 1 and not isinstance(core.observation_space, spaces.Dict | spaces.Tuple):
        core.__class__ = SingleEnv
