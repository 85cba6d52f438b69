"""Confidence bounds from a log of episodes, whichever policy played them."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sb3_lmc.certificates.approximate import FOLDS, EmpiricalModel
from sb3_lmc.certificates.log_counts import CountedLog, log_threshold
from sb3_lmc.certificates.log_policies import policy_for_log
from sb3_lmc.certificates.log_returns import limits_to_go, logging_value
from sb3_lmc.certificates.logs import Log, read_log
from sb3_lmc.certificates.named_policy import OTHER, NamedPolicy
from sb3_lmc.certificates.names import read_names, sorted_names
from sb3_lmc.certificates.results import LogCertificate, Shortage, some_of
from sb3_lmc.certificates.verdict import Verdict
from sb3_lmc.common.checks import InputError, flag, integer, number
from sb3_lmc.mdp.outcomes import read_range
from sb3_lmc.tabular.assumptions import Assumptions
from sb3_lmc.tabular.base import MAX_CELLS, check_tables
from sb3_lmc.tabular.evidence import Evidence, QBounds

MAX_SHORTAGES = 10


def certify_log(
    log: Any,
    horizon: int,
    reward_range: Sequence[float],
    delta: float = 0.05,
    policy: Any = None,
    stationary: bool = False,
    reward_noise: bool = False,
    states: Sequence[Any] | int | None = None,
    actions: Sequence[Any] | int | None = None,
    *,
    columns: Mapping[str, str | None] | None = None,
    return_range: Sequence[float] | None = None,
    seed: int = 0,
) -> LogCertificate:
    """Bound the value of a policy and its gap to the best, and estimate that value, from logged episodes alone.

    :param log: A DataFrame, or the path of a CSV or Parquet file. It needs the columns state, action and reward. It
        also needs enough of episode, step, next_state, terminated, truncated and done to show where episodes end. It
        may instead be a Minari dataset, its folder, or "minari:ID".
    :param horizon: The most steps in an episode.
    :param reward_range: The least and the greatest reward that a step could pay.
    :param delta: The chance that the bounds may fail.
    :param policy: The policy to certify: a {state: action} dict, a function of the state, a table that
        `NamedPolicy.read` accepts, an array over `states` and `actions`, or an SB3 model. By default, the policy with
        the best lower bound on its value is computed from the log.
    :param stationary: Assume that the process is the same at every step, so that all steps share their counts.
    :param reward_noise: Rewards are random, even given the next state.
    :param states: A list of every state, or their number if they are 0, 1, 2 and so on. By default the list is taken
        from a random tenth of the episodes, which then don't count towards the bounds.
    :param actions: A list of every action, or their number. Actions in the log are counted even if they aren't listed.
        The gap is measured to the best policy that takes only listed or logged actions.
    :param columns: Your names for the columns, such as {"state": "s"}. None for a name leaves that column unread.
    :param return_range: The least and the greatest return that an episode could have, under any policy. It tightens the
        bounds of a task that can't pay at every step.
    :param seed: Fixes which episodes supply the list of states, how noisy rewards are rounded, and the folds of the
        estimate. Choose it before you look at the result.
    """
    horizon, rewards = integer("horizon", horizon, at_least=1, at_most=MAX_CELLS), read_range(reward_range)
    returns = None if return_range is None else read_range(return_range, "return_range")
    delta, rng = number("delta", delta, above=0, below=1), np.random.default_rng(integer("seed", seed, at_least=0))
    stationary, reward_noise = flag("stationary", stationary), flag("reward_noise", reward_noise)
    given_states = None if states is None else read_names("states", states)
    given_actions = [] if actions is None else read_names("actions", actions)
    data = read_log(log, horizon, rewards, columns, given_actions).shuffled(rng)
    named = None if policy is None else policy_for_log(policy, data, given_states, given_actions, horizon)

    found = sorted_names(set(data.actions).difference(given_actions))
    if unlisted := tuple(found if given_actions else ()):
        warnings.warn(
            f"The log has the action {some_of(unlisted)}, which `actions` lacks. It is counted too.", stacklevel=2
        )
    moves = list(dict.fromkeys([*given_actions, *found, *(named.actions if named and not given_actions else ())]))
    episodes = len(data.starts)
    held_out = math.ceil(episodes / 10) if given_states is None else 0
    if held_out == episodes:
        raise InputError(
            "The log has one episode, which is too few to set some aside to list the states. Give `states`."
        )
    first = int(data.starts[held_out])
    listed = given_states or _commonest_states(data, first, MAX_CELLS // (horizon * len(moves)) - 1)
    listed = [name for name in listed if name != OTHER]
    names = [*listed, OTHER]
    check_tables(horizon, len(names), len(moves))

    known = Assumptions(horizon, len(names), len(moves), False, rewards, reward_noise, stationary, False, True, True)
    limits = limits_to_go(known, returns)
    logged = logging_value(data, known, limits, delta)
    counted = CountedLog(data, first, listed, moves, known, rng)
    threshold, caps = log_threshold(known, delta, len(given_actions), len(found)), limits if returns else None
    model, optimism = EmpiricalModel(data, known, limits), np.zeros((2, FOLDS))
    if named is None:
        folds = rng.permutation(len(data.step)) % FOLDS
        for fold in range(FOLDS):
            evidence = counted.evidence(threshold, caps, used := folds != fold)
            chosen = [NamedPolicy(names, moves, probs) for probs in _choices(evidence, evidence.q_bounds())]
            optimism[:, fold] = model.optimism(chosen, used)
    evidence = counted.evidence(threshold, caps)
    best, visits = evidence.q_bounds(), evidence.counts.visits[evidence.counts.layers]
    assumptions, ends = _assumptions(data, known, returns, held_out, counted.counts_by_reward), _end_states(data)
    # The range of a return says nothing of a step and state that no episode can reach.
    reached = _reached(data, names, horizon) if returns else True

    def certificate(probs: np.ndarray, by_fold: Any = None, estimated: LogCertificate | None = None) -> LogCertificate:
        verdict = Verdict(evidence, best, probs)
        notes = {"visits": (visits * (probs > 0)).sum(axis=2), "low": verdict.lower, "high": verdict.upper}
        table = NamedPolicy(names, moves, probs, notes)
        return LogCertificate(
            delta,
            assumptions,
            episodes - held_out,
            **verdict.fields(names.__getitem__, moves, reached),
            approximate=model.approximate(named or table, by_fold, delta, verdict.low, verdict.high),
            logging_value=logged,
            held_out=held_out,
            uncounted_rows=counted.uncounted_rows,
            censored_rows=int(data.censored.sum()),
            unlisted_actions=unlisted,
            shortages=_shortages(evidence, verdict, listed, moves, ends),
            estimated=estimated,
            policy=table,
        )

    if named is not None:
        # Where nothing was counted, the bounds are the same for every action.
        return certificate(named.over(names, moves, visits.sum(axis=2) > 0))
    vouched, estimated = _choices(evidence, best)
    return certificate(vouched, optimism[0], certificate(estimated, optimism[1]))


def _commonest_states(log: Log, first: int, most: int) -> list[Any]:
    """The states of the rows before `first`, or as many of the commonest as the tables have room for."""
    reached = log.next_state[:first]
    visits = np.bincount(np.append(log.state[:first], reached[reached >= 0]))
    codes = np.argsort(-visits, kind="stable")[: max(min(most, np.count_nonzero(visits)), 1)]
    return [log.states[code] for code in np.sort(codes)]


def _choices(evidence: Evidence, best: QBounds) -> tuple[np.ndarray, np.ndarray]:
    """The (H,S,A) policies with the best lower bound, and with the best value in the empirical model.

    Where nothing was counted, both take the action that the first takes most often elsewhere.
    """
    visits = evidence.counts.visits.sum(axis=2)[evidence.counts.layers]
    usual = np.bincount(best.pessimistic.ravel(), visits.ravel()).argmax()
    vouched = np.where(visits > 0, best.pessimistic, usual)
    return evidence.probabilities(vouched), evidence.probabilities(evidence.best_estimated(vouched))


def _assumptions(
    log: Log, known: Assumptions, returns: tuple[float, float] | None, held_out: int, by_reward: bool
) -> tuple[str, ...]:
    columns = set(log.sheet.frame)
    sentences = {
        "the logged process is Markov in its states": True,
        **dict.fromkeys(known.sentences()[1:], True),
        "every return is in [{:g}, {:g}]".format(*returns or (0, 0)): returns,
        "the logged actions depended on nothing that the state leaves out and that also affects the outcome": True,
        "no row or episode was kept or dropped because of its outcome, and each episode begins at a true start": True,
        "the logging policy did not learn from earlier episodes of the log": held_out,
        "the rows are in the order of their episodes and steps": "episode" not in columns,
        "`done` marks a termination, or one time limit that is the same for every episode": (
            "done" in columns and not columns & {"terminated", "truncated"}
        ),
        "a step that is `done` and `truncated` did not also terminate, if its transition never does elsewhere": (
            {"done", "truncated"} <= columns and "terminated" not in columns
        ),
        "there are no more final outcomes missing from the log than there are listed states": by_reward,
        "the best policy is the best of those that take only the logged or listed actions": True,
    }
    return tuple(sentence for sentence, applies in sentences.items() if applies)


def _reached(log: Log, names: list[Any], horizon: int) -> np.ndarray:
    """(H,S) flags for the steps and states that the log shows. The last name stands for all that aren't listed."""
    places, reached = {name: at for at, name in enumerate(names)}, np.zeros((horizon, len(names)), bool)
    reached[log.step, np.array([places.get(name, -1) for name in log.states])[log.state]] = True
    return reached


def _end_states(log: Log) -> set[Any]:
    """The states that the log shows only as terminal. No action can be logged in them."""
    ends = np.zeros(len(log.states) + 1, bool)
    ends[log.next_state] = True
    ends[log.state] = ends[log.next_state[~log.terminated & log.exact]] = False
    return {log.states[code] for code in np.flatnonzero(ends[:-1])}


def _shortages(
    evidence: Evidence, verdict: Verdict, states: list[Any], actions: list[Any], ends: set[Any]
) -> tuple[Shortage, ...]:
    """The listed pairs that contribute most to the bound. No data could help an unlisted state."""
    visits = evidence.counts.visits
    shares = evidence.attribution(verdict.gaps).reshape(visits.shape).sum(axis=0)[:-1].clip(min=0)
    visits, total = visits.sum(axis=0), shares.sum()
    shares[[state in ends for state in states]] = 0
    places = np.argsort(-shares, axis=None, kind="stable")[:MAX_SHORTAGES].tolist()
    return tuple(
        Shortage(states[state], actions[action], visits.item(state, action), float(shares[state, action] / total))
        for state, action in (divmod(place, len(actions)) for place in places)
        if shares[state, action] > 0
    )
