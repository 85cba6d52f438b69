"""Reward-free exploration with a certificate: RF-Express and RF-UCRL."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Never

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv

from sb3_lmc.common.checks import InputError, choice
from sb3_lmc.confidence.thresholds import KAUFMANN, MENARD
from sb3_lmc.episodic.algorithm import passed_on
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.tabular import backups
from sb3_lmc.tabular.base import TabularAlgorithm
from sb3_lmc.tabular.certified import CertifiedAlgorithm
from sb3_lmc.tabular.estimates import with_rewards
from sb3_lmc.tabular.evidence import Evidence
from sb3_lmc.tabular.policy import TabularPolicy


class RewardFreeAlgorithm(TabularAlgorithm):
    """An agent that never reads a reward, so `reward_range` and `reward_noise` play no part.

    Its own `predict` explores. `outcome_rewards` is about the rewards given to `plan`, and defaults to True.
    """

    _reward_free = True

    def plan(self, rewards: Any) -> TabularPolicy:
        """The best policy for `rewards` in the empirical model, with a `bound` on its gap in their units.

        The agent itself doesn't change, and one certificate covers any number of plans.

        :param rewards: Of shape (S,A), (H,S,A), (S,A,S) or (H,S,A,S), or a FiniteMDP to take the rewards from.
        """
        model, (least, greatest) = self._rewarded(rewards)
        assert self.state_index is not None
        policy = TabularPolicy(self.observation_space, self.action_space, self.horizon, self.state_index)
        policy.table = policy.exploring_table = model.optimal_policy()
        policy.bound = self.certificate.bound * (greatest - least) if self.certificate else math.inf
        return policy

    def _rewarded(self, rewards: Any) -> tuple[FiniteMDP, tuple[float, float]]:
        # The bound must come from the very counts that the model is built from.
        self._replan()
        model, limits, varies = with_rewards(self._counts, rewards)
        if varies and not self._assumptions.outcome_rewards:
            raise InputError("These rewards depend on the outcome. Explore with `outcome_rewards=True` to plan them.")
        return model, limits


class CertifiedRewardFree(CertifiedAlgorithm, RewardFreeAlgorithm):
    """Goes where the error of the empirical model may be largest. A subclass gives the recursion's constants."""

    def _recursion(self) -> tuple[np.ndarray, float, float, float]:
        """`caps`, `linear`, `root` and `gain` of `backups.reward_free`. The first cap is the dummy step's."""
        raise NotImplementedError

    def _value_error(self, errors: Any) -> Any:
        """From the recursion's value, a bound on the error of every policy's value under every reward in [0, 1]."""
        return errors

    def _setup_rule(self) -> None:
        super()._setup_rule()
        self._tables["errors"] = np.full((self.horizon, self.n_states), float(self.horizon))

    def _rescaled_bound(self, evidence: Evidence) -> float:
        caps, linear, root, gain = self._recursion()
        return 2 * self._value_error(self._back_up(evidence, caps, np.full((len(caps), 2), linear), root, gain))

    def _back_up(self, evidence: Evidence, caps: np.ndarray, linear: np.ndarray, root: float, gain: float) -> float:
        """Fill the errors and the policy, and return the error from the start."""
        counts, errors = self._counts, self._tables["errors"]
        backups.reward_free(
            *(counts.rows, counts.entries, counts.bases, self.n_actions, caps[1:], linear[1:], root, gain),
            *(self._untried_rate, errors, self.policy.table),
        )
        self.policy.exploring_table[...] = self.policy.table
        if counts.used == 1:
            return math.inf
        error, rate = evidence.first_shares @ errors[0, evidence.first_states], evidence.start_rates[0]
        if self._assumptions.fixed_start:
            return error
        factor = linear[0, min(len(evidence.first_states), 2) - 1]
        return min(caps[0], factor * rate + caps[0] * math.sqrt(root * rate) + gain * error)

    def value_bounds(self, rewards: Any) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper (H,S) bounds on V* under some rewards, in their units.

        :param rewards: As for `plan`.
        """
        model, (least, greatest) = self._rewarded(rewards)
        values, errors = model.values(), self._value_error(self._tables["errors"]) * (greatest - least)
        steps_left = np.arange(self.horizon, 0, -1)[:, None]
        return np.maximum(values - errors, least * steps_left), np.minimum(values + errors, greatest * steps_left)


class RFExpress(CertifiedRewardFree):
    """RF-Express (Ménard et al., 2021), whose bonuses fall as 1/n:

        W_h = min(H, 15 H² β/n + (1 + 1/H) p̂ max_a W_{h+1})

    Every value is then known to within 3e sqrt(W) + W. The settings are those of `CertifiedAlgorithm`.
    """

    _paper = (MENARD, 3)

    def _recursion(self) -> tuple[np.ndarray, float, float, float]:
        depth = float(self._assumptions.depth)
        return np.full(self.horizon + 1, depth), 15 * depth**2, 0.0, 1 + 1 / depth

    def _value_error(self, errors: Any) -> Any:
        return 3 * math.e * errors**0.5 + errors


class RFUCRL(CertifiedRewardFree):
    """RF-UCRL (Kaufmann et al., 2021). With R the range of the reward plus the next state's value,

        E_h = min(R, R sqrt(2β/n) + p̂ max_a E_{h+1})

    With `threshold="mixture"` the bonus is half that.

    It also takes the settings of `CertifiedAlgorithm`.

    :param stopping: When to stop. "range" is the published rule above, whose bonuses scale with the range of the
        return. "variance" scales them with its variance instead. With `threshold="mixture"` it needs the fewest
        episodes of our reward-free rules.
    """

    _paper = (KAUFMANN, 2)
    _rule_settings = ("delta", "threshold", "stopping")
    _released_rule: ClassVar[dict[str, Any]] = {"stopping": "range"}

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
        stopping: str = "range",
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
        self.stopping = stopping
        super().__init__(**passed_on(locals(), "stopping"))

    def _setup_rule(self) -> None:
        self.stopping = choice("stopping", self.stopping, ("range", "variance"))
        super()._setup_rule()

    def _rescaled_bound(self, evidence: Evidence) -> float:
        """With m steps left and any λ > 0, every value is known to within λm/4 + W, where

        W = min(R, c m β/n + p̂ max_a W');    c = 1 + λ if the row has shown one outcome, else (1 + λ)(1 + 3λ)/(2λ)
        """
        if self._rule["stopping"] == "range":
            return super()._rescaled_bound(evidence)
        caps, horizon = self._recursion()[0], self.horizon
        steps_left = np.append(horizon, np.arange(horizon, 0.0, -1))[:, None]
        # W falls about as 1/λ, so the best λ makes the two terms equal. The least c is at λ = 0.58.
        better = 0.5
        for _ in range(8):
            tilt = better
            factors = (1 + tilt) * np.array([1, (1 + 3 * tilt) / (2 * tilt)])
            error = self._back_up(evidence, caps, steps_left * factors, 0.0, 1.0)
            better = min(max(math.sqrt(4 * tilt * error / horizon), 1e-15), 0.5)
            if abs(better / tilt - 1) < 0.1:
                break
        self._tables["errors"] += tilt * steps_left[1:] / 4
        return 2 * (tilt * horizon / 4 + error)

    def _recursion(self) -> tuple[np.ndarray, float, float, float]:
        caps = np.arange(self.horizon, -1.0, -1)
        caps[1:] += self._assumptions.outcome_rewards
        return caps, 0.0, 0.5 if self._rule["threshold"] == "mixture" else 2.0, 1.0
