"""The family of problems behind the lower bound on episodes for best-policy identification."""

from typing import Any

import numpy as np

from sb3_lmc.common.checks import integer, number
from sb3_lmc.envs.base import structure_seed
from sb3_lmc.envs.finite import MAX_OUTCOMES, FiniteMDPEnv
from sb3_lmc.mdp import FiniteMDP, Outcomes
from sb3_lmc.mdp.outcomes import check_size


class HardTree(FiniteMDPEnv):
    """A waiting state, a full tree, and two absorbing states, of which one pays.

    In the waiting state (0) action 0 waits and any other enters the tree; at step H//3, counted from 1, all do.
    Inside the tree each action picks a child. Each action at a leaf reaches the good state with probability 1/2,
    except one (step, leaf, action), where it is 1/2 + `gap`. The good state pays 1 in each of the last
    H - H//3 - `depth` steps, so arriving early gains nothing.

    :param depth: Levels of the tree, the root and the leaves included.
    :param gap: How much likelier the one better choice is to reach the good state, up to 0.5.
    :param mdp_seed: Picks the better (step, leaf, action), which is kept in `secret` with steps counted from 0.
    :param kwargs: `observation`, `mapping_seed` and `render_mode`.
    """

    def __init__(
        self, horizon: int = 12, depth: int = 2, n_actions: int = 2, gap: float = 0.1, mdp_seed: int = 0, **kwargs: Any
    ) -> None:
        self.depth = depth = integer("depth", depth, at_least=1, at_most=20)
        n_actions = integer("n_actions", n_actions, at_least=2)
        horizon = integer("horizon", horizon, at_least=max(3, 3 * depth // 2 + 1))
        gap = number("gap", gap, at_least=0, at_most=0.5)
        wait, leaves = horizon // 3, n_actions ** (depth - 1)
        nodes = (n_actions**depth - 1) // (n_actions - 1)
        first_leaf, good, bad = nodes - leaves + 1, nodes + 1, nodes + 2
        check_size(horizon, nodes + 3, n_actions, MAX_OUTCOMES // 2)
        random = np.random.RandomState(structure_seed("mdp_seed", mdp_seed))
        self.secret = (depth + random.randint(wait), first_leaf + random.randint(leaves), random.randint(n_actions))

        step, state, action = np.indices((horizon, nodes + 3, n_actions))
        at_leaf = (state >= first_leaf) & (state < good)
        target = np.select(
            [state == 0, state < first_leaf, at_leaf],
            [(action > 0) | (step >= wait - 1), (state - 1) * n_actions + action + 2, good],
            state,
        )
        probs = np.where(at_leaf, 0.5, 1.0)
        probs[self.secret] += gap
        reward = (state == good) & (step >= wait + depth)
        outcomes = Outcomes(
            np.tile(np.arange(probs.size), 2),
            np.append(probs, 1 - probs),
            np.append(target, np.full(probs.size, bad)),
            np.append(reward, reward),
            np.zeros(2 * probs.size, bool),
        )
        super().__init__(FiniteMDP.from_outcomes(outcomes, nodes + 3, n_actions, horizon), **kwargs)

    def _picture(self) -> tuple[np.ndarray, tuple[int, int]]:
        widths = [1, *(self.n_actions**level for level in range(self.depth)), 2]
        cells = np.where(np.arange(max(widths)) < np.array(widths)[:, None], ".", " ")
        cells[-1, :2] = "G", "X"
        row, column = np.argwhere(cells != " ")[self.state]
        return cells, (row, column)
