"""The explore preset on a task, written in one of several ways: `python benchmarks/explore_tasks.py --help`.

Each run adds a line to a JSONL file, and one that is there already is skipped. MiniGrid's tasks come from envpool
(`pip install envpool`), whose steps take a seventh of the time. A score is the saved and reloaded model's mean return
on fresh episodes: `score` in SB3's usual loop, and `with_memory` once it is loaded with `memory=True`.
"""

import argparse
import io
import itertools
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import yaml
from gymnasium import spaces
from run_log import run_once
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from sb3_lmc import ULMCDQN

WAYS = ("plain", "flat", "tenth", "clock", "dice", "noise", "all")


class Pool(VecEnv):
    """envpool's MiniGrid, with the view written in one of the `WAYS`."""

    def __init__(self, env_id, n_envs, seed, way="plain"):
        import envpool

        self.pool = envpool.make_gymnasium(env_id, num_envs=n_envs, num_threads=1, seed=seed)
        self.ways = {"tenth", "clock", "dice", "noise"} if way == "all" else {way}
        self.rng, self.limit = np.random.default_rng(seed), self.pool.config["max_episode_steps"]
        example = self.write(np.zeros((1, 7, 7, 3), np.uint8), np.zeros(1))

        def space_of(part):
            bounds = (0, 255) if part.dtype == np.uint8 else (-1, 11)
            return (
                spaces.MultiDiscrete([4] * 6)
                if part.dtype == np.int64
                else spaces.Box(*bounds, part.shape[1:], part.dtype)
            )

        is_dict = isinstance(example, dict)
        space = spaces.Dict({key: space_of(part) for key, part in example.items()}) if is_dict else space_of(example)
        super().__init__(n_envs, space, spaces.Discrete(7))

    def write(self, view, steps):
        if self.ways & {"flat", "tenth", "noise"}:
            view = view.reshape(len(view), -1).astype(np.float32)
        if "noise" in self.ways:
            view += 0.01 * self.rng.standard_normal(view.shape, np.float32)
        if "tenth" in self.ways:
            view /= 10
        others = {"left": np.float32(1 - steps[:, None] / self.limit)} if "clock" in self.ways else {}
        others |= {"dice": self.rng.integers(4, size=(len(view), 6))} if "dice" in self.ways else {}
        return {"view": view} | others if others else view

    def reset(self):
        observations, info = self.pool.reset()
        self.earned = np.zeros(self.num_envs)
        return self.write(observations["image"], info["elapsed_step"])

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, info = self.pool.step(self.actions)
        views, steps, dones = observations["image"], info["elapsed_step"], terminated | truncated
        infos, self.earned = [{} for _ in dones], self.earned + rewards
        if len(ended := np.flatnonzero(dones)):
            final = self.write(views, steps)
            for env in ended:
                last = {key: part[env] for key, part in final.items()} if isinstance(final, dict) else final[env].copy()
                infos[env] = {"terminal_observation": last, "episode": {"r": self.earned[env], "l": steps[env]}}
                infos[env]["TimeLimit.truncated"] = bool(truncated[env] and not rewards[env])
            fresh, info = self.pool.reset(ended.astype(np.int32))
            views[info["env_id"]], steps[ended], self.earned[ended] = fresh["image"], 0, 0
        return self.write(views, steps), rewards, dones, infos

    def get_attr(self, attr_name, indices=None):
        if attr_name != "render_mode":
            raise AttributeError(attr_name)
        return [None] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def close(self):
        self.pool.close()

    def set_attr(self, *_):
        raise NotImplementedError

    env_method = set_attr


class Warehouse(gym.Env):
    """Fetch a parcel from a shelf of a 7 x 7 floor, and bring it to the dock. Only the delivery pays.

    Moving drains the battery, and more so with the parcel. Walking into a shelf is masked, and so is lifting away from
    the parcel. With `floats`, the observation also has the battery's charge and the share of time left.
    """

    action_space, LIMIT = spaces.Discrete(5), 80
    MOVES, SHELVES = ((0, 1), (1, 0), (0, -1), (-1, 0)), ((1, slice(0, 5)), (3, slice(2, 7)), (5, slice(0, 5)))

    def __init__(self, floats=True):
        gauges = {"battery": spaces.Box(0, 100, (1,)), "time_left": spaces.Box(0, 1, (1,))} if floats else {}
        self.observation_space = spaces.Dict(floor=spaces.Box(0, 4, (7, 7), np.uint8), **gauges)
        self.floor = np.zeros((7, 7), np.uint8)
        for shelf in self.SHELVES:
            self.floor[shelf] = 1

    def observe(self):
        floor = self.floor.copy()
        floor[self.parcel], floor[self.place] = 2 * (not self.carries), 3 + self.carries
        found = {
            "floor": floor,
            "battery": np.float32([self.battery]),
            "time_left": np.float32([1 - self.steps / self.LIMIT]),
        }
        return {key: found[key] for key in self.observation_space}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.parcel = (0, int(self.np_random.integers(7))), (6, int(self.np_random.integers(7)))
        self.carries, self.steps, self.battery = False, 0, self.np_random.uniform(90, 100)
        return self.observe(), {}

    def action_masks(self):
        cells = [(self.place[0] + down, self.place[1] + right) for down, right in self.MOVES]
        free = [0 <= min(cell) <= max(cell) < 7 and not self.floor[cell] for cell in cells]
        return np.array([*free, self.place == self.parcel and not self.carries])

    def step(self, action):
        self.steps += 1
        if action == 4:
            self.carries = True
        else:
            self.place = (self.place[0] + self.MOVES[action][0], self.place[1] + self.MOVES[action][1])
            self.battery -= (0.9 if self.carries else 0.5) + 0.2 * (action == 3)
        delivered = bool(self.carries and self.place == (0, 0))
        return self.observe(), float(delivered), delivered, self.steps == self.LIMIT, {}


def make_envs(task, way, n_envs, seed):
    if task == "Warehouse":
        return make_vec_env(lambda: Warehouse(floats=way != "plain"), n_envs, seed)
    if way == "full":
        from minigrid.wrappers import FullyObsWrapper, ImgObsWrapper

        return make_vec_env(lambda: ImgObsWrapper(FullyObsWrapper(gym.make(f"MiniGrid-{task}"))), n_envs, seed)
    if task.startswith("MinAtar"):
        import sb3_lmc.envs.minatar  # noqa: F401
    elif task.startswith("bsuite"):
        import shimmy  # noqa: F401

        return make_vec_env(task, n_envs, seed, env_kwargs={"height_threshold": 0, "x_reward_threshold": 1})
    elif task not in gym.registry:
        return Pool(f"MiniGrid-{task}", n_envs, seed, way)
    return make_vec_env(task, n_envs, seed)


def mean_return(model, envs):
    """Of the first episode in each env."""
    observations, state = envs.reset(), None
    earned, goes_on = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while goes_on.any():
        masks = {"action_masks": np.array(envs.env_method("action_masks"))} if model.use_action_masks else {}
        memory = {"state": state, "episode_start": np.full(envs.num_envs, state is None)} if model.memory else {}
        actions, state = model.predict(observations, deterministic=True, **memory, **masks)
        observations, rewards, dones, _ = envs.step(actions)
        earned, goes_on = earned + rewards * goes_on, goes_on & ~dones
    return round(float(earned.mean()), 3)


def run(task, way, steps, seed, settings):
    settings, started = dict(settings), time.process_time()
    envs = make_envs(task, way, settings.pop("n_envs", 8), seed)
    model = ULMCDQN("MlpPolicy", envs, preset="explore", seed=seed, **settings).learn(steps)
    seconds, paid = time.process_time() - started, np.flatnonzero(model.replay_buffer.rewards > 0)
    model.save(file := io.BytesIO())
    scores = {}
    for name, options in {"score": {}, "with_memory": {"memory": True}}.items():
        loaded = ULMCDQN.load(file, **options)
        scores[name] = mean_return(loaded, make_envs(task, way, 128 if isinstance(envs, Pool) else 16, 10**6 + seed))
    return scores | {"paid_steps": len(paid), "seconds": round(seconds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="TASK:STEPS, or TASK:STEPS:WAY, as in DoorKey-8x8-v0:1e5:noise")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument(
        "--settings", nargs="+", default=["{}"], help="the agent's arguments, each set as a YAML mapping"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/explore_tasks.jsonl"))
    options = parser.parse_args()
    for seed, settings, spec in itertools.product(options.seeds, options.settings, options.runs):
        task, steps, way = [*spec.split(":"), "plain"][:3]
        key = {"task": task, "way": way, "steps": int(float(steps)), "seed": seed, "settings": yaml.safe_load(settings)}
        run_once(options.out, key, run)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main()
