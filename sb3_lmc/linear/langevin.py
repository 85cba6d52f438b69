"""The linear agents that sample their weights by Langevin dynamics, with no matrix inverse."""

from collections.abc import Sequence
from typing import Any, Never

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_lmc.common.checks import choice, integer, number
from sb3_lmc.episodic.algorithm import passed_on
from sb3_lmc.linear.backward import Draw
from sb3_lmc.linear.base import MAX_SCALE, Features, LinearAlgorithm
from sb3_lmc.linear.planner import Plan
from sb3_lmc.linear.policy import LinearPolicy
from sb3_lmc.linear.step_sizes import sampler_rules


class _LangevinAlgorithm(LinearAlgorithm):
    """Before each episode, the chains of all steps go on for `sampler_steps` steps from where they were.

    :param learning_rate: The step size, or a schedule. By default it is set from Λ's largest eigenvalue.
    :param inverse_temperature: β. The posterior's covariance is Λ⁻¹ / (2β), and infinity turns the noise off.
    :param sampler_steps: Steps of each chain before an episode.
    """

    sampler: str
    feel_good: float
    inverse_temperature: float
    friction: float | None
    sampler_steps: int
    learning_rate: Any

    def __init__(
        self, policy: Any, env: Any, features: Any, learning_rate: Any, _init_setup_model: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(policy, env, features, _init_setup_model=False, **kwargs)
        self.learning_rate = learning_rate
        self._momentum: np.ndarray | None = None
        if _init_setup_model:
            self._setup_model()

    def _default_ridge(self) -> float:
        return 0.02

    def _check_settings(self) -> None:
        self.sampler = choice("sampler", self.sampler, ("lmc", "ulmc"))
        self.feel_good = number("feel_good", self.feel_good, at_least=0, at_most=MAX_SCALE)
        self.inverse_temperature = number(
            "inverse_temperature", self.inverse_temperature, at_least=1 / MAX_SCALE, allow_inf=True
        )
        self.sampler_steps = integer("sampler_steps", self.sampler_steps, at_least=1, at_most=10**8)
        if self.friction is not None:
            self.friction = number("friction", self.friction, above=0)
        # rl-zoo loads a model that is only to be watched with a rate of 0.
        if not (self.learning_rate is None or callable(self.learning_rate) or (self._saved and not self.learning_rate)):
            self.learning_rate = number("learning_rate", self.learning_rate, above=0)

    def _draw_plan(self, start: Any) -> Plan:
        planner, rate = self._planner, self.learning_rate
        if callable(rate):
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            rate = number("learning_rate", rate(self._current_progress_remaining), at_least=0)
        bounds = planner.regressions.eigenvalue_bounds()
        rules = sampler_rules(self.sampler, *bounds, self.sampler_steps, self.inverse_temperature, rate, self.friction)
        if self._momentum is None:
            self._momentum = np.zeros((planner.blocks, planner.d))
        # A constant coefficient would keep favouring the greedy action, whether or not it is the best one.
        feel_good = self.feel_good and self.feel_good / (planner.regressions.sums.starts.sum() + 1) ** 0.5
        draw = Draw(planner.no_noise.offsets, rules, self._momentum, self.sampler_steps, float(feel_good), self._key())
        return planner.fit(planner.greedy, draw, planner.exploring)

    def _statistics(self) -> dict[str, float]:
        least, greatest = self._planner.regressions.eigenvalue_bounds(slack=np.inf)
        return {"condition_number": float((greatest / least).max())}

    def _get_state(self) -> dict[str, Any]:
        return super()._get_state() | {"momentum": self._momentum}

    def _set_state(self, state: dict[str, Any]) -> None:
        super()._set_state(state)
        self._momentum = state.get("momentum")

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_momentum"]


class LSVIASE(_LangevinAlgorithm):
    """LSVI-ASE (Ishfaq et al., 2024): Feel-Good Thompson sampling by Langevin dynamics.

    In episode k the weights are drawn, approximately, from the density proportional to exp(-β L), where

        L(w) = Σ (y - φ·w)² + λ‖w‖² - (feel_good / sqrt(k)) Σ_episodes max_a φ(s_1, a)·w

    With weights for each step, the last term touches only the first. `per_step=False` is the paper's Algorithm 1.

    It also takes the settings of `LinearAlgorithm`.

    :param sampler: "lmc", or "ulmc", which needs fewer steps when Λ is ill-conditioned.
    :param feel_good: How strongly to favour weights that give the start state a high value. 0 leaves plain Thompson
        sampling.
    :param friction: Only "ulmc" uses it. By default it is set from Λ's least eigenvalue.
    """

    def __init__(
        self,
        policy: str | type[LinearPolicy] = "LinearPolicy",
        env: GymEnv | str | None = None,
        features: Features | None = None,
        *,
        sampler: str = "lmc",
        feel_good: float = 0.1,
        learning_rate: float | Schedule | None = None,
        inverse_temperature: float = 1.0,
        friction: float | None = None,
        sampler_steps: int = 200,
        ridge: float | None = None,
        per_step: bool = True,
        horizon: int | None = None,
        reward_range: Sequence[float] | None = None,
        normalize_features: bool = True,
        n_features: int = 64,
        bandwidth: float | Sequence[float] | np.ndarray = 1.0,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Never,
    ) -> None:
        self.sampler, self.feel_good, self.friction = sampler, feel_good, friction
        self.inverse_temperature, self.sampler_steps = inverse_temperature, sampler_steps
        super().__init__(
            **passed_on(locals(), "sampler", "feel_good", "inverse_temperature", "friction", "sampler_steps")
        )


class LMCLSVI(_LangevinAlgorithm):
    """LMC-LSVI (Ishfaq et al., 2024): `LSVIASE` with LMC and no Feel-Good term. Its settings mean the same."""

    sampler, feel_good, friction = "lmc", 0.0, None

    def __init__(
        self,
        policy: str | type[LinearPolicy] = "LinearPolicy",
        env: GymEnv | str | None = None,
        features: Features | None = None,
        *,
        learning_rate: float | Schedule | None = None,
        inverse_temperature: float = 1.0,
        sampler_steps: int = 200,
        ridge: float | None = None,
        per_step: bool = True,
        horizon: int | None = None,
        reward_range: Sequence[float] | None = None,
        normalize_features: bool = True,
        n_features: int = 64,
        bandwidth: float | Sequence[float] | np.ndarray = 1.0,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Never,
    ) -> None:
        self.inverse_temperature, self.sampler_steps = inverse_temperature, sampler_steps
        super().__init__(**passed_on(locals(), "inverse_temperature", "sampler_steps"))
