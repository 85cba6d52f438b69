"""What a log of episodes can vouch for, whatever policy wrote it."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_lmc.certificates.logs import Log, read_log
from sb3_lmc.certificates.named_policy import OTHER, NamedPolicy, as_named
from sb3_lmc.certificates.names import name_of, read_names
from sb3_lmc.certificates.results import LogCertificate, Shortage, some_of
from sb3_lmc.certificates.tabulating import steady_answers, tabulate
from sb3_lmc.certificates.verdict import Verdict
from sb3_lmc.common.checks import InputError, flag, integer, number
from sb3_lmc.confidence.thresholds import MIXTURE, Threshold
from sb3_lmc.episodic.states import StateIndex
from sb3_lmc.mdp.outcomes import check_size, finite_array, read_range
from sb3_lmc.tabular.assumptions import Assumptions
from sb3_lmc.tabular.base import MAX_CELLS
from sb3_lmc.tabular.counts import Counts
from sb3_lmc.tabular.evidence import Evidence

MAX_SHORTAGES = 10
_ASSUMPTIONS = (
    "the logged actions depended on nothing that the state leaves out and that also affects the outcome",
    "no row or episode was kept, dropped or moved because of its outcome, and each episode begins at a true start",
    "the best policy is the best of those that take only the listed actions",
)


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
    seed: int = 0,
) -> LogCertificate:
    """Bound the value of a policy and its gap to the best, from logged episodes alone.

    :param log: A CSV file's path or a DataFrame, with the columns episode, state, action, reward, next_state and
        terminated. Or a Minari dataset, its folder, or "minari:ID".
    :param horizon: The most steps in an episode.
    :param reward_range: The least and the greatest reward that a step could pay.
    :param delta: The chance that the bounds may fail.
    :param policy: By default, the one with the best lower bound. Otherwise a {state: action} dict, a function of the
        state, a table of names as `NamedPolicy.read` takes, an array over `states` and `actions`, or an SB3 model.
    :param stationary: Pool the counts of all steps, which assumes that the process is the same at every step.
    :param reward_noise: Rewards are random, even given the next state.
    :param states: Every state, or their number if they are 0, 1, 2 and so on. Unless both this and `actions` are given,
        the first tenth of the episodes supplies what is missing, and is not counted.
    :param actions: Every action, or their number. The best policy is the best of those that take only these.
    :param seed: Fixes how noisy rewards are rounded. Choose it before you look at the result.
    """
    horizon, limits = integer("horizon", horizon, at_least=1, at_most=MAX_CELLS), read_range(reward_range)
    delta, rng = number("delta", delta, above=0, below=1), np.random.default_rng(integer("seed", seed, at_least=0))
    stationary, reward_noise = flag("stationary", stationary), flag("reward_noise", reward_noise)
    given_states = None if states is None else read_names("states", states)
    given_actions = None if actions is None else read_names("actions", actions)
    data = read_log(log, horizon, limits)

    episodes = int(data.episode[-1]) + 1
    held_out = math.ceil(episodes / 10) if states is None or actions is None else 0
    if held_out == episodes:
        raise InputError(
            "The log has one episode, which can't both name the states and be counted. Give `states` and `actions`."
        )
    first = int(np.searchsorted(data.episode, held_out))
    seen = np.unique(np.append(data.state[:first], data.next_state[:first]))
    listed = [name for name in given_states or [data.states[code] for code in seen] if name != OTHER]
    moves = given_actions or [data.actions[code] for code in np.unique(data.action[:first])]
    check_size(horizon, len(listed) + 1, len(moves), MAX_CELLS)
    named = None if policy is None else _named(policy, listed, given_states, given_actions, horizon)
    if named is not None and given_actions is None:
        moves = list(dict.fromkeys([*moves, *named.actions]))
        check_size(horizon, len(listed) + 1, len(moves), MAX_CELLS)

    known = Assumptions(
        horizon, len(listed) + 1, len(moves), False, limits, reward_noise, stationary, False, True, True
    )
    counts, uncounted = _count(data, first, listed, moves, known, rng)
    allowed = set(moves)
    if unlisted := tuple(name for name in data.actions if name not in allowed):
        source = "`actions`" if given_actions else "the first tenth of the episodes"
        warnings.warn(
            f"Rows with the action {some_of(unlisted)} are not counted, because it is not in {source}. The gap is only "
            "to the best policy that never takes it. List every action in `actions` (--actions) to count them.",
            stacklevel=2,
        )
    threshold = Threshold(MIXTURE, known.n_outcomes, math.log(len(counts.rows) + 1) - math.log(delta))
    # A rounded reward is part of the outcome, and so is known even on the way to an unlisted state.
    evidence = Evidence(counts, known, threshold, lumped=-1 if reward_noise else len(listed))
    best, names, visits = evidence.q_bounds(), [*listed, OTHER], counts.visits[counts.layers]

    only_ends = np.zeros(len(data.states), bool)
    only_ends[data.next_state] = True
    only_ends[data.state] = only_ends[data.next_state[~data.terminated]] = False
    ends = {data.states[code] for code in np.flatnonzero(only_ends)}

    def certificate(odds: np.ndarray, estimated: LogCertificate | None = None) -> LogCertificate:
        verdict = Verdict(evidence, best, odds)
        notes = {"visits": (visits * (odds > 0)).sum(axis=2), "low": verdict.lower, "high": verdict.upper}
        return LogCertificate(
            delta,
            ("the logged process is Markov in its states", *known.sentences()[1:], *_ASSUMPTIONS),
            episodes - held_out,
            **verdict.fields(names.__getitem__, moves),
            held_out=held_out,
            uncounted_rows=uncounted,
            unlisted_actions=unlisted,
            shortages=_shortages(evidence.blame(verdict.gaps), counts, listed, moves, ends),
            estimated=estimated,
            policy=NamedPolicy(names, moves, odds, notes),
        )

    if named is not None:
        # Where nothing was counted, the bounds are the same for every action.
        return certificate(named.over(names, moves, visits.sum(axis=2) > 0))
    usual = np.where(visits.any(axis=2), best.cautious, visits.sum(axis=(0, 1)).argmax())
    estimated = certificate(evidence.probabilities(evidence.best_estimated(usual)))
    return certificate(evidence.probabilities(usual), estimated)


def _named(
    policy: Any, listed: list[Any], states: list[Any] | None, actions: list[Any] | None, horizon: int
) -> NamedPolicy:
    """Any kind of policy, over names."""
    if (named := as_named(policy)) is not None:
        return named
    if hasattr(policy, "predict"):
        index = getattr(policy, "state_index", None) or StateIndex.of(policy.observation_space, boxes=True)
        if index is None or not isinstance(space := policy.action_space, spaces.Discrete):
            raise InputError(
                "The model's states or actions aren't finite. Give a function from a state's name to an action."
            )
        check_size(horizon, index.n_states, int(space.n), MAX_CELLS)
        own = [name_of(index.observation_of(state)) for state in range(index.n_states)]
        return NamedPolicy(own, range(space.start, space.start + space.n), tabulate(policy, index, space, horizon))
    if callable(policy):

        def ask(state: Any) -> Any:
            # A rule may leave out the states where episodes end. One that was needed is reported later.
            try:
                return policy(state)
            except LookupError:
                return None

        pairs = [pair for pair in zip(listed, steady_answers(ask, listed), strict=True) if pair[1] is not None]
        if not pairs:
            raise InputError(f"The policy gave no action for any of the log's states, such as {listed[0]!r}.")
        return NamedPolicy.read(pd.DataFrame(pairs, columns=["state", "action"], dtype=object))
    table = np.atleast_1d(finite_array("policy", policy))
    n_states = table.shape[min(table.ndim - 1, 1)]
    n_actions = len(actions) if actions else table.shape[2] if table.ndim == 3 else int(table.max(initial=0)) + 1
    check_size(horizon, n_states, n_actions, MAX_CELLS)
    index = StateIndex(spaces.Discrete(len(states) if states else max(n_states, 1)))
    odds = tabulate(table, index, spaces.Discrete(n_actions), horizon)
    return NamedPolicy(states or range(n_states), actions or range(n_actions), odds)


def _count(
    data: Log, first: int, states: list[Any], actions: list[Any], known: Assumptions, rng: np.random.Generator
) -> tuple[Counts, int]:
    """The counts of the rows from `first` on, and how many of those rows were left out."""
    if (outside := ~known.inside(data.reward)).any():
        problem = f"the reward {data.reward[outside.argmax()]:.9g} is outside `reward_range` {known.reward_range}."
        raise data.sheet.error(data.position[outside.argmax()], f"{problem} Give a range that holds every reward.")
    other = len(states)
    state_places, action_places = ({name: at for at, name in enumerate(names)} for names in (states, actions))
    state_of = np.array([state_places.get(name, other) for name in data.states])
    action = np.array([action_places.get(name, -1) for name in data.actions])[data.action]
    counts = Counts(known.horizon, known.n_states, known.n_actions, known.stationary)
    counts.starts += np.bincount(state_of[data.state[first:][data.step[first:] == 0]], minlength=known.n_states)

    kept = first + np.flatnonzero((state_of[data.state[first:]] < other) & (action[first:] >= 0))
    if not len(kept):
        example = f"state {data.states[data.state[-1]]!r} and action {data.actions[data.action[-1]]!r}"
        raise InputError(
            f"No row could be counted: the log's names, such as {example}, are not the listed ones. Check `states` "
            "and `actions`. If the states are continuous, or never recur, group them first."
        )
    row = counts.bases[data.step[kept]] + state_of[data.state[kept]] * known.n_actions + action[kept]
    reached, (reward, chance) = state_of[data.next_state[kept]], known.shown(data.reward[kept])
    outcome = (row * known.n_states + reached) * 2 + data.terminated[kept]
    if known.reward_noise:
        lifted = rng.random(len(kept)) < chance
        reward[lifted], outcome = known.reward_range[1], 2 * outcome + lifted
    else:
        reward[reached == other] = known.reward_range[0]
    _, firsts, groups, sizes = np.unique(outcome, return_index=True, return_inverse=True, return_counts=True)
    if (clash := reward.astype(np.float32) != reward[firsts].astype(np.float32)[groups]).any():
        at, earlier = clash.argmax(), firsts[groups[clash.argmax()]]
        raise data.sheet.error(
            data.position[kept[at]],
            f"the reward is {reward[at]:.9g}, but row {data.sheet.row(data.position[kept[earlier]])} paid "
            f"{reward[earlier]:.9g} for the same state, action and outcome. If rewards are random, use "
            "`reward_noise=True`" + ("; if they depend on the step, `stationary=False`." if known.stationary else "."),
        )
    counts.add(row[firsts], reached[firsts], data.terminated[kept[firsts]], reward[firsts], sizes)
    return counts, len(data.step) - first - len(kept)


def _shortages(
    blame: np.ndarray, counts: Counts, states: list[Any], actions: list[Any], ends: set[Any]
) -> tuple[Shortage, ...]:
    """The listed pairs that are most to blame for the bound. No data could help an unlisted state.

    :param ends: The states that the log shows only as terminal. Nobody can collect an action there.
    """
    shares = blame.reshape(counts.visits.shape).sum(axis=0)[:-1].clip(min=0)
    visits, total = counts.visits.sum(axis=0), shares.sum()
    shares[[state in ends for state in states]] = 0
    places = np.argsort(-shares, axis=None, kind="stable")[:MAX_SHORTAGES].tolist()
    return tuple(
        Shortage(states[state], actions[action], visits.item(state, action), float(shares[state, action] / total))
        for state, action in (divmod(place, len(actions)) for place in places)
        if shares[state, action] > 0
    )
