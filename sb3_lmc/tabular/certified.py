"""The certificate, and the base of the agents that stop once they hold one."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Never

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv

from sb3_lmc.common.checks import choice, number
from sb3_lmc.confidence.thresholds import MIXTURE, Threshold, rates
from sb3_lmc.episodic.algorithm import passed_on
from sb3_lmc.tabular.base import MAX_COUNT, TabularAlgorithm
from sb3_lmc.tabular.evidence import Evidence
from sb3_lmc.tabular.policy import TabularPolicy
from sb3_lmc.tabular.simulator import Simulator

# The most rows and entries that `episodes_needed` may process in all, which takes some tens of seconds.
FORECAST_WORK = 3 * 10**8


@dataclasses.dataclass(frozen=True)
class Certificate:
    """If the assumptions hold, then with probability 1 - delta the policy is within `bound` of optimal.

    :param certified: Whether `bound` is at most `epsilon`.
    :param bound: An upper bound on the optimal expected return minus the policy's, in the env's units. For a
        reward-free agent, it covers the planned policy for every reward function in [0, 1]. It holds whether or not it
        has reached `epsilon`, and is infinite once an assumption was seen to fail.
    :param epsilon: The gap that was asked for.
    :param delta: The chance that the bound may fail.
    :param episodes: The number of episodes that the bound is computed from.
    :param assumptions: The assumptions under which the bound holds, as sentences.
    :param simulated: Whether any of the episodes were drawn from the env's model.
    :param violation: How an assumption failed, if one did.
    :param env: The environment that it is about, with any wrappers that may change it.
    """

    certified: bool
    bound: float
    epsilon: float
    delta: float
    episodes: int
    assumptions: tuple[str, ...]
    simulated: bool
    violation: str | None = None
    env: str | None = None


class CertifiedAlgorithm(TabularAlgorithm):
    """An agent whose `learn` returns once its bound is at most `epsilon`. A subclass gives `_rescaled_bound`.

    It also takes the settings of `TabularAlgorithm`.

    :param epsilon: How far from optimal the policy may be, in the env's units; for a reward-free agent, for rewards in
        [0, 1].
    :param threshold: The formula for the size of the confidence sets: "paper" for the published one, or "mixture" for
        our tighter one.
    """

    _certifies = True
    _rule_settings: ClassVar[tuple[str, ...]] = ("delta", "threshold")
    # The published threshold, and the multiple of SAH/δ inside its logarithm.
    _paper: ClassVar[tuple[int, int]]

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        epsilon: float = 0.1,
        delta: float = 0.1,
        horizon: int | None = None,
        reward_range: Sequence[float] | None = None,
        reward_noise: bool = False,
        stationary: bool = False,
        threshold: str = "paper",
        replan_growth: float = 0.0,
        simulate: bool = False,
        seed: int | None = None,
        *,
        fixed_start: bool | None = None,
        terminates: bool | None = None,
        outcome_rewards: bool | None = None,
        read_model: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Never,
    ) -> None:
        self.epsilon, self.threshold = epsilon, threshold
        # [episodes, bound] at past replannings, at least 1% of the episodes apart, and at the latest.
        self.bound_history: list[list[float]] = []
        super().__init__(**passed_on(locals(), "epsilon", "threshold"))

    @property
    def certificate(self) -> Certificate:
        """What is proved about `policy.table`, or about any `plan`, as of the last replanning."""
        self._gather()
        self._forget_bound_if_edited()
        assumptions = self._assumptions.sentences()
        if self._simulated:
            assumptions += ("the env's model, from which episodes were simulated, is true to the env",)
        if reason := self._unconfirmed_env:
            assumptions += (f"this env behaves like the one that gave the earlier counts, although {reason}",)
        return Certificate(
            certified=self._bound <= self.epsilon,
            bound=self._bound,
            epsilon=self.epsilon,
            delta=self._rule["delta"],
            episodes=int(self._tables["planned_episodes"]),
            assumptions=assumptions,
            simulated=self._simulated,
            violation=self._violation,
            env=self._origin["name"] if self._origin else None,
        )

    @property
    def _bound(self) -> float:
        return math.inf if self._violation else self._tables["bound"].item()

    def _rescaled_bound(self, evidence: Evidence) -> float:
        """Plan, and return the bound for rewards in [0, 1]."""
        raise NotImplementedError

    def _setup_rule(self) -> None:
        self.epsilon = number("epsilon", self.epsilon, above=0)
        self.threshold = choice("threshold", self.threshold, ("paper", "mixture"))
        self._threshold = self._make_threshold()
        self._tables["bound"] = np.array(self.horizon * self._assumptions.span)
        self._tables["planned_episodes"] = np.array(0)
        self._bounded_table = self.policy.table.copy()

    def _make_threshold(self) -> Threshold:
        pairs, dummy = self.n_states * self.n_actions, not self.fixed_start
        if self.threshold == "mixture":
            kind, events = MIXTURE, self._counts.n_layers * pairs + dummy
        else:
            kind, events = self._paper[0], self._paper[1] * (self._counts.n_layers + dummy) * pairs
        return Threshold(kind, self._assumptions.n_outcomes, math.log(events) - math.log(self.delta))

    def _plan(self) -> None:
        # If planning is interrupted, the old bound must not remain attached to a partly updated policy.
        self._tables["bound"][...] = math.inf
        self._tables["bound"][...] = min(self._rescaled_bound(self._evidence()), self.horizon) * self._assumptions.span
        self._tables["planned_episodes"][...] = self.episodes
        self._bounded_table = self.policy.table.copy()
        history = self.bound_history
        if len(history) > 1 and history[-1][0] <= 1.01 * history[-2][0]:
            history.pop()
        history.append([self.episodes, self._bound])

    def _evidence(self) -> Evidence:
        return Evidence(self._counts, self._assumptions, self._threshold)

    @property
    def _untried_rate(self) -> float:
        return rates(*self._threshold, 0.5, 1)[0]

    def episodes_needed(self) -> int | None:
        """A rough estimate of the episodes still needed, or None if that would take too long to work out.

        A copy of the agent continues in the empirical model, so the estimate ignores outcomes that were not seen yet.
        """
        self._replan()
        if self._decided:
            return 0
        twin = copy.copy(self)
        twin._counts, twin._tables, twin.bound_history = copy.deepcopy((self._counts, self._tables, []))
        twin.policy = copy.copy(self.policy)
        twin.policy.table, twin.policy.exploring_table = twin._tables["table"], twin._tables["exploring_table"]
        simulator, rng = Simulator(self.estimated_mdp(), self._assumptions), np.random.default_rng(0)
        work = (len(self._counts.rows) + self._counts.used) * self.horizon // self._counts.n_layers
        for _ in range(min(FORECAST_WORK // work, 5000)):
            size = max(1, int(max(self.replan_growth, 0.02) * twin.episodes))
            twin.episodes += size
            if twin.episodes * self.horizon > MAX_COUNT:
                break
            simulator.run(twin.policy.exploring_table, size, twin._counts, rng)
            twin._plan()
            if twin._decided:
                return twin.episodes - self.episodes
        return None

    @property
    def _decided(self) -> bool:
        return self._bound <= self.epsilon

    def _finished(self) -> bool:
        super()._finished()
        if self._decided:
            # Other envs may have added data since the plan was made, and a bound can rise.
            self._replan()
        return self._decided

    def _statistics(self) -> dict[str, float]:
        return {"bound": self._bound, "certified": float(self._bound <= self.epsilon)}

    def _forget_bound_if_edited(self) -> None:
        """The bound is for the table that was planned, and says nothing of one that the user has put in its place."""
        if not self._reward_free and not np.array_equal(self.policy.table, self._bounded_table):
            self._tables["table"] = self.policy.table = np.array(self.policy.table, np.int64)
            self._planned = -1
            self._tables["bound"][...] = math.inf

    def _replan(self) -> None:
        if self._planned == self._counts.version:
            self._forget_bound_if_edited()
        super()._replan()

    def _get_state(self) -> dict[str, Any]:
        self._forget_bound_if_edited()
        return super()._get_state()

    def _set_state(self, state: dict[str, Any]) -> None:
        super()._set_state(state)
        self._bounded_table = self.policy.table.copy()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_threshold", "_bounded_table"]
