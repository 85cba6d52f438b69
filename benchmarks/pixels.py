"""Learning from pixels: `python benchmarks/pixels.py --help`.

Each run adds a line to a JSONL file, and one that is there already is skipped. An Atari score is the mean of unclipped
games of up to 3,000 steps, played greedily with no ending at a lost life. `as_trained` is that score under the wrappers
of training, as SB3 and rl-zoo evaluate: they press FIRE after each lost life, so no agent has had to learn that.
`cut_off` counts the games of the score that reached the limit. `training` has the mean return of the training games in
each tenth of them.
"""

import argparse
import functools
import itertools
import time
import warnings
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import torch
import yaml
from run_log import run_once
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, NoisyDQN
from sb3_lmc.envs.atari import AtariFrameStack, AtariWrapper
from sb3_lmc.zoo.algorithms import algorithm_class
from sb3_lmc.zoo.configs import packaged_config

gym.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
# A greedy policy can stall, as one does that never serves in Breakout, so a game ends after this many steps.
LONGEST_GAME = 3000
OTHER_AGENTS = {"lmc": LMCDQN, "bootstrapped": BootstrappedDQN, "noisy": NoisyDQN}
OF_THE_ZOO = ("policy", "env_wrapper", "vec_env_wrapper", "n_timesteps")


class Catch(gym.Env):
    """Move a paddle under a falling pixel, on a bright screen. A catch pays 1 and a miss -1."""

    observation_space, action_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8), gym.spaces.Discrete(3)

    def screen(self):
        screen = np.full((36, 36, 1), 140, np.uint8)
        screen[33, 5 * self.paddle : 5 * self.paddle + 3], screen[5 * self.row + 1, 5 * self.column + 1] = 170, 230
        return screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, int(self.np_random.integers(7)), 3
        return self.screen(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, int(np.clip(self.paddle + action - 1, 0, 6))
        return self.screen(), (self.row == 6) * (1.0 if self.paddle == self.column else -1.0), self.row == 6, False, {}


class Camera(gym.ObservationWrapper):
    """Adds uniform noise of ±3 grey levels to each pixel. With `counter`, a strip below shows the step in binary."""

    def __init__(self, env, counter):
        super().__init__(env)
        height, width, channels = env.observation_space.shape
        self.counter = counter
        self.observation_space = gym.spaces.Box(0, 255, (height + 4 * counter, width, channels), np.uint8)

    def observation(self, image):
        if self.counter:
            bits = self.unwrapped.step_count >> np.arange(image.shape[1]) // 2 & 1
            image = np.concatenate([image, np.broadcast_to(255 * bits[:, None], (4, *image.shape[1:]))])
        return np.clip(image + self.np_random.integers(-3, 4, image.shape), 0, 255).astype(np.uint8)


def is_atari(task):
    return not task.startswith(("Catch", "DoorKey"))


def make_envs(task, agent, n_envs, seed, training):
    if task == "Catch":
        return make_vec_env(Catch, n_envs, seed)
    if task.startswith("DoorKey"):
        from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

        env_id, _, counter = task.partition("+")

        def film(env):
            return Camera(ImgObsWrapper(RGBImgPartialObsWrapper(env)), bool(counter))

        return make_vec_env(f"MiniGrid-{env_id}", n_envs, seed, wrapper_class=film)
    options = {"wrapper_class": AtariWrapper, "wrapper_kwargs": {"terminal_on_life_loss": training}}
    envs = make_vec_env(f"{task}NoFrameskip-v4", n_envs, seed, **options)
    return AtariFrameStack(envs) if agent.endswith("dqn") else VecFrameStack(envs, 4)


def make_agent(task, agent, steps, seed, settings):
    envs = make_envs(task, agent, 8 if task.startswith("DoorKey") else 1, seed, training=True)
    if agent.endswith("dqn"):
        config = packaged_config(agent)
        entry = config.get(f"{task}NoFrameskip-v4", config["atari"])
        settings = {name: value for name, value in entry.items() if name not in OF_THE_ZOO} | settings
        return algorithm_class(agent)("CnnPolicy", envs, seed=seed, **settings)
    if agent in ("sb3", "random"):  # Replay holds the whole run, as it would at its default size.
        return DQN("CnnPolicy", envs, buffer_size=max(steps, 1), seed=seed, **settings)
    cls, preset = (OTHER_AGENTS[agent], "default") if agent in OTHER_AGENTS else (ULMCDQN, agent)
    return cls("CnnPolicy", envs, preset=preset, seed=seed, **settings)


def play(model, task, agent, seed, as_trained=False):
    """The mean return of the first game in each of 10 envs on Atari, or of 100 elsewhere, and how many were cut off."""
    envs = make_envs(task, agent, 10 if is_atari(task) else 100, 10**6 + 100 * seed, as_trained)
    observations, rng, earned = envs.reset(), np.random.default_rng(seed), {}
    for _ in range(LONGEST_GAME):
        if agent == "random":
            actions = rng.integers(envs.action_space.n, size=envs.num_envs)
        else:
            actions, _ = model.predict(observations, deterministic=True)
        observations, _, _, infos = envs.step(actions)
        earned = {env: info["episode"]["r"] for env, info in enumerate(infos) if "episode" in info} | earned
        if len(earned) == envs.num_envs:
            break
    so_far = dict(enumerate(map(sum, envs.get_attr("rewards"))))
    return round(float(np.mean(list((so_far | earned).values()))), 2), envs.num_envs - len(earned)


def training_returns(model):
    return model.get_env().env_method("get_episode_rewards", indices=0)[0]


def run(task, agent, steps, seed, settings, with_curve):
    model, curve, seconds = make_agent(task, agent, steps, seed, settings), [], 0.0
    if not steps:
        return {"score": play(model, task, agent, seed)[0]}

    def look(*_):
        nonlocal seconds
        if steps * (len(curve) + 1) / 4 <= model.num_timesteps < steps - model.n_envs and len(curve) < 3:
            paused = time.process_time()
            curve.append([model.num_timesteps, play(model, task, agent, seed)[0]])
            seconds -= time.process_time() - paused
            lately = np.mean(training_returns(model)[-30:])
            print(task, agent, seed, curve[-1], f"{lately:.1f} in the last training games", flush=True)
        return True

    began = time.process_time()
    model.learn(steps, look if with_curve else None)
    seconds += time.process_time() - began
    score, cut_off = play(model, task, agent, seed)
    curve.append([steps, score])
    training = [round(float(np.mean(part)), 2) for part in np.array_split(training_returns(model), 10) if len(part)]
    results = {"score": score, "cut_off": cut_off, "seconds": round(seconds), "curve": curve, "training": training}
    return results | ({"as_trained": play(model, task, agent, seed, as_trained=True)[0]} if is_atari(task) else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "runs",
        nargs="+",
        help="TASK:AGENT:STEPS, as in Alien:fg_lmcdqn:2e5. TASK is an Atari game, Catch, DoorKey-6x6-v0 or "
        "DoorKey-6x6-v0+counter. AGENT is a packaged config, a preset of ULMCDQN, lmc, bootstrapped, noisy, sb3 or "
        "random. With 0 steps the untrained network is scored.",
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--settings", nargs="+", default=["{}"], help="the agent's, each set as a YAML mapping")
    parser.add_argument("--curve", action="store_true", help="also score each new run after every quarter of it")
    parser.add_argument("--out", type=Path, default=Path("runs/pixels.jsonl"))
    options = parser.parse_args()
    for seed, settings, spec in itertools.product(options.seeds, options.settings, options.runs):
        task, agent, steps = spec.split(":")
        key = {"task": task, "agent": agent, "steps": int(float(steps)), "seed": seed}
        key["settings"] = yaml.safe_load(settings)
        run_once(options.out, key, functools.partial(run, with_curve=options.curve))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main()
