"""Gives a replay buffer the rewards of another task, for the planning phase of reward-free RL."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.buffers.batches import CURRENT, NEXT
from sb3_lmc.buffers.selectors import Selector
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.batch_source import kind_of
from sb3_lmc.dqn.survey import in_pieces, observations_at


def _rows(observations: Any) -> list[Any]:
    if isinstance(observations, dict):
        return [dict(zip(observations, row, strict=True)) for row in zip(*observations.values(), strict=True)]
    return list(observations)


def _as_reward(given: Any) -> float:
    value = np.asarray(given)
    if value.size != 1 or value.dtype.kind not in "biuf" or not math.isfinite(reward := value.item()):
        raise InputError(
            f"`reward_fn(obs, action, next_obs)` gets one transition, and must give one finite number, not {given!r}."
        )
    return reward


def relabelled(
    buffer: Any, numbering: ActionNumbers, reward_fn: Callable[[Any, Any, Any], float]
) -> EpisodeReplayBuffer:
    """A copy of a replay buffer, with these rewards."""
    if not callable(reward_fn):
        raise InputError(f"`reward_fn` must be a function of (obs, action, next_obs), not {reward_fn!r}.")
    if kind_of(buffer) != "own" or buffer.size() == 0:
        raise InputError(
            "`plan` needs transitions in the agent's own replay. Call `learn` or `load_replay_buffer` first."
        )
    rewards = np.zeros(buffer.rewards.shape, np.float32)
    for slots in in_pieces(buffer, np.arange(buffer.size() * buffer.n_envs)):
        now, then = (_rows(observations_at(buffer, slots, which)) for which in (CURRENT, NEXT))
        found = list(map(reward_fn, now, numbering.actions(buffer.actions_at(slots)), then))
        rewards.put(slots, list(map(_as_reward, found)))
    if np.ptp(rewards[: buffer.size()]) == 0:
        warnings.warn(
            f"`reward_fn` gives {rewards.item(0):g} for every transition in replay. If it has a goal, the agent has "
            "not been there, or replay no longer holds it. Explore for longer, or raise `buffer_size`.",
            stacklevel=3,
        )
    buffer = copy.deepcopy(buffer)
    buffer.index_pairs(False)  # the index and the selector know the old rewards
    buffer.rewards, buffer.selector = rewards, Selector()
    return buffer
