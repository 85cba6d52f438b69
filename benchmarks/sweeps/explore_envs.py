"""Wrappers, ids and a callback for the sweeps of the explore preset."""

import io
import json
from pathlib import Path

import gymnasium as gym
import minigrid.minigrid_env
import shimmy  # noqa: F401  It registers its ids.
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnvWrapper

import sb3_lmc.envs.minatar  # noqa: F401
from sb3_lmc.exploration import ExactCounts

DEPLOYED = Path("runs/explore_deployed.jsonl")


class OtherRewards(gym.Wrapper):
    """MiniGrid's reward times `scale`, plus `each_step`. An episode is a success if it reaches the goal."""

    def __init__(self, env, scale=1.0, each_step=0.0):
        super().__init__(env)
        self.scale, self.each_step = scale, each_step

    def __str__(self):
        return f"{self.env} times {self.scale}, plus {self.each_step}"

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = info | {"is_success": reward > 0}
        return observation, self.scale * reward + self.each_step, terminated, truncated, info


class CountBonus(VecEnvWrapper):
    """Adds 0.005 / sqrt(N(s')) to each reward. The monitors are inside it, so reported returns leave it out."""

    def __init__(self, venv):
        super().__init__(venv)
        self.counts = ExactCounts()

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        self.counts.observe(observations)
        return observations, rewards + 0.005 * self.counts.bonus(observations) ** 0.5 * ~dones, dones, infos


class Deployed(BaseCallback):
    """Saves and loads the final model, and scores it on fresh layouts: as it is deployed, and with `memory=True`."""

    def __init__(self, agent="Explore"):
        super().__init__()
        self.agent = agent

    def _on_step(self):
        return True

    def _on_training_end(self):
        file, env = io.BytesIO(), self.training_env
        self.model.save(file)
        model, remembering = (type(self.model).load(file, memory=memory) for memory in (False, True))
        is_grid = isinstance(env.envs[0].unwrapped, minigrid.minigrid_env.MiniGridEnv)
        row = {"env": str(env.envs[0].env), "n_envs": env.num_envs, "seed": model.seed, "agent": self.agent}
        for name, player in {"score": model, "with_memory": remembering}.items():
            env.seed(10**6)
            row[name] = float(evaluate_policy(player, env, 128 if is_grid else 32)[0])
        DEPLOYED.parent.mkdir(exist_ok=True)
        with DEPLOYED.open("a", encoding="utf-8") as lines:
            print(json.dumps(row), file=lines)
