"""The tasks of ordinary.yml and ../deep_finite.py that Gymnasium doesn't register, and two controls."""

import gymnasium as gym
import minigrid  # noqa: F401  It registers its ids.
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv, IdentityEnv

import sb3_lmc.envs.minatar  # noqa: F401
from sb3_lmc import EpsilonDQN
from sb3_lmc.mdp import FiniteMDP


class Room(gym.Env):
    """A square room. Reaching the far corner pays 1."""

    def __init__(self, size=4):
        self.size, self.observation_space, self.action_space = size, spaces.Discrete(size**2), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = [0, 0]
        return 0, {}

    def step(self, action):
        axis, forward = divmod(int(action), 2)
        self.cell[axis] = min(max(self.cell[axis] + (1 if forward else -1), 0), self.size - 1)
        arrived = min(self.cell) == self.size - 1
        return self.cell[0] * self.size + self.cell[1], float(arrived), arrived, False, {}


class Times(gym.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


class Pose(gym.ObservationWrapper):
    """A MiniGrid agent's cell and direction, as one number."""

    def __init__(self, env):
        super().__init__(env)
        self.shape = (env.unwrapped.width, env.unwrapped.height, 4)
        self.observation_space = spaces.Discrete(int(np.prod(self.shape)))

    def observation(self, observation):
        return int(np.ravel_multi_index((*self.unwrapped.agent_pos, self.unwrapped.agent_dir), self.shape))


class RandomPlay(EpsilonDQN):
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        self.exploration_rate = 1.0
        return super().predict(observation, state, episode_start, False)


def shop():
    """It holds up to 19 items and orders up to 9 a day, for 30 days. Demand is uniform from 0 to 9."""
    stock, order, demand = np.indices((20, 10, 10))
    shelf = np.minimum(stock + order, 19)
    left = np.maximum(shelf - demand, 0)
    chances, profits = np.zeros((2, 20, 10, 20))
    np.add.at(chances, (stock, order, left), 0.1)
    profits[stock, order, left] = 1.5 * (25 * (shelf - left) - 8 * order - left)
    return FiniteMDP(chances, profits, horizon=30)


gym.register("Room-v0", Room, max_episode_steps=50)
gym.register("Identity-v0", IdentityEnv, kwargs={"dim": 10})
gym.register("BitFlipping-v0", BitFlippingEnv, kwargs={"n_bits": 8})
gym.register("Shop-v0", lambda: gym.make("sb3_lmc/FiniteMDP-v0", mdp=shop()).unwrapped)
