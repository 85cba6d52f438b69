"""Check the gap rule, the variance rule, `certify_gap` and `certify_log` against exact values on random problems.

python -m benchmarks.certificate_soundness [--problems 1000] [--controls 256]

Each rule runs with its own thresholds, where δ allows some failures, and with the smallest balls that still hold the
truth. There the proofs have no slack and allow no failure, so a rule with one step left out should be caught.
Logs are shuffled, sorted, cut short and stripped of columns, and functions are random or read the env.
"""

import argparse
import contextlib
import inspect
import textwrap
from unittest import mock

import numba
import numpy as np
import pandas as pd

from benchmarks.tabular_soundness import DELTA, SLACK, random_problem, with_radii
from sb3_lmc import BPIUCRL, RFUCRL
from sb3_lmc.certificates import certify_gap, certify_log, certify_value
from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.finite import FiniteMDPEnv
from sb3_lmc.mdp import FiniteMDP, Outcomes
from sb3_lmc.tabular import backups, gap_backups
from sb3_lmc.tabular.evidence import Evidence


def problem(seed):
    """A random problem with rare outcomes. In half of them action 1 is action 0 again, paying the same or nearly."""
    mdp, features = random_problem(seed)
    if seed // 32 % 2:
        lead = (0, 1e-3, -1e-2, 0.05)[seed // 64 % 4]
        action = mdp.outcomes.row % mdp.n_actions
        twin = Outcomes(*(column[action == 0] for column in mdp.outcomes))
        twin = twin._replace(row=twin.row + 1, reward=twin.reward + lead)
        merged = Outcomes(*(np.append(old[action != 1], new) for old, new in zip(mdp.outcomes, twin, strict=True)))
        mdp = FiniteMDP.from_outcomes(merged, mdp.n_states, mdp.n_actions, mdp.horizon, mdp.start)
    return mdp, {name: features[name] for name in ("reward_noise", "stationary")}


def smallest_balls(mdp):
    """Give each row the radius KL(p̂‖p) of its true distribution p."""

    def radii(evidence):
        counts, known, model, pairs = evidence.counts, evidence.known, mdp.outcomes, mdp.n_states * mdp.n_actions
        truth = np.zeros((len(mdp.offsets) - 1, mdp.n_states, 2, 2))
        lift = known.shown(model.reward)[1]
        for top, share in enumerate((1 - lift, lift)):
            place = (model.row, model.next_state, model.terminated.astype(int), top)
            np.add.at(truth, place, model.probability * share)
        seen = counts.table()
        top = known.reward_noise & (seen["reward"] > known.reward_range[0])
        row = seen["row"] % pairs if mdp.stationary else seen["row"]
        odds = truth[row, seen["state"], seen["terminated"].astype(int), top.astype(int)]
        shares = seen["count"] / counts.rows["total"][seen["row"]]
        rows = np.bincount(seen["row"], shares * np.log(shares / odds), len(counts.rows))
        start = evidence.first_shares @ np.log(evidence.first_shares / mdp.start[evidence.first_states])
        return np.maximum(rows, 0) + 1e-13, max(start, 0) + 1e-13

    return with_radii(radii)


def _run(agent, mdp, seed, inspect_plan, steps, **settings):
    """Whether `inspect_plan` found a fault at any replanning, and whether the agent certified."""
    if seed % 3 == 0:
        settings.update(fixed_start=False, terminates=True, outcome_rewards=True)
    settings.update(threshold="mixture", replan_growth=0.5, simulate=True, seed=seed)
    model, faults = agent("TabularPolicy", FiniteMDPEnv(mdp), 0.1, DELTA, **settings), []
    model.learn(steps, lambda *_: faults.append(inspect_plan(model)) or True, log_interval=None)
    return any(faults), model.certificate.certified


def gap_rule(mdp, seed, settings, steps, recommend="vouched"):
    exact, best = mdp.optimal_q(), mdp.optimal_value()

    def wrong(model):
        lower, upper = model.q_bounds()
        missed = (lower - SLACK > exact).any() or (exact > upper + SLACK).any()
        return missed or best - mdp.evaluate(model.policy.table) > model.certificate.bound + SLACK

    return _run(BPIUCRL, mdp, seed, wrong, steps, stopping="gap", recommend=recommend, **settings)


def estimated_policy(*arguments):
    return gap_rule(*arguments, recommend="estimated")


def variance_rule(mdp, seed, settings, steps):
    """Plans for the env's rewards, and for those that pay wherever the empirical model errs in one direction."""
    odds = np.broadcast_to(mdp.transitions, (mdp.horizon, mdp.n_states, mdp.n_actions, mdp.n_states))
    layers = np.arange(mdp.horizon)[:, None] * mdp.n_states * mdp.n_actions if mdp.stationary else np.zeros((1, 1), int)
    by_step = Outcomes(*(one.ravel() for one in np.broadcast_arrays(mdp.outcomes.row + layers, *mdp.outcomes[1:])))

    def wrong(model):
        if model.certificate.bound >= mdp.horizon:
            return False
        errors = odds - model.estimated_mdp().transitions
        for rewards in (mdp, 1.0 * (errors > 0), 1.0 * (errors < 0)):
            truth = rewards
            if rewards is not mdp:
                paid = rewards.reshape(-1, mdp.n_states)[by_step.row, by_step.next_state]
                sizes = (mdp.n_states, mdp.n_actions, mdp.horizon, mdp.start)
                truth = FiniteMDP.from_outcomes(by_step._replace(reward=paid), *sizes)
            policy, (lower, upper), exact = model.plan(rewards), model.value_bounds(rewards), truth.values()
            missed = (lower - SLACK > exact).any() or (exact > upper + SLACK).any()
            if missed or truth.optimal_value() - truth.evaluate(policy.table) > policy.bound + SLACK:
                return True
        return False

    return _run(RFUCRL, mdp, seed, wrong, steps, stopping="variance", **settings)


def _users_policy(mdp, seed):
    """The best policy with some actions changed. For odd seeds it is random, too."""
    random = np.random.default_rng([seed, 1])
    table = mdp.optimal_policy()
    table = np.where(random.random(table.shape) < 0.2, random.integers(mdp.n_actions, size=table.shape), table)
    blur = random.choice([0.02, 0.3]) * (seed % 2)
    return (1 - blur) * np.eye(mdp.n_actions)[table] + blur / mdp.n_actions


def _misjudged(result, mdp, policy):
    value = mdp.evaluate(policy)
    gap, values = mdp.optimal_value() - value, mdp.values(policy)
    for step, state, action, gain in result.improvements[:3]:
        changed = policy.copy()
        changed[step, state] = np.eye(mdp.n_actions)[action]
        if mdp.values(changed)[step, state] - values[step, state] < gain - SLACK:
            return True
    return not (
        result.low - SLACK <= value <= result.high + SLACK and result.at_least - SLACK <= gap <= result.bound + SLACK
    )


def given_policy(mdp, seed, settings, steps):
    policy, budget = _users_policy(mdp, seed), min(10 ** (1 + seed % 7), steps)
    with mock.patch.object(BPIUCRL, "episodes_needed", return_value=None):
        result = certify_gap(
            policy, FiniteMDPEnv(mdp), 0.1, DELTA, simulate=True, max_episodes=budget, seed=seed, **settings
        )
    gap = mdp.optimal_value() - mdp.evaluate(policy)
    missed = any(not least - SLACK <= gap <= most + SLACK for _, least, most in result.history)
    return missed or _misjudged(result, mdp, policy), result.certified or result.at_least > 0.1


def random_log(mdp, episodes, random):
    """Episodes of uniformly random actions, with their rows interleaved."""
    cuts, parts = np.cumsum(mdp.outcomes.probability), []
    alive, state = np.arange(episodes), random.choice(mdp.n_states, episodes, p=mdp.start)
    for step in range(mdp.horizon):
        action = random.integers(mdp.n_actions, size=len(alive))
        row = (step * (not mdp.stationary) * mdp.n_states + state) * mdp.n_actions + action
        drawn = np.searchsorted(cuts, row + random.random(len(row))).clip(mdp.offsets[row], mdp.offsets[row + 1] - 1)
        _, _, reached, reward, ended = (column[drawn] for column in mdp.outcomes)
        parts.append((alive, state, action, reward, reached, ended))
        alive, state = alive[~ended], reached[~ended]
    names = ("episode", "state", "action", "reward", "next_state", "terminated")
    return pd.DataFrame(dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True)))


def reordered(log, seed):
    """The same episodes as they were, shuffled, or sorted by their start or their return, with ids in the new order."""
    episodes = log.groupby("episode")
    shuffled = np.random.default_rng(seed).permutation(episodes.ngroups)
    key = (np.arange(episodes.ngroups), shuffled, episodes["state"].first(), episodes["reward"].sum())[seed // 3 % 4]
    place = np.argsort(np.argsort(np.asarray(key), kind="stable"))
    return log.assign(episode=place[log["episode"]]).sort_values("episode", kind="stable")


def exact_return_range(mdp):
    """The least and the greatest return that any episode can have."""
    ends = []
    for sign in (-1, 1):
        most = np.zeros(mdp.n_states)
        for layer in map(mdp._layer, reversed(range(mdp.horizon))):
            returns, most = (
                sign * layer.reward + most[layer.next_state] * ~layer.terminated,
                np.full_like(most, -np.inf),
            )
            np.maximum.at(most, layer.row // mdp.n_actions, returns)
        ends.append(sign * most[mdp.start > 0].max())
    return tuple(ends)


def from_log(mdp, seed, settings, steps):
    """The last state is never listed, so it is the lumped one, and the numbers of the others stay as they are."""
    log = reordered(random_log(mdp, 3 * 10 ** (1 + seed % 3), np.random.default_rng(seed)), seed)
    if not (log["state"] < mdp.n_states - 1).any():
        return False, False
    options = {"states": mdp.n_states - 1, "actions": mdp.n_actions, "seed": seed, **settings}
    options["return_range"] = exact_return_range(mdp) if seed % 5 < 2 else None
    vouched = certify_log(log, mdp.horizon, mdp.reward_range, DELTA, **options)
    own = _users_policy(mdp, seed)
    given = certify_log(log, mdp.horizon, mdp.reward_range, DELTA, own[:, :-1], **options)
    judged = [(vouched, vouched.policy.probabilities), (vouched.estimated, vouched.estimated.policy.probabilities)]
    return any(_misjudged(result, mdp, policy) for result, policy in [*judged, (given, own)]), vouched.bound <= 0.1


def from_untidy_log(mdp, seed, settings, steps):
    """A reordered log that lists nothing. Some have a time limit below the horizon, only `done`, or no `next_state`."""
    random = np.random.default_rng([seed, 4])
    log = reordered(random_log(mdp, 3 * 10 ** (1 + seed % 3), random), seed)
    step, limit = log.groupby("episode").cumcount(), random.choice([mdp.horizon, max(mdp.horizon - 1, 1)])
    log = log.assign(done=log["terminated"] | (step == limit - 1))[step < limit]
    log = log.drop(columns=[name for name in ("episode", "next_state", "terminated") if random.random() < 0.5])
    result = certify_log(log, mdp.horizon, mdp.reward_range, DELTA, seed=seed, **settings)
    actions, nowhere = range(mdp.n_actions), np.zeros((mdp.horizon, mdp.n_states), bool)
    wrong = [
        _misjudged(one, mdp, one.policy.over(range(mdp.n_states), actions, nowhere))
        for one in (result, result.estimated)
    ]
    return any(wrong), result.bound <= 0.1


def logging_policy(mdp, seed, settings, steps):
    """The value of the uniformly random policy that wrote a reordered log, with some of its episodes cut short."""
    log = reordered(random_log(mdp, 3 * 10 ** (1 + seed % 3), np.random.default_rng(seed)), seed)
    log = log[(log.groupby("episode").cumcount() < 2) | (log["episode"] % 10 >= seed % 2)]
    found = certify_log(log, mdp.horizon, mdp.reward_range, DELTA, **settings).logging_value
    value = mdp.evaluate(np.full((mdp.horizon, mdp.n_states, mdp.n_actions), 1 / mdp.n_actions))
    return not found.low - SLACK <= value <= found.high + SLACK, True


def _function_and_truth(mdp, seed):
    """An env, a function that is plain, random or reads the step from that env, and its (H,S,A) probabilities."""
    env, random, best = FiniteMDPEnv(mdp), np.random.default_rng([seed, 5]), mdp.optimal_policy()
    table = np.where(random.random(best.shape) < 0.3, random.integers(mdp.n_actions, size=best.shape), best)
    chance = random.choice([0.3, 1e-2, 1e-5]) * (seed % 3 == 1)
    table = table if seed % 3 == 2 else np.broadcast_to(table[0], table.shape)

    def function(state):
        if chance and random.random() < chance:
            return random.integers(mdp.n_actions)
        return table[min(env._step, mdp.horizon - 1) if seed % 3 == 2 else 0, state]

    env.reset(seed=seed)
    return env, function, (1 - chance) * np.eye(mdp.n_actions)[table] + chance / mdp.n_actions


def function_value(mdp, seed, settings, steps):
    env, function, policy = _function_and_truth(mdp, seed)
    least, greatest = exact_return_range(mdp)
    played = certify_value(function, env, (least - 0.1, greatest + 0.1), DELTA, max_episodes=200, seed=seed)
    return not played.low <= mdp.evaluate(policy) <= played.high, True


def function_gap(mdp, seed, settings, steps):
    """Only a plain function must be answered. The others may be refused."""
    env, function, policy = _function_and_truth(mdp, seed)
    try:
        result = certify_gap(function, env, 0.01, DELTA, simulate=True, max_episodes=10**12, seed=seed, **settings)
    except InputError as error:
        return seed % 3 == 0 or "as a table" not in str(error), False
    return _misjudged(result, mdp, policy), True


RULES = (gap_rule, estimated_policy, variance_rule, given_policy, from_log)
# The smallest balls can't be worked out for these, or play no part in them.
OTHER_RULES = (from_untidy_log, logging_policy, function_value, function_gap)
# A step of a proof, the function that takes it, that function's words with and without it, and the rules that need it.
OMISSIONS = {
    "stay": (gap_backups, "gap_bounds", "max(stay, leave)", "max(0.0, leave)", (gap_rule, given_policy)),
    "leave": (gap_backups, "gap_bounds", "max(stay, leave)", "stay", (gap_rule, given_policy)),
    "unseen outcome, in stay": (gap_backups, "gap_bounds", "size < n_outcomes", "False", (gap_rule, given_policy)),
    "unseen outcome, in Q": (
        *(backups, "bpi_ucrl", "row.leak if n_outcomes > 1 else 0.0", "0.0"),
        (gap_rule, given_policy, from_log),
    ),
    "the start's ball": (Evidence, "from_start", "self.start_rates[0]", "1e-30", (gap_rule, given_policy, from_log)),
    "the lumped state's reward": (backups, "bpi_ucrl", "entry.state == lumped", "False", (from_log,)),
    "the variance term λm/4": (RFUCRL, "_rescaled_bound", "tilt * steps_left[1:] / 4", "0.0", (variance_rule,)),
}


def without(name):
    """Swap in the project's own code with one step of a proof left out."""
    owner, function, words, replacement, _ = OMISSIONS[name]
    original = getattr(owner, function)
    plain = getattr(original, "py_func", original)
    source = textwrap.dedent(inspect.getsource(plain)).removeprefix("@kernel()\n")
    assert words in source, name
    scope = dict(plain.__globals__)
    exec(source.replace(words, replacement), scope)
    changed = scope[function] if plain is original else numba.njit(error_model="numpy")(scope[function])
    return mock.patch.object(owner, function, changed)


def tally(rule, seeds, tight):
    """The numbers of problems on which a bound failed, and on which the rule reached its answer."""
    results = []
    for seed in seeds:
        mdp, settings = problem(seed)
        with smallest_balls(mdp) if tight else contextlib.nullcontext():
            results.append(rule(mdp, seed, settings, 10**4 if tight else 10**17))
    return np.sum(results, axis=0).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=1000)
    parser.add_argument("--controls", type=int, default=256, help="problems for each rule with a step left out")
    options = parser.parse_args()
    seeds, fewer = range(options.problems), range(options.controls)
    print(f"Of {len(seeds)} problems, δ allows {DELTA * len(seeds):g} to fail, and the smallest balls none.")
    for rule in RULES:
        (failed, done), tight = tally(rule, seeds, False), tally(rule, seeds, True)[0]
        print(
            f"{rule.__name__:18} failed {failed}, answered {done}; with the smallest balls failed {tight}", flush=True
        )
    for rule in OTHER_RULES:
        failed, done = tally(rule, seeds, False)
        print(f"{rule.__name__:18} failed {failed}, answered {done}", flush=True)
    for name, (*_, rules) in OMISSIONS.items():
        with without(name):
            caught = [f"{rule.__name__} failed {tally(rule, fewer, True)[0]}" for rule in rules]
        print(f"Without {name}, of {len(fewer)}: {', '.join(caught)}", flush=True)


if __name__ == "__main__":
    main()
