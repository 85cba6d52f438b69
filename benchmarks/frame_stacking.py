"""Two tasks that need memory, with and without frame stacking: `python benchmarks/frame_stacking.py`.

It prints the table of docs/memory.md. A score is the final greedy policy's mean return over 100 new episodes.
"""

import warnings

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import FrameStackObservation, TimeLimit, TransformObservation

from sb3_lmc import ULMCDQN
from sb3_lmc.dqn import StuckWarning

SEEDS, EPISODES, CORRIDOR = range(3), 100, 4


class TMaze(gym.Env):
    """A cue at the start says which way to turn at the end of a corridor. The correct turn earns 1, the other 0."""

    observation_space = gym.spaces.MultiDiscrete([CORRIDOR + 1, 3])  # the position; no cue, left or right
    action_space = gym.spaces.Discrete(3)  # forward, left, right

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.cue = 0, self.np_random.integers(1, 3)
        return np.array([0, self.cue]), {}

    def step(self, action):
        turned = bool(self.position == CORRIDOR and action != 0)
        self.position = min(self.position + (action == 0), CORRIDOR)
        return np.array([self.position, 0]), float(turned and action == self.cue), turned, False, {}


def t_maze():
    return TimeLimit(TMaze(), 20)


def cartpole_without_velocities():
    env = gym.make("CartPole-v1")
    high = env.observation_space.high[::2]
    return TransformObservation(env, lambda observation: observation[::2], gym.spaces.Box(-high, high))


def score(model, env):
    total = 0.0
    for episode in range(EPISODES):
        observation, state, done = env.reset(seed=10**6 + episode)[0], None, False
        while not done:
            action, state = model.predict(observation, state, np.array([state is None]), deterministic=True)
            observation, reward, *endings, _ = env.step(action)
            total, done = total + reward, any(endings)
    return total / EPISODES


def row(make_env, steps, frames, **settings):
    def wrapped():
        return FrameStackObservation(make_env(), frames) if frames > 1 else make_env()

    scores = [score(ULMCDQN("MlpPolicy", wrapped(), seed=seed, **settings).learn(steps), wrapped()) for seed in SEEDS]
    listed = ", ".join(f"{one:.3g}" for one in scores)
    print(f"{make_env.__name__}, {steps:,} steps, {frames} frames, {settings}: {listed}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", StuckWarning)
    for frames in (1, 4, 8):
        row(t_maze, 10_000, frames)
    row(t_maze, 10_000, 1, preset="explore", memory=True)
    row(t_maze, 10_000, 8, preset="explore")
    for frames in (1, 4):
        row(cartpole_without_velocities, 50_000, frames)
