"""What a log gives beside its guarantee, and what the range of a return adds to that."""

import numpy as np
import pandas as pd
import pytest

from benchmarks import log_estimates
from benchmarks.certificate_soundness import random_log
from sb3_lmc.certificates import certify_log
from sb3_lmc.common.checks import InputError
from sb3_lmc.confidence.betting import lower_bound_on_mean
from sb3_lmc.envs.finite import RandomMDP
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.mdp.outcomes import from_table


def test_a_given_policy_in_a_bandit_gets_the_textbook_interval():
    rewards = np.random.default_rng(0).random(2000)
    log = pd.DataFrame({"state": "s", "action": ["a", "b"] * 1000, "reward": rewards})
    result = certify_log(log, 1, (0, 1), policy={"s": "a"}, reward_noise=True)
    mean, margin = rewards[::2].mean(), 1.96 * rewards[::2].std() / np.sqrt(1000)
    assert result.approximate == pytest.approx((mean, mean - margin, mean + margin), abs=1e-4)
    assert result.to_dict()["approximate"]["guaranteed"] is False and "no guarantee" in str(result)


def test_the_interval_matches_the_spread_of_the_estimate_over_many_steps():
    mdp, table = RandomMDP(4, 2, 12, termination=0.1, random_start=True, outcome_rewards=True).mdp, [0, 1, 1, 0]
    logs = (random_log(mdp, 600, np.random.default_rng(seed)) for seed in range(100))
    found = np.array([certify_log(log, 12, (0, 1), 0.05, table, True).approximate for log in logs])
    assert found[:, 0].mean() == pytest.approx(mdp.evaluate(table), abs=found[:, 0].std() / 2)
    assert (found[:, 2] - found[:, 1]).mean() == pytest.approx(2 * 1.96 * found[:, 0].std(), rel=0.3)


def test_a_policy_that_was_chosen_by_chance_is_not_flattered():
    random = np.random.default_rng(0)
    log = pd.DataFrame(random.integers((40, 10, 2), size=(10_000, 3)), columns=["state", "action", "reward"])
    flattered = log.groupby(["state", "action"])["reward"].mean().groupby("state").max().mean()
    value, low, high = certify_log(log, 1, (0, 1), reward_noise=True).estimated.approximate
    assert flattered > 0.63 and low < 0.5 < high < flattered and value == pytest.approx(0.5, abs=0.05)


def test_an_action_with_no_data_could_pay_anything():
    log = pd.DataFrame({"state": ["s", "t"] * 500, "action": "a", "reward": 0.5})
    _, low, high = certify_log(log, 1, (0, 1), policy={"s": "a", "t": "b"}).approximate
    assert (low, high) == pytest.approx((0.25, 0.75), abs=0.01)


def test_a_ring_gets_a_narrow_interval_where_the_guarantee_says_nothing():
    for _, width, error, guarantee in log_estimates.trial(log_estimates.ring, 0):
        assert abs(error) < width < 0.2 and guarantee > 0.9


def test_the_range_of_a_return_bounds_a_task_that_pays_once():
    # A step reaches the goal, which pays 1, with probability 0.1. The other action gives up.
    outcomes = [[[(0.1, 1, 1, True), (0.9, 0, 0, False)], [(1.0, 1, 0, True)]], [[(1.0, 1, 0, True)]] * 2]
    mdp = FiniteMDP.from_outcomes(from_table(outcomes, 2, 2), 2, 2, 50)
    log, value = random_log(mdp, 5000, np.random.default_rng(0)), 1 - 0.9**50
    loose, tight = (certify_log(log, 50, (0, 1), stationary=True, return_range=one) for one in (None, (0, 1)))
    assert loose.high > 2 and loose.low <= tight.low <= value <= tight.high <= 1 + 1e-9 and tight.bound < 0.2
    # The logger reaches the goal before it gives up with probability 0.05 / 0.55.
    assert tight.logging_value.low < 1 / 11 < tight.logging_value.high < tight.logging_value.low + 0.03
    with pytest.raises(InputError, match=r"row \d+: the episode that ends here returned 1, outside `return_range`"):
        certify_log(log, 50, (0, 1), return_range=(0, 0.5))


def test_the_bound_on_a_batchs_mean():
    # With all samples 1, only the boldest of the 8 bettors matters: (0.01 + 0.99/m)¹⁰⁰ = 8/δ.
    assert lower_bound_on_mean(np.ones(100), 0.01) == pytest.approx(0.99 / (800**0.01 - 0.01), abs=1e-3)
    draws = np.random.default_rng(0).random((100, 50)) < 0.1
    assert sum(lower_bound_on_mean(1.0 * one, 0.2) > 0.1 for one in draws) <= 0.2 * 100
