"""The parts of the deep preset, and that together they find rewards that its controls miss."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.envs import FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_lmc import LMCDQN, ULMCDQN, EpsilonDQN
from sb3_lmc.dqn.parts import Context
from sb3_lmc.networks.tiles import CELLS, TileCode
from tests.dqn.envs import RandomEnv
from tests.dqn.grouping import grouped


def deep(env, policy="MlpPolicy", **settings):
    return LMCDQN(policy, env, **grouped({"preset": "deep", "seed": 0} | settings))


def share_of_optimum(model, env):
    actions = model.predict(np.array([env.encoding.encode(s) for s in range(env.n_states)]), deterministic=True)[0]
    return env.mdp.evaluate(actions) / env.mdp.optimal_value()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("DeepSea", {"size": 12}),
        ("DeepSea", {"size": 12, "observation": "random_code"}),
        ("ShuffledChain", {"n": 25, "observation": "thermometer"}),
        ("ShuffledChain", {"n": 25, "observation": "index"}),
    ],
)
def test_the_preset_finds_what_epsilon_greedy_misses(name, arguments):
    env = gym.make(f"sb3_lmc/{name}-v0", mapping_seed=1, **arguments).unwrapped
    steps = 150 * env.horizon
    assert share_of_optimum(ULMCDQN("MlpPolicy", env, preset="deep", seed=0).learn(steps), env) == pytest.approx(1)
    assert share_of_optimum(EpsilonDQN("MlpPolicy", env, preset="paper", seed=0).learn(steps), env) < 0.01


def test_the_chains_agree_on_the_true_value_where_they_have_been_and_not_elsewhere():
    env = gym.make("sb3_lmc/DeepSea-v0", size=4).unwrapped
    model = deep(env).learn(400)
    start, unreachable = (model.member_q_values(env.encoding.encode(state))[:, 0] for state in (0, 3))
    np.testing.assert_allclose(start.max(1), 0.99**3 - 0.0025 * (1 + 0.99 + 0.99**2 + 0.99**3), atol=0.02)
    assert unreachable.std() == pytest.approx(model.prior_scale, rel=0.4)


class Bandit(gym.Env):
    """Action 0 pays 0.5. Action 1 pays -1 the first time, then 3, 1, 3, -1 and so on, which averages 1.5."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    def __init__(self):
        self.pulls = [0, 0, 0]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.pulls[action] += 1
        rewards = (0.5, (3, -1, 3, 1)[self.pulls[1] % 4], 0.7 + 0.1 * (-1) ** self.pulls[2])
        return 0, rewards[action], True, False, {}


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_one_unlucky_reward_does_not_hide_the_best_action(backend):
    def pulls(pair_statistics):
        settings = {"pair_statistics": pair_statistics, "step_fraction": 1, "train_freq": 1, "gradient_steps": 1}
        model = deep(env := Bandit(), backend=backend, **settings).learn(120)
        return env.pulls, model.q_values(0)[0]

    counts, values = pulls(True)
    assert counts[1] > 90
    assert values[:2] == pytest.approx([0.5, 1.5], abs=0.1)
    assert pulls(False)[0][1] == 1


@pytest.mark.parametrize("normalised", [False, True])
def test_pair_targets_by_hand(normalised):
    env = DummyVecEnv([lambda: RandomEnv(spaces.Discrete(2))])
    model = deep(VecNormalize(env, norm_obs=False) if normalised else env, n_chains=1024, prior_scale=2)
    if normalised:
        model.env.ret_rms.var = np.float64(4)
    # Action 0 was tried once. Action 1 has noisy rewards, and action 2 two successors.
    record = [(0, 5, 0), (1, 1, 0), (1, 2, 0), (1, 6, 0), (2, 7, 0), *[(2, 7, 1)] * 3]
    for action, reward, successor in record:
        model.replay_buffer.add(*(np.array([value]) for value in (0, successor, action, reward, False)), [{}])
    batches = model.replay_buffer.gather(np.array([[0, 1, 4]]), model.get_vec_normalize_env())
    context = Context(model.replay_buffer, model.get_vec_normalize_env(), None, None, None)
    model._trainer.parts["pairs"].transform(batches, context)
    targets, unit = batches.returns[0, :, None] + batches.target_offsets[0], 0.5 if normalised else 1
    assert targets.mean(1) == pytest.approx(unit * np.array([5, 3, 7]), abs=0.15)
    assert targets.std(1) == pytest.approx([2, np.sqrt(14 * unit**2 + 4) / 3, 0], rel=0.08)
    assert batches.step_fractions[0] == pytest.approx([1, 1, model.deep_kwargs["step_fraction"]])


@pytest.mark.parametrize(
    ("env", "settings", "steps"),
    [("sb3_lmc/RiverSwim-v0", {}, 1), ("CartPole-v1", {}, 6), ("CartPole-v1", {"continuous_n_steps": 2}, 2)],
)
def test_returns_are_longer_only_where_observations_do_not_recur(env, settings, steps):
    discounts = deep(env, **settings).learn(200)._trainer.latest.discounts
    assert discounts[discounts > 0].min() == pytest.approx(0.99**steps)


def test_tiles_are_shared_in_proportion_to_nearness():
    torch.manual_seed(0)
    code = TileCode(np.array([0.0, -np.inf]), np.array([8.0 * CELLS, np.inf]), one_hot=False)  # cells of 8 by 1/2

    def overlap(shift):
        points = np.random.default_rng(0).uniform(2, 50, (2000, 2)).astype(np.float32)
        (first, values), (second, _) = code.encode(points), code.encode(points + np.float32(shift))
        assert np.square(values).sum(1) == pytest.approx(1)
        return (first == second).mean()

    shifts = [(0, 0), (2, 0), (0, 0.25), (8, 0), (4, 0.25)]
    assert [overlap(shift) for shift in shifts] == pytest.approx([1, 0.75, 0.5, 0, 0.25], abs=0.03)


def test_one_hot_inputs_keep_their_position():
    code = TileCode(np.zeros(3), np.ones(3), one_hot=False)
    positions, values = code.encode(np.eye(4, 3, dtype=np.float32))
    assert positions[:, 0].tolist() == [0, 1, 2, 3]
    assert values.tolist() == [[1] + [0] * 7] * 4


def test_the_preset_adapts_to_the_policy_and_gives_way_to_arguments():
    images = {"env": FakeImageEnv(screen_height=40, screen_width=40), "n_chains": 2}
    models = [
        deep(**images),
        deep(SimpleMultiObsEnv(), "MultiInputPolicy", n_chains=2),
        deep(policy="CnnPolicy", **images),
        deep("CartPole-v1", input_code="none"),
        deep("CartPole-v1", net_arch=[4], n_chains=2),
    ]
    assert [model.input_code for model in models] == ["tiles", "none", "none", "none", "tiles"]
    assert [len(model.net_arch) for model in models] == [0, 1, 1, 0, 1]
    with pytest.warns(UserWarning, match="ignores `continuous_n_steps`"):
        deep("CartPole-v1", pair_statistics=False, continuous_n_steps=3)


def test_a_checkpoint_resumes_exactly_on_a_random_env():
    def start():
        return deep(gym.make("sb3_lmc/DeepSea-v0", size=4, noisy_moves=True), buffer_size=150)

    start().learn(200).save_checkpoint("middle")
    resumed = LMCDQN.load_checkpoint("middle").learn(200, reset_num_timesteps=False)
    assert resumed.replay_buffer.pairs.random
    np.testing.assert_array_equal(*(m.q_net.parameters_to_vector() for m in (resumed, start().learn(400))))
