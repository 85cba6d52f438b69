"""The linear agents that solve each regression exactly, and explore by a bonus or by perturbing the solution."""

from collections.abc import Sequence
from typing import Any, Never

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv

from sb3_lmc.common.checks import InputError, integer, number
from sb3_lmc.episodic.algorithm import passed_on
from sb3_lmc.linear.backward import Draw
from sb3_lmc.linear.base import MAX_SCALE, Features, LinearAlgorithm
from sb3_lmc.linear.optimism import optimistic_offsets, require_tiny
from sb3_lmc.linear.planner import Plan
from sb3_lmc.linear.policy import LinearPolicy
from sb3_lmc.linear.regression import require_memory
from sb3_lmc.optim.noise import fill_normal

MAX_SAMPLES = 10_000


class LSVIUCB(LinearAlgorithm):
    """LSVI-UCB (Jin et al., 2020): Q = φ·ŵ + bonus * sqrt(φᵀ Λ⁻¹ φ).

    It also takes the settings of `LinearAlgorithm`.

    :param bonus: The coefficient of the exploration bonus. 0 makes it greedy LSVI.
    """

    def __init__(
        self,
        policy: str | type[LinearPolicy] = "LinearPolicy",
        env: GymEnv | str | None = None,
        features: Features | None = None,
        *,
        bonus: float = 1.0,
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
        self.bonus = bonus
        super().__init__(**passed_on(locals(), "bonus"))

    def _check_settings(self) -> None:
        self.bonus = number("bonus", self.bonus, at_least=0, at_most=MAX_SCALE)

    def _draw_plan(self, start: Any) -> Plan:
        planner = self._planner
        return planner.fit(planner.greedy._replace(bonus=self.bonus), planner.no_noise, planner.exploring)


class _GaussianAlgorithm(LinearAlgorithm):
    """Draws weights from N(ŵ, noise_scale² Λ⁻¹).

    :param noise_scale: Multiplies the spread of the draws around the ridge estimate ŵ.
    """

    noise_scale: float

    def _check_settings(self) -> None:
        self.noise_scale = number("noise_scale", self.noise_scale, at_least=0, at_most=MAX_SCALE)

    def _gaussian(self, members: int = 1) -> Draw:
        offsets = np.empty((self._planner.blocks, members, self._planner.d))
        fill_normal(offsets.ravel(), self._key(), 0)
        offsets *= self.noise_scale
        return Draw(offsets)


class LSVIPHE(_GaussianAlgorithm):
    """LSVI-PHE (Ishfaq et al., 2021): Q is the largest φ·w over several draws w ~ N(ŵ, noise_scale² Λ⁻¹).

    Regressing on perturbed rewards, as the paper does, gives weights with exactly this distribution.

    It also takes the settings of `LinearAlgorithm`.

    :param n_samples: The number of draws. 1 makes it RLSVI.
    """

    def __init__(
        self,
        policy: str | type[LinearPolicy] = "LinearPolicy",
        env: GymEnv | str | None = None,
        features: Features | None = None,
        *,
        noise_scale: float = 0.3,
        n_samples: int = 8,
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
        self.noise_scale, self.n_samples = noise_scale, n_samples
        super().__init__(**passed_on(locals(), "noise_scale", "n_samples"))

    def _check_settings(self) -> None:
        super()._check_settings()
        self.n_samples = integer("n_samples", self.n_samples, at_least=1, at_most=MAX_SAMPLES)

    def _create_planner(self, *args: Any) -> None:
        super()._create_planner(*args)
        size = self.n_samples * self._planner.blocks * self._planner.d
        require_memory(3 * size, f"{self.n_samples:,} draws of the weights")

    def _draw_plan(self, start: Any) -> Plan:
        return self._planner.fit(self._planner.greedy, self._gaussian(self.n_samples), self._planner.exploring)


class OPTRLSVI(_GaussianAlgorithm):
    """OPT-RLSVI (Zanette et al., 2020): one draw w ~ N(ŵ, noise_scale² Λ⁻¹), with optimism where data are few.

    Q = ρ φ·w + (1 - ρ) * the most that the remaining steps can pay, with no clipping.

    It also takes the settings of `LinearAlgorithm`, but `per_step` must stay True.

    :param trust_width: ρ is 0 where sqrt(φᵀ Λ⁻¹ φ) is above this, 1 below half of it, and linear in between.
    """

    _can_pool = False

    def __init__(
        self,
        policy: str | type[LinearPolicy] = "LinearPolicy",
        env: GymEnv | str | None = None,
        features: Features | None = None,
        *,
        noise_scale: float = 0.5,
        trust_width: float = 1.0,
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
        self.noise_scale, self.trust_width = noise_scale, trust_width
        super().__init__(**passed_on(locals(), "noise_scale", "trust_width"))

    def _check_settings(self) -> None:
        super()._check_settings()
        self.trust_width = number("trust_width", self.trust_width, above=0)

    def _draw_plan(self, start: Any) -> Plan:
        scoring = self._planner.greedy._replace(clip=0.0, trust_width=self.trust_width)
        return self._planner.fit(scoring, self._gaussian())


class CPS(_GaussianAlgorithm):
    """Conditional posterior sampling (Dann et al., 2021), approximated by importance resampling.

    It makes whole backward passes with weights from N(ŵ, noise_scale² Λ⁻¹), and plays one of them, chosen with
    probability proportional to exp(feel_good * V_1(s_1)), where V_1(s_1) is that pass's value of the start state. If
    the log's `train/effective_sample_size` is near 1, raise `n_samples`.

    It also takes the settings of `LinearAlgorithm`, but `per_step` must stay True.

    :param feel_good: How strongly to favour passes that give the start state a high value. 0 makes it RLSVI.
    :param n_samples: The number of passes for each episode.
    """

    _can_pool = False

    def __init__(
        self,
        policy: str | type[LinearPolicy] = "LinearPolicy",
        env: GymEnv | str | None = None,
        features: Features | None = None,
        *,
        noise_scale: float = 0.5,
        feel_good: float = 1.0,
        n_samples: int = 8,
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
        self.noise_scale, self.feel_good, self.n_samples = noise_scale, feel_good, n_samples
        self._effective_size: float | None = None
        super().__init__(**passed_on(locals(), "noise_scale", "feel_good", "n_samples"))

    def _check_settings(self) -> None:
        super()._check_settings()
        self.feel_good = number("feel_good", self.feel_good, at_least=0, at_most=MAX_SCALE)
        self.n_samples = integer("n_samples", self.n_samples, at_least=1, at_most=MAX_SAMPLES)

    def _draw_plan(self, start: Any) -> Plan:
        planner, scoring = self._planner, self._planner.greedy
        # The Gumbel-max trick resamples as the passes come, so that only the leading one is kept.
        gumbel, tilts, top = self.rng.gumbel(size=self.n_samples), np.empty(self.n_samples), -np.inf
        for sample in range(self.n_samples):
            plan = planner.fit(scoring, self._gaussian())
            value = max(planner.values(plan, 0, [start])[0].tolist())
            tilts[sample] = self.feel_good * min(max(value, self.horizon * scoring.worst), self.horizon * scoring.best)
            if tilts[sample] + gumbel[sample] > top:
                chosen, top = plan, tilts[sample] + gumbel[sample]
        probs = np.exp(tilts - tilts.max())
        self._effective_size = float(probs.sum() ** 2 / (probs @ probs))
        return chosen

    def _statistics(self) -> dict[str, float]:
        return {} if self._effective_size is None else {"effective_sample_size": self._effective_size}


class ELEANOR(LinearAlgorithm):
    """ELEANOR (Zanette et al., 2020): the perturbations ‖ξ_h‖_Λ ≤ radius that together maximise V_1(s_1).

    It is solved exactly by listing policies, so features are one-hot and A^(S H) is at most 2^20. Values are not
    clipped, and the weights have no bound on their norm.

    It also takes the settings of `LinearAlgorithm`, but `per_step` must stay True.

    :param radius: The size of the confidence ellipsoid for each step's weights. 0 makes it greedy.
    """

    _can_pool = False

    def __init__(
        self,
        policy: str | type[LinearPolicy] = "LinearPolicy",
        env: GymEnv | str | None = None,
        features: Features | None = None,
        *,
        radius: float = 1.0,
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
        self.radius = radius
        features = "one_hot" if features is None else features
        super().__init__(**passed_on(locals(), "radius"))

    def _check_settings(self) -> None:
        self.radius = number("radius", self.radius, at_least=0, at_most=MAX_SCALE)
        if self.state_index is None or not isinstance(self.features, str) or self.features != "one_hot":
            raise InputError(
                "ELEANOR can be solved exactly only with one-hot features over finitely many states. "
                "Leave out `features`, or use LSVIUCB, which takes any."
            )
        require_tiny(self.state_index.n_states, self.n_actions, self.horizon)

    def _draw_plan(self, start: Any) -> Plan:
        planner = self._planner
        offsets = optimistic_offsets(planner.regressions.sums, start, planner.greedy.unit, self.radius)
        return planner.fit(planner.greedy._replace(clip=0.0), Draw(offsets))
