"""Montezuma's Revenge for a million frames: `python benchmarks/explore_montezuma.py explore`, and then `epsilon`."""

import argparse

import ale_py  # noqa: F401  It registers its ids.
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_lmc import ULMCDQN, EpsilonDQN
from sb3_lmc.envs.atari import AtariWrapper

ROOM = 3  # its address in the console's RAM
# The explore preset's network and updates.
SAME = {"input_code": "centred", "layer_norm": True, "dueling": True, "net_arch": [128, 128], "double_q": True}
SAME |= {"loss": "mse", "n_steps": 5, "batch_size": 32, "train_freq": 2, "learning_rate": 5e-4, "learning_starts": 1000}
SAME |= {"buffer_size": 300_000, "target_update_gradient_steps": 100}


class Rooms(gym.Wrapper):
    def __init__(self, env, entered):
        super().__init__(AtariWrapper(env))
        self.entered = entered

    def step(self, action):
        outcome = self.env.step(action)
        self.entered.add(int(self.unwrapped.ale.getRAM()[ROOM]))
        return outcome


def play(name, frames):
    rooms = set()
    games = make_vec_env("MontezumaRevengeNoFrameskip-v4", 8, seed=0, wrapper_class=lambda env: Rooms(env, rooms))
    agent, settings = (ULMCDQN, {"preset": "explore"}) if name == "explore" else (EpsilonDQN, SAME)
    model = agent("CnnPolicy", VecFrameStack(games, 4), precision="bfloat16", seed=0, **settings).learn(frames // 4)
    scores = np.concatenate([[], *games.get_attr("episode_returns")])
    latest = [episode["r"] for episode in model.ep_info_buffer]
    print(
        f"{name}: rooms {sorted(rooms)}; {np.count_nonzero(scores)} of {len(scores)} training games scored, the best "
        f"{scores.max(initial=0):g}; the last {len(latest)} averaged {np.mean(latest or [0]):.1f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", choices=["explore", "epsilon"])
    parser.add_argument("--frames", type=int, default=10**6)
    options = parser.parse_args()
    torch.set_num_threads(1)
    play(options.agent, options.frames)
