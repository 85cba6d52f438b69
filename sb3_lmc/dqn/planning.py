"""Trains a new agent for another reward from a model's replay, as the planning phase of reward-free RL does."""

import copy
import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_lmc.buffers.batches import CURRENT, NEXT
from sb3_lmc.buffers.selectors import Selector
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.replays import draws_slots
from sb3_lmc.dqn.scaling import in_pieces, observations_at

_TARGET_PERIOD = 100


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


def _relabelled(model: Any, reward_fn: Callable[[Any, Any, Any], float]) -> Any:
    """A copy of the model's replay, with these rewards."""
    buffer = model.replay_buffer
    rewards = np.zeros(buffer.rewards.shape, np.float32)
    for slots in in_pieces(buffer, np.arange(buffer.size() * buffer.n_envs)):
        now, then = (_rows(observations_at(buffer, slots, which)) for which in (CURRENT, NEXT))
        found = list(map(reward_fn, now, model._numbering.actions(buffer.actions.take(slots)), then))
        rewards.put(slots, list(map(_as_reward, found)))
    if np.ptp(rewards[: buffer.size()]) == 0:
        warnings.warn(
            f"`reward_fn` gives {rewards.item(0):g} for every transition in replay. If it has a goal, the agent has "
            "not been there, or replay no longer holds it. Explore for longer, or raise `buffer_size`.",
            stacklevel=4,
        )
    buffer = copy.deepcopy(buffer)
    buffer.index_pairs(False)  # the index and the selector know the old rewards
    buffer.rewards, buffer.selector = rewards, Selector()
    return buffer


def plan(model: Any, reward_fn: Callable[[Any, Any, Any], float], gradient_steps: int) -> Any:
    if not callable(reward_fn):
        raise InputError(f"`reward_fn` must be a function of (obs, action, next_obs), not {reward_fn!r}.")
    if not draws_slots(model.replay_buffer) or model.replay_buffer.size() == 0:
        raise InputError(
            "`plan` needs transitions in the agent's own replay. Call `learn` or `load_replay_buffer` first."
        )
    if model._vec_normalize_env is not None and model._vec_normalize_env.norm_obs:
        raise InputError("`plan` learns from raw observations. Train without `VecNormalize`'s `norm_obs`.")
    buffer, packed = _relabelled(model, reward_fn), io.BytesIO()
    model.save(packed)
    agent = type(model).load(packed, device=model.device)
    agent.replay_buffer, agent._n_updates, agent._refilled_at, agent._current_progress_remaining = buffer, 0, 0, 1.0
    agent.target_update_gradient_steps = model.target_update_gradient_steps or _TARGET_PERIOD
    vars(agent).update({name: 0.0 for name in ("explore_share", "novelty_weight") if name in model._settings.flat})
    agent._setup_model()  # fresh weights
    agent.train(gradient_steps, agent.batch_size)
    return agent
