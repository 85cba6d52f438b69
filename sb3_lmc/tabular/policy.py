"""A policy that looks its actions up by step and state."""

import numpy as np
from gymnasium import spaces

from sb3_lmc.episodic.policy import EpisodicPolicy
from sb3_lmc.episodic.states import StateIndex


class TabularPolicy(EpisodicPolicy):
    """Two (H,S) tables of actions, counted from 0: `table` is the learned policy, and `exploring_table` gathers data.

    A policy from `plan` also has a `bound` on how far from optimal it is.
    """

    bound: float

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Discrete, horizon: int, state_index: StateIndex
    ) -> None:
        super().__init__(observation_space, action_space, horizon, state_index)
        self.table = np.zeros((horizon, state_index.n_states), np.int64)
        self.exploring_table = np.zeros_like(self.table)

    def _actions(self, steps: np.ndarray, states: np.ndarray, deterministic: bool) -> np.ndarray:
        return (self.table if deterministic else self.exploring_table)[steps, states]
