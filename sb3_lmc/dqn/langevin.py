"""Langevin DQN: the Q network's weights are a Markov chain, and the agent is greedy on its current sample.

Each chain's loss is mean (y - Q(s, a))² - feel_good * mean max_a Q(s_1, a), where s_1 is the first observation of the
episode that a transition came from.
"""

from typing import Any, ClassVar, Never

import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_lmc.dqn import presets
from sb3_lmc.dqn.assembly import arguments
from sb3_lmc.dqn.base import BaseDQN
from sb3_lmc.dqn.presets import Settings
from sb3_lmc.dqn.recipes import LangevinRecipe, Recipe
from sb3_lmc.dqn.settings import MomentumSettings
from sb3_lmc.exploration import Novelty
from sb3_lmc.optim import AdamLMC, AdamULMC


class LMCDQN(BaseDQN):
    """DQN trained by preconditioned Langevin Monte Carlo: Adam LMCDQN, or FG-LMCDQN with `feel_good`.

    The update is that of `sb3_lmc.optim.AdamLMC`.
    """

    sampler_class = AdamLMC
    recipe: ClassVar[Recipe] = LangevinRecipe()
    presets: ClassVar[dict[str, Settings]] = presets.LMC_PRESETS

    inverse_temperature: float | Schedule
    feel_good: float | Schedule
    rescale: bool
    n_chains: int
    units_per_action: bool
    prior_scale: float
    prior_rate: float
    bounded_step: bool
    step_fraction: float
    solve_cycles: bool
    continuous_n_steps: int
    explore_share: float
    task_weight: float

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float | None = None,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        preset: str = "default",
        target_update_gradient_steps: int | None = None,
        exploration_steps: int | None = None,
        random_warmup: bool | None = None,
        net_arch: list[int] | None = None,
        double_q: bool | None = None,
        dueling: bool | None = None,
        layer_norm: bool | None = None,
        input_code: str | None = None,
        loss: str | None = None,
        advantage_learning: float | None = None,
        normalize_rewards: bool | None = None,
        best_share: float | None = None,
        even_replay: bool | None = None,
        prioritized_replay: bool = False,
        priority_exponent: float | None = None,
        importance_exponent: float | Schedule | None = None,
        resample: str = "step",
        use_action_masks: bool | None = None,
        backend: str = "auto",
        precision: str = "float32",
        inverse_temperature: float | Schedule | None = None,
        bias_factor: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        feel_good: float | Schedule | None = None,
        rescale: bool | None = None,
        n_chains: int | None = None,
        units_per_action: bool | None = None,
        prior_scale: float | None = None,
        prior_rate: float | None = None,
        bounded_step: bool | None = None,
        step_fraction: float | None = None,
        pair_statistics: bool | None = None,
        solve_cycles: bool | None = None,
        continuous_n_steps: int | None = None,
        explore_share: float | None = None,
        task_weight: float | None = None,
        novelty: str | Novelty | None = None,
        explorer_gamma: float | None = None,
        explorer_learning_rate: float | None = None,
        explorer_steps: int | None = None,
        bonus_power: float | None = None,
        loop_breaker: float | None = None,
        novelty_weight: float | None = None,
        idle_cost: float | None = None,
        discovery_bonus: float | None = None,
        first_tries: int | None = None,
        step_back: float | None = None,
        average_over: int | None = None,
        **unknown: Never,
    ) -> None:
        super().__init__(**arguments(locals()))


class ULMCDQN(BaseDQN):
    """DQN trained by preconditioned underdamped Langevin Monte Carlo: ULMCDQN, or FG-ULMCDQN with `feel_good`.

    The update is that of `sb3_lmc.optim.AdamULMC`.
    """

    sampler_class = AdamULMC
    recipe: ClassVar[Recipe] = LangevinRecipe(MomentumSettings)
    presets: ClassVar[dict[str, Settings]] = presets.ULMC_PRESETS

    inverse_temperature: float | Schedule
    feel_good: float | Schedule
    rescale: bool
    n_chains: int
    units_per_action: bool
    prior_scale: float
    prior_rate: float
    bounded_step: bool
    step_fraction: float
    solve_cycles: bool
    continuous_n_steps: int
    explore_share: float
    task_weight: float
    friction: float

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float | None = None,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        preset: str = "default",
        target_update_gradient_steps: int | None = None,
        exploration_steps: int | None = None,
        random_warmup: bool | None = None,
        net_arch: list[int] | None = None,
        double_q: bool | None = None,
        dueling: bool | None = None,
        layer_norm: bool | None = None,
        input_code: str | None = None,
        loss: str | None = None,
        advantage_learning: float | None = None,
        normalize_rewards: bool | None = None,
        best_share: float | None = None,
        even_replay: bool | None = None,
        prioritized_replay: bool = False,
        priority_exponent: float | None = None,
        importance_exponent: float | Schedule | None = None,
        resample: str = "step",
        use_action_masks: bool | None = None,
        backend: str = "auto",
        precision: str = "float32",
        inverse_temperature: float | Schedule | None = None,
        bias_factor: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        feel_good: float | Schedule | None = None,
        rescale: bool | None = None,
        n_chains: int | None = None,
        units_per_action: bool | None = None,
        prior_scale: float | None = None,
        prior_rate: float | None = None,
        bounded_step: bool | None = None,
        step_fraction: float | None = None,
        pair_statistics: bool | None = None,
        solve_cycles: bool | None = None,
        continuous_n_steps: int | None = None,
        explore_share: float | None = None,
        task_weight: float | None = None,
        novelty: str | Novelty | None = None,
        explorer_gamma: float | None = None,
        explorer_learning_rate: float | None = None,
        explorer_steps: int | None = None,
        bonus_power: float | None = None,
        loop_breaker: float | None = None,
        novelty_weight: float | None = None,
        idle_cost: float | None = None,
        discovery_bonus: float | None = None,
        first_tries: int | None = None,
        step_back: float | None = None,
        average_over: int | None = None,
        friction: float | None = None,
        noise_on: str | None = None,
        **unknown: Never,
    ) -> None:
        super().__init__(**arguments(locals()))


class LangevinDQN(BaseDQN):
    """A base for a Langevin agent with another sampler: give it `sampler_class` and `presets`."""

    recipe: ClassVar[Recipe] = LangevinRecipe()


LangevinDQN.register(LMCDQN)
LangevinDQN.register(ULMCDQN)
