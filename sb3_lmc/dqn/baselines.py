"""The baselines, on the same shell and learners as the Langevin agents."""

from typing import Any, ClassVar, Never

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_lmc.dqn import presets
from sb3_lmc.dqn.assembly import arguments
from sb3_lmc.dqn.base import BaseDQN
from sb3_lmc.dqn.presets import Settings
from sb3_lmc.dqn.recipes import BootstrapRecipe, NoisyRecipe, Recipe


class EpsilonDQN(BaseDQN):
    """Plain ε-greedy DQN with Adam, and with SB3's defaults."""

    presets: ClassVar[dict[str, Settings]] = {"default": presets.SB3_DEFAULTS, "paper": presets.PAPER}


class BootstrappedDQN(BaseDQN):
    """Bootstrapped DQN with prior networks (Osband et al. 2016 and 2018). Each env follows one head for an episode."""

    recipe: ClassVar[Recipe] = BootstrapRecipe()
    presets: ClassVar[dict[str, Settings]] = {"default": presets.ORDINARY_TASKS, "paper": presets.PAPER}

    n_heads: int
    mask_probability: float
    prior_scale: float
    shared_torso: bool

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
        n_heads: int = 10,
        mask_probability: float = 1.0,
        prior_scale: float = 1.0,
        shared_torso: bool = False,
        **unknown: Never,
    ) -> None:
        super().__init__(**arguments(locals()))

    def _draw_member(self, rng: np.random.Generator) -> int:
        return int(rng.integers(self.n_heads))


class NoisyDQN(BaseDQN):
    """NoisyNet DQN with factorised Gaussian noise (Fortunato et al. 2018). `q_values` are those of the mean weights."""

    recipe: ClassVar[Recipe] = NoisyRecipe()
    presets: ClassVar[dict[str, Settings]] = {"default": presets.ORDINARY_TASKS, "paper": presets.PAPER}

    sigma: float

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
        sigma: float = 0.5,
        **unknown: Never,
    ) -> None:
        super().__init__(**arguments(locals()))
