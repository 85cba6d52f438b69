"""Counting a log's outcomes, and the confidence sets around those counts."""

import math
from typing import Any

import numpy as np
import pandas as pd

from sb3_lmc.certificates.logs import Log
from sb3_lmc.common.checks import InputError
from sb3_lmc.confidence.thresholds import MIXTURE, Threshold, rates
from sb3_lmc.jit.kernels import kernel
from sb3_lmc.tabular.assumptions import Assumptions
from sb3_lmc.tabular.counts import Counts
from sb3_lmc.tabular.evidence import Evidence


def log_threshold(known: Assumptions, delta: float, listed_actions: int, found_actions: int) -> Threshold:
    """The threshold under which all rows hold together, with probability 1 - `delta`.

    The rows of the listed actions share δ equally. An action that was only found in the log was not fixed beforehand,
    so the m-th to be played gets 1/(m(m + 1)) of a share. The order is unknown, and each is given the last one's.
    """
    layers = min(known.horizon, 2) if known.stationary else known.horizon
    shares = layers * known.n_states * max(listed_actions, 1) + 1
    if found_actions:
        # If some actions are listed, the others divide the share of δ of the extra state's rows, which have no data.
        shares *= found_actions * (found_actions + 1) * (known.n_states if listed_actions else 1)
    return Threshold(MIXTURE, known.n_outcomes, math.log(shares) - math.log(delta))


@kernel()
def _allow_for_censoring(n_outcomes: int, log_union: float, rows: np.ndarray, censored: np.ndarray) -> None:
    """Give each row the largest radius that it could have had, if the log had shown its `censored` outcomes."""
    for i in range(len(rows)):
        row = rows[i]
        if censored[i]:
            for seen in range(max(row.seen - 2, 1), min(row.seen + censored[i], n_outcomes) + 1):
                row.rate = max(row.rate, rates(MIXTURE, n_outcomes, log_union, -math.inf, float(row.total), seen)[0])
            row.leak = -math.expm1(-row.rate)


class CountedLog:
    """The counts of a log's rows from `first` on. One extra state, the last, stands for all the unlisted states.

    :param rng: Rounds noisy rewards.
    """

    def __init__(
        self,
        log: Log,
        first: int,
        states: list[Any],
        actions: list[Any],
        known: Assumptions,
        rng: np.random.Generator,
    ) -> None:
        self._log, self._known, other = log, known, len(states)
        state_places, action_places = ({name: at for at, name in enumerate(names)} for names in (states, actions))
        state_of = np.array([state_places.get(name, other) for name in log.states], np.int32)
        self._starts = np.bincount(state_of[log.state[first:][log.step[first:] == 0]], minlength=known.n_states)
        self._kept = kept = first + np.flatnonzero(state_of[log.state[first:]] < other)
        self.uncounted_rows = len(log.step) - first - len(kept)
        if not len(kept):
            raise InputError(
                f"No row could be counted: the log's states, such as {log.states[log.state[-1]]!r}, are not the "
                "listed ones. Check `states`. If the states are continuous, or never recur, group them first."
            )
        state, censored = state_of[log.state[kept]], log.censored[kept]
        row = self._new_counts().bases[log.step[kept]] + state * known.n_actions
        row += np.array([action_places[name] for name in log.actions])[log.action[kept]]
        # Only the reward of a final step matters. So if its next state is not logged, the reward identifies the
        # outcome.
        by_reward = ~log.exact[kept] & ~censored
        reached = np.where(censored, other, np.where(log.next_state[kept] < 0, state, state_of[log.next_state[kept]]))
        ends, (reward, chance) = log.terminated[kept] | by_reward, known.shown(log.reward[kept])
        if known.reward_noise:
            reward[rng.random(len(kept)) < chance] = known.reward_range[1]
        else:
            reward[reached == other] = known.reward_range[0]
        outcome = pd.factorize((row * known.n_states + reached) * 2 + ends, sort=True)[0]
        paid = pd.factorize(reward.astype(np.float32))[0]
        if not known.reward_noise:
            self._check_rewards(np.flatnonzero(~by_reward), outcome, paid)
        # Sorted, each row's outcomes lie side by side in the counts, which makes a backup several times quicker.
        self._group = pd.factorize(outcome * (paid.max() + 1) + paid, sort=True)[0]
        example = np.empty(self._group.max() + 1, np.int64)
        example[self._group] = np.arange(len(kept))
        self._outcomes = tuple(column[example] for column in (row, reached, ends, reward))
        self._censored = np.flatnonzero(censored)
        self.counts_by_reward = bool(by_reward.any()) and not known.reward_noise
        if self.counts_by_reward:
            variety = np.bincount(self._outcomes[0])
            if (crowded := by_reward & (variety[row] >= known.n_outcomes)).any():
                problem = "this state and action pay more different rewards than they can have outcomes."
                raise log.sheet.error(log.position[kept[crowded]].min(), f"{problem} Use `reward_noise=True`.")

    def _check_rewards(self, rows: np.ndarray, outcome: np.ndarray, paid: np.ndarray) -> None:
        """Refuse two rewards for one outcome. The error is about the rows that come first in the user's table."""
        reward_of = np.zeros(outcome.max() + 1, paid.dtype)
        reward_of[outcome[rows]] = paid[rows]
        if (clash := reward_of[outcome[rows]] != paid[rows]).any():
            log, alike = self._log, rows[outcome[rows] == outcome[rows[clash.argmax()]]]
            alike = alike[np.argsort(log.position[self._kept[alike]])]
            earlier, at = self._kept[[alike[0], alike[(paid[alike] != paid[alike[0]]).argmax()]]]
            by_step = "; if they depend on the step, `stationary=False`" if self._known.stationary else ""
            raise log.sheet.error(
                log.position[at],
                f"the reward is {log.reward[at]:.9g}, but row {log.sheet.row(log.position[earlier])} paid "
                f"{log.reward[earlier]:.9g} for the same state, action and outcome. If rewards are random, use "
                f"`reward_noise=True`{by_step}.",
            )

    def _new_counts(self) -> Counts:
        known = self._known
        return Counts(known.horizon, known.n_states, known.n_actions, known.stationary)

    def evidence(self, threshold: Threshold, limits: np.ndarray | None, used: np.ndarray | None = None) -> Evidence:
        """The confidence sets around the counts.

        :param limits: As `Evidence` takes them.
        :param used: Flags for the log's rows, to count only some of them.
        """
        known, counts = self._known, self._new_counts()
        weights = None if used is None else used[self._kept]
        counts.starts += self._starts
        row, reached, ends, reward = self._outcomes
        counts.add(row, reached, ends, reward, np.bincount(self._group, weights))
        # A rounded reward is part of the outcome, and so is known even on the way to an unlisted state.
        evidence = Evidence(counts, known, threshold, -1 if known.reward_noise else known.n_states - 1, limits)
        censored = self._censored if weights is None else self._censored[weights[self._censored]]
        if len(censored):
            in_each_row = np.bincount(row[self._group[censored]], minlength=len(counts.rows))
            _allow_for_censoring(known.n_outcomes, threshold.log_union, counts.rows, in_each_row)
        return evidence
