"""bsuite's DeepSea, with variants that test an agent's robustness."""

from typing import Any

import numpy as np

from sb3_lmc.common.checks import InputError, flag, integer, number
from sb3_lmc.envs.base import FiniteEnv
from sb3_lmc.mdp import FiniteMDP, Outcomes

MOVE_COST = 0.01
LEFT, RIGHT, DECOY = range(3)


class DeepSea(FiniteEnv):
    """A size × size grid, descended from the top left at one row a step. State = row * size + column.

    In each cell `mapping_seed` decides which action goes right, as it does in bsuite. Going right costs
    0.01/size, and going right in the last column pays 1, so the best return is 0.99. The last step is
    `terminated` and stays in the bottom row; its `info["is_success"]` says whether the treasure was collected.

    :param size: The side of the grid, and the number of steps in an episode.
    :param reward_scale: Multiplies every reward, the decoy and the noise included.
    :param decoy_reward: Adds a third action, which goes left and pays `decoy_reward / size`.
    :param noisy_moves: bsuite's stochastic version. Going right fails with probability 1/size, leaving the column as it
        is, and standard normal noise is added to the reward in the two bottom corners.
    """

    _terminates_at_horizon = True

    def __init__(
        self,
        size: int = 10,
        observation: str = "one_hot",
        mapping_seed: int = 0,
        reward_scale: float = 1.0,
        decoy_reward: float | None = None,
        noisy_moves: bool = False,
        render_mode: str | None = None,
    ) -> None:
        self.size = size = integer("size", size, at_least=2)
        self.reward_scale = number("reward_scale", reward_scale, above=0)
        self.noisy_moves = flag("noisy_moves", noisy_moves)
        self.decoy_reward = None if decoy_reward is None else number("decoy_reward", decoy_reward, at_least=0)
        treasure = ((1 - 1 / size) ** (size - 1) if self.noisy_moves else 1.0) - MOVE_COST
        if self.decoy_reward is not None and self.decoy_reward >= treasure:
            raise InputError(f"`decoy_reward` must be below {treasure:.4g}, or the treasure is no longer optimal.")
        super().__init__(size * size, 2 if decoy_reward is None else 3, size, observation, mapping_seed, render_mode)

        random = np.random.RandomState(self.mapping_seed)
        if decoy_reward is None:
            moves = (random.binomial(1, 0.5, (self.n_states, 1)) == np.arange(2)).astype(int)
        else:
            moves = random.random_sample((self.n_states, 3)).argsort(axis=1)
        # Indexed by state * n_actions + action.
        self._moves: list[int] = moves.ravel().tolist()
        self._move_rewards = (0.0, -MOVE_COST / size, (self.decoy_reward or 0.0) / size)
        self._found = False

    def _first_state(self) -> int:
        self._found = False
        return 0

    def _move(self, state: int, action: int) -> tuple[int, float, bool]:
        size, last = self.size, self.size - 1
        row, column = divmod(state, size)
        move = self._moves[state * self.n_actions + action]
        reward = self._move_rewards[move]
        if self.noisy_moves and row == last and column in (0, last):
            reward += self.np_random.standard_normal()
        if move != RIGHT:
            column -= column > 0
        elif column == last:
            reward += 1.0
            self._found = True
        elif not self.noisy_moves or self.np_random.random() >= 1 / size:
            column += 1
        return (row + (row < last)) * size + column, reward * self.reward_scale, False

    def _final_info(self) -> dict[str, Any]:
        return {"is_success": self._found}

    def _build_mdp(self) -> FiniteMDP:
        last = self.size - 1
        moves = np.array(self._moves)
        pair = np.arange(len(moves))
        row, column = np.divmod(pair // self.n_actions, self.size)
        right = moves == RIGHT
        reward = (np.array(self._move_rewards)[moves] + (right & (column == last))) * self.reward_scale
        below = np.minimum(row + 1, last) * self.size
        failure = right * self.noisy_moves / self.size
        outcomes = Outcomes(
            np.tile(pair, 2),
            np.append(1 - failure, failure),
            np.append(below + (column + np.where(right, 1, -1)).clip(0, last), below + column),
            np.tile(reward, 2),
            np.tile(row == last, 2),
        )
        return FiniteMDP.from_outcomes(outcomes, self.n_states, self.n_actions, self.size, 0, self.noisy_moves)

    def _picture(self) -> tuple[np.ndarray, tuple[int, int]]:
        cells = np.where(np.tri(self.size, dtype=bool), ".", " ")
        cells[-1, -1] = "G"
        return cells, divmod(self.state, self.size)
