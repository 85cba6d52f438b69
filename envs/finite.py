"""An environment that samples any FiniteMDP, and the standard models of the PAC literature."""

import bisect
from typing import Any

import numpy as np

from sb3_lmc.common.checks import InputError, flag, integer, number
from sb3_lmc.envs.base import FiniteEnv, structure_seed
from sb3_lmc.mdp import FiniteMDP, Outcomes
from sb3_lmc.mdp.outcomes import check_size

MAX_OUTCOMES = 10**7


class FiniteMDPEnv(FiniteEnv):
    """Episodes drawn from `mdp`. The last step is `truncated`, unless the model ends the episode there.

    :param mdp: The model. By default a two-state example, in which action 1 moves to the state where it pays.
    """

    def __init__(
        self,
        mdp: FiniteMDP | None = None,
        observation: str = "index",
        mapping_seed: int = 0,
        render_mode: str | None = None,
    ) -> None:
        mdp = FiniteMDP([np.eye(2), np.eye(2)], [[0, 0], [0, 1]], 5) if mdp is None else mdp
        if not isinstance(mdp, FiniteMDP):
            raise InputError(f"`mdp` must be a FiniteMDP, not a {type(mdp).__name__}.")
        if mdp.unbounded_noise:
            raise InputError("This model holds only the means of its rewards, so episodes can't be drawn from it.")
        super().__init__(mdp.n_states, mdp.n_actions, mdp.horizon, observation, mapping_seed, render_mode)
        self._source = mdp
        self._rows_per_step = 0 if mdp.stationary else mdp.n_states * mdp.n_actions
        self._starts = _choices(mdp.start[mdp.start > 0], np.flatnonzero(mdp.start).tolist())
        # Python lists are the fastest thing to sample one outcome from. Each row's are made on first use.
        self._rows: dict[int, tuple[list[float], list[Any]]] = {}

    def _build_mdp(self) -> FiniteMDP:
        return self._source

    def _draw(self, cuts: list[float], results: list[Any]) -> Any:
        return results[bisect.bisect(cuts, self.np_random.random()) if cuts else 0]

    def _first_state(self) -> int:
        return self._draw(*self._starts)

    def _move(self, state: int, action: int) -> tuple[int, float, bool]:
        row = self._step * self._rows_per_step + state * self.n_actions + action
        if (choices := self._rows.get(row)) is None:
            _, probability, *columns = (c[self.mdp.offsets[row] : self.mdp.offsets[row + 1]] for c in self.mdp.outcomes)
            choices = self._rows[row] = _choices(probability, list(zip(*(c.tolist() for c in columns), strict=True)))
        return self._draw(*choices)


def _choices(probabilities: np.ndarray, results: list[Any]) -> tuple[list[float], list[Any]]:
    return np.cumsum(probabilities[:-1]).tolist(), results


def continuing_model(entries: list[tuple], n_states: int, n_actions: int, horizon: int, start: int) -> FiniteMDP:
    """A stationary model that never ends early, from (state, action, probability, next state, reward) entries."""
    state, action, probability, next_state, reward = np.array(entries).T
    outcomes = Outcomes(state * n_actions + action, probability, next_state, reward, np.zeros(len(entries), bool))
    return FiniteMDP.from_outcomes(outcomes, n_states, n_actions, horizon, start)


class RiverSwim(FiniteMDPEnv):
    """A row of states, from the first. Action 0 drifts left, and pays 0.005 in the first state.

    Action 1 swims right against the current, and pays 1 in the last state.

    :param kwargs: `observation`, `mapping_seed` and `render_mode`.
    """

    def __init__(self, n_states: int = 6, horizon: int = 20, **kwargs: Any) -> None:
        n_states = integer("n_states", n_states, at_least=2, at_most=10**5)
        last = n_states - 1
        entries = []
        for state in range(n_states):
            entries.append((state, 0, 1.0, max(state - 1, 0), 0.005 * (state == 0)))
            probs = {0: (0, 0.4, 0.6), last: (0.4, 0.6, 0)}.get(state, (0.05, 0.6, 0.35))
            entries += [(state, 1, p, state + move, float(state == last)) for move, p in enumerate(probs, -1) if p]
        super().__init__(continuing_model(entries, n_states, 2, horizon, 0), **kwargs)

    def _marks(self) -> dict[int, str]:
        return {0: "g", self.n_states - 1: "G"}


class DoubleChain(FiniteMDPEnv):
    """A row of states, from the middle one. Action 0 moves left and action 1 right, stopping at the ends.

    Staying in the last state pays 1.

    :param slip: The chance that a move is reversed.
    :param kwargs: `observation`, `mapping_seed` and `render_mode`.
    """

    def __init__(self, n_states: int = 31, horizon: int = 20, slip: float = 0.05, **kwargs: Any) -> None:
        n_states = integer("n_states", n_states, at_least=2, at_most=10**5)
        slip = number("slip", slip, at_least=0, at_most=1)
        last = n_states - 1
        entries = [
            (state, action, p, min(max(state + move, 0), last), float(state + move > last))
            for state in range(n_states)
            for action, direction in enumerate((-1, 1))
            for move, p in ((direction, 1 - slip), (-direction, slip))
        ]
        super().__init__(continuing_model(entries, n_states, 2, horizon, n_states // 2), **kwargs)

    def _marks(self) -> dict[int, str]:
        return {self.n_states - 1: "G"}


class RandomMDP(FiniteMDPEnv):
    """A model drawn from `mdp_seed`: Dirichlet(1) probabilities over a few successors, and rewards in [0, 1].

    :param n_successors: How many states each action can lead to.
    :param mdp_seed: Picks the model. Its mean rewards are drawn uniformly.
    :param stationary: If False, each step has transitions and rewards of its own.
    :param termination: The share of outcomes that end the episode.
    :param random_start: Start from a Dirichlet(1) distribution, instead of from state 0.
    :param outcome_rewards: Each outcome has a reward of its own.
    :param reward_noise: A step pays 0 or 1, with the drawn reward as its mean.
    :param kwargs: `observation`, `mapping_seed` and `render_mode`.
    """

    def __init__(
        self,
        n_states: int = 8,
        n_actions: int = 3,
        horizon: int = 10,
        n_successors: int = 3,
        mdp_seed: int = 0,
        stationary: bool = True,
        termination: float = 0.0,
        random_start: bool = False,
        outcome_rewards: bool = False,
        reward_noise: bool = False,
        **kwargs: Any,
    ) -> None:
        n_states = integer("n_states", n_states, at_least=1)
        n_actions = integer("n_actions", n_actions, at_least=1)
        horizon = integer("horizon", horizon, at_least=1)
        width = min(n_states, integer("n_successors", n_successors, at_least=1))
        check_size(horizon, n_states, n_actions)
        rows = n_states * n_actions * (1 if flag("stationary", stationary) else horizon)
        if rows * width > MAX_OUTCOMES:
            raise InputError(
                f"That is {rows * width:,} outcomes, over {MAX_OUTCOMES:,}. Use fewer states or successors."
            )
        random = np.random.RandomState(structure_seed("mdp_seed", mdp_seed))

        # Floyd's algorithm draws distinct successors for all rows at once, without a (rows, S) array.
        next_state = np.empty((rows, width), np.int64)
        for column, top in enumerate(range(n_states - width, n_states)):
            pick = random.randint(0, top + 1, rows, dtype=np.int64)
            next_state[:, column] = np.where((next_state[:, :column] == pick[:, None]).any(axis=1), top, pick)
        probability = random.dirichlet(np.ones(width), rows)
        reward = random.random_sample((rows, width if flag("outcome_rewards", outcome_rewards) else 1))
        ends = random.random_sample((rows, width)) < number("termination", termination, at_least=0, at_most=1)
        start = random.dirichlet(np.ones(n_states)) if flag("random_start", random_start) else 0
        if flag("reward_noise", reward_noise):
            probability, reward = probability * np.stack([1 - reward, reward]), np.arange(2.0)[:, None, None]
        columns = np.broadcast_arrays(np.arange(rows)[:, None], probability, next_state, reward, ends)
        outcomes = Outcomes(*(column.ravel() for column in columns))
        super().__init__(FiniteMDP.from_outcomes(outcomes, n_states, n_actions, horizon, start), **kwargs)
