"""One Atari preprocessing for both families of ids."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common import atari_wrappers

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
