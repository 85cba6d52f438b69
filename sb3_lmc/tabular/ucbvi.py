"""UCBVI, the regret-minimising relative of the certified agents."""

import math
from collections.abc import Sequence
from typing import Never

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv

from sb3_lmc.common.checks import choice, integer, number
from sb3_lmc.episodic.algorithm import passed_on
from sb3_lmc.tabular import regret_backups
from sb3_lmc.tabular.base import TabularAlgorithm
from sb3_lmc.tabular.policy import TabularPolicy


class UCBVI(TabularAlgorithm):
    """UCBVI (Azar et al., 2017). It explores by an upper bound on Q*, never stops early and has no certificate.

    `policy.table` is greedy on the empirical model, with no bonus.

    It also takes the settings of `TabularAlgorithm`.

    :param bonus: "bernstein" or "hoeffding".
    :param bonus_scale: Multiplies the bonus. The published 1 is far more cautious than small problems need; try 0.001.
    :param planned_timesteps: The T in the bonus's logarithm.
    """

    _rule_settings = ("delta", "bonus", "bonus_scale", "planned_timesteps")

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        *,
        bonus: str = "bernstein",
        bonus_scale: float = 1.0,
        planned_timesteps: int = 10**6,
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
        self.bonus, self.bonus_scale, self.planned_timesteps = bonus, bonus_scale, planned_timesteps
        super().__init__(**passed_on(locals(), "bonus", "bonus_scale", "planned_timesteps"))

    def _setup_rule(self) -> None:
        self.bonus = choice("bonus", self.bonus, ("bernstein", "hoeffding"))
        self.bonus_scale = number("bonus_scale", self.bonus_scale, at_least=0)
        self.planned_timesteps = integer("planned_timesteps", self.planned_timesteps, at_least=1)
        self._tables["upper"] = np.full((self.horizon, self.n_states, self.n_actions), float(self.horizon))

    def _plan(self) -> None:
        counts, known = self._counts, self._assumptions
        log_term = math.log(5 * self.n_states * self.n_actions * self.planned_timesteps / self.delta)
        regret_backups.ucbvi(
            *(counts.rows, counts.entries, counts.bases, known.low, 1 / known.span),
            *(log_term, self.bonus == "bernstein", self.bonus_scale),
            *(self._tables["upper"], self.policy.exploring_table, self.policy.table),
        )

    def value_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """(H,S) arrays in the env's units: the least possible return, and the optimistic V that guides the agent.

        The second bounds V* only if `bonus_scale` is 1 or more.
        """
        values = np.minimum(self._tables["upper"].max(axis=2), np.arange(self.horizon, 0, -1)[:, None])
        return self._assumptions.in_env_units(np.zeros_like(values)), self._assumptions.in_env_units(values)
