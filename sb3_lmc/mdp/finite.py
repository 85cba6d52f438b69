"""An episodic MDP with finitely many states and actions, and exact planning in it."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_lmc.common.checks import InputError, flag, integer
from sb3_lmc.common.memory import require_memory
from sb3_lmc.mdp.outcomes import (
    MAX_CELLS,
    ROW_SUM_TOLERANCE,
    Outcomes,
    check_size,
    finite_array,
    from_arrays,
    from_table,
    normalised,
    read_policy,
)


class FiniteMDP:
    """A model with S states, A actions and H steps, stored by its possible outcomes.

    Values are undiscounted sums of rewards in the model's own units. Steps count from 0. A policy table is
    (H,S) actions, (S,) actions for every step, or (H,S,A) probabilities.

    :param transitions: Probabilities, of shape (S,A,S) or (H,S,A,S), or a list of SciPy's sparse (S,S) matrices, one
        for each action.
    :param rewards: Of shape (S,A), (H,S,A), (S,A,S) or (H,S,A,S).
    :param horizon: H, the number of steps in an episode.
    :param start: The first state, or its (S,) distribution.
    """

    def __init__(self, transitions: Any, rewards: Any, horizon: int, start: Any = 0) -> None:
        horizon = integer("horizon", horizon, at_least=1)
        self._fill(*from_arrays(transitions, rewards, horizon), horizon, start)

    @classmethod
    def from_outcomes(
        cls,
        outcomes: Outcomes,
        n_states: int,
        n_actions: int,
        horizon: int,
        start: Any = 0,
        unbounded_noise: bool = False,
    ) -> Self:
        """Build a model from its sparse form, which can also hold early endings and random rewards.

        :param outcomes: Everything that can follow each state and action.
        :param n_states: S, the number of states.
        :param n_actions: A, the number of actions.
        :param horizon: H, the number of steps in an episode.
        :param start: The first state, or its (S,) distribution.
        :param unbounded_noise: The listed rewards are only the means of what the environment pays.
        """
        mdp = cls.__new__(cls)
        mdp._fill(
            outcomes,
            integer("n_states", n_states, at_least=1),
            integer("n_actions", n_actions, at_least=1),
            integer("horizon", horizon, at_least=1),
            start,
        )
        mdp.unbounded_noise = flag("unbounded_noise", unbounded_noise)
        return mdp

    @classmethod
    def from_gymnasium(cls, env: Any, horizon: int | None = None, start: Any = None) -> Self:
        """Read the model of an env with a toy-text `P` table or an `.mdp`. Wrappers are not looked at.

        :param env: A Gymnasium env, such as FrozenLake or one of ours.
        :param horizon: By default the model's own, or the env's time limit.
        :param start: By default the model's own, or the env's `initial_state_distrib`.
        """
        inner = env.unwrapped
        if isinstance(own := getattr(inner, "mdp", None), FiniteMDP):
            return cls._copy(own, own.horizon if horizon is None else horizon, own.start if start is None else start)
        sizes = [space.n for space in (inner.observation_space, inner.action_space) if type(space) is spaces.Discrete]
        if not hasattr(inner, "P") or len(sizes) < 2 or inner.observation_space.start or inner.action_space.start:
            raise InputError(f"{inner} has no model: that takes a toy-text `P` table and Discrete spaces from 0.")
        if getattr(inner, "fickle_passenger", False):
            raise InputError("Taxi's `P` table leaves out the fickle passenger. Use `fickle_passenger=False`.")
        if horizon is None and (horizon := getattr(env.spec, "max_episode_steps", None)) is None:
            raise InputError(f"{inner} has no time limit. Give `horizon`.")
        if start is None and (start := getattr(inner, "initial_state_distrib", None)) is None:
            raise InputError(f"{inner} has no `initial_state_distrib`. Give `start`, a state or a distribution.")
        n_states, n_actions = map(int, sizes)
        check_size(integer("horizon", horizon, at_least=1), n_states, n_actions)
        return cls.from_outcomes(from_table(inner.P, n_states, n_actions), n_states, n_actions, horizon, start)

    @classmethod
    def _copy(cls, mdp: "FiniteMDP", horizon: int, start: Any) -> Self:
        horizon = integer("horizon", horizon, at_least=1, at_most=None if mdp.stationary else mdp.horizon)
        kept = mdp.outcomes.row < horizon * mdp.n_states * mdp.n_actions
        outcomes = Outcomes(*(column[kept] for column in mdp.outcomes))
        return cls.from_outcomes(outcomes, mdp.n_states, mdp.n_actions, horizon, start, mdp.unbounded_noise)

    def _fill(self, outcomes: Outcomes, n_states: int, n_actions: int, horizon: int, start: Any) -> None:
        check_size(horizon, n_states, n_actions)
        self.n_states, self.n_actions, self.horizon = n_states, n_actions, horizon
        self.outcomes, self.offsets = normalised(outcomes, horizon, n_states, n_actions)
        self.unbounded_noise = False
        if np.ndim(start) == 0:
            self.start = np.zeros(n_states)
            self.start[integer("start", start, at_least=0, at_most=n_states - 1)] = 1.0
        else:
            weights = finite_array("start", start)
            if weights.shape != (n_states,) or weights.min() < 0 or abs(weights.sum() - 1) > ROW_SUM_TOLERANCE:
                raise InputError(f"`start` must be a state, or {n_states} probabilities that sum to 1.")
            self.start = weights / weights.sum()

    def __repr__(self) -> str:
        return f"FiniteMDP(n_states={self.n_states}, n_actions={self.n_actions}, horizon={self.horizon})"

    @property
    def stationary(self) -> bool:
        """Whether the transitions and rewards are the same at every step."""
        return len(self.offsets) - 1 == self.n_states * self.n_actions

    @property
    def reward_range(self) -> tuple[float, float]:
        """The least and the greatest reward of a step."""
        rewards = self.outcomes.reward
        return (-np.inf, np.inf) if self.unbounded_noise else (float(rewards.min()), float(rewards.max()))

    @property
    def random_rewards(self) -> bool:
        """Whether a reward can be random even given the step, state, action, next state and termination."""
        keys = (self.outcomes.row, self.outcomes.next_state, self.outcomes.terminated)
        return self.unbounded_noise or bool(np.logical_and.reduce([key[1:] == key[:-1] for key in keys]).any())

    @property
    def rewards(self) -> np.ndarray:
        """Mean rewards: (S,A) if the model is stationary, else (H,S,A)."""
        means = np.add.reduceat(self.outcomes.probability * self.outcomes.reward, self.offsets[:-1])
        return means.reshape(self._row_shape)

    @property
    def transitions(self) -> np.ndarray:
        """Dense probabilities, endings included: (S,A,S) if the model is stationary, else (H,S,A,S)."""
        size = (len(self.offsets) - 1) * self.n_states
        if size > MAX_CELLS:
            raise InputError(f"Dense transitions would have {size:,} entries, over {MAX_CELLS:,}. Use `outcomes`.")
        require_memory(8 * size, "The dense transitions", "Use `outcomes`")
        cells = self.outcomes.row * self.n_states + self.outcomes.next_state
        return np.bincount(cells, self.outcomes.probability, size).reshape(*self._row_shape, self.n_states)

    @property
    def _row_shape(self) -> tuple[int, ...]:
        return (self.n_states, self.n_actions) if self.stationary else (self.horizon, self.n_states, self.n_actions)

    def optimal_q(self) -> np.ndarray:
        """Q*, of shape (H,S,A)."""
        self._require_tables(2 * self.n_actions)
        return np.stack([q for q, _ in self._backward(None)][::-1])

    def optimal_policy(self) -> np.ndarray:
        """An optimal table of actions, of shape (H,S)."""
        self._require_tables(2)
        return np.stack([q.argmax(axis=1) for q, _ in self._backward(None)][::-1])

    def values(self, table: Any = None) -> np.ndarray:
        """The (H,S) values of a policy, or the optimal ones.

        :param table: As for `evaluate`, or None for the best policy.
        """
        self._require_tables(2)
        return np.stack([values for _, values in self._backward(table)][::-1])

    def optimal_value(self) -> float:
        """The greatest expected return from the start."""
        return float(self.start @ self.values()[0])

    def evaluate(self, table: Any) -> float:
        """A policy's expected return from the start.

        :param table: (H,S) or (S,) actions, (H,S,A) probabilities, or a policy that has a `table`.
        """
        return float(self.start @ self.values(self._policy(table))[0])

    def occupancy(self, table: Any) -> np.ndarray:
        """The (H,S,A) probabilities that a policy's episode is still running, in that state, and takes that action.

        :param table: As for `evaluate`.
        """
        policy = self._policy(table)
        self._require_tables(self.n_actions)
        result = np.empty((self.horizon, self.n_states, self.n_actions))
        states: np.ndarray = self.start
        for step in range(self.horizon):
            result[step] = states[:, None] * self._action_weights(policy[step])
            layer = self._layer(step)
            flow = result[step].ravel()[layer.row] * layer.probability * ~layer.terminated
            states = np.bincount(layer.next_state, flow, self.n_states)
        return result

    def _require_tables(self, count: int) -> None:
        """Refuse to go on without the memory for so many (H,S) arrays."""
        needed = 8 * count * self.horizon * self.n_states
        require_memory(needed, f"Planning in {self}", "Use a shorter horizon or fewer states")

    def _layer(self, step: int) -> Outcomes:
        """One step's outcomes, with rows counted from 0."""
        if self.stationary:
            return self.outcomes
        pairs = self.n_states * self.n_actions
        part = slice(self.offsets[step * pairs], self.offsets[(step + 1) * pairs])
        return Outcomes(self.outcomes.row[part] - step * pairs, *(column[part] for column in self.outcomes[1:]))

    def _backward(self, table: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Q and V of a policy, or the optimal ones, from the last step to the first."""
        policy = None if table is None else self._policy(table)
        values = np.zeros(self.n_states)
        for step in reversed(range(self.horizon)):
            layer = self._layer(step)
            returns = layer.reward + values[layer.next_state] * ~layer.terminated
            q = np.bincount(layer.row, layer.probability * returns).reshape(self.n_states, self.n_actions)
            values = q.max(axis=1) if policy is None else (q * self._action_weights(policy[step])).sum(axis=1)
            yield q, values

    def _action_weights(self, rule: np.ndarray) -> np.ndarray:
        return rule if rule.ndim == 2 else rule[:, None] == np.arange(self.n_actions)

    def _policy(self, table: Any) -> np.ndarray:
        return read_policy(table, self.horizon, self.n_states, self.n_actions)
