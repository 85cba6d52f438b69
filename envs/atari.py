"""Atari preprocessing: one wrapper for both families of ids, and the frame stack of the published protocol."""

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
        # A copy or a pickle of the emulator is built afresh from its first arguments.
        game._frameskip = game._ezpickle_kwargs["frameskip"] = 1
        super().__init__(env, *args, **kwargs)

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        """SB3's reset. `info["new_game"]` is False if the game goes on with the next life."""
        emulator = self.unwrapped.ale  # type: ignore[attr-defined]
        frame = emulator.getEpisodeFrameNumber()
        observation, info = super().reset(**kwargs)
        return observation, info | {"new_game": not frame or emulator.getEpisodeFrameNumber() <= frame}


class AtariFrameStack(VecFrameStack):
    """Stacks frames as envpool does: a game begins with copies of its first frame, and a lost life keeps the stack.

    `VecFrameStack` begins each life with blank frames. The Feel-Good term raises the value of an episode's first
    observation, which would then look like no other.

    :param venv: Envs under `AtariWrapper`.
    :param n_stack: The frames in a stack.
    """

    def __init__(self, venv: VecEnv, n_stack: int = 4) -> None:
        if not all(venv.env_is_wrapped(AtariWrapper)):
            raise InputError("`AtariFrameStack` needs each env to be under `sb3_lmc.envs.atari.AtariWrapper`.")
        super().__init__(venv, n_stack, channels_order="last")

    def reset(self) -> np.ndarray:
        self.stacked_obs.stacked_obs = np.tile(self.venv.reset(), self.stacked_obs.n_stack)  # type: ignore[arg-type]
        return self.stacked_obs.stacked_obs

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        stacks, rewards, dones, infos = super().step_wait()
        assert isinstance(stacks, np.ndarray)
        depth = stacks.shape[-1] // self.stacked_obs.n_stack
        for env in np.flatnonzero(dones):
            if self.unwrapped.reset_infos[env]["new_game"]:
                stacks[env] = np.tile(stacks[env, ..., -depth:], self.stacked_obs.n_stack)
            else:
                stacks[env, ..., :-depth] = infos[env]["terminal_observation"][..., depth:]
        return stacks, rewards, dones, infos
