"""The tabular agents as SB3 algorithms."""

import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecMonitor

from sb3_lmc import BPIUCBVI, BPIUCRL, RFUCRL, UCBVI, RFExpress, RFRLExplore
from sb3_lmc.common.checks import InputError
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.mdp.encodings import KINDS

pytestmark = pytest.mark.filterwarnings("ignore:.*`Monitor`", "ignore:Training and eval env")

AGENTS = [BPIUCBVI, BPIUCRL, RFExpress, RFUCRL, UCBVI, RFRLExplore]
FAST = {"simulate": True, "replan_growth": 0.05}
FOREVER = 10**20


def river(n_states=4, horizon=8, **kwargs):
    return gym.make("sb3_lmc/RiverSwim-v0", n_states=n_states, horizon=horizon, **kwargs)


def gap(mdp, policy):
    return mdp.optimal_value() - mdp.evaluate(policy.table)


def test_the_published_rules_certify_and_ours_need_a_thousand_times_fewer_episodes():
    env = river(6, 20)
    for published, ours, expected in ((BPIUCBVI, BPIUCRL, 2.0e10), (RFExpress, RFUCRL, 1.1e13)):
        slow = published("TabularPolicy", env, seed=0, **FAST).learn(FOREVER)
        fast = ours("TabularPolicy", env, threshold="mixture", seed=0, **FAST).learn(FOREVER)
        assert slow.certificate.episodes == pytest.approx(expected, rel=0.15)
        assert slow.certificate.episodes > 1000 * fast.certificate.episodes
        for model in (slow, fast):
            assert model.certificate.certified and model.certificate.simulated
            assert gap(env.mdp, model.plan(env.mdp) if published is RFExpress else model.policy) <= 0.1


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("simulate", [False, True])
def test_a_second_learn_carries_on_and_one_seed_fixes_the_run(agent, simulate):
    def build(seed):
        return agent("TabularPolicy", river(), seed=seed, simulate=simulate)

    whole = build(0).learn(2400)
    halves = build(0).learn(1200 if simulate else 1203)
    halves.learn(2400 - halves.num_timesteps, reset_num_timesteps=False)
    assert (whole.num_timesteps, whole.episodes) == (halves.num_timesteps, halves.episodes) == (2400, 300)
    np.testing.assert_array_equal(whole.counts, halves.counts)
    assert (whole.counts != build(1).learn(2400).counts).any()
    assert whole.learn(800).episodes == 400


@pytest.mark.parametrize("agent", AGENTS)
def test_a_loaded_agent_is_the_saved_one(agent):
    model = agent("TabularPolicy", river(), seed=0, stationary=True, **FAST).learn(4000)
    model.save("model")
    bare, loaded = agent.load("model"), agent.load("model", river())
    assert bare.certificate == model.certificate
    np.testing.assert_array_equal(bare.policy.table, model.policy.table)
    for one in (model, loaded):
        one.learn(4000, reset_num_timesteps=False)
    np.testing.assert_array_equal(loaded.counts, model.counts)
    assert loaded.certificate == model.certificate
    pickled = {
        key for key, value in json.loads(zipfile.ZipFile("model.zip").read("data")).items() if ":type:" in str(value)
    }
    assert pickled <= {
        *("policy_class", "observation_space", "action_space"),
        *("_last_episode_starts", "ep_info_buffer", "ep_success_buffer"),
    }


def test_settings_can_change_under_the_counts_unless_they_define_them():
    model = BPIUCRL("TabularPolicy", river(), epsilon=0.5, seed=0, **FAST).learn(FOREVER)
    model.save("model")
    bound = model.certificate.bound
    assert BPIUCRL.load("model", threshold="mixture").certificate.bound < bound
    assert BPIUCRL.load("model", delta=1e-9).certificate.bound > bound
    tighter = BPIUCRL.load("model", river(), epsilon=0.2)
    assert not tighter.certificate.certified and tighter.learn(FOREVER).certificate.bound <= 0.2
    model.delta = 1e-9
    assert model.certificate.delta == 0.1
    assert model.learn(FOREVER).certificate.delta == 1e-9 and model.num_timesteps > 0
    with pytest.raises(InputError, match="gathered with `stationary`"):
        BPIUCRL.load("model", stationary=True)
    other = gym.make("sb3_lmc/RandomMDP-v0", n_states=4, n_actions=2, horizon=8)
    with pytest.raises(InputError, match="another model"):
        model.set_env(other)
    assert model.learn(8).certificate.certified


@pytest.mark.parametrize("simulate", [False, True])
def test_borrowed_counts_do_not_replay_their_own_random_numbers(simulate):
    def build():
        return UCBVI("TabularPolicy", gym.make("sb3_lmc/RandomMDP-v0", n_actions=1), seed=0, simulate=simulate)

    first, second = build().learn(500), build()
    second.set_parameters(first.get_parameters())
    np.testing.assert_array_equal(second.counts, first.counts)
    assert (second.learn(500).counts != 2 * first.counts).any()


def test_evaluating_with_a_fixed_seed_between_learn_calls_does_not_replay_random_numbers():
    coin = FiniteMDP(np.full((2, 1, 2), 0.5), np.tile([0.0, 1.0], (2, 1, 1)), 1)
    env = gym.make("sb3_lmc/FiniteMDP-v0", mdp=coin)
    model = BPIUCRL("TabularPolicy", env, epsilon=0.01, seed=0)
    for _ in range(100):
        model.learn(3, reset_num_timesteps=False)
        env.reset(seed=0)
    lower, upper = model.value_bounds()
    assert lower[0, 0] < 0.5 < upper[0, 0] < lower[0, 0] + 0.3


def test_an_outer_time_limit_does_not_lengthen_an_inner_one():
    env = gym.wrappers.TimeLimit(gym.make("FrozenLake-v1", max_episode_steps=10), 30)
    assert BPIUCRL("TabularPolicy", env, simulate=True).horizon == 10
    with pytest.raises(InputError, match="ends its episodes by step 10"):
        BPIUCRL("TabularPolicy", env, horizon=30, simulate=True)


def test_data_that_came_after_the_plan_can_put_off_the_stop():
    env = gym.make("sb3_lmc/FiniteMDP-v0", mdp=FiniteMDP([[[1, 0]], [[0, 1]]], [[1], [0]], 1))
    model = BPIUCRL("TabularPolicy", env, reward_range=(0, 1), outcome_rewards=True, seed=0).learn(10**4)
    assert model._finished()
    # As when other envs bring a new outcome while a batch is under way.
    model._batch.remaining = 5
    model._counts.add(row=[0], state=[1], terminated=[False], reward=[0.0], count=[5])
    assert not model._finished()


@pytest.mark.parametrize("agent", [BPIUCBVI, BPIUCRL, RFExpress, RFUCRL, UCBVI])
@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
def test_several_envs_count_every_step(agent, wrap):
    env = wrap(make_vec_env("sb3_lmc/RandomMDP-v0", 3, env_kwargs={"termination": 0.3, "random_start": True}))
    model = agent("TabularPolicy", env, seed=0).learn(600)
    assert model.counts.sum() == 600


def test_envs_in_other_processes_still_show_their_model():
    env = SubprocVecEnv([lambda: Monitor(river())] * 2, start_method="fork")
    model = BPIUCRL("TabularPolicy", env, seed=0).learn(100).learn(60, reset_num_timesteps=False)
    env.close()
    assert model.reward_range == (0, 1) and model.counts.sum(axis=(1, 2)).tolist() == [20] * 8


@pytest.mark.parametrize("observation", KINDS)
def test_any_encoding_is_solved_and_evaluated(observation):
    env = gym.make("sb3_lmc/DeepSea-v0", size=5, observation=observation)
    model = BPIUCRL("TabularPolicy", env, epsilon=0.9, threshold="mixture", seed=0).learn(10**6)
    model.save("model")
    assert model.certificate.certified and not model.certificate.simulated
    assert evaluate_policy(BPIUCRL.load("model"), env, 2)[0] == pytest.approx(0.99)


class Lock(gym.Env):
    """No model, a random start and a noisy reward, which is better for the action that matches the first digit."""

    action_space = spaces.Discrete(2, start=5)

    def __init__(self, space, kind):
        self.observation_space, self.kind = space, kind

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.digits = self.np_random.integers(2, size=2).tolist()
        return self.kind(self.digits), {}

    def step(self, action):
        reward = self.np_random.uniform(-1, 1) + 3 * (action - 5 == self.digits[0])
        return self.reset()[0], reward, False, False, {}


@pytest.mark.parametrize(
    "env", [Lock(spaces.MultiDiscrete([2, 2]), np.array), Lock(spaces.Tuple([spaces.Discrete(2)] * 2), tuple)]
)
def test_a_users_own_env_is_certified(env):
    settings = {"horizon": 2, "reward_range": (-1, 4), "reward_noise": True, "threshold": "mixture"}
    model = BPIUCRL("TabularPolicy", env, epsilon=3, replan_growth=0.1, seed=0, **settings).learn(10**6)
    assert model.certificate.certified
    assert model.policy.table.tolist() == [[0, 0, 1, 1]] * 2
    lower, upper = model.value_bounds()
    assert (lower <= [[6], [3]]).all() and (upper >= [[6], [3]]).all()
    assert model.estimated_mdp().optimal_value() == pytest.approx(6, abs=0.3)
    assert evaluate_policy(model, gym.wrappers.TimeLimit(env, 2), 50)[0] == pytest.approx(6, abs=0.5)


def test_gymnasiums_blackjack_runs():
    model = BPIUCRL("TabularPolicy", "Blackjack-v1", horizon=5, reward_range=(-1, 1), reward_noise=True, seed=0)
    assert model.learn(200).counts.shape == (5, 32 * 11 * 2, 2) and model.counts.sum() == 200


def test_evaluating_on_the_training_env_adds_no_false_transition():
    env = gym.make("sb3_lmc/DoubleChain-v0", slip=0, horizon=6)
    model = BPIUCRL("TabularPolicy", env, seed=0).learn(100, EvalCallback(env, n_eval_episodes=1, eval_freq=10))
    for _ in range(5):
        model.learn(3, reset_num_timesteps=False)
        evaluate_policy(model, env, 1)
    tried = model.counts > 0
    assert model.counts.sum() == 115
    np.testing.assert_array_equal(model.estimated_mdp().transitions[tried], np.stack([env.mdp.transitions] * 6)[tried])


def test_the_log_and_the_progress_bar_show_the_bound_falling(capsys):
    model = BPIUCRL("TabularPolicy", river(), seed=0, **FAST)
    model.set_logger(configure("log", ["json"]))
    model.learn(FOREVER, progress_bar=True)
    with open("log/progress.json") as log:
        rows = [json.loads(line) for line in log]
    assert rows[0]["train/bound"] > 1 and rows[-1]["train/bound"] == model.certificate.bound <= 0.1
    assert rows[-1]["rollout/ep_len_mean"] == 8
    assert f"bound {model.certificate.bound:.4g}" in capsys.readouterr().err


def test_a_callback_fires_once_a_simulated_batch_and_can_stop():
    sizes = []

    def callback(local, _):
        sizes.append(local["batch_episodes"])
        return len(sizes) < 6

    BPIUCRL("TabularPolicy", river(), simulate=True, replan_growth=1).learn(FOREVER, callback)
    assert sizes == [1, 1, 2, 4, 8, 16]


def test_a_huge_budget_without_batches_gets_a_warning():
    with pytest.warns(UserWarning, match="replan_growth=0.02"):
        BPIUCRL("TabularPolicy", river(), simulate=True).learn(FOREVER, lambda *_: False)


@pytest.mark.parametrize("stationary", [False, True])
def test_counts_stop_short_of_overflow(stationary):
    model = RFExpress("TabularPolicy", river(), epsilon=1e-9, simulate=True, replan_growth=1, stationary=stationary)
    with pytest.warns(UserWarning, match="overflow"):
        model.learn(10**30)
    assert not model.certificate.certified
    assert model.num_timesteps == 8 * model.episodes == sum(model.counts.ravel().tolist()) > 2**61


@pytest.mark.parametrize("agent", [RFExpress, RFUCRL, RFRLExplore])
def test_reward_free_agents_never_see_a_reward(agent):
    poisoned = gym.wrappers.TransformReward(river(), lambda _: np.nan)
    facts = {"fixed_start": True, "terminates": False, "seed": 0}
    blind, plain = (agent("TabularPolicy", env, **facts).learn(2000) for env in (poisoned, river()))
    np.testing.assert_array_equal(blind.counts, plain.counts)
    assert not plain.estimated_mdp().rewards.any()


@pytest.mark.parametrize("agent", [RFExpress, RFUCRL])
def test_one_exploration_plans_many_rewards(agent):
    env, random = river(), np.random.default_rng(0)
    model = agent("TabularPolicy", env, seed=0, **FAST).learn(FOREVER)
    for shape in [(4, 2), (8, 4, 2), (4, 2, 4), (8, 4, 2, 4)]:
        rewards = random.uniform(-3, 7, shape)
        truth, policy = FiniteMDP(env.mdp.transitions, rewards, 8), model.plan(rewards)
        assert policy.bound == pytest.approx(model.certificate.bound * (max(rewards.max(), 0) - min(rewards.min(), 0)))
        assert gap(truth, policy) < 1e-3
        assert policy.predict(0)[0] == policy.table[0, 0]
    with pytest.raises(InputError, match="must have shape"):
        model.plan(np.ones(4))
    with pytest.raises(InputError, match="outcome_rewards=True"):
        agent("TabularPolicy", env, outcome_rewards=False).plan(rewards)


@pytest.mark.parametrize(("simulate", "n_envs"), [(True, 1), (False, 1), (False, 3)])
def test_rf_rl_explore_builds_its_model_from_the_pool_alone(simulate, n_envs):
    env = make_vec_env("sb3_lmc/DeepSea-v0", n_envs, env_kwargs={"size": 5, "observation": "index"})
    model = RFRLExplore("TabularPolicy", env, euler_episodes=20, model_episodes=900, simulate=simulate, seed=0)
    model.learn(10**6)
    mdp = env.envs[0].unwrapped.mdp
    assert model.counts.sum(axis=(1, 2)).tolist() == [900] * 5
    assert 0 <= model.episodes - (5 * 25 * 20 + 900) < n_envs
    assert model.certificate is None and model.plan(mdp).bound == np.inf
    assert gap(mdp, model.plan(mdp)) == 0


def test_ucbvi_learns_what_an_untrained_agent_does_not():
    env = river(6, 20)
    gaps = [
        gap(env.mdp, UCBVI("TabularPolicy", env, bonus_scale=scale, simulate=True, seed=0).learn(steps).policy)
        for scale, steps in ((1e-3, 0), (1e-3, 40_000))
    ]
    assert gaps[0] > 3 and gaps[1] < 0.05


def test_memory_follows_the_data():
    model = RFExpress("TabularPolicy", gym.make("sb3_lmc/DeepSea50-v0"), simulate=True).learn(500)
    assert model._counts.entries.nbytes < 50_000
