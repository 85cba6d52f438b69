"""The base of policies whose action depends on the step within the episode."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lmc.common.checks import InputError
from sb3_lmc.episodic.states import StateIndex, split_batch

HOW_TO_PASS_STATE = (
    "In a loop, write:\n"
    "    state = None  # after each reset\n"
    "    action, state = model.predict(obs, state, episode_start=state is None, deterministic=True)"
)


class EpisodicPolicy:
    """SB3's `predict`, with the step carried in its `state`. A subclass gives `_actions`.

    :param observation_space: The env's observations.
    :param action_space: The env's actions.
    :param horizon: The number of steps in an episode.
    :param state_index: Numbers the observations, or None if they are continuous.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        horizon: int,
        state_index: StateIndex | None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.horizon, self.state_index = horizon, state_index
        self._bare_calls = 0

    @property
    def depends_on_step(self) -> bool:
        """Whether one observation may get different actions at different steps."""
        return self.horizon > 1

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The action for one observation or a batch, and the `state` to pass to the next call.

        :param observation: One observation, or a batch as a VecEnv gives it.
        :param state: What the last call returned, which counts the steps. Past the horizon, the policy acts as at its
            last step.
        :param episode_start: Where true, the count starts again. A policy that depends on the step refuses a
            deterministic call that has neither this nor `state`.
        :param deterministic: Exploit what is known, instead of following the exploring rule.
        """
        observations, batched = split_batch(self.observation_space, observation)
        is_bare = state is None and episode_start is None and self.depends_on_step
        if is_bare and deterministic:
            raise InputError(
                f"This policy depends on the step, so `predict` needs `state` or `episode_start`. {HOW_TO_PASS_STATE}"
            )
        self._bare_calls = self._bare_calls + 1 if is_bare else 0
        if self._bare_calls == 2:
            warnings.warn(
                f"This policy depends on the step, and without `state` it acts as at step 0. {HOW_TO_PASS_STATE}",
                stacklevel=3,
            )
        steps = np.zeros(len(observations), np.int64) if state is None else np.array(state[0], np.int64).ravel()
        if len(steps) != len(observations) or (steps < 0).any():
            raise InputError(f"`state` must be what `predict` returned for {len(observations)} observations.")
        if episode_start is not None:
            steps = np.where(np.ravel(episode_start), 0, steps)
        if self.state_index is None:
            states = np.array(observations, np.float64)
        else:
            states = np.array([self.state_index.state_of(one) for one in observations], np.int64)
        actions = self._actions(np.minimum(steps, self.horizon - 1), states, deterministic)
        actions = np.asarray(actions, np.int64) + self.action_space.start
        return (actions if batched else actions.squeeze(axis=0)), (steps + 1,)

    def set_training_mode(self, mode: bool) -> None:
        """Do nothing. SB3's tools call this on every policy.

        :param mode: Whether the caller is training.
        """

    def _actions(self, steps: np.ndarray, states: np.ndarray, deterministic: bool) -> np.ndarray:
        """Actions counted from 0, for (n,) steps and (n,) states, or n continuous observations."""
        raise NotImplementedError
