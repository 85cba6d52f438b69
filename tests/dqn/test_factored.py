"""Continuous actions, and factored heads."""

import itertools

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_lmc import LMCDQN, ULMCDQN, BootstrappedDQN, EpsilonDQN, NoisyDQN
from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn import MlpPolicy
from sb3_lmc.networks.action_head import best_values, narrowed, taken_values

BOX = spaces.Box(np.float32([[-1, 0], [2, 5]]), np.float32([[1, 4], [3, 5]]))
SMALL = {"net_arch": [32], "learning_starts": 200, "batch_size": 32}


class Knobs(gym.Env):
    """One step. Each knob earns 1 at its highest setting if its own bit is set, and else at its lowest."""

    def __init__(self, space, masked=False):
        self.action_space, self.levels = space, ActionNumbers(space, 3, "factored")
        self.observation_space = spaces.MultiBinary(len(self.levels.sizes))
        if masked:  # The first knob can't be at its highest.
            self.action_masks = lambda: np.arange(self.levels.count) != self.levels.sizes[0] - 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs = self.np_random.integers(2, size=self.observation_space.n, dtype=np.int8)
        return self.signs, {}

    def best(self, signs):
        return self.levels.actions(signs * (np.array(self.levels.sizes) - 1))

    def step(self, action):
        assert action in self.action_space
        assert not hasattr(self, "action_masks") or self.levels.numbers(action)[0, 0] < self.levels.sizes[0] - 1
        return self.signs, float(np.sum(action == self.best(self.signs[None]))), True, False, {}


def test_levels_by_hand():
    cut = ActionNumbers(BOX, [[3, 5], [2, 3]], "factored")
    assert (cut.sizes, cut.count) == ([3, 5, 2, 1], 11)
    np.testing.assert_array_equal(cut.actions(np.array([[1, 3, 1, 0]])), np.float32([[[0, 3], [3, 5]]]), strict=True)
    assert cut.numbers([[0.6, 1.4], [2.4, 5]]).tolist() == [[2, 1, 0, 0]]
    whole = ActionNumbers(spaces.Box(np.array([0, 0]), np.array([1, 9]), dtype=int), 4)
    assert whole.table.tolist() == [[a, b] for a in (0, 1) for b in (0, 3, 6, 9)]


def test_the_head_agrees_with_listing_every_combination():
    groups, generator = (2, 4, 3), torch.Generator().manual_seed(0)
    values, masks = torch.randn(2, 1, 9, generator=generator), torch.tensor([[1, 1, 0, 1, 1, 0, 0, 1, 1]]).bool()
    legal = list(itertools.product((0, 1), (1, 2), (1, 2)))
    listed = torch.stack([(values[..., a] + values[..., 2 + b] + values[..., 6 + c]) / 3 for a, b, c in legal])
    torch.testing.assert_close(best_values(values, masks, None, groups), listed.amax(0))
    torch.testing.assert_close(taken_values(values, torch.tensor([legal[5]]), groups), listed[5])
    halved = taken_values(narrowed(values, 0.5, masks, groups), torch.tensor([legal[5]]), groups)
    torch.testing.assert_close(halved, (listed[5] + listed.amax(0)) / 2)


@pytest.mark.parametrize(
    ("agent", "space", "settings"),
    [
        (ULMCDQN, spaces.Box(-1, 2, (5,), np.float64), {}),
        (ULMCDQN, spaces.MultiDiscrete([3, 4, 2, 5], start=[1, -2, 0, 0]), {"preset": "explore"}),
        (LMCDQN, BOX, {"action_heads": "factored", "prioritized_replay": True}),
        (EpsilonDQN, spaces.MultiBinary(6), {"learning_rate": 3e-3, "even_replay": True}),
        (BootstrappedDQN, spaces.Box(0, 1, (4,)), {"n_heads": 2, "prior_scale": 0.1}),
        (NoisyDQN, spaces.Box(0, 1, (2,)), {"learning_rate": 3e-3}),
    ],
)
def test_every_agent_learns_to_set_each_knob(agent, space, settings):
    env = Knobs(space)
    model = agent(
        "MlpPolicy", make_vec_env(lambda: Knobs(space), 4), seed=0, **SMALL | settings | {"learning_starts": 1000}
    )
    model.learn(1000).train(1500, 64)
    model.save("model")
    model.policy.save("policy")
    signs = np.array(list(itertools.product((0, 1), repeat=env.observation_space.n)), np.int8)
    for player in (model, agent.load("model"), MlpPolicy.load("policy")):
        np.testing.assert_array_equal(player.predict(signs, deterministic=True)[0], env.best(signs), strict=True)
        assert player.predict(signs[1], deterministic=True)[0] in space


def test_values_are_in_the_envs_units_and_epsilon_acts_in_each_dimension():
    space = spaces.MultiBinary(6)
    model = ULMCDQN("MlpPolicy", Knobs(space), seed=0, **SMALL | {"learning_starts": 1000}).learn(1000)
    model.gradient_steps = 400
    model.learn(160, reset_num_timesteps=False)
    values = model.q_values(np.ones(6)).reshape(6, 2)
    np.testing.assert_allclose(values, [[5, 6]] * 6, atol=0.8)
    np.testing.assert_allclose(np.diff(values), 1, atol=0.45)
    model.exploration_rate = 0.4
    wrong = model.predict(np.ones((4000, 6)))[0] == 0
    assert wrong.mean() == pytest.approx(0.2, abs=0.01)
    assert abs(np.corrcoef(wrong.T)[0, 1]) < 0.06


@pytest.mark.parametrize(("settings", "suffix"), [({}, ".onnx"), ({"preset": "explore", "memory": True}, ".pt")])
def test_masks_hold_in_training_and_in_an_export(settings, suffix):
    env = Knobs(spaces.Box(-1, 1, (4,)), masked=True)
    model = ULMCDQN("MlpPolicy", env, seed=0, **SMALL | settings).learn(900)
    model.export(f"policy{suffix}")
    signs, masks = np.ones((2, 4), np.int8), np.tile(np.arange(12) % 3 == 1, (2, 1))
    if suffix == ".onnx":
        (actions,) = onnxruntime.InferenceSession("policy.onnx").run(
            None, {"observation": signs, "action_masks": masks}
        )
    else:
        actions = torch.jit.load("policy.pt")(*map(torch.tensor, (signs, masks)), torch.zeros(2, 4096, 13).long())[0]
    assert actions.tolist() == [[0] * 4] * 2
    with pytest.raises(InputError, match="no legal action"):
        model.predict(signs, action_masks=np.arange(12) > 2)
    with pytest.raises(InputError, match='needs `action_heads="joint"`'):
        model.predict(signs, action_masks=np.ones((3, 3, 3, 3)))


class Reach(Knobs):
    """The action is the position reached, and the goal is a corner."""

    def __init__(self):
        super().__init__(spaces.Box(-1, 1, (4,)))
        self.observation_space = spaces.Dict(
            dict.fromkeys(("observation", "achieved_goal", "desired_goal"), self.action_space)
        )

    def show(self, place):
        return {"observation": place, "achieved_goal": place, "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return np.all(achieved == desired, -1).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.goal = self.np_random.choice(np.float32([-1, 1]), 4)
        return self.show(np.zeros(4, np.float32)), {}

    def step(self, action):
        return self.show(action), float(self.compute_reward(action, self.goal, {})), True, False, {}


def test_her_finds_goals_that_chance_seldom_meets():
    model = ULMCDQN("MultiInputPolicy", env := Reach(), replay_buffer_class=HerReplayBuffer, net_arch=[32], seed=0)
    model.learn(1000).train(600, 64)
    assert sum(env.step(model.predict(env.reset()[0], deterministic=True)[0])[1] for _ in range(20)) >= 18


def test_plan_gets_the_envs_actions():
    model = ULMCDQN("MlpPolicy", Knobs(spaces.Box(0, 8, (4,))), preset="explore", seed=0, **SMALL).learn(600)
    planned = model.plan(lambda obs, action, next_obs: -np.abs(action - [4, 0, 8, 4]).sum(), 800)
    assert planned.predict(np.ones(4), deterministic=True)[0].tolist() == [4, 0, 8, 4]


@pytest.mark.parametrize("preset", ["default", "explore"])
def test_a_checkpoint_resumes_exactly(preset):
    def start():
        return ULMCDQN("MlpPolicy", Knobs(spaces.Box(-1, 1, (4,))), preset=preset, seed=0, **SMALL)

    start().learn(320).save_checkpoint("middle")
    resumed = ULMCDQN.load_checkpoint("middle").learn(128, reset_num_timesteps=False)
    np.testing.assert_array_equal(*(one.q_net.parameters_to_vector() for one in (resumed, start().learn(448))))


def test_size_grows_with_the_dimensions():
    model = ULMCDQN("MlpPolicy", Knobs(spaces.Box(-1, 1, (200,))), buffer_size=500, **SMALL).learn(240)
    assert model.q_values(np.ones(200)).shape == (1, 600)
    assert model.replay_buffer.sample(5).actions.shape == (5, 200)


def test_two_threads_give_the_same_weights():
    def weights(threads):
        torch.set_num_threads(threads)
        model = ULMCDQN("MlpPolicy", "MountainCarContinuous-v0", preset="explore", seed=0, **SMALL).learn(600)
        return [one.parameters_to_vector() for one in (model.q_net, *model._trainer.networks)]

    before = torch.get_num_threads()
    try:
        np.testing.assert_equal(weights(1), weights(2))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (spaces.Box(-np.inf, 1, (2,)), {}, "not finite.*TransformAction"),
        (spaces.Box(-1, 1, (2,)), {"action_bins": [3, 3, 3]}, "3 numbers.*2 dimensions"),
        (spaces.Box(-1, 1, (2,)), {"action_bins": 1}, "action_bins"),
        (spaces.MultiBinary(2), {"action_bins": 3}, "cuts a Box"),
        (spaces.MultiBinary(13), {"action_heads": "joint"}, "up to 4,096.*factored"),
    ],
)
def test_refusals(space, settings, message):
    env = gym.make("Pendulum-v1").unwrapped
    env.action_space = space
    with pytest.raises(InputError, match=message):
        ULMCDQN("MlpPolicy", env, **settings)


def test_levels_cannot_change_under_a_network_or_a_replay():
    model = ULMCDQN("MlpPolicy", Knobs(spaces.MultiBinary(3)), **SMALL).learn(16)
    model.save("model")
    model.save_replay_buffer("replay")
    with pytest.raises(InputError, match="can't do"):
        ULMCDQN.load("model", action_heads="factored")
    with pytest.raises(InputError):
        ULMCDQN("MlpPolicy", Knobs(spaces.MultiBinary(3)), action_heads="factored").load_replay_buffer("replay")
    one, other = (ULMCDQN("MlpPolicy", Knobs(spaces.Box(0, 1, (2,))), action_bins=bins) for bins in ([2, 5], [5, 2]))
    one.learn(4).save_replay_buffer("replay")
    with pytest.raises(InputError, match="must match"):
        other.load_replay_buffer("replay")
    with pytest.raises(InputError, match=r"with \[2, 5\] levels"):
        other.set_parameters(one.get_parameters())
    model = ULMCDQN("MlpPolicy", "Pendulum-v1")
    model.action_bins = 5
    with pytest.raises(InputError, match=r"levels from \[3\] to \[5\]"):
        model.learn(1)
