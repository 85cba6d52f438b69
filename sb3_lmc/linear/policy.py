"""The policy of the linear agents."""

import numpy as np
from gymnasium import spaces

from sb3_lmc.episodic.policy import EpisodicPolicy
from sb3_lmc.linear.planner import Planner


class LinearPolicy(EpisodicPolicy):
    """Acts greedily on action values that are linear in the features.

    `predict(deterministic=True)` uses the ridge estimate, with no bonus or noise. Otherwise it uses the plan of the
    latest training episode.

    :param planner: The agent's regressions and plans, which the policy reads as they change.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Discrete, planner: Planner) -> None:
        super().__init__(observation_space, action_space, planner.horizon, planner.index)
        self._planner = planner

    @property
    def depends_on_step(self) -> bool:
        """False with `per_step=False`, under which all steps share one weight vector."""
        return self._planner.blocks > 1

    @property
    def table(self) -> np.ndarray:
        """The deterministic policy's actions, of shape (H, S) and counted from 0."""
        return self._table(deterministic=True)

    @property
    def exploring_table(self) -> np.ndarray:
        """The actions of the latest training episode's plan, of shape (H, S) and counted from 0."""
        return self._table(deterministic=False)

    def _table(self, deterministic: bool) -> np.ndarray:
        plan = self._planner.plan(deterministic)
        if plan.q is None:
            raise AttributeError("There are too many states for a table of actions. Use `predict`.")
        actions = plan.q.argmax(2) if plan.actions is None else plan.actions
        return np.repeat(actions, self.horizon // len(actions), axis=0)

    def _actions(self, steps: np.ndarray, states: np.ndarray, deterministic: bool) -> np.ndarray:
        plan = self._planner.plan(deterministic)
        if plan.actions is not None:
            return plan.actions[np.minimum(steps, len(plan.actions) - 1), states]
        actions = np.empty_like(steps)
        for step in set(steps.tolist()):
            actions[steps == step] = self._planner.values(plan, step, states[steps == step]).argmax(1)
        return actions
