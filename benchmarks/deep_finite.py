"""The deep preset on problems with cycles, and its draws beside an exact posterior's.

python benchmarks/deep_finite.py [scores] [spread] [time PATH]

`time` compares a DeepSea 50 run with that of another checkout, such as `git worktree add PATH 017f50d` makes.
"""

import math
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_lmc import ULMCDQN
from sb3_lmc.mdp import FiniteMDP

sys.path.append(str(Path(__file__).parent / "sweeps"))
# The steps of training, and of an episode where the policy's value is computed exactly.
TASKS = {
    "MiniGrid-Empty-8x8-v0": (20_000, None),
    "Taxi-v4": (50_000, 200),
    "CliffWalking-v1": (10_000, 100),
    "Shop-v0": (30_000, 30),
    "FrozenLake8x8-v1": (50_000, 200),
}


def score(task, seed, **settings):
    import ordinary_envs

    (steps, horizon), env = TASKS[task], gym.make(task)
    env = env if horizon else ordinary_envs.Pose(env)
    model = ULMCDQN("MlpPolicy", env, preset="deep", seed=seed, **settings).learn(steps)
    if not horizon:
        return evaluate_policy(model, env, 1)[0]
    problem = FiniteMDP.from_gymnasium(env.unwrapped, horizon)
    states = np.eye(problem.n_states) if env.observation_space.shape else np.arange(problem.n_states)
    value = problem.evaluate(model.predict(states, deterministic=True)[0])
    return value / problem.optimal_value() if task == "Shop-v0" else value


def scores(seeds=5):
    for task in TASKS:
        control = score(task, 0, n_chains=1, inverse_temperature=math.inf)
        print(task, np.round([score(task, seed) for seed in range(seeds)], 2), f"no noise: {control:.2f}", flush=True)


def spread(states=6, actions=2, draws=2000):
    """Each pair has n transitions. The exact posterior is Dirichlet for their ends, and Student's t for the rewards."""
    rng = np.random.default_rng(0)
    chances, means = rng.dirichlet(np.ones(states), (states, actions)), rng.random((states, actions))
    for gamma, n in ((0.5, 30), (0.5, 300), (0.9, 30), (0.9, 300)):
        env = gym.make("sb3_lmc/FiniteMDP-v0", mdp=FiniteMDP(chances, means, horizon=9), observation="index")
        model, sampled = (
            ULMCDQN("MlpPolicy", env, preset="deep", gamma=gamma, seed=0),
            np.zeros((draws, *chances.shape)),
        )
        rewards = np.zeros((draws, states, actions))
        for s, a in np.ndindex(states, actions):
            ends, paid = rng.choice(states, n, p=chances[s, a]), rng.normal(means[s, a], 0.5, n)
            for end, reward in zip(ends, paid, strict=True):
                model.replay_buffer.add(s, end, a, reward, False, [{}])
            sampled[:, s, a] = rng.dirichlet(np.bincount(ends, minlength=states) + 1 / states, draws)
            rewards[:, s, a] = paid.mean() + paid.std(ddof=1) / n**0.5 * rng.standard_t(n - 1, draws)
        exact = rewards
        for _ in range(200):
            exact = rewards + gamma * np.einsum("dsat,dt->dsa", sampled, exact.max(2))
        for _ in range(8):
            model.train(128)
        both = (model.q_draws(np.arange(states), draws), exact)
        of_values, of_gaps = ([round(float(f(q).std(0).mean()), 3) for q in both] for f in (np.asarray, np.diff))
        print(f"gamma {gamma}, n {n}: deviations, ours and exact, of Q {of_values}, and of the actions' gap {of_gaps}")


def solve_deep_sea(seed, size=50):
    """The CPU seconds until half of the last 100 episodes were optimal. A first short run compiles."""
    ULMCDQN("MlpPolicy", gym.make("sb3_lmc/DeepSea-v0", size=size), preset="deep").learn(2000)
    env, began = Monitor(gym.make("sb3_lmc/DeepSea-v0", size=size, mapping_seed=seed)), time.process_time()
    model = ULMCDQN("MlpPolicy", env, preset="deep", seed=seed)
    while np.sum(np.greater(env.get_episode_rewards()[-100:], 0.5)) < 50:
        model.learn(20 * size, reset_num_timesteps=False)
    print(time.process_time() - began)


def compare_time(other):
    def seconds(root, seed):
        command, variables = [sys.executable, __file__, "solve", str(seed)], os.environ | {"PYTHONPATH": str(root)}
        return round(float(subprocess.run(command, env=variables, check=True, capture_output=True).stdout), 1)

    ours, theirs = np.array(
        [[seconds(root, seed) for root in (Path(__file__).parent.parent, other)] for seed in (0, 1)]
    ).T
    print(f"DeepSea 50: {ours} s against {theirs}, a ratio of {ours.sum() / theirs.sum():.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    words = iter(sys.argv[1:] or ["scores", "spread"])
    for word in words:
        if word in ("time", "solve"):
            compare_time(next(words)) if word == "time" else solve_deep_sea(int(next(words)))
        else:
            {"scores": scores, "spread": spread}[word]()
