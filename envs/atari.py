"""One Atari preprocessing for both families of ids."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_lmc.common.checks import InputError, require_extra


class AtariWrapper(atari_wrappers.AtariWrapper):
    """SB3's wrapper of this name, with its arguments, that takes over any frame skipping from the emulator.

    `ALE/*-v5` skips 4 frames by itself, so under SB3's wrapper a step would last 16. Passing `frameskip=1` to the env
    cures that too, but rl-zoo gives an entry's `env_kwargs` only to some of the envs that it makes.

    :param env: An Atari env, such as `ALE/Freeway-v5` or `FreewayNoFrameskip-v4`.
    :param args: SB3's further arguments, by position.
    :param kwargs: The same by name, such as `noop_max` or `terminal_on_life_loss`.
    """

    def __init__(self, env: gym.Env, *args: Any, **kwargs: Any) -> None:
        require_extra("atari", "ale_py", "cv2")
        game: Any = env.unwrapped
        if not hasattr(game, "_frameskip"):
            raise InputError(f"AtariWrapper needs an Atari env such as ALE/Freeway-v5, not {game}.")
        game._frameskip = 1
        super().__init__(env, *args, **kwargs)


class RepeatingFrameStack(VecFrameStack):
    """SB3's `VecFrameStack`, except that an episode's first stack repeats its frame, where SB3's has blanks.

    The Feel-Good term raises the value of that stack. Padded with blanks, it looks like no other observation.

    :param venv: Envs whose observations are arrays.
    :param n_stack: The frames in a stack.
    :param channels_order: "first" or "last": the axis to stack along. By default an image's channels.
    """

    def __init__(self, venv: VecEnv, n_stack: int = 4, channels_order: str | None = None) -> None:
        if not isinstance(venv.observation_space, gym.spaces.Box):
            raise InputError(f"RepeatingFrameStack needs a Box, not {venv.observation_space}. Use `VecFrameStack`.")
        super().__init__(venv, n_stack, channels_order)

    def _filled(self, starts: np.ndarray) -> np.ndarray:
        stacker = self.stacked_obs
        for env in np.flatnonzero(starts):
            *earlier, newest = np.split(stacker.stacked_obs[env], stacker.n_stack, stacker.repeat_axis)
            for frame in earlier:
                frame[...] = newest
        return stacker.stacked_obs

    def reset(self) -> np.ndarray:
        """Reset all the envs."""
        super().reset()
        return self._filled(np.ones(self.num_envs, bool))

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Finish a step. An env whose episode has ended gives the first stack of its next."""
        _, rewards, dones, infos = super().step_wait()
        return self._filled(dones), rewards, dones, infos
