"""The deep preset: its noise explores, its draws have the posterior's spread, and what it deploys is noise-free."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.monitor import Monitor

from sb3_lmc import LMCDQN, ULMCDQN
from sb3_lmc.common.checks import InputError
from sb3_lmc.mdp import FiniteMDP
from tests.dqn.grouping import grouped


def deep(env, agent=LMCDQN, policy="MlpPolicy", **settings):
    return agent(policy, env, **grouped({"preset": "deep", "buffer_size": 10_000, "seed": 0} | settings))


def share_of_optimum(model, env):
    actions = model.predict(np.array([env.encoding.encode(s) for s in range(env.n_states)]), deterministic=True)[0]
    return env.mdp.evaluate(actions) / env.mdp.optimal_value()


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


@pytest.mark.parametrize(
    ("agent", "name", "arguments", "settings"),
    [
        (ULMCDQN, "DeepSea", {"size": 12}, {"n_chains": 1}),
        (LMCDQN, "DeepSea", {"size": 12, "observation": "random_code", "reward_scale": 1e-4}, {}),
        (ULMCDQN, "ShuffledChain", {"n": 25, "observation": "thermometer"}, {}),
        (LMCDQN, "ShuffledChain", {"n": 25, "observation": "index"}, {}),
    ],
)
def test_the_noise_finds_what_the_same_agent_misses_without_it(agent, name, arguments, settings):
    env = gym.make(f"sb3_lmc/{name}-v0", mapping_seed=1, **arguments).unwrapped
    steps = (150 if name == "DeepSea" else 60) * env.horizon
    assert share_of_optimum(deep(env, agent, **settings).learn(steps), env) == pytest.approx(1)
    assert share_of_optimum(deep(env, agent, inverse_temperature=math.inf, n_chains=1).learn(steps), env) < 0.01


@pytest.mark.parametrize(("agent", "beta"), [(LMCDQN, 1), (ULMCDQN, 4)])
def test_draws_have_the_posteriors_spread(agent, beta):
    model, rng = deep(Bandit(), agent, inverse_temperature=beta, gamma=0, prior_scale=2), np.random.default_rng(0)
    rewards = [rng.normal(1, 3, 2000), rng.normal(-2, 0.5, 400)]  # The third action is never tried.
    for action, paid in enumerate(rewards):
        for reward in paid:
            model.replay_buffer.add(0, 0, action, reward, True, [{}])
    model.train(200)
    before, draws = model.member_q_values(0), model.q_draws(0, 900)[:, 0]
    spreads = [paid.std() / len(paid) ** 0.5 for paid in rewards] + [20 * np.abs(rewards[0]).max()]
    assert draws.std(0) * beta**0.5 == pytest.approx(spreads, rel=0.1)
    assert draws.mean(0)[:2] == pytest.approx([paid.mean() for paid in rewards], abs=0.01)
    values = model.q_values(0)[0]
    assert values[:2] == pytest.approx([paid.mean() for paid in rewards], abs=1e-5) and values[2] < values[1]
    np.testing.assert_array_equal(model.member_q_values(0), before)


@pytest.mark.parametrize(
    ("agent", "observation", "settings"),
    [
        (LMCDQN, "index", {}),
        (ULMCDQN, "random_code", {"feel_good": 0.01}),
        (ULMCDQN, "one_hot", {"feel_good": 0.01, "feel_good_on": "all"}),
    ],
)
def test_both_learners_take_the_same_steps(agent, observation, settings):
    def run(backend):
        env = gym.make("sb3_lmc/DeepSea-v0", size=4, noisy_moves=True, observation=observation).unwrapped
        model = deep(env, agent, backend=backend, gradient_steps=6, n_chains=2, **settings).learn(120)
        assert model.active_backend == backend
        return model.member_q_values(np.array([env.encoding.encode(state) for state in range(16)]))

    np.testing.assert_allclose(run("torch"), run("numba"), rtol=1e-4, atol=1e-4)


def test_the_two_agents_differ_and_the_step_size_counts():
    def run(agent, **settings):
        return deep(TimeLimit(Line(6, 3), 20), agent, gradient_steps=4, **settings).learn(16).member_q_values(3)

    assert not np.allclose(run(LMCDQN, learning_rate=0.8), run(ULMCDQN))
    assert not np.allclose(run(LMCDQN, learning_rate=0.8), run(LMCDQN))


def test_feel_good_on_every_action_explores_with_no_noise():
    env = gym.make("sb3_lmc/DeepSea-v0", size=8, mapping_seed=1).unwrapped
    model = deep(env, inverse_temperature=math.inf, n_chains=1, feel_good=0.01, feel_good_on="all").learn(1600)
    assert share_of_optimum(model, env) == pytest.approx(1)


def test_one_unlucky_reward_does_not_hide_the_best_action():
    model = deep(env := Bandit(), train_freq=1).learn(200)
    assert env.pulls[1] > 130
    assert model.q_values(0)[0, :2] == pytest.approx([0.5, 1.5], abs=0.1)


@pytest.mark.parametrize("masked", [False, True])
def test_values_are_exact_with_cycles_and_an_idle_action(masked):
    model = deep(TimeLimit(Line(6, 3, masked), 20)).learn(800)
    np.testing.assert_allclose(model.q_values(np.arange(1, 6))[:, 0], 0.99 ** np.arange(5), atol=1e-5)


def test_what_a_full_replay_drops_is_not_explored_again():
    env = Monitor(TimeLimit(Line(6, 3), 20))
    deep(env, buffer_size=50).learn(2000)
    assert np.mean(env.get_episode_lengths()[-300:]) < 3.2


def test_what_lies_past_the_time_limit_is_given_up():
    env = Monitor(TimeLimit(Line(12, 2), 4))
    deep(env).learn(1200)
    assert np.mean(env.get_episode_rewards()[-30:]) == 1


@pytest.mark.parametrize("offset", [1000, -1000])
def test_large_rewards_on_every_step_do_not_lock_in(offset):
    rng = np.random.default_rng(0)
    problem = FiniteMDP(rng.dirichlet(np.full(6, 0.3), (6, 4)), offset + 100 * rng.random((6, 4)), horizon=20)
    model = deep(gym.make("sb3_lmc/FiniteMDP-v0", mdp=problem)).learn(3000)
    learned = problem.evaluate(model.predict(np.arange(6), deterministic=True)[0])
    random = problem.evaluate(np.full((20, 6, 4), 0.25))
    assert learned - random > 0.9 * (problem.optimal_value() - random)


def test_a_move_that_mostly_fails_is_tried_again():
    for seed in range(3):
        model = deep(gym.make("sb3_lmc/RiverSwim-v0", observation="index"), seed=seed).learn(2000)
        assert model.predict(np.arange(6), deterministic=True)[0].tolist() == [1] * 6


def test_a_checkpoint_resumes_exactly_and_a_replay_file_is_not_counted_twice():
    model = deep("FrozenLake-v1").learn(400)
    model.save_checkpoint("saved")
    model.save("model")
    model.save_replay_buffer("replay")
    both = [one.learn(400, reset_num_timesteps=False) for one in (model, LMCDQN.load_checkpoint("saved"))]
    np.testing.assert_array_equal(*(one.member_q_values(np.arange(16)) for one in both))
    with_replay, without = (LMCDQN.load("model", gym.make("FrozenLake-v1")) for _ in range(2))
    with_replay.load_replay_buffer("replay")
    for one in (with_replay, without):
        assert one.learn(800)._trainer.posterior.counts.problem().times.sum() == 1200


@pytest.mark.parametrize("route", ["load", "weights alone"])
def test_training_on_keeps_what_was_learned(route):
    env = gym.make("FrozenLake-v1")
    problem, model = FiniteMDP.from_gymnasium(env.unwrapped, 100), deep(env, seed=1).learn(6000)
    model.save("model")
    if route == "load":
        again = LMCDQN.load("model", env)
    else:
        (again := deep(env, seed=2)).set_parameters("model")
    before, after = (
        problem.evaluate(one.predict(np.arange(16), deterministic=True)[0]) for one in (model, again.learn(1000))
    )
    assert before > 0.6 and after > before - 0.15


def test_weights_that_were_given_do_not_outlast_the_data():
    (model := deep(TimeLimit(Line(6, 3), 20))).set_parameters(deep(TimeLimit(Line(6, 3), 20), seed=5).get_parameters())
    np.testing.assert_allclose(model.learn(1600).q_values(np.arange(1, 6))[:, 0], 0.99 ** np.arange(5), atol=0.02)


def test_a_bonus_that_a_subclass_adds_to_batches_is_counted():
    class Bonus(LMCDQN):
        def _prepare(self, batches):
            batches.returns = batches.returns + 5

    assert deep(TimeLimit(Line(6, 3), 20), Bonus, gamma=0.5).learn(600).q_values(3).max() == pytest.approx(10, abs=0.01)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"policy_kwargs": {"net_arch": [6]}}, "`net_arch` is"),
        ({"n_steps": 3}, "`n_steps` is 3"),
        ({"replay_buffer_class": ReplayBuffer}, "the replay buffer"),
    ],
)
def test_what_is_no_table_trains_on_minibatches_and_says_so(settings, cause):
    with pytest.warns(UserWarning, match=f"because {cause}.*minibatches"):
        model = deep(TimeLimit(Line(6, 3), 20), **settings)
    before = model.q_values(3)
    assert 0 < np.abs(model.learn(200).q_values(3) - before).max() < 30
    with pytest.raises(InputError, match="samples a posterior"):
        model.q_draws(3)


def test_an_extractor_that_will_not_be_trained_is_named_at_once():
    with pytest.warns(UserWarning) as caught:
        deep(FakeImageEnv(screen_height=40, screen_width=40), policy="CnnPolicy", buffer_size=100)
    assert any("can't train a features extractor" in str(one.message) for one in caught)


def test_plan_solves_the_counted_problem_to_the_end():
    planned = deep(TimeLimit(Line(60, 30), 200)).learn(1500).plan(lambda obs, action, next_obs: next_obs == 0, 2000)
    assert planned.q_values(30).max() == pytest.approx(0.99**29, abs=1e-4)


def test_several_envs_try_different_actions():
    def states(n_envs):
        envs = make_vec_env("sb3_lmc/DeepSea-v0", n_envs, env_kwargs={"size": 12})
        return len(deep(envs).learn(24 * n_envs)._trainer.posterior.counts.states)

    assert states(16) > 2 * states(1)


def test_an_older_file_of_the_same_replay_adds_no_counts():
    model = deep("FrozenLake-v1").learn(80)
    model.save_replay_buffer("replay")
    model.learn(80).load_replay_buffer("replay")
    assert model.learn(16)._trainer.posterior.counts.problem().times.sum() <= 176


def test_an_untrained_agent_draws_from_its_prior():
    assert deep(Bandit()).q_draws(0, 400).std() == pytest.approx(40, rel=0.1)


def test_real_numbers_are_sent_to_the_explorer():
    with pytest.warns(UserWarning, match="finite problems.*explore") as caught:
        deep("MountainCar-v0").learn(200)
    assert len(caught) == 1
