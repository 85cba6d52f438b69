"""Notices an agent that is stuck, and says once what to try."""

import math
import operator
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from sb3_lmc.exploration.observations import hashes

# The steps after warm-up before the first check: during `learn`, and as it returns.
_PATIENCE, _PATIENCE_AT_END = 20_000, 2000
_LONG_SEARCH = 200_000  # an agent that is built for rare rewards gets this many steps to find one
_WINDOW = 30
_EXPLORE = '`ULMCDQN(..., preset="explore")`'


class StuckWarning(UserWarning):
    """Training goes on, but is unlikely to get anywhere with these settings."""


class WarnOnce:
    """Call it with a message to warn, unless that message was given before."""

    def __init__(self) -> None:
        self.said: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warnings.warn(message, stacklevel=3)


def _history(buffer: Any) -> tuple[np.ndarray, np.ndarray]:
    """The stored rewards, oldest first, and whether each step ended its episode other than by a time limit."""
    if not all(hasattr(buffer, name) for name in ("rewards", "dones", "timeouts")):
        return np.zeros(0), np.zeros(0, bool)
    size = buffer.size()
    rewards, dones, timeouts = (np.asarray(part[:size]) for part in (buffer.rewards, buffer.dones, buffer.timeouts))
    return np.roll(rewards, -buffer.pos, 0).ravel(), np.roll(dones > timeouts, -buffer.pos, 0).ravel()


def _has_found_nothing(rewards: np.ndarray, ended: np.ndarray, lengths: set[int]) -> bool:
    """Whether no reward was positive, the best reward is also a common one, and ending an episode is not the goal.

    :param lengths: The lengths of the latest episodes. An env with no monitor reports none.
    """
    best = rewards.max()
    ending_may_be_goal = len(lengths) > 1 or (ended.any() and (best < 0 or not lengths))
    return bool(not rewards.any() or (best <= 0 and not ending_may_be_goal and np.mean(rewards == best) >= 0.4))


def _has_lost_the_goal(rewards: np.ndarray, ended: np.ndarray) -> bool:
    """Whether the newer half of replay has no reward and no termination, although terminating used to earn more."""
    half = len(rewards) // 2
    if len(rewards) < _PATIENCE or ended[half:].any() or not ended.any():
        return False
    goal, lately = rewards[ended].max(), rewards[half:].max()
    return bool(lately <= min(goal, 0) and (lately < 0 or goal > 0))


def _has_died(observations: Any, values: np.ndarray) -> bool:
    return bool(np.ptp(values, axis=0).max() <= 1e-7 * abs(values).max()) and len(np.unique(hashes(observations))) >= 4


class Watchdog:
    """Checks for a stuck agent each time that the number of steps has doubled, so that its cost stays small."""

    def __init__(self) -> None:
        self.looked_at = self.next_episode = 0
        self.best_mean = -math.inf
        self.said: set[str] = set()

    def note_episodes(self, count: int, episodes: Iterable[dict]) -> None:
        """Keep the best mean return of a stretch of episodes."""
        self.next_episode = count + _WINDOW // 3
        if len(returns := list(map(operator.itemgetter("r"), list(episodes)[-_WINDOW:]))) >= _WINDOW // 3:
            self.best_mean = max(self.best_mean, float(sum(returns)) / len(returns))

    def is_due(self, steps: int, has_ended: bool) -> bool:
        """Whether to `check` after this many `steps`. `has_ended` says that `learn` is about to return."""
        if steps < self.looked_at:  # a new run
            self.looked_at, self.next_episode, self.best_mean = 0, 0, -math.inf
        due = steps >= (
            max(1.1 * self.looked_at, _PATIENCE_AT_END) if has_ended else max(2 * self.looked_at, _PATIENCE)
        )
        self.looked_at = steps if due else self.looked_at
        return due

    def say(self, kind: str, message: str) -> None:
        """Warn, unless a warning of this kind was given before."""
        if kind not in self.said:
            self.said.add(kind)
            warnings.warn(message, StuckWarning, stacklevel=2)

    def check(
        self, buffer: Any, episodes: Iterable[dict], observations: Any, values: np.ndarray, searches: bool
    ) -> None:
        """Warn of any sign that the agent is stuck.

        :param episodes: The monitor's latest records.
        :param values: Q at some replayed `observations`.
        :param searches: Whether the agent is built for rare rewards.
        """
        outcomes = [(episode["r"], episode["l"]) for episode in episodes]
        if _has_died(observations, values):
            self.say(
                "dead",
                "The Q network has died: it gives the same values for every observation. Lower `learning_rate`, or "
                "set `layer_norm=True` if it is off.",
            )
        if searches and self.looked_at < _LONG_SEARCH:
            return
        rewards, ended = _history(buffer)
        # A loaded model's replay starts empty, and then says little about the run.
        is_telling = rewards.size and (buffer.full or rewards.size >= min(self.looked_at, _PATIENCE))
        (earned, steps), count = (Counter(outcomes[-_WINDOW:]).most_common(1) or [((0, 0), 0)])[0]
        way_out = "Raise `exploration_final_eps`" + ("." if searches else f", or use {_EXPLORE}.")
        if is_telling and self.best_mean <= 0 and _has_found_nothing(rewards, ended, {one[1] for one in outcomes}):
            advice = "train for longer, or start from an easier version" if searches else f"use {_EXPLORE}"
            self.say(
                "no reward",
                f"The agent has never seen a reward above {rewards.max():g} in {rewards.size:,} steps. If the "
                f"task has a rare one, {advice}.",
            )
        elif count >= 0.9 * _WINDOW and steps > 1 and earned < self.best_mean - 0.05 * abs(self.best_mean):
            self.say(
                "repeats",
                f"The agent repeats one episode, of {steps} steps and a return of {earned:g}, though it once "
                f"averaged {self.best_mean:.3g}. {way_out}",
            )
        elif _has_lost_the_goal(rewards, ended):
            self.say(
                "repeats",
                f"The agent may be going round a loop: it once reached the end of an episode, and has not in the last "
                f"{rewards.size // 2:,} steps. {way_out}",
            )
