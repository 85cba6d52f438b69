"""Reading a log of transitions into a form that doesn't depend on the order of its episodes."""

import dataclasses
import unicodedata
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from sb3_lmc.certificates.log_episodes import ENDINGS, Episodes, check_unbroken, find_episodes
from sb3_lmc.certificates.minari_logs import from_minari
from sb3_lmc.certificates.names import numbered, sorted_names
from sb3_lmc.certificates.sheets import Sheet

# How R writes a missing value. It may also be a name, such as Namibia's.
_R_MISSING = "NA"


@dataclasses.dataclass
class Log:
    """Parallel arrays, with each episode's rows together and in order. States and actions are places in their lists.

    :param position: Each row's place in the `sheet`.
    :param next_state: -1 where the log doesn't say.
    :param final: Nothing follows the row: its episode terminated, or reached the horizon.
    :param terminated: The episode is known to have terminated there.
    :param exact: The log gives the whole outcome: the next state, and whether the episode terminated.
    """

    sheet: Sheet
    states: list[Any]
    actions: list[Any]
    position: np.ndarray
    step: np.ndarray
    state: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray
    final: np.ndarray
    terminated: np.ndarray
    exact: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        """The first row of each episode."""
        return np.flatnonzero(self.step == 0)

    @property
    def censored(self) -> np.ndarray:
        """The rows after which an episode may have gone on, from a state that the log doesn't show."""
        return ~(self.final | self.exact)

    def shuffled(self, rng: np.random.Generator) -> "Log":
        """The same episodes in a random order, which is the same for a seed however they were ordered before."""
        starts = self.starts
        order = np.argsort(self._ranks(), kind="stable")[rng.permutation(len(starts))]
        lengths = np.diff(starts, append=len(self.step))[order]
        rows = np.repeat(starts[order] - (np.cumsum(lengths) - lengths), lengths) + np.arange(len(self.step))
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return dataclasses.replace(self, **arrays)

    def _ranks(self) -> np.ndarray:
        """Each episode's rank in the dictionary order of their contents. Equal episodes have equal ranks."""
        token = _rank(self.reward)
        for column in (self.state, self.action, self.next_state + 1, 2 * self.terminated + self.exact):
            token = _rank(token * (int(column.max()) + 1) + column)
        # Each round joins the neighbours within an episode in pairs, until one token is left of it.
        step = self.step
        while step.any():
            follower = np.append(np.where(step[1:] > 0, token[1:] + 1, 0), 0)
            leads = step % 2 == 0
            token, step = _rank(token[leads] * (int(token.max()) + 2) + follower[leads]), step[leads] // 2
        return token


def _rank(values: np.ndarray) -> np.ndarray:
    return pd.factorize(values, sort=True)[0]


def _warn_of_lookalikes(kind: str, names: list[Any]) -> None:
    """Two names may really differ only in case, spacing or a last full stop. More often, one was mistyped."""
    first: dict[str, str] = {}
    for name in names:
        if isinstance(name, str):
            key = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")
            if first.setdefault(key, name) != name:
                message = (
                    f"The {kind} {first[key]!r} and {name!r} are treated as different. If that is a typo, correct it."
                )
                warnings.warn(message, stacklevel=4)
                return


def _coded(*columns: pd.Series) -> tuple[list[Any], list[np.ndarray]]:
    """The sorted names in some columns, and each column as places among them. A missing name is -1."""
    found = [numbered(column) for column in columns]
    names = sorted_names(dict.fromkeys(name for _, own in found for name in own))
    places = {name: place for place, name in enumerate(names)}
    return names, [np.array([*map(places.get, own), -1], np.int32)[codes] for codes, own in found]


def _may_have_terminated(found: Episodes, horizon: int, *transition: np.ndarray) -> np.ndarray:
    """The `masked` rows before the horizon that may also have terminated.

    A row is cleared if its transition never terminates elsewhere, and continues at least as often as it is truncated.
    """
    if not (masked := found.masked & (found.step < horizon - 1)).any():
        return masked
    kind = np.zeros(len(masked), np.int64)
    for column in transition:
        kind = _rank(kind * (int(column.max()) + 2) + column + 1)
    ends, cuts, others = (np.bincount(kind, rows) for rows in (found.terminated, masked, ~found.ended))
    return masked & ((ends > 0) | (others < cuts))[kind]


def read_log(
    source: Any,
    horizon: int,
    reward_range: tuple[float, float],
    columns: Mapping[str, Any] | None = None,
    listed_actions: Collection[Any] = (),
) -> Log:
    """Read a file, a DataFrame or a Minari dataset."""
    optional = ("episode", "step", "next_state", *ENDINGS)
    sheet = Sheet(from_minari(source), ("state", "action", "reward"), optional, columns)
    frame, reward = sheet.frame, sheet.numbers("reward", max(map(abs, reward_range)))
    actions, (action,) = _coded(frame["action"])
    states, (state, *logged) = _coded(*(frame[name] for name in ("state", "next_state") if name in frame))
    reached = logged[0] if logged else np.full(len(state), -1, np.int32)
    for name, codes in (("state", state), ("action", action)):
        sheet.refuse_cell(codes < 0, name, "Fill it in. Don't drop the row, which would break its episode.")
    if _R_MISSING in actions and _R_MISSING not in listed_actions:
        fix = "That is how R writes a missing value. Fill it in or, if it is an action's name, list it in `actions`."
        sheet.refuse_cell(action == actions.index(_R_MISSING), "action", fix)
    _warn_of_lookalikes("states", states)
    _warn_of_lookalikes("actions", actions)

    missing = reached < 0
    if _R_MISSING in states:
        missing |= reached == states.index(_R_MISSING)
    found = find_episodes(sheet, np.append(False, (state[1:] != reached[:-1]) & ~missing[:-1]), horizon)
    state, action, reward, reached, missing = (one[found.position] for one in (state, action, reward, reached, missing))
    check_unbroken(sheet, found, state, reached, states, horizon)
    reached = np.where(found.last, np.where(missing, -1, reached), np.roll(state, -1))
    doubtful = found.doubtful | _may_have_terminated(found, horizon, state, action, reached)
    final, exact = found.terminated | (found.step == horizon - 1), (reached >= 0) & ~doubtful
    return Log(
        sheet,
        states,
        actions,
        found.position,
        found.step,
        state,
        action,
        reward,
        reached,
        final,
        found.terminated,
        exact,
    )
