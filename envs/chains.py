"""The N-chain, and the version of it in which no single action leads to the reward."""

from typing import Any

import numpy as np

from sb3_lmc.common.checks import integer
from sb3_lmc.envs.base import FiniteEnv
from sb3_lmc.mdp import FiniteMDP, Outcomes

SMALL_REWARD = 0.001
BEST_RETURN = 10


class NChain(FiniteEnv):
    """States 0..n-1 in a row, from state 1, for n + 8 steps. Action 1 moves right and action 0 left.

    Moving right in the last state pays 1, and moving left in the first pays 0.001. The best return is 10.
    The last step is `terminated`, and its `info["is_success"]` says whether the episode was optimal.

    :param n: The length of the chain.
    """

    _terminates_at_horizon = True

    def __init__(
        self, n: int = 25, observation: str = "thermometer", mapping_seed: int = 0, render_mode: str | None = None
    ) -> None:
        self.n = integer("n", n, at_least=2)
        super().__init__(self.n, 2, self.n + BEST_RETURN - 2, observation, mapping_seed, render_mode)
        self._right = self._right_actions()
        self._prizes = 0

    def _right_actions(self) -> list[int]:
        return [1] * self.n

    def _first_state(self) -> int:
        self._prizes = 0
        return 1

    def _move(self, state: int, action: int) -> tuple[int, float, bool]:
        if action != self._right[state]:
            return (state - 1, 0.0, False) if state else (0, SMALL_REWARD, False)
        if state < self.n - 1:
            return state + 1, 0.0, False
        self._prizes += 1
        return state, 1.0, False

    def _final_info(self) -> dict[str, Any]:
        return {"is_success": self._prizes == BEST_RETURN}

    def _build_mdp(self) -> FiniteMDP:
        row = np.arange(2 * self.n)
        state, action = np.divmod(row, 2)
        target = state + np.where(action == np.array(self._right)[state], 1, -1)
        reward = (target == self.n) + SMALL_REWARD * (target < 0)
        outcomes = Outcomes(row, np.ones(len(row)), target.clip(0, self.n - 1), reward, np.zeros(len(row), bool))
        return FiniteMDP.from_outcomes(outcomes, self.n, 2, self.horizon, start=1)

    def _marks(self) -> dict[int, str]:
        return {0: "g", self.n - 1: "G"}


class ShuffledChain(NChain):
    """The N-chain, where `mapping_seed` decides in each state which action moves right.

    The last step is `truncated`.
    """

    _terminates_at_horizon = False

    def __init__(
        self, n: int = 25, observation: str = "one_hot", mapping_seed: int = 0, render_mode: str | None = None
    ) -> None:
        super().__init__(n, observation, mapping_seed, render_mode)

    def _right_actions(self) -> list[int]:
        return np.random.RandomState(self.mapping_seed).binomial(1, 0.5, self.n).tolist()
