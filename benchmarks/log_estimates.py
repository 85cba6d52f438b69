"""How often `certify_log`'s approximate interval holds the truth, and how wide it is, at a nominal 90%.

python -m benchmarks.log_estimates [--logs 500] [--first-seed 10000]

The method was tuned on seeds below 10,000.
"""

import argparse

import numpy as np

from benchmarks.certificate_soundness import problem, random_log
from sb3_lmc.certificates import certify_log
from sb3_lmc.envs.finite import RandomMDP
from sb3_lmc.mdp import FiniteMDP, Outcomes

DELTA = 0.1


def small(seed):
    """The soundness check's problems, with rare outcomes and ties, and 30 to 3,000 episodes."""
    mdp, settings = problem(seed)
    return mdp, 3 * 10 ** (1 + seed % 3), settings


def large(seed):
    """5 to 40 states, 2 to 5 actions and 3 to 30 steps, with 5 to 200 rows for each state and action."""
    random = np.random.default_rng([seed, 2])
    n_states, n_actions, horizon = random.integers((5, 2, 3), (41, 6, 31)).tolist()
    noisy = bool(seed % 2)
    env = RandomMDP(n_states, n_actions, horizon, stationary=True, reward_noise=noisy, mdp_seed=seed)
    episodes = max(int(5 * 40 ** random.random() * n_states * n_actions / horizon), 10)
    return env.mdp, episodes, {"stationary": True, "reward_noise": noisy}


def noise(seed):
    """1 to 30 states and 2 to 20 actions that all pay by the toss of a coin, so that any choice is by chance."""
    random = np.random.default_rng([seed, 2])
    n_states, n_actions, rows = random.integers((1, 2, 5), (31, 21, 60)).tolist()
    row, paid = np.divmod(np.arange(2 * n_states * n_actions), 2)
    outcomes = Outcomes(row, np.full(len(row), 0.5), row // n_actions, 1.0 * paid, np.ones(len(row), bool))
    mdp = FiniteMDP.from_outcomes(outcomes, n_states, n_actions, 1, np.full(n_states, 1 / n_states))
    return mdp, rows * n_states * n_actions, {"reward_noise": True}


def ring(seed):
    """50 states in a ring, 100 steps, and 125 rows for each state and action. A move goes the wrong way one time in
    five, and a state pays the more the nearer it is to state 25."""
    states = np.arange(50)
    odds = np.zeros((50, 2, 50))
    for action, move in enumerate((-1, 1)):
        odds[states, action, (states + move) % 50], odds[states, action, (states - move) % 50] = 0.8, 0.2
    pay = np.repeat(1 - abs(states - 25)[:, None] / 25, 2, axis=1)
    return FiniteMDP(odds, pay, 100, np.full(50, 0.02)), 125, {"stationary": True}


def ring_with_one_prize(seed):
    """The same ring, where only state 25 pays."""
    mdp, episodes, settings = ring(seed)
    return FiniteMDP(mdp.transitions, 1.0 * (mdp.rewards == 1), 100, mdp.start), episodes, settings


def true_value(mdp, policy):
    everywhere = np.zeros((mdp.horizon, mdp.n_states), bool)
    return mdp.evaluate(policy.over(range(mdp.n_states), range(mdp.n_actions), everywhere))


def trial(family, seed):
    """For `policy` and then `estimated`: whether the interval held, and as shares of the range its width, the
    estimate's error and the guarantee's width."""
    mdp, episodes, settings = family(seed)
    log = random_log(mdp, episodes, np.random.default_rng([seed, 3]))
    least, greatest = min(mdp.reward_range[0], 0), max(mdp.reward_range[1], 0)
    result, span = certify_log(log, mdp.horizon, mdp.reward_range, DELTA, **settings), mdp.horizon * (greatest - least)
    found = []
    for one in (result, result.estimated):
        truth, (value, low, high) = true_value(mdp, one.policy), one.approximate
        held = low - 1e-9 <= truth <= high + 1e-9
        found.append([held, (high - low) / span, (value - truth) / span, (one.high - one.low) / span])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=10_000)
    options = parser.parse_args()
    for family, count in ((small, 1), (large, 1), (noise, 1), (ring, 0.2), (ring_with_one_prize, 0.2)):
        seeds = range(options.first_seed, options.first_seed + int(count * options.logs))
        results = np.array([trial(family, seed) for seed in seeds])
        for name, (held, width, error, guarantee) in zip(
            ("policy", "estimated"), results.transpose(1, 2, 0), strict=True
        ):
            print(
                f"{family.__name__}, {name}: held in {held.sum():.0f} of {len(seeds)}; of the range, the width has a "
                f"median of {np.median(width):.1%} and a maximum of {width.max():.1%}, the mean error is "
                f"{error.mean():+.2%}, and the guarantee's median width is {np.median(guarantee):.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
