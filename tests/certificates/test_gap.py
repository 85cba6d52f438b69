"""`certify_gap`, and the benchmark's soundness check of every rule that shares its evidence."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO

from benchmarks import certificate_soundness as soundness
from sb3_lmc import BPIUCRL, LSVIUCB, ULMCDQN, EpsilonDQN
from sb3_lmc.certificates import certify_gap, certify_log, certify_value
from sb3_lmc.common.checks import InputError

FAST = {"stationary": True, "simulate": True, "seed": 0}


def river():
    return gym.make("sb3_lmc/RiverSwim3-v0")


MDP = river().unwrapped.mdp


@pytest.mark.parametrize("rule", soundness.RULES)
def test_no_bound_fails_even_with_the_smallest_balls_that_hold_the_truth(rule):
    assert soundness.tally(rule, range(1, 256, 17), tight=True)[0] == 0


@pytest.mark.parametrize("rule", [soundness.from_untidy_log, soundness.logging_policy])
def test_no_bound_fails_on_logs_that_are_sorted_cut_short_or_stripped_of_columns(rule):
    assert soundness.tally(rule, range(1, 256, 13), tight=False)[0] == 0


@pytest.mark.parametrize("step", ["stay", "the start's ball", "the variance term λm/4"])
def test_the_check_catches_a_step_left_out(step):
    with soundness.without(step):
        assert any(soundness.tally(soundness.OMISSIONS[step][-1][0], [seed], tight=True)[0] for seed in range(64))


def test_a_good_policy_is_certified_by_stepping():
    result = certify_gap(MDP.optimal_policy(), river(), 0.2, stationary=True, seed=0)
    assert result.certified and not result.simulated and result.at_least == 0 and not result.improvements
    assert result.low <= MDP.optimal_value() <= result.high and "So it is within 0.2" in str(result)
    np.testing.assert_array_equal(result.table, MDP.optimal_policy())


@pytest.mark.parametrize("policy", [[1, 1, 0], lambda state: int(state < 2), {0: 1, 1: 1, 2: 0}])
def test_a_poor_policy_is_refuted_and_told_where_to_improve(policy):
    result, value = certify_gap(policy, river(), 0.3, **FAST), MDP.evaluate([1, 1, 0])
    assert not result.certified and 0.3 < result.at_least <= MDP.evaluate(result.better) - value <= result.bound
    assert (result.improvements[0].state, result.improvements[0].action) == (2, 1)
    assert json.loads(result.to_json())["improvements"][0]["state"] == 2 and "not within" in str(result)


def test_a_spent_budget_is_undecided_and_estimates_the_rest():
    whole = certify_gap(MDP.optimal_policy(), river(), 0.05, **FAST)
    part = certify_gap(MDP.optimal_policy(), river(), 0.05, max_episodes=whole.episodes // 5, **FAST)
    assert part.episodes == whole.episodes // 5 and "undecided" in str(part)
    assert 0.5 < (part.episodes + part.episodes_needed) / whole.episodes < 2


def test_models_are_tabulated():
    agent = BPIUCRL("TabularPolicy", river())
    agent.policy.table[2:4] = 1
    np.testing.assert_array_equal(certify_gap(agent, river(), 9, **FAST).table, agent.policy.table)
    model = PPO("MlpPolicy", river(), policy_kwargs={"net_arch": []})
    with torch.no_grad():
        model.policy.action_net.weight[:] = torch.tensor([[1.0, 1, 3], [3, 3, 1]]).log()
    assert certify_gap(model, river(), 9, **FAST).table.tolist() == [[1, 1, 0]] * 6
    odds = certify_gap(model, river(), 9, deterministic=False, **FAST).table
    np.testing.assert_allclose(odds[..., 1], [[0.75, 0.75, 0.25]] * 6, atol=1e-6)


def test_a_dqn_agents_own_env_counts_as_unwrapped():
    model = EpsilonDQN("MlpPolicy", river(), buffer_size=10, backend="torch")
    gap = certify_gap(model, model.get_env(), 0.5, **FAST)
    value = certify_value(model, model.get_env(), (0, 6), max_episodes=2)
    assert gap.simulated and gap.env == value.env == "sb3_lmc/RiverSwim3-v0" and not value.by_monitor


def test_the_table_is_what_predict_plays():
    class Contrary(BPIUCRL):
        def predict(self, *args, **kwargs):
            actions, state = super().predict(*args, **kwargs)
            return 1 - actions, state

    contrary = Contrary("TabularPolicy", river())
    contrary.policy.table[2, 1] = 1
    np.testing.assert_array_equal(certify_gap(contrary, river(), 9, **FAST).table, 1 - contrary.policy.table)
    log = soundness.random_log(MDP, 20, np.random.default_rng(0))
    logged = certify_log(log, 6, (0, 1), policy=contrary, states=3, actions=2).policy
    assert (logged.action(2, 0), logged.action(2, 1)) == (1, 0)

    shifted = gym.wrappers.TransformObservation(river(), lambda s: np.array([s + 1]), gym.spaces.Box(1, 3, (1,), int))
    linear = LSVIUCB("LinearPolicy", shifted)
    linear.policy._actions = lambda steps, seen, deterministic: np.ravel(seen) == 1
    assert certify_gap(linear, shifted, 9, reward_range=(0, 1), max_episodes=1).table.tolist() == [[1, 0, 0]] * 6

    one_hot, other = (gym.make("sb3_lmc/RiverSwim3-v0", observation=kind) for kind in ("one_hot", "thermometer"))
    with pytest.raises(InputError, match="not the one_hot encoding"):
        certify_gap(BPIUCRL("TabularPolicy", one_hot), other, 9, **FAST)


def test_a_model_with_a_memory_is_refused_with_advice_that_works():
    def coded():  # The explore preset keeps a memory only for categorical observations.
        space = gym.spaces.MultiDiscrete([3] * 4)
        return gym.wrappers.TransformObservation(river(), lambda state: np.full(4, state), space)

    model = ULMCDQN("MlpPolicy", coded(), preset="explore", memory=True, learning_starts=40, seed=0).learn(60)
    settings = {"epsilon": 9, "horizon": 4, "reward_range": (0, 1), "max_episodes": 1}
    with pytest.raises(InputError, match=r"carries a `state`.*load it with `memory=False`"):
        certify_gap(model, coded(), **settings)
    model.save("model")
    assert certify_gap(ULMCDQN.load("model", memory=False), coded(), **settings).certified


def test_what_is_not_a_table_is_refused():
    random = np.random.default_rng(0)
    for policy, message in (
        (lambda _: int(random.random() < 0.02), "memory or randomness.*certify_value"),
        (RecurrentPPO("MlpLstmPolicy", river(), policy_kwargs={"lstm_hidden_size": 2}), "carries a `state`"),
        (lambda _: 2, "Actions are from 0 to 1"),
        ({0: 1}, "no action for state 1"),
        (BPIUCRL("TabularPolicy", "sb3_lmc/RiverSwim-v0"), "observation_space"),
    ):
        with pytest.raises(InputError, match=message):
            certify_gap(policy, river(), 0.1, **FAST)


DICE = np.random.default_rng(0)


@pytest.mark.parametrize("draw", [lambda: DICE.random(), np.random.random, lambda: torch.rand(1).item()])
def test_randomness_that_is_too_rare_to_show_is_found_by_its_draws(draw):
    with pytest.raises(InputError, match="draws random numbers"):
        certify_gap(lambda _: int(draw() > 1e-12), river(), 0.1, **FAST)


def test_a_function_that_reads_the_env_is_found_out():
    env = river()
    env.reset()

    class Wrapped:
        def predict(self, observation, deterministic):
            return int(env.unwrapped._step < 5), None

    for policy in (lambda _: int(env.unwrapped._step < 5), Wrapped()):
        with pytest.raises(InputError, match="of a real episode"):
            certify_gap(policy, env, 0.1, **FAST)
    assert certify_gap(lambda _: env.action_space.n - 1, env, 0.5, stationary=True, seed=0).certified


def test_a_function_that_holds_the_env_is_watched_while_it_is_explored():
    env = gym.wrappers.RecordEpisodeStatistics(river())
    with pytest.raises(InputError, match="reads the env"):
        certify_gap(lambda _: int(env.episode_count < 600), env, 1e-3, max_episodes=200, seed=0)


def test_the_estimates_come_close_to_the_exact_values():
    policy = np.full((6, 3, 2), (0.1, 0.9))
    value = MDP.evaluate(policy)
    gap = MDP.optimal_value() - value
    result = certify_gap(policy, river(), gap + 0.05, **FAST)
    assert (result.estimate, result.estimated_gap) == pytest.approx((value, gap), abs=0.02)
