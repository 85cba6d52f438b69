"""What the certificates return. Each prints as a sentence, and can be written as JSON."""

import dataclasses
import decimal
import json
import os
from typing import Any, NamedTuple

import numpy as np

from sb3_lmc.certificates.named_policy import NamedPolicy
from sb3_lmc.persistence.files import atomic_write

CERTIFICATE_FORMAT = 2


def rounded(value: float, up: bool, digits: int = 6) -> str:
    """A bound as text, rounded away from what it bounds."""
    context = decimal.Context(digits, decimal.ROUND_CEILING if up else decimal.ROUND_FLOOR)
    return f"{float(context.create_decimal(f'{value:.14g}')):.{digits}g}"


def some_of(names: tuple[Any, ...], most: int = 5) -> str:
    """The first few names, as text."""
    return " or ".join([*map(ascii, names[:most]), *[f"{len(names) - most:,} more"] * (len(names) > most)])


class Improvement(NamedTuple):
    """A proved gain from changing one action, and then following the policy again.

    :param step: The step, counted from 0.
    :param state: The state's name.
    :param action: The better action.
    :param gain: The least that it adds to the expected return from there.
    """

    step: int
    state: Any
    action: Any
    gain: float


class Shortage(NamedTuple):
    """A state and action that need more data.

    :param state: The state's name.
    :param action: The action's name.
    :param visits: How often the pair was counted.
    :param share: Roughly what fraction of the bound on the gap is due to this pair's lack of data.
    """

    state: Any
    action: Any
    visits: int
    share: float


class Approximation(NamedTuple):
    """An estimate of a policy's expected return. It is not a guarantee.

    `value` is corrected by cross-validation if the same log chose the policy. The interval from `low` to `high` aims
    to contain the true value with probability 1 - delta, but can miss more often when there is little data.
    """

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        ends = f"{rounded(self.low, False, 4)} to {rounded(self.high, True, 4)}"
        return f"As an estimate that is no guarantee, it is worth about {self.value:.4g} ({ends})."


class LoggingValue(NamedTuple):
    """With probability 1 - delta, the expected return of the policy that played a log is between `low` and `high`.

    This needs only independent episodes, and no Markov states. Its chance of failing is separate from that of the log's
    other bounds.

    :param mean: The mean of the logged returns.
    :param low: The lower bound. If the policy changed during the log, the bounds are on the mean over its episodes.
    :param high: The upper bound.
    :param episodes: The number of episodes in the log.
    :param unfinished: How many of them were cut short. The bounds allow for anything that they could still have earned.
    """

    mean: float
    low: float
    high: float
    episodes: int
    unfinished: int

    def __str__(self) -> str:
        cut = f", of which {self.unfinished:,} were cut short" * bool(self.unfinished)
        return (
            f"The logging policy is worth between {rounded(self.low, False, 4)} and {rounded(self.high, True, 4)}. "
            f"It earned a mean of {self.mean:.4g} in {self.episodes:,} episodes{cut}."
        )


def _plain(value: Any) -> Any:
    if isinstance(value, _Result):
        return value.to_dict()
    if isinstance(value, Approximation):
        return value._asdict() | {"guaranteed": False}
    if isinstance(value, Improvement | Shortage | LoggingValue):
        return value._asdict()
    return [_plain(part) for part in value] if isinstance(value, tuple | list) else value


@dataclasses.dataclass(frozen=True)
class _Result:
    """What every certificate has.

    :param delta: The chance that its bounds may fail.
    :param assumptions: The assumptions under which they hold, as sentences.
    :param episodes: The number of episodes that they are computed from.
    """

    delta: float
    assumptions: tuple[str, ...]
    episodes: int

    def to_dict(self) -> dict[str, Any]:
        """The result as plain data, without its tables and history."""
        fields = {one.name: _plain(getattr(self, one.name)) for one in dataclasses.fields(self) if one.compare}
        return {"format_version": CERTIFICATE_FORMAT, "kind": type(self).__name__, "summary": str(self), **fields}

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The result as JSON text.

        :param path: A file to write it to as well.
        """
        text = json.dumps(self.to_dict(), indent=2, allow_nan=False)
        if path is not None:
            with atomic_write(path) as file:
                file.write(text.encode())
        return text

    @property
    def _opening(self) -> str:
        return f"With probability {1 - self.delta:.12g}"


@dataclasses.dataclass(frozen=True)
class ValueCertificate(_Result):
    """With probability 1 - `delta`, the expected return, or a difference of two, is between `low` and `high`.

    :param low: The interval's lower end, in the env's units.
    :param high: Its upper end.
    :param mean: The average over the `episodes`. A comparison counts pairs of episodes.
    :param certified: Whether the `threshold` was decided or, without one, the `width` reached. True with neither.
    :param width: The width that was asked for, if any.
    :param threshold: The value that it was to be compared with, if any.
    :param above: Whether the value is above `threshold`, or None if that is undecided.
    :param comparison: Whether this bounds the difference between two policies' values, as from `certify_better`.
    :param env: The env's name, with any wrappers that may change it.
    :param by_monitor: Whether the returns are those that a Monitor recorded, before the wrappers around it could change
        the rewards.
    :param episodes_needed: A rough estimate of how many more episodes it would take, if it is not certified.
    :param violation: Why the interval is the whole range, if the returns contradicted the assumptions.
    :param history: The interval over time, as a list of (episodes, low, high).
    """

    low: float
    high: float
    mean: float
    certified: bool
    width: float | None
    threshold: float | None
    above: bool | None
    comparison: bool
    env: str
    by_monitor: bool
    episodes_needed: int | None
    violation: str | None
    history: list[tuple[int, float, float]] = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        if self.violation:
            return f"Nothing is certified in {self.env}: {self.violation}"
        subject = "the policy's lead over the other" if self.comparison else "the policy's expected return"
        paid = ", as its Monitor records it and before the wrappers around that change any reward," * self.by_monitor
        text = f"{self._opening}, {subject} in {self.env}{paid} is between {rounded(self.low, False)} and "
        text += f"{rounded(self.high, True)}, from {self.episodes:,} {'pairs of ' * self.comparison}episodes."
        if self.threshold is not None and self.above is None:
            text += f" Whether it is above {self.threshold:g} is undecided."
        elif self.threshold is not None:
            text += f" So it is {'above' if self.above else 'below'} {self.threshold:g}."
        return text


@dataclasses.dataclass(frozen=True)
class _Verdict(_Result):
    """What is proved about one policy on a finite problem, in the env's units.

    :param low: A lower bound on the policy's expected return.
    :param high: An upper bound on it.
    :param bound: An upper bound on its gap, which is the best policy's expected return minus its own.
    :param at_least: A lower bound on its gap.
    :param improvements: Changes of one action that are proved to help, the largest first.
    """

    low: float
    high: float
    bound: float
    at_least: float
    improvements: tuple[Improvement, ...]

    def _gap_and_value(self) -> str:
        gap = f"at least {rounded(self.at_least, False, 4)} and " if self.at_least else ""
        return (
            f"is worth between {rounded(self.low, False)} and {rounded(self.high, True)}, and falls short of the best "
            f"by {gap}at most {rounded(self.bound, True, 4)}"
        )


@dataclasses.dataclass(frozen=True)
class GapCertificate(_Verdict):
    """With probability 1 - `delta`, the gap between `table` and the best policy is between `at_least` and `bound`.

    :param certified: Whether `bound` is at most `epsilon`.
    :param epsilon: The gap that was asked for.
    :param estimate: The policy's return in the empirical model, the MDP of the observed frequencies. It is not a
        guarantee.
    :param estimated_gap: Its gap to the best policy there.
    :param simulated: Whether the episodes were drawn from the env's model.
    :param env: The env's name, with any wrappers that may change it.
    :param episodes_needed: A rough estimate of how many more would decide it, if it is undecided.
    :param table: The policy that this is about: (H,S) actions counted from 0, or (H,S,A) probabilities.
    :param better: The (H,S) table with the best lower bound. It beats the policy by `at_least`, if that isn't 0.
    :param history: The bounds over time, as a list of (episodes, at_least, bound).
    """

    certified: bool
    epsilon: float
    estimate: float
    estimated_gap: float
    simulated: bool
    env: str
    episodes_needed: int | None
    table: np.ndarray = dataclasses.field(repr=False, compare=False)
    better: np.ndarray = dataclasses.field(repr=False, compare=False)
    history: list[tuple[int, float, float]] = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        answer = f"Whether it is within {self.epsilon:g} of optimal is undecided"
        if self.certified or self.at_least > self.epsilon:
            answer = f"So it is {'' if self.certified else 'not '}within {self.epsilon:g} of optimal"
        found = f"the policy in {self.env} {self._gap_and_value()}"
        return f"{self._opening}, {found}, from {self.episodes:,} episodes. {answer}."


@dataclasses.dataclass(frozen=True)
class LogCertificate(_Verdict):
    """With probability 1 - `delta`, the value of `policy` is in [`low`, `high`] and its gap in [`at_least`, `bound`].

    :param approximate: An estimate of the policy's value, with an interval that is far narrower and is no guarantee.
    :param logging_value: Bounds on the value of the policy that wrote the log.
    :param held_out: The number of random episodes that were set aside to make the list of states. They are not counted
        among `episodes`.
    :param uncounted_rows: The number of rows in the other episodes that were skipped because their state is not listed.
    :param censored_rows: The number of episodes that stop early in the log, and may have continued from an unknown
        state.
    :param unlisted_actions: Actions in the log that `actions` lacks. They are counted like the others.
    :param shortages: The (state, action) pairs that most need more data.
    :param estimated: The same result for the policy that is optimal in the empirical model. One `delta` covers both
        results.
    :param policy: The policy that this is about, in the log's names.
    """

    approximate: Approximation
    logging_value: LoggingValue
    held_out: int
    uncounted_rows: int
    censored_rows: int
    unlisted_actions: tuple[Any, ...]
    shortages: tuple[Shortage, ...]
    estimated: "LogCertificate | None"
    policy: NamedPolicy = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        proved = f"{self._opening}, the policy {self._gap_and_value()}, from {self.episodes:,} logged episodes."
        return f"{proved} {self.approximate}"
