"""RF-RL-Explore: reward-free exploration by learning to reach each state at each step."""

import math
from collections.abc import Sequence
from typing import Any, Never

import torch
from stable_baselines3.common.type_aliases import GymEnv

from sb3_lmc.common.checks import InputError, integer, number
from sb3_lmc.episodic.algorithm import passed_on
from sb3_lmc.tabular import regret_backups
from sb3_lmc.tabular.policy import TabularPolicy
from sb3_lmc.tabular.recorder import Batch
from sb3_lmc.tabular.reward_free import RewardFreeAlgorithm
from sb3_lmc.tabular.simulator import ANY_ACTION


class RFRLExplore(RewardFreeAlgorithm):
    """RF-RL-Explore (Jin et al., 2020). It has no certificate, and `learn` returns once its budgets are spent.

    Each (step, state) in turn is a goal. EULER, a regret-minimising learner, learns from scratch to reach it. Every
    policy that EULER plays joins a pool, with a uniformly random action at the goal. The empirical model is built only
    from episodes of policies that are drawn from the pool. The pool is never stored: each policy plays its multinomial
    share of those episodes as soon as EULER has made it, which gives the same distribution of data in another order.

    It also takes the settings of `TabularAlgorithm`.

    :param euler_episodes: N0, EULER's episodes for each of the H·S goals.
    :param model_episodes: N, the episodes that the model is built from.
    :param bonus_scale: Multiplies EULER's bonus.
    """

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        *,
        euler_episodes: int = 100,
        model_episodes: int = 10_000,
        bonus_scale: float = 1.0,
        delta: float = 0.1,
        horizon: int | None = None,
        reward_range: Sequence[float] | None = None,
        reward_noise: bool = False,
        stationary: bool = False,
        replan_growth: float = 0.0,
        simulate: bool = False,
        fixed_start: bool | None = None,
        terminates: bool | None = None,
        outcome_rewards: bool | None = None,
        read_model: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Never,
    ) -> None:
        self.euler_episodes, self.model_episodes, self.bonus_scale = euler_episodes, model_episodes, bonus_scale
        super().__init__(**passed_on(locals(), "euler_episodes", "model_episodes", "bonus_scale"))

    def _setup_rule(self) -> None:
        self.euler_episodes = integer("euler_episodes", self.euler_episodes, at_least=1, at_most=10**11)
        self.model_episodes = integer("model_episodes", self.model_episodes, at_least=1, at_most=10**15)
        self.bonus_scale = number("bonus_scale", self.bonus_scale, at_least=0)
        self._euler_counts = self._new_counts()
        # Episodes handed out so far: to EULER, and for the model, of which the latest policy is still owed some.
        self._schedule = {"n0": self.euler_episodes, "pooled": 0, "drawn": 0, "owed": 0}

    @property
    def _pool_size(self) -> int:
        return self.horizon * self.n_states * self.euler_episodes

    def _plan(self) -> None:
        """EULER plans in `_next_batch`, from counts of its own."""

    def _next_batch(self) -> Batch:
        self._replan()
        schedule, table = self._schedule, self.policy.table
        if schedule["owed"]:
            mixed = table.copy()
            mixed.flat[(schedule["pooled"] - 1) // self.euler_episodes] = ANY_ACTION
            size, schedule["owed"] = schedule["owed"], 0
            return Batch(mixed, self._counts, size)
        if schedule["pooled"] == self._pool_size:
            # Other envs are still playing the last episodes, so this one plays too, and its data are discarded.
            return Batch(table.copy(), self._new_counts(), 1)

        goal, played = divmod(schedule["pooled"], self.euler_episodes)
        if not played:
            self._euler_counts = self._new_counts()
        counts = self._euler_counts
        log_term = math.log(28 * self.n_states * self.n_actions * self.euler_episodes * self.horizon / self.delta)
        regret_backups.euler(
            *(counts.rows, counts.entries, counts.bases, self.n_actions, *divmod(goal, self.n_states)),
            *(log_term, self.bonus_scale, table),
        )
        self.policy.exploring_table[...] = table
        size = min(self._batch_size(played), self.euler_episodes - played)
        share = size / (self._pool_size - schedule["pooled"])
        schedule["owed"] = int(self.rng.binomial(max(self.model_episodes - schedule["drawn"], 0), share))
        schedule["drawn"] += schedule["owed"]
        schedule["pooled"] += size
        return Batch(table.copy(), counts, size)

    def _finished(self) -> bool:
        if self._schedule["pooled"] < self._pool_size or self._schedule["owed"] or self._batch.remaining:
            return False
        return not any(episode.memo and episode.memo[0].counts is self._counts for episode in self._running)

    def _statistics(self) -> dict[str, float]:
        return {"goals_left": (self._pool_size - self._schedule["pooled"]) / self.euler_episodes}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_euler_counts", "_schedule"]

    def _get_state(self) -> dict[str, Any]:
        state = super()._get_state()
        extra = {"schedule": dict(self._schedule), "batch.for_model": self._batch.counts is self._counts}
        return {**state, **self._euler_counts.get_state("euler"), **extra}

    def _set_state(self, state: dict[str, Any]) -> None:
        if "schedule" not in state or state["schedule"]["n0"] != self.euler_episodes:
            raise InputError("This run can only go on as an RFRLExplore with its own `euler_episodes`.")
        super()._set_state(state)
        self._schedule, self._euler_counts = dict(state["schedule"]), self._new_counts()
        self._euler_counts.restore(state, "euler")
        if not state["batch.for_model"]:
            self._batch.counts = self._euler_counts
