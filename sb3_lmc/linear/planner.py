"""What a linear agent knows: its features, its regressions, and the plans that backward passes make of them."""

import dataclasses
from typing import Any

import numpy as np

from sb3_lmc.episodic.collector import Episode
from sb3_lmc.episodic.states import StateIndex
from sb3_lmc.linear.backward import Draw, Scoring, action_values, backward_pass
from sb3_lmc.linear.basis import Basis
from sb3_lmc.linear.regression import TERMINAL, Regressions


@dataclasses.dataclass(slots=True)
class Plan:
    """The result of one backward pass over B regressions."""

    weights: np.ndarray
    """(B, M, d), for M draws."""
    scoring: Scoring
    q: np.ndarray | None
    """(B, S, A) in the units of `scoring`, if the features are a table."""
    actions: np.ndarray | None = None
    """(B, S) greedy actions with their ties broken, once such a plan is played."""


class Planner:
    """Takes in episodes and makes plans. `exploring` is the plan that was played last.

    :param reward_range: Sets the unit of the values and where targets are clipped.
    """

    def __init__(
        self,
        basis: Basis,
        index: StateIndex | None,
        horizon: int,
        per_step: bool,
        ridge: float,
        reward_range: tuple[float, float],
    ) -> None:
        self.basis, self.index, self.horizon = basis, index, horizon
        self.regressions = Regressions(basis.table, horizon if per_step else 1, ridge)
        self.blocks, self.d = self.regressions.sums.rewards.shape
        self.no_noise = Draw(np.zeros((self.blocks, 1, self.d)))
        self.reward_range = (0.0, 0.0)
        self.cover(*reward_range)
        self.exploring: Plan | None = None
        self._estimate: Plan | None = None

    def cover(self, least: float, greatest: float) -> None:
        """Widen the reward range. It always holds 0, which is what an episode that has ended pays."""
        self.reward_range = low, high = min(self.reward_range[0], least), max(self.reward_range[1], greatest)
        unit = high - low or 1.0
        self.greedy = Scoring(unit, low / unit, high / unit)

    def add(self, episode: Episode) -> None:
        """Add an episode's transitions to the regressions."""
        steps, basis, regressions = len(episode.actions), self.basis, self.regressions
        over = episode.terminated or steps == self.horizon
        states = episode.states[:-1] if over else episode.states
        if basis.function is not None:
            features = basis(self._observations(states))
            if basis.scaler is not None and (factors := basis.scaler.widen(features)) is not None:
                regressions.rescale(factors)
            states = [regressions.state_index(step, row) for step, row in enumerate(basis.scaled(features))]
        path = np.array([*states, TERMINAL] if over else states)
        regressions.add_episode(path, np.array(episode.actions), np.array(episode.rewards))
        # A single vector's targets come from its last value, so its estimate must keep pace with the episodes.
        self._estimate = self.fit(self.greedy, self.no_noise, self._estimate) if self.blocks < self.horizon else None

    def fit(self, scoring: Scoring, draw: Draw, previous: Plan | None = None) -> Plan:
        """Run the backward pass. Langevin chains and a single vector's targets start from the `previous` weights."""
        sums, shape = self.regressions.sums, draw.offsets.shape
        weights = previous.weights.copy() if previous and previous.weights.shape == shape else np.zeros(shape)
        q = np.empty((self.blocks, *sums.features.shape[1:3]))
        tabulated = self.basis.function is None
        backward_pass(sums, self.horizon, scoring, draw, weights, q, tabulated)
        return Plan(weights, scoring, q if tabulated else None)

    def plan(self, deterministic: bool) -> Plan:
        """The ridge estimate with no bonus or noise, or else the plan that was played last."""
        if not deterministic and self.exploring is not None:
            return self.exploring
        if self._estimate is None:
            self._estimate = self.fit(self.greedy, self.no_noise)
        return self._estimate

    def values(self, plan: Plan, step: int, states: Any) -> np.ndarray:
        """A plan's (n, A) action values at one step, in the units of its scoring."""
        block = min(step, self.blocks - 1)
        if plan.q is not None:
            return plan.q[block, states]
        features = self.basis.scaled(self.basis(self._observations(states)))
        q, root = np.empty(features.shape[:2]), self.regressions.sums.root[block]
        action_values(features, root, plan.weights[block], plan.scoring, self.horizon - block, q)
        return q

    def _observations(self, states: Any) -> list[Any]:
        return list(states) if self.index is None else [self.index.observation_of(int(state)) for state in states]

    def state_dict(self) -> dict[str, Any]:
        state = self.basis.state_dict() | self.regressions.state_dict() | {"reward_range": np.array(self.reward_range)}
        # With a regression per step the estimate is only a cache.
        plans = {"exploring": self.exploring, "estimate": self._estimate if self.blocks < self.horizon else None}
        for name, plan in plans.items():
            if plan is not None:
                state |= {f"{name}_weights": plan.weights, f"{name}_q": plan.q, f"{name}_actions": plan.actions}
                state |= {f"{name}_{field}": value for field, value in plan.scoring._asdict().items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def restored(name: str) -> Plan | None:
            if f"{name}_weights" not in state:
                return None
            scoring = Scoring(*(state[f"{name}_{field}"] for field in Scoring._fields))
            return Plan(state[f"{name}_weights"], scoring, state[f"{name}_q"], state[f"{name}_actions"])

        self.regressions.load_state_dict(state)
        self.exploring, self._estimate = restored("exploring"), restored("estimate")
