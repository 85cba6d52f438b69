"""`certify_value` and `certify_better`."""

import json
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from benchmarks.certificate_costs import Lottery
from sb3_lmc import BPIUCRL
from sb3_lmc.certificates import certify_better, certify_gap, certify_value
from sb3_lmc.common.checks import InputError


def small():
    return {"policy_kwargs": {"net_arch": [4]}, "seed": 0}


def idle(_):
    return 0


def river():
    return gym.make("sb3_lmc/RiverSwim3-v0")


class Counter(gym.Env):
    """Shows its step, and pays the action, for three steps. Only action 1 is legal."""

    observation_space, action_space, horizon = gym.spaces.Box(0, 3, (1,)), gym.spaces.Discrete(2), 3

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps, np.float32), float(action), self.steps == 3, False, {}

    def action_masks(self):
        return np.array([False, True])


def test_a_perfect_score_takes_a_hundred_episodes():
    result = certify_value(lambda _: 1, Counter(), (0, 3), width=0.15)
    # Each episode multiplies the wealth at the mean 0.95 by at most 1 + 0.75 × 0.05 / 0.95, and it must reach 40.
    assert np.log(40) / np.log(1 + 0.75 * 0.05 / 0.95) <= result.episodes <= 110
    assert result.certified and result.mean == result.high == 3 and 2.85 <= result.low < 2.86
    assert "between 2.85" in str(result) and json.loads(result.to_json("out.json"))["low"] == result.low


@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
def test_short_episodes_that_pay_more_do_not_come_first(wrap):
    env = wrap(DummyVecEnv([Lottery] * 32))
    results = [certify_value(idle, env, (0, 1), max_episodes=12, seed=seed) for seed in range(25)]
    # In the order of ending, these twelve would nearly all be wins.
    assert np.mean([one.mean for one in results]) == pytest.approx(0.3, abs=0.08)
    assert sum(not one.low <= 0.3 <= one.high for one in results) <= 1


@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
def test_a_horizon_cuts_long_episodes_and_drops_none(wrap):
    result = certify_value(idle, wrap(DummyVecEnv([Lottery] * 4)), (0, 1), max_episodes=600, horizon=2, seed=0)
    assert result.episodes == 600 and result.mean == pytest.approx(0.3, abs=0.06)


def test_tables_functions_and_step_dependent_agents_get_their_exact_value():
    env = river()
    agent = BPIUCRL("TabularPolicy", env)
    agent.policy.table[:4] = 1
    uniform = np.full((6, 3, 2), 0.5)
    for policy, table in ((agent, agent.policy.table), (uniform, uniform), ([1, 1, 1],) * 2, (lambda _: 1, [1, 1, 1])):
        result = certify_value(policy, DummyVecEnv([river] * 3), (0, 6), width=0.25, seed=0)
        assert result.low <= env.unwrapped.mdp.evaluate(table) <= result.high <= result.low + 0.25


def test_a_threshold_or_a_comparison_stops_it_as_soon_as_it_is_decided():
    result = certify_value(lambda _: 1, Counter(), (0, 3), threshold=1)
    assert result.above and result.history[-2][1] <= 1 < result.low
    assert certify_value(idle, Counter(), (0, 3), threshold=1).above is False
    lead = certify_better(idle, lambda step: int(step[0] == 1), DummyVecEnv([Counter] * 3), (0, 3))
    assert lead.above is False and lead.mean == -1 and lead.low <= -1 <= lead.high < 0
    tie = certify_better(idle, idle, Counter(), (0, 3), max_episodes=20)
    assert tie.above is None and not tie.certified and tie.episodes == 20 and "undecided" in str(tie)


def test_masks_memory_and_continuous_actions():
    assert (
        certify_value(MaskablePPO("MlpPolicy", Counter(), **small()), Counter(), (0, 3), 0.1, None, None, False, 8).mean
        == 3
    )
    recurrent, calls = RecurrentPPO("MlpLstmPolicy", Counter(), policy_kwargs={"lstm_hidden_size": 2}), []
    predict = recurrent.predict
    recurrent.predict = lambda x, **kw: calls.append((kw["state"] is None, *kw["episode_start"])) or predict(x, **kw)
    certify_value(recurrent, Counter(), (0, 3), max_episodes=2)
    assert calls == [(True, True), (False, False), (False, False), (False, True), (False, False), (False, False)]
    swinging = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, **small())
    assert -85 < certify_value(swinging, "Pendulum-v1", (-85, 0), max_episodes=3, horizon=5).mean < 0


def test_normalising_is_frozen_and_the_envs_own_rewards_count():
    env = VecNormalize(DummyVecEnv([Counter]))
    before = env.obs_rms.count
    assert certify_value(lambda _: 1, env, (0, 3), max_episodes=5).mean == 3
    assert env.obs_rms.count == before and env.training and env.norm_reward


def test_every_running_normaliser_is_frozen_and_put_back():
    inner = gym.wrappers.NormalizeObservation(Counter())
    outer = gym.wrappers.NormalizeReward(inner)
    outer.update_running_mean, before = False, inner.obs_rms.count
    certify_value(idle, outer, (0, 3), max_episodes=2)
    assert inner.obs_rms.count == before and inner.update_running_mean and not outer.update_running_mean


def test_a_certificate_says_when_it_counts_a_monitors_rewards():
    clipped = gym.wrappers.TransformReward(Monitor(Counter()), lambda reward: reward / 2)
    with pytest.warns(UserWarning, match="recorded a return of 3, and the wrappers around it paid 1.5"):
        inside = certify_value(lambda _: 1, clipped, (0, 3), max_episodes=5)
    assert inside.mean == 3 and inside.to_dict()["by_monitor"] and "as its Monitor records it" in str(inside)
    assert "not those of the wrappers" in inside.assumptions[-1]
    outside = certify_value(lambda _: 1, Monitor(clipped), (0, 3), max_episodes=5)
    assert outside.mean == 1.5 and "Monitor" not in outside.to_json()


class Coin(gym.Env):
    """Tosses with a generator that `reset` doesn't seed."""

    observation_space, action_space, horizon = gym.spaces.Discrete(1), gym.spaces.Discrete(1), 1

    def __init__(self, toss):
        self.toss = toss

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(self.toss() < 0.5), True, False, {}


@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState, random.Random])
def test_envs_that_were_seeded_alike_draw_apart(generator):
    def twins():
        return DummyVecEnv([lambda: Coin(generator(0).random)] * 64)

    # With one shared stream, the mean of one round would be 0 or 1.
    assert 0.3 < certify_value(idle, twins(), (0, 1), max_episodes=64, seed=0).mean < 0.7
    settings = {"reward_range": (0, 1), "reward_noise": True, "seed": 0}
    gap = certify_gap([0], twins(), 1e-9, max_episodes=64, **settings)
    agent = BPIUCRL("TabularPolicy", twins(), 1e-9, **settings).learn(64)
    assert gap.low < 0.5 < gap.high and 0.3 < agent.estimated_mdp().optimal_value() < 0.7


def test_workers_draw_apart_from_the_global_generator():
    def build():
        np.random.seed(0)
        return Coin(lambda: np.random.random())

    env = SubprocVecEnv([build] * 2, start_method="fork")
    certify_value(idle, env, (0, 1), max_episodes=2, seed=0)
    first, second = np.array([env.step(np.zeros(2, int))[1] for _ in range(30)]).T
    env.close()
    assert (first != second).any()


def test_shared_random_numbers_that_cannot_be_reseeded_is_refused():
    tosses = np.random.default_rng(0).random(100).tolist()
    with pytest.raises(InputError, match="replay the same random numbers"):
        certify_value(idle, DummyVecEnv([lambda: Coin(iter(tosses).__next__)] * 4), (0, 1), threshold=0.5)


def test_each_policy_sees_the_observations_that_it_is_for():
    class Trained:
        def predict(self, seen, state, episode_start, deterministic):
            return (seen[:, 0] > -9.5).astype(int), None

    def rule(seen):
        return int(seen[0] > 0.5)

    env, model = VecNormalize(DummyVecEnv([Counter]), clip_obs=99), Trained()
    env.obs_rms.mean[:] = 10
    with pytest.raises(InputError, match="Set `other_vec_normalize`"):
        certify_better(model, rule, env, (0, 3), vec_normalize=True)
    settings = {"max_episodes": 2, "vec_normalize": True, "other_vec_normalize": False}
    assert certify_better(model, rule, env, (0, 3), **settings).mean == 0
    assert certify_better(rule, model, Counter(), (0, 3), max_episodes=2, other_vec_normalize=env).mean == 0
    assert certify_better(model, model, Counter(), (0, 3), max_episodes=2, vec_normalize=env).mean == -1


def test_reaching_the_width_does_not_decide_a_threshold():
    result = certify_value(lambda _: 1, Counter(), (0, 6), width=3, threshold=3)
    assert result.high - result.low <= 3 and result.above is None and not result.certified


def test_whole_games_are_counted_and_not_lives():
    class Lives(gym.Wrapper):
        was_real_done = True

        def step(self, action):
            self.seen, reward, self.was_real_done, _, info = self.env.step(action)
            return self.seen, reward, True, False, info

        def reset(self, **kwargs):
            return self.env.reset(**kwargs) if self.was_real_done else (self.seen, {})

    env = Lives(Monitor(Counter()))
    env.reset()
    env.step(0)
    assert certify_value(lambda _: 1, env, (0, 3), max_episodes=4).mean == 3


def test_a_seed_fixes_the_run_and_the_global_generators_are_left_alone():
    dithering = DQN("MlpPolicy", Counter(), buffer_size=1, **small())
    dithering.exploration_rate = 0.5

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    for model in (PPO("MlpPolicy", Counter(), **small()), dithering):
        before = states()
        runs = [
            certify_value(model, Counter(), (0, 3), deterministic=False, max_episodes=15, seed=s) for s in (0, 0, 1)
        ]
        assert runs[0] == runs[1] != runs[2] and states() == before


def test_a_policy_that_changes_gets_no_interval():
    calls = iter(range(10**6))
    result = certify_value(lambda _: int(next(calls) > 90), Counter(), (0, 3), max_episodes=3000)
    assert result.violation and not result.certified and (result.low, result.high) == (0, 3)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Counter, {"return_range": (0, 2)}, "Episode 1 returned 3, outside `return_range`"),
        (lambda: gym.wrappers.TransformReward(Counter(), lambda _: np.nan), {}, "returned nan"),
        (lambda: gym.make("CliffWalking-v1"), {}, "no time limit"),
        (Counter, {"deterministic": False}, "is for a model"),
        (Counter, {"vec_normalize": True}, "True if the env has one"),
        (Counter, {"threshold": 4}, "`threshold` must be above 0.0 and below 3"),
        (Counter, {"return_range": 3}, "`return_range` must be a pair"),
        (Counter, {"policy": [0, 1]}, "a table needs finite states"),
    ],
)
def test_errors(env, settings, message):
    with pytest.raises(InputError, match=message):
        certify_value(**{"policy": lambda _: 1, "env": env(), "return_range": (0, 3), **settings})
