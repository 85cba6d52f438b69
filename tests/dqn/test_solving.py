"""The deep preset on finite problems whose backups would stall."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_lmc import LMCDQN
from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.dqn.deep.value_iteration import count, iterate
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.networks.tiles import TileCode
from tests.dqn.grouping import grouped


def deep(env, **settings):
    return LMCDQN("MlpPolicy", env, **grouped({"preset": "deep", "buffer_size": 10_000, "seed": 0} | settings))


class Line(gym.Env):
    """Action 0 moves left, 1 right, and 2 does nothing. Reaching cell 0 pays 1 and ends the episode."""

    def __init__(self, cells, start, masked=False):
        self.observation_space, self.action_space, self.start = spaces.Discrete(cells), spaces.Discrete(3), start
        if masked:
            self.action_masks = lambda: np.array([True, self.cell < cells - 1, False])

    def reset(self, *, seed=None, options=None):
        self.cell = self.start
        return self.cell, {}

    def step(self, action):
        self.cell = min(self.cell + (-1, 1, 0)[action], self.observation_space.n - 1)
        return self.cell, float(self.cell == 0), self.cell == 0, False, {}


def test_the_counted_problem_is_solved_as_by_hand():
    buffer = EpisodeReplayBuffer(10, spaces.Discrete(2), spaces.Discrete(2), "cpu", even=True)
    # From 0, action 0 pays 1 or 3, and stays or moves to 1. From 1 it pays 4 and ends. Action 1 is untried.
    for state, following, reward, done in ((0, 0, 1, False), (0, 1, 3, False), (1, 0, 4, True)):
        buffer.add(np.array([state]), np.array([following]), np.array([0]), reward, done, [{}])
    seen = count(buffer)
    assert seen.has_cycle() and seen.deviations.max() == 1
    values = np.array([[0.0, -9], [0, 6]])
    iterate(
        values,
        seen.means,
        seen.counts,
        seen.legal,
        (seen.arrivals.indptr, seen.arrivals.indices, seen.arrivals.data),
        0.5,
    )
    np.testing.assert_allclose(values, [[(2 + 0.25 * 6) / 0.75, -9], [4, 6]], rtol=1e-5)


@pytest.mark.parametrize(("backend", "masked"), [("numba", False), ("numba", True), ("torch", False)])
def test_values_are_exact_with_cycles_and_an_idle_action(backend, masked):
    model = deep(TimeLimit(Line(6, 3, masked), 20), backend=backend).learn(800)
    np.testing.assert_allclose(model.q_values(np.arange(1, 6))[:, 0], 0.99 ** np.arange(5), atol=1e-3)


def test_without_the_solution_hope_stays_in_the_cycles():
    solved, unsolved = (deep(TimeLimit(Line(30, 3), 60), solve_cycles=on).learn(1500) for on in (True, False))
    assert solved.q_values(3).max() == pytest.approx(0.99**2, abs=1e-3)
    assert unsolved.q_values(3).max() > 1.1


def test_what_a_full_replay_drops_is_not_explored_again():
    env = Monitor(TimeLimit(Line(6, 3), 20))
    deep(env, buffer_size=400).learn(2000)
    assert set(env.get_episode_lengths()[-300:]) == {3}


def test_what_lies_past_the_time_limit_is_given_up():
    env = Monitor(TimeLimit(Line(12, 2), 4))
    deep(env).learn(1200)
    assert np.mean(env.get_episode_rewards()[-30:]) == 1


@pytest.mark.parametrize("offset", [1000, -1000])
def test_large_rewards_on_every_step_do_not_lock_in(offset):
    rng = np.random.default_rng(0)
    problem = FiniteMDP(rng.dirichlet(np.full(6, 0.3), (6, 4)), offset + 100 * rng.random((6, 4)), horizon=20)
    model = deep(gym.make("sb3_lmc/FiniteMDP-v0", mdp=problem)).learn(3000)
    learned, random = (
        problem.evaluate(model.predict(np.arange(6), deterministic=True)[0]),
        problem.evaluate(np.full((20, 6, 4), 0.25)),
    )
    assert learned - random > 0.9 * (problem.optimal_value() - random)


def test_a_move_that_mostly_fails_is_tried_again():
    for seed in range(3):
        model = deep(gym.make("sb3_lmc/RiverSwim-v0", observation="index"), seed=seed).learn(2000)
        assert model.predict(np.arange(6), deterministic=True)[0].tolist() == [1] * 6


def test_a_checkpoint_resumes_exactly():
    model = deep("FrozenLake-v1").learn(400)
    model.save_checkpoint("saved")
    both = (one.learn(400, reset_num_timesteps=False) for one in (model, LMCDQN.load_checkpoint("saved")))
    np.testing.assert_array_equal(*(one.q_values(np.arange(16)) for one in both))


def test_whole_numbers_that_differ_share_no_tile():
    code = TileCode(np.zeros(2), np.full(2, 255), False, whole=True)
    first, second = code.encode(np.array([[2, 5], [3, 5]], np.float32))[0]
    assert not set(first) & set(second)


def test_an_extractor_that_will_not_be_trained_is_named_at_once():
    class Dense(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 8)
            self.layer = nn.Linear(4, 8)

    with pytest.warns(UserWarning, match="can't train a features extractor.*explore"):
        deep("CartPole-v1", policy_kwargs={"features_extractor_class": Dense})


@pytest.mark.parametrize("settings", [{"policy_kwargs": {"net_arch": [96]}}, {"normalize_rewards": True}])
def test_what_is_no_table_in_the_envs_units_is_not_solved(settings):
    given, unsolved = (deep(TimeLimit(Line(6, 3), 20), **settings | more) for more in ({}, {"solve_cycles": False}))
    np.testing.assert_array_equal(*(one.learn(200).q_values(np.arange(6)) for one in (given, unsolved)))


def test_a_bonus_that_a_subclass_adds_to_batches_is_not_solved_away():
    class Bonus(LMCDQN):
        def _prepare(self, batches):
            super()._prepare(batches)
            batches.returns = batches.returns + 5

    model = Bonus("MlpPolicy", TimeLimit(Line(6, 3), 20), preset="deep", gamma=0.5, buffer_size=1000, seed=0)
    assert not model.deep_kwargs["solve_cycles"]
    assert model.learn(600).q_values(3).max() == pytest.approx(10, abs=0.5)


def test_the_prior_steps_again_once_solving_is_turned_off():
    model = deep(TimeLimit(Line(6, 3), 20)).learn(200)
    model.deep_kwargs["solve_cycles"], before = False, model._trainer.parts["prior"].counter
    assert model.learn(600, reset_num_timesteps=False)._trainer.parts["prior"].counter > before


def test_hope_that_cannot_fade_is_named_once():
    with pytest.warns(UserWarning, match="`gamma=1`.*below 1") as caught:
        deep(TimeLimit(Line(6, 3), 20), gamma=1).learn(300)
    assert len(caught) == 1


def test_training_on_without_the_replay_says_once_that_it_starts_afresh():
    env = TimeLimit(Line(6, 3), 20)
    deep(env).learn(300).save("saved")
    with pytest.warns(UserWarning, match="afresh.*load_checkpoint") as caught:
        LMCDQN.load("saved", env).learn(40)
    assert len(caught) == 1
