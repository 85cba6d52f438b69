"""Continuous actions, beside SB3's SAC and PPO: `python benchmarks/control.py --help`.

Each run adds a line to a JSONL file, and one that is there already is skipped. The envs come from envpool
(`pip install envpool`). DeepMind Control's tasks repeat each action twice, and steps count the env's own. A score is
the mean return of 16 fresh deterministic episodes. `curve` has the steps, CPU seconds and a score of 8 episodes at each
tenth of the run; the seconds leave evaluations out.
"""

import argparse
import functools
import itertools
import time
import warnings
from pathlib import Path

import envpool
import numpy as np
import torch
import yaml
from gymnasium import spaces
from run_log import run_once
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor, VecNormalize

from sb3_lmc import ULMCDQN
from sb3_lmc.envs.vector import as_vec_env

GYMNASIUM = ("Pendulum-v1", "MountainCarContinuous-v0", "HalfCheetah-v5", "Hopper-v5", "Reacher-v5")


class Control(VecEnvWrapper):
    """One float32 vector for each observation, each action repeated, and `cost` times its norm taken from each step."""

    def __init__(self, envs, repeat, cost):
        space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(envs.observation_space),))
        super().__init__(envs, space)
        self.repeat, self.cost = repeat, cost

    @staticmethod
    def flat(observations, *shape):
        parts = observations.values() if isinstance(observations, dict) else [observations]
        return np.concatenate([np.reshape(part, (*shape, -1)) for part in parts], -1, dtype=np.float32)

    def reset(self):
        return self.flat(self.venv.reset(), self.num_envs)

    def step_async(self, actions):
        self.actions = actions.astype(self.action_space.dtype)

    def step_wait(self):
        total = -self.repeat * self.cost * np.linalg.norm(self.actions, axis=1) if self.cost else 0
        for _ in range(self.repeat):  # Where actions repeat, every episode has 1,000 steps.
            observations, rewards, dones, infos = self.venv.step(self.actions)
            total = total + rewards
        for info in itertools.compress(infos, dones):
            info["terminal_observation"] = self.flat(info["terminal_observation"])
            del info["episode"]
        return self.flat(observations, self.num_envs), total, dones, infos


def make_envs(task, n_envs, seed):
    env_id, _, cost = task.partition("+")
    pool = envpool.make_gymnasium(env_id, num_envs=n_envs, num_threads=1, seed=seed)
    return VecMonitor(Control(as_vec_env(pool), 1 if env_id in GYMNASIUM else 2, float(cost or 0)))


def make_agent(agent, task, seed, settings):
    """SAC and PPO have rl-zoo's settings for MuJoCo's tasks, which are SB3's defaults but for these."""
    if agent == "sac":
        return SAC("MlpPolicy", make_envs(task, 1, seed), learning_starts=10_000, seed=seed, **settings)
    if agent == "ppo":
        return PPO("MlpPolicy", VecNormalize(make_envs(task, 1, seed)), seed=seed, **settings)
    settings = dict(settings)
    return ULMCDQN("MlpPolicy", make_envs(task, settings.pop("n_envs", 8), seed), preset=agent, seed=seed, **settings)


def score(model, task, episodes, seed):
    envs = make_envs(task, episodes, 10**6 + seed)
    if (trained := model.get_vec_normalize_env()) is not None:
        envs = VecNormalize(envs, training=False, norm_reward=False)
        envs.obs_rms = trained.obs_rms
    return round(float(evaluate_policy(model, envs, episodes)[0]), 1)


class Curve(BaseCallback):
    """Scores the model at each tenth of the run. It stops the run at a score of `goal`, if one is given."""

    def __init__(self, task, steps, repeat, goal):
        super().__init__()
        self.task, self.steps, self.repeat, self.goal = task, steps, repeat, goal
        self.points, self.began = [], time.process_time()

    def _on_step(self):
        if (steps := self.num_timesteps * self.repeat) < self.steps * (len(self.points) + 1) / 10:
            return True
        paused = time.process_time()
        self.points.append([steps, round(paused - self.began, 1), score(self.model, self.task, 8, steps)])
        self.began += time.process_time() - paused
        return self.goal is None or self.points[-1][2] < self.goal


def run(task, agent, steps, seed, settings, goal):
    repeat = 1 if task.partition("+")[0] in GYMNASIUM else 2
    curve = Curve(task, steps, repeat, goal)
    model = make_agent(agent, task, seed, settings).learn(steps // repeat, curve)
    seconds = round(time.process_time() - curve.began)
    return {"score": score(model, task, 16, seed), "seconds": seconds, "curve": curve.points}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "runs", nargs="+", help="TASK:AGENT:STEPS, as in WalkerWalk-v1:default:2.5e5. TASK+0.1 has a cost of acting."
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--settings", nargs="+", default=["{}"], help="the agent's, each set as a YAML mapping")
    parser.add_argument("--goal", type=float, help="stop a run once it scores this")
    parser.add_argument("--out", type=Path, default=Path("runs/control.jsonl"))
    options = parser.parse_args()
    for seed, settings, spec in itertools.product(options.seeds, options.settings, options.runs):
        task, agent, steps = spec.split(":")
        key = {"task": task, "agent": agent, "steps": int(float(steps)), "seed": seed}
        key["settings"] = yaml.safe_load(settings)
        run_once(options.out, key, functools.partial(run, goal=options.goal))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main()
