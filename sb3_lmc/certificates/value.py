"""Intervals for the expected return of any policy in any env, and for the difference between two."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from stable_baselines3.common.vec_env import VecNormalize
from tqdm import tqdm

from sb3_lmc.certificates.episodes import Referee, vectorised
from sb3_lmc.certificates.normalization import statistics_for
from sb3_lmc.certificates.players import player_for
from sb3_lmc.certificates.results import ValueCertificate
from sb3_lmc.certificates.tabulating import check_deterministic, check_spaces
from sb3_lmc.common.checks import InputError, integer, number
from sb3_lmc.confidence.betting import MIN_WIDTH, BettingSequence
from sb3_lmc.mdp.outcomes import read_range
from sb3_lmc.tabular.env_description import env_name

# The default budgets: with a width or a threshold to stop at, and with neither.
MAX_EPISODES, PLAIN_EPISODES = 100_000, 1000
_CONTRADICTION = (
    "no one mean fits the returns. The policy or the env changes from episode to episode, or the episodes depend on "
    "one another. It can also happen by chance, with probability at most `delta`."
)


def certify_value(
    policy: Any,
    env: Any,
    return_range: Sequence[float],
    delta: float = 0.05,
    width: float | None = None,
    threshold: float | None = None,
    deterministic: bool = True,
    max_episodes: int | None = None,
    seed: int | None = None,
    *,
    horizon: int | None = None,
    vec_normalize: VecNormalize | bool | None = None,
    progress_bar: bool = False,
) -> ValueCertificate:
    """Play `policy` until its expected return is known well enough. Ctrl-C returns what is proved so far.

    :param policy: An SB3 model or policy, a function of the observation or, on a finite problem, a table.
    :param env: A Gymnasium env, its id, or any vector env. It is reseeded and reset.
    :param return_range: The least and the greatest return that an episode could have.
    :param delta: The chance that the interval may miss.
    :param width: Stop once the interval is this narrow.
    :param threshold: Stop once the interval is all on one side of this. If `width` is reached first, the threshold is
        undecided and the result is not `certified`.
    :param deterministic: Passed to a model's `predict`.
    :param max_episodes: By default 100,000, or 1,000 if there is neither a `width` nor a `threshold`.
    :param seed: Fixes the episodes and the policy's random actions.
    :param horizon: Count only this many steps of each episode. An env with no time limit needs it.
    :param vec_normalize: The statistics that normalise the policy's observations: a VecNormalize, True for the env's,
        or False for none. By default a model gets those that it was trained with, and it is an error if they can't be
        found. A function gets the observations that the env returns.
    :param progress_bar: Show the progress and the bounds so far.
    """
    settings = (return_range, delta, width, threshold, deterministic, max_episodes, seed, horizon, progress_bar)
    return _certify([policy], {"vec_normalize": vec_normalize}, env, *settings)


def certify_better(
    policy: Any,
    other: Any,
    env: Any,
    return_range: Sequence[float],
    delta: float = 0.05,
    width: float | None = None,
    threshold: float | None = None,
    deterministic: bool = True,
    max_episodes: int | None = None,
    seed: int | None = None,
    *,
    horizon: int | None = None,
    vec_normalize: VecNormalize | bool | None = None,
    other_vec_normalize: VecNormalize | bool | None = None,
    progress_bar: bool = False,
) -> ValueCertificate:
    """Bound the lead of `policy`: its expected return minus that of `other`. They play alternate episodes.

    :param policy: The policy whose lead is bounded, of any kind that `certify_value` takes.
    :param other: The policy that it is compared with.
    :param env: The env that both play in.
    :param return_range: The range of one episode's return, and not of the difference.
    :param delta: The chance that the interval may miss the lead.
    :param width: Stop once the interval for the lead is this narrow.
    :param threshold: Stop once the lead is proved to be above or below this. Without a `width` it is 0 by default, and
        the result's `above` then says whether `policy` is the better one.
    :param deterministic: Passed to each model's `predict`.
    :param max_episodes: The most pairs of episodes. By default 100,000.
    :param seed: Fixes the episodes and both policies' random actions.
    :param horizon: Count only this many steps of each episode.
    :param vec_normalize: The statistics for `policy`: a VecNormalize, True for the env's, or False for none. By default
        a model gets those that it was trained with. If the env has a VecNormalize, a function needs this argument.
    :param other_vec_normalize: The same for `other`.
    :param progress_bar: Show the progress and the bounds so far.
    """
    threshold = 0.0 if threshold is None and width is None else threshold
    settings = (return_range, delta, width, threshold, deterministic, max_episodes, seed, horizon, progress_bar)
    normalisers = {"vec_normalize": vec_normalize, "other_vec_normalize": other_vec_normalize}
    return _certify([policy, other], normalisers, env, *settings)


def _checked(returns: Iterator[float], least: float, greatest: float) -> Iterator[float]:
    # A return at the end of its range may pass it by the rounding of its rewards.
    rounding = 1e-6 * (greatest - least) + 1e-7 * max(-least, greatest)
    for episode, value in enumerate(returns, 1):
        if not least - rounding <= value <= greatest + rounding:
            fix = "Give a range that holds every possible return" if math.isfinite(value) else "Fix the env's rewards"
            raise InputError(
                f"Episode {episode} returned {value:.9g}, outside `return_range` ({least:g}, {greatest:g}). {fix}."
            )
        yield min(max(value, least), greatest)


def _certify(
    policies: list[Any],
    normalisers: dict[str, Any],
    env: Any,
    return_range: Any,
    delta: float,
    width: float | None,
    threshold: float | None,
    deterministic: bool,
    max_episodes: int | None,
    seed: int | None,
    horizon: int | None,
    progress_bar: bool,
) -> ValueCertificate:
    limits, comparison = read_range(return_range, "return_range"), len(policies) == 2
    reach = number("the width of `return_range`", limits[1] - limits[0], above=0)
    least, span = (-reach, 2 * reach) if comparison else (limits[0], reach)
    delta, deterministic = number("delta", delta, above=0, below=1), check_deterministic(deterministic, *policies)
    width = None if width is None else number("width", width, at_least=1.001 * MIN_WIDTH * span)
    threshold = None if threshold is None else number("threshold", threshold, above=least, below=least + span)
    horizon = None if horizon is None else integer("horizon", horizon, at_least=1)
    aimless = width is None and threshold is None
    default = PLAIN_EPISODES if aimless else MAX_EPISODES
    budget = integer("max_episodes", default if max_episodes is None else max_episodes, at_least=1)

    sequence = BettingSequence(delta, None if width is None else width / span)
    history, total, above, reached = [(0, least, least + span)], 0.0, None, False
    with vectorised(env, seed) as (envs, rng), contextlib.ExitStack() as stack:
        referee, name = Referee(envs, horizon), env_name(envs)
        players, views, normalisable = [], [], False
        for who, policy, (word, given) in zip(("the", "the other"), policies, normalisers.items(), strict=False):
            check_spaces(policy, envs)
            statistics = statistics_for(policy, envs, given, word, alone=not comparison)
            players.append(player_for(policy, envs, referee.horizon, deterministic, rng, statistics))
            normalisable |= bool(statistics) or hasattr(policy, "num_timesteps")
            views.append(f"{who} policy sees {'normalised' if statistics else 'raw'} observations")
        for player in players:
            stack.enter_context(player.seeded(rng))
        returns = _checked(referee.returns(players, budget * len(players)), *limits)
        samples = (first - next(returns) for first in returns) if comparison else returns
        bar = stack.enter_context(tqdm(total=budget, unit=" episodes", disable=not progress_bar))
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        for sample in samples:
            sequence.add(min((sample - least) / span, 1.0))
            total += sample
            low, high = (least + span * end for end in sequence.interval)
            if len(history) > 2 and history[-1][0] <= 1.01 * history[-2][0]:
                history.pop()
            history.append((sequence.count, low, high))
            if progress_bar:
                bar.set_postfix_str(f"{low:.5g} to {high:.5g}", refresh=False)
                bar.update()
            if threshold is not None and not low <= threshold <= high:
                above = low > threshold
            reached = above is not None or (width is not None and high - low <= width)
            if reached or sequence.contradicted:
                break

    episodes, low, high = history[-1]
    mean = total / episodes if episodes else least + span / 2
    answered = (reached or aimless) if threshold is None else above is not None
    certified = answered and not sequence.contradicted
    goal = width if threshold is None else 2 * abs(mean - threshold)
    rewards = "the rewards that the env's Monitor sees, not those of the wrappers around it"
    rewards = rewards if referee.by_monitor else "the env's rewards"
    # The width falls about as one over the root of the episodes.
    needed = math.ceil(episodes * max((high - low) / goal, 1.05) ** 2) - episodes if goal and episodes else None
    return ValueCertificate(
        delta,
        (
            "episodes are independent, and neither the env nor the policy changes between them",
            "these episodes played no part in choosing the policy",
            "every return is in [{:g}, {:g}]".format(*limits),
            f"a return is the undiscounted sum of {rewards}" + (f", in {referee.horizon:,} steps" if horizon else ""),
            *(views if normalisable else ()),
        ),
        episodes,
        *(low, high, mean, certified, width, threshold, above, comparison, name),
        by_monitor=referee.by_monitor,
        episodes_needed=0 if certified else None if sequence.contradicted else needed,
        violation=_CONTRADICTION if sequence.contradicted else None,
        history=history,
    )
