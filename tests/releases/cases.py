"""The runs whose files each release stored. `record.py` wrote them with that release, and the tests open them."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_lmc
from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.dqn import BaseDQN
from sb3_lmc.dqn.policies import Head


class Ensemble(BaseDQN):
    """A user's agent, with each hook that the manual names."""

    presets: ClassVar = {"default": NoisyDQN.presets["default"] | {"jitter": 0.1}}

    def __init__(self, *args, members=3, jitter=None, **kwargs):
        self.members, self.jitter = members, jitter
        super().__init__(*args, **kwargs)

    def _head(self):
        return Head(members=self.members, dueling=self.dueling)

    def _make_optimizer(self, parameters):
        return torch.optim.Adam(parameters, lr=self.lr_schedule(1), betas=(0.8, 0.99))

    def _prepare(self, batches):
        offsets = self.jitter * np.sin(batches.slots[..., None] + np.arange(self.members))
        batches.target_offsets = offsets.astype(np.float32)

    def _draw_member(self, rng):
        return int(rng.integers(self.members))


class Room(gym.Env):
    """A walk to the far corner of a 3 x 3 room, at a cost for each step. Walking into a wall is masked."""

    action_space = gym.spaces.Discrete(4)
    MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])

    def __init__(self, view):
        self.view = view
        grid = gym.spaces.Box(0, 5, (3, 3), np.uint8)
        self.observation_space = {
            "grid": grid,
            "dict": gym.spaces.Dict(grid=grid, clock=gym.spaces.Box(0, 1, (1,))),
            "image": gym.spaces.Box(0, 255, (1, 36, 36), np.uint8),
        }[view]

    def observe(self):
        grid = np.diag([0, 0, 5]).astype(np.uint8)
        grid[tuple(self.place)] = 2
        if self.view == "image":
            return np.kron(50 * grid, np.ones((1, 12, 12), np.uint8))
        return grid if self.view == "grid" else {"grid": grid, "clock": np.float32([self.steps / 16])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = np.zeros(2, int), 0
        return self.observe(), {}

    def action_masks(self):
        return (np.abs(self.place + self.MOVES - 1) <= 1).all(1)

    def step(self, action):
        self.place, self.steps = self.place + self.MOVES[action], self.steps + 1
        return self.observe(), -3.0, bool(self.place.min() == 2), self.steps == 16, {}


class Grain(gym.ObservationWrapper):
    def observation(self, image):
        return image + self.np_random.integers(2, size=image.shape, dtype=np.uint8)


def noisy_room():
    return Grain(Room("image"))


def cartpole(n_envs=1):
    return make_vec_env("CartPole-v1", n_envs, env_kwargs={"max_episode_steps": 17})


def sea():
    return gym.make("sb3_lmc/DeepSea-v0", size=5, noisy_moves=True, observation="index")


def lake():
    return gym.make("FrozenLake-v1")


def bits():
    return BitFlippingEnv(4, max_steps=5)


# The agent and the env of each run that 0.1.1 stored.
FIRST_RUNS = {
    "LMCDQN-default": (LMCDQN, cartpole),
    "ULMCDQN-paper": (ULMCDQN, cartpole),
    "EpsilonDQN-default": (EpsilonDQN, cartpole),
    "ULMCDQN-deep": (ULMCDQN, sea),
    "held": (ULMCDQN, lambda: VecNormalize(cartpole(2))),
    "held-noise": (NoisyDQN, lake),
    "head-masks": (BootstrappedDQN, lambda: cartpole(2)),
    "frames": (LMCDQN, lambda: VecFrameStack(make_vec_env("sb3_lmc/NChain25-v0"), 2)),
    "subclass": (Ensemble, cartpole),
    "sb3-buffer": (EpsilonDQN, cartpole),
    "her": (LMCDQN, bits),
}
SMALL = {"learning_starts": 20, "batch_size": 8, "buffer_size": 100, "seed": 3, "net_arch": [6]}
EXPLORE = {"preset": "explore", "train_freq": 8, "gradient_steps": 4}
PIXELS = {"policy": "CnnPolicy", "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 4}}}
# The agent, the env and the settings of each run that 0.2.0 stored, in that release's arguments.
SECOND_RUNS = {
    "LMCDQN-default": (LMCDQN, cartpole, {}),
    "ULMCDQN-default": (ULMCDQN, lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), (40.0).__mul__), {}),
    "ULMCDQN-classic": (ULMCDQN, cartpole, {"preset": "classic"}),
    "LMCDQN-paper": (LMCDQN, cartpole, {"preset": "paper", "feel_good": 0.1}),
    "ULMCDQN-deep": (ULMCDQN, lake, {"preset": "deep", "net_arch": [], "n_chains": 3, "step_fraction": 0.2}),
    "explore-masks": (ULMCDQN, lambda: make_vec_env(lambda: Room("grid"), 2), EXPLORE | {"loop_breaker": 0.25}),
    "explore-dict": (LMCDQN, lambda: Room("dict"), EXPLORE | {"policy": "MultiInputPolicy"}),
    "explore-reals": (LMCDQN, cartpole, EXPLORE | {"explorer_gamma": 0.9}),
    "explore-images": (LMCDQN, lambda: Room("image"), EXPLORE | PIXELS | {"average_over": 0}),
    "priorities": (ULMCDQN, lambda: Room("grid"), {"prioritized_replay": True, "n_chains": 2, "dueling": True}),
    "head-masks": (BootstrappedDQN, lambda: cartpole(2), {"n_heads": 3, "mask_probability": 0.5}),
    "noise": (NoisyDQN, lake, {"resample": "episode", "normalize_rewards": True}),
    "her": (LMCDQN, bits, {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer}),
}
# Those that 0.3.0 stored.
THIRD_RUNS = {
    "ULMCDQN-default": SECOND_RUNS["ULMCDQN-default"],
    "ULMCDQN-deep": (ULMCDQN, lake, {"preset": "deep", "net_arch": [], "n_chains": 3, "batch_size": None}),
    "explore-memory": (ULMCDQN, lambda: make_vec_env(lambda: Room("dict"), 2), EXPLORE | {"memory": True}),
    "explore-levels": (LMCDQN, lambda: gym.make("Pendulum-v1"), EXPLORE | {"action_bins": 5}),
    "factored": (LMCDQN, lambda: gym.make_vec("Pendulum-v1", 2), {"action_heads": "factored"}),
    "explore-images": (LMCDQN, noisy_room, EXPLORE | PIXELS | {"average_over": 0, "explore_share": 0}),
}
RUNS = {"0.1.1": FIRST_RUNS, "0.2.0": SECOND_RUNS, "0.3.0": THIRD_RUNS}
# A callback stops each run in the middle of an episode.
STOP, TOTAL = 70, 128
OTHER_FAMILIES = [name for name in sb3_lmc.__all__ if name != "envs" and not name.endswith("DQN")]


def probes(model):
    """Observations from the model's space, the same at each call."""
    rng = np.random.RandomState(0)

    def of(space):
        if isinstance(space, gym.spaces.Discrete):
            return rng.randint(space.n, size=8)
        return rng.uniform(0, 1, (8, *space.shape)).round(1).astype(space.dtype)

    space = model.observation_space
    return {key: of(part) for key, part in space.items()} if isinstance(space, gym.spaces.Dict) else of(space)


def stored(model):
    """The next observations in a model's replay."""
    buffer = model.replay_buffer

    def of(part):
        return part[: buffer.size()].reshape(-1, *part.shape[2:]).copy()

    observations = buffer.next_observations
    return {key: of(part) for key, part in observations.items()} if isinstance(observations, dict) else of(observations)


def tiny_problem():
    return gym.make("sb3_lmc/RiverSwim3-v0", horizon=3, observation="index")


def decisions(model):
    state, table = None, []
    for step in range(3):
        actions, state = model.predict(np.arange(3), state, np.full(3, step == 0), deterministic=True)
        table.append(actions)
    return np.array(table)
