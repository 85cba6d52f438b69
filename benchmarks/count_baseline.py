"""A plain count-based tabular agent on the deep preset's finite tasks: `python benchmarks/count_baseline.py`.

It is MBIE-EB (Strehl and Littman 2008): value iteration on the counted transitions, with a bonus of BONUS / sqrt(n)
times the largest reward. It plans at each episode's start and every 20 steps. It was not tuned.
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit
from minigrid.wrappers import ImgObsWrapper

from sb3_lmc.dqn.deep.value_iteration import iterate

sys.path.append(str(Path(__file__).parent / "sweeps"))
from ordinary_envs import Pose, shop

GAMMA, BONUS, SEEDS = 0.99, 0.01, range(3)


class Agent:
    def __init__(self, n_actions, most_states=3000):
        self.numbers, self.successors, self.largest = {}, defaultdict(Counter), 1.0
        self.counts, self.totals = np.zeros((most_states, n_actions), int), np.zeros((most_states, n_actions))
        self.values = np.full(self.totals.shape, 1 / (1 - GAMMA))

    def state(self, observation):
        return self.numbers.setdefault(np.asarray(observation).tobytes(), len(self.numbers))

    def act(self, observation):
        return int(self.values[self.state(observation)].argmax())

    def observe(self, observation, action, reward, following, terminated):
        pair = (self.state(observation), action)
        self.counts[pair] += 1
        self.totals[pair] += reward
        self.largest = max(self.largest, reward)
        if not terminated:
            self.successors[pair][self.state(following)] += 1
        future = 0 if terminated else self.values[self.state(following)].max()
        if self.counts[pair] == 1:
            self.values[pair] = reward + GAMMA * future

    def plan(self):
        self.values[self.counts == 0] = self.largest / (1 - GAMMA)
        counts, values = self.counts[: len(self.numbers)], self.values[: len(self.numbers)]
        tries = np.maximum(counts, 1)
        rewards = self.totals[: len(counts)] / tries + BONUS * self.largest / np.sqrt(tries)
        rows = [self.successors.get(pair, {}) for pair in np.ndindex(counts.shape)]
        successors, times = [s for row in rows for s in row], [n for row in rows for n in row.values()]
        links = (np.cumsum([0, *map(len, rows)]), np.array(successors, int), np.array(times, float))
        iterate(values, rewards, counts, np.ones(counts.shape, bool), links, GAMMA)


def episodes(agent, env, seed, learns=True):
    """Each episode's return, length and success."""
    observation, _ = env.reset(seed=seed)
    while True:
        earned, steps, ended = 0.0, 0, False
        while not ended:
            action = agent.act(observation)
            following, reward, terminated, truncated, info = env.step(action)
            earned, steps, ended = earned + reward, steps + 1, terminated or truncated
            if learns:
                agent.observe(observation, action, reward, following, terminated)
                if ended or steps % 20 == 0:
                    agent.plan()
            observation = following
        yield earned, steps, info.get("is_success")
        observation, _ = env.reset()


def episodes_to_solve(env, seed):
    successes = []
    for *_, success in episodes(Agent(env.action_space.n), env, seed):
        successes.append(success)
        if sum(successes[-100:]) >= 50 or len(successes) > 3000:
            return len(successes)


def score(env, seed, budget):
    agent = Agent(env.action_space.n)
    played = episodes(agent, env, seed)
    while budget > 0:
        budget -= next(played)[1]
    if env.spec.id == "Shop-v0":
        return shop().evaluate(np.array([agent.act(np.int64(stock)) for stock in range(20)])) / shop().optimal_value()
    played = episodes(agent, env, 10**6, learns=False)
    return np.mean([next(played)[0] for _ in range(1 if "Grid" in env.spec.id else 200)])


if __name__ == "__main__":
    for name, key, sizes in (("DeepSea", "size", (20, 30)), ("ShuffledChain", "n", (25, 50, 100))):
        for size in sizes:
            made = [gym.make(f"sb3_lmc/{name}-v0", observation="index", mapping_seed=s, **{key: size}) for s in SEEDS]
            print(name, size, [episodes_to_solve(env, 0) for env in made], flush=True)
    tasks = [(wrap(gym.make(f"MiniGrid-Empty-{n}x{n}-v0")), 20_000) for wrap in (Pose, ImgObsWrapper) for n in (5, 8)]
    tasks += [(gym.make("Taxi-v4"), 50_000), (gym.make("Shop-v0"), 30_000), (gym.make("FrozenLake8x8-v1"), 50_000)]
    for env, budget in [*tasks, (TimeLimit(gym.make("CliffWalking-v1"), 100), 10_000)]:
        print(type(env).__name__, env.spec.id, np.round([score(env, seed, budget) for seed in SEEDS], 3), flush=True)
