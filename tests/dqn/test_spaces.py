"""Combinations of actions, observations of codes in any shape, and export."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import IdentityEnv

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.dqn import MlpPolicy
from sb3_lmc.networks.tiles import TileCode, encode_in_torch
from tests.dqn.envs import RandomEnv

AGENTS = [LMCDQN, ULMCDQN, EpsilonDQN, BootstrappedDQN, NoisyDQN]
SPACES = [
    spaces.MultiDiscrete([2, 3], start=[5, -1]),
    spaces.MultiDiscrete([[2, 1], [2, 2]]),
    spaces.MultiBinary(2),
    spaces.MultiBinary([2, 1]),
]


@pytest.mark.parametrize(("agent", "space"), list(zip(AGENTS, [*SPACES, SPACES[1]], strict=True)))
def test_it_learns_to_repeat_a_combination(agent, space):
    settings = {"gamma": 0, "n_steps": 1, "learning_starts": 600, "learning_rate": 1e-4 if agent is LMCDQN else 3e-3}
    settings |= {"inverse_temperature": 1e6, "weight_decay": 0} if agent in (LMCDQN, ULMCDQN) else {}
    model = agent("MlpPolicy", make_vec_env(lambda: IdentityEnv(space=space), 2), seed=0, **settings).learn(600)
    model.train(1000, 64)
    model.learn(40, reset_num_timesteps=False).save("model")
    model.policy.save("policy")
    every = ActionNumbers(space).table
    for predictor in (model, agent.load("model"), MlpPolicy.load("policy")):
        np.testing.assert_array_equal(predictor.predict(every, deterministic=True)[0], every, strict=True)
        np.testing.assert_array_equal(predictor.predict(every[1], deterministic=True)[0], every[1], strict=True)


def test_combinations_go_through_sb3s_buffer_and_are_added_as_the_env_takes_them():
    theirs = EpsilonDQN("MlpPolicy", IdentityEnv(space=SPACES[2]), replay_buffer_class=ReplayBuffer, seed=0).learn(120)
    assert set(theirs.replay_buffer.actions.flat) == {0, 1, 2, 3}
    buffer = EpsilonDQN("MlpPolicy", IdentityEnv(space=SPACES[0])).replay_buffer
    buffer.add([5, 0], [5, 0], [6, 0], 0, False, [{}])
    assert buffer.actions[0].item() == 4


class MaskedPairs(gym.Wrapper):
    def action_masks(self):
        return np.array([True, True, False, True, True])

    def step(self, action):
        assert action[1] != -1
        return super().step(action)


def test_masks_on_each_entry_are_obeyed():
    model = EpsilonDQN("MlpPolicy", MaskedPairs(IdentityEnv(space=SPACES[0])), seed=0).learn(200)
    assert set(model.replay_buffer.actions[:200].flat) == {1, 2, 4, 5}
    assert model.predict(np.array([5, 0]), action_masks=[0, 1, 1, 0, 0])[0].tolist() == [6, -1]
    only = np.arange(6).reshape(2, 3) == 2
    assert model.predict(np.array([5, 0]), action_masks=only)[0].tolist() == [5, 1]


def test_a_grid_of_codes_is_learned_as_its_flat_form_is():
    def run(shape):
        space = spaces.Dict(
            grid=spaces.MultiDiscrete(np.full(shape, 3), start=np.ones(shape, int)), n=spaces.Discrete(2)
        )
        model = LMCDQN("MultiInputPolicy", RandomEnv(space), learning_starts=8, seed=0).learn(48)
        return model.q_values({"grid": np.reshape([1, 2, 3, 1, 1, 2], shape), "n": 1})

    np.testing.assert_array_equal(run((2, 1, 3)), run((6,)))


def test_the_exported_tile_code_is_the_kernels():
    code, rng = TileCode(np.zeros(3), np.ones(3), one_hot=False), np.random.default_rng(0)
    points = np.concatenate([rng.normal(size=(300, 3)) * 10.0 ** rng.integers(-2, 12, (300, 1)), np.eye(4, 3)]).astype(
        "f4"
    )
    for size in (code.size, 20_011):
        code.size = size
        np.testing.assert_equal(
            [part.numpy() for part in encode_in_torch(torch.tensor(points), code.grid, size)], list(code.encode(points))
        )


def exported(way, policy, example):
    if way == "trace":
        return torch.jit.trace(policy, example)
    if way == "export":
        return torch.export.export(policy, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).module()
    torch.onnx.export(policy, (example,), "policy.onnx", input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    runtime = onnxruntime.InferenceSession("policy.onnx")
    return lambda observations: runtime.run(None, {"x": observations.numpy()})[0]


EXPORTS = [
    (LMCDQN, {}, spaces.Box(-1, 1, (3,))),
    (ULMCDQN, {"preset": "paper"}, spaces.MultiDiscrete([[3, 4], [5, 2]], start=[[1, 1], [0, 0]])),
    (ULMCDQN, {"preset": "deep", "n_chains": 2}, spaces.Box(-1, 1, (2,))),
    (LMCDQN, {"preset": "deep", "n_chains": 2}, spaces.Discrete(9, start=3)),
    (ULMCDQN, {"preset": "explore"}, spaces.Box(-1, 1, (3,))),
    (LMCDQN, {"preset": "explore"}, spaces.Box(-3, 20, (2, 2), int)),
    (BootstrappedDQN, {"n_heads": 2}, spaces.Box(-1, 1, (3,))),
    (NoisyDQN, {"dueling": True}, spaces.MultiBinary(6)),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["trace", "export", "onnx"])
@pytest.mark.parametrize(("agent", "settings", "space"), EXPORTS)
def test_an_exported_policy_acts_as_the_model_does(way, agent, settings, space):
    env = RandomEnv(space)
    env.action_space = SPACES[0] if agent is ULMCDQN else spaces.Discrete(7, start=-2)
    model = agent("MlpPolicy", env, learning_starts=8, seed=1, **settings).learn(16)
    for weight in model.q_net.parameters():  # so that the best action depends on the observation
        weight.data.normal_().mul_(weight.ndim > 1)
    observations = np.array([space.sample() for _ in range(50)])
    expected = model.predict(observations, deterministic=True)[0]
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_array_equal(
        exported(way, model.policy, torch.tensor(observations[:2]))(torch.tensor(observations)), expected
    )
