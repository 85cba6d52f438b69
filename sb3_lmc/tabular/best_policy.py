"""Best-policy identification: BPI-UCBVI and BPI-UCRL."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Never

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv

from sb3_lmc.common.checks import choice
from sb3_lmc.confidence.thresholds import KAUFMANN, MENARD, MIXTURE, Threshold
from sb3_lmc.episodic.algorithm import passed_on
from sb3_lmc.tabular import backups
from sb3_lmc.tabular.certified import CertifiedAlgorithm
from sb3_lmc.tabular.evidence import Evidence, QBounds
from sb3_lmc.tabular.policy import TabularPolicy


class BestPolicyAlgorithm(CertifiedAlgorithm):
    """An agent that keeps an upper and a lower bound on Q*."""

    def _setup_rule(self) -> None:
        super()._setup_rule()
        shape = (self.horizon, self.n_states, self.n_actions)
        self._tables.update(upper=np.full(shape, float(self.horizon)), lower=np.zeros(shape))

    def q_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper (H,S,A) bounds on Q*, in the env's units, as of the last replanning."""
        self._gather()
        self._refuse_if_violated()
        known = self._assumptions
        upper = np.minimum(self._tables["upper"], np.arange(self.horizon, 0, -1)[:, None, None])
        return known.in_env_units(self._tables["lower"]), known.in_env_units(upper)

    def estimated_return(self) -> float:
        """The return of `policy.table` in the empirical model. It is no guarantee, and overestimates on little data."""
        self._gather()
        evidence = self._evidence()
        return evidence.estimate(evidence.probabilities(self.policy.table))

    def value_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper (H,S) bounds on V*, in the env's units, as of the last replanning."""
        lower, upper = self.q_bounds()
        return lower.max(axis=2), upper.max(axis=2)


class BPIUCBVI(BestPolicyAlgorithm):
    """BPI-UCBVI (Ménard et al., 2021): plays and certifies the policy that is greedy on a Bernstein upper bound.

    The settings are those of `CertifiedAlgorithm`.
    """

    def _setup_rule(self) -> None:
        super()._setup_rule()
        self._tables["gaps"] = np.full((self.horizon, self.n_states), float(self.horizon))

    def _make_threshold(self) -> Threshold:
        # β* is about V* at each step, so pooling the counts doesn't shrink its union bound.
        layers = self._counts.n_layers + (not self.fixed_start)
        per_layer = math.log(3 * self.n_states * self.n_actions) - math.log(self.delta)
        return Threshold(
            MIXTURE if self.threshold == "mixture" else MENARD,
            self._assumptions.n_outcomes,
            per_layer + math.log(layers),
            per_layer + math.log(self._assumptions.depth),
        )

    def _rescaled_bound(self, evidence: Evidence) -> float:
        counts, known, tables = self._counts, self._assumptions, self._tables
        upper, gaps, depth = tables["upper"], tables["gaps"], known.depth
        backups.bpi_ucbvi(
            *(counts.rows, counts.entries, counts.bases, known.low, 1 / known.span, depth, self._untried_rate),
            *(upper, tables["lower"], gaps, self.policy.table),
        )
        self.policy.exploring_table[...] = self.policy.table
        if counts.used == 1:
            return math.inf
        states, weights, (rate, star_rate) = evidence.first_states, evidence.first_shares, evidence.start_rates
        if known.fixed_start:
            return gaps[0, states[0]]
        values = upper[0, states].max(axis=1)
        variance = weights @ (values - weights @ values) ** 2
        return 6 * math.sqrt(variance * star_rate) + 36 * depth**2 * rate + (1 + 3 / depth) * weights @ gaps[0, states]


class BPIUCRL(BestPolicyAlgorithm):
    """BPI-UCRL (Kaufmann et al., 2021): backs up the extremes over KL balls around the observed frequencies.

    It plays the policy that is greedy on the upper bound, and certifies the one that is greedy on the lower.

    It also takes the settings of `CertifiedAlgorithm`.

    :param stopping: When to stop. "width" is the published rule, which waits until the optimal value is known to within
        `epsilon`. "gap" bounds only what wrong actions could cost, and explores where that bound would fall fastest.
        With `threshold="mixture"` it usually needs the fewest episodes.
    :param recommend: The policy to certify, and for `predict` to play. "vouched" is the one with the best lower bound
        on its return. "estimated" is optimal in the empirical model, and is usually better while there is little data.
    """

    _paper = (KAUFMANN, 2)
    _rule_settings = ("delta", "threshold", "stopping", "recommend")
    _released_rule: ClassVar[dict[str, Any]] = {"stopping": "width", "recommend": "vouched"}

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
        stopping: str = "width",
        recommend: str = "vouched",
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
        self.stopping, self.recommend = stopping, recommend
        super().__init__(**passed_on(locals(), "stopping", "recommend"))

    def _setup_rule(self) -> None:
        self.stopping = choice("stopping", self.stopping, ("width", "gap"))
        self.recommend = choice("recommend", self.recommend, ("vouched", "estimated"))
        super()._setup_rule()

    def _rescaled_bound(self, evidence: Evidence) -> float:
        best = evidence.q_bounds()
        self._tables["upper"][...], self._tables["lower"][...] = best.upper, best.lower
        self.policy.exploring_table[...] = best.optimistic
        table, lower = best.pessimistic, best.lower
        if self._rule["recommend"] == "estimated":
            table = evidence.best_estimated(table)
            lower = evidence.q_bounds(evidence.probabilities(table)).lower
        self.policy.table[...] = table
        if self._counts.used == 1:
            return math.inf
        if self._rule["stopping"] == "gap":
            return self._follow_gaps(evidence, best, evidence.probabilities(table), lower)
        # The start is the same for both policies, so only the gap needs averaging over it, and not the two values.
        widths = best.upper[0].max(axis=1) - lower[0, np.arange(self.n_states), table[0]]
        return max(evidence.from_start(widths), 0.0)

    def _follow_gaps(self, evidence: Evidence, best: QBounds, policy: np.ndarray, lower: np.ndarray) -> float:
        """Bound the gap of a policy whose Q is at least `lower`, and aim the next episodes at that bound."""
        gaps = evidence.gaps(policy, best.upper, lower)
        self.policy.exploring_table[...] = evidence.most_informative(gaps, best.optimistic)
        return gaps.bound
