"""Noise that is scaled to the data, in the default and explore presets: `python benchmarks/calibrated_noise.py`.

Q's optimizer is `AdamLMC` with preconditioned noise, and its `data_size` follows the run. The control is the same
optimizer with no noise. A score is the mean return of 50 greedy episodes.
"""

import math
import warnings

import gymnasium as gym
import minigrid.wrappers
import torch
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_lmc import ULMCDQN
from sb3_lmc.optim import AdamLMC

TASKS = (("CartPole-v1", "default", 20_000), ("MiniGrid-DoorKey-5x5-v0", "explore", 10_000))


def make_env(env_id):
    return minigrid.wrappers.ImgObsWrapper(gym.make(env_id)) if env_id.startswith("MiniGrid") else gym.make(env_id)


def score(env_id, preset, steps, seed, inverse_temperature):
    """Of the preset as it is, if `inverse_temperature` is None."""
    options = {"inverse_temperature": inverse_temperature, "precondition_noise": True, "eps": 1e-3}
    sampler = {"optimizer_class": AdamLMC, "optimizer_kwargs": options} if inverse_temperature else {}
    newest = {"average_over": 0} if preset == "default" else {}  # A mean of the weights would hide the noise.
    model = ULMCDQN("MlpPolicy", make_env(env_id), preset=preset, seed=seed, policy_kwargs=sampler, **newest)

    def follow_the_data(*_):
        model.policy.optimizer.param_groups[0]["data_size"] = max(model.num_timesteps, 1)
        return True

    model.learn(steps, follow_the_data if sampler else None)
    return round(float(evaluate_policy(model, make_env(env_id), 50)[0]), 2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for task in TASKS:
        for beta in (None, math.inf, 1e4, 1e2, 1):
            print(*task, beta, [score(*task, seed, beta) for seed in (0, 1)], flush=True)
