"""What the shell adds to SB3's collection of steps: masks, true episode boundaries, and stops that lose nothing."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.masks import WithMasks, current_masks, keep_final_masks, masks_of_next
from sb3_lmc.dqn.policies import head_of
from sb3_lmc.dqn.replays import end_episodes
from sb3_lmc.dqn.spaces import check_normaliser
from sb3_lmc.persistence.interrupts import uninterrupted


def before_setup(model: Any, reset_num_timesteps: bool, resets: bool) -> None:
    """Get ready for SB3's `_setup_learn`, which `resets` the env or doesn't."""
    env, buffer, normaliser = model.env, model.replay_buffer, model._vec_normalize_env
    if env is None or buffer is None:
        raise InputError("This model has no env to learn in. Pass `env=` to `load`, or call `set_env`.")
    if getattr(buffer, "n_envs", model.n_envs) != model.n_envs:
        raise InputError(
            f"The replay buffer holds {buffer.n_envs} envs, and `learn` has {model.n_envs}. They must match."
        )
    if head_of(model.q_net).tiles and normaliser is not None and normaliser.norm_obs:
        warnings.warn(
            "Tiles need fixed observations within the space's bounds. `VecNormalize` keeps moving them, so old "
            "states look new and deep exploration fails. Use `VecNormalize(env, norm_obs=False)`.",
            stacklevel=2,
        )
    reads_replay = head_of(model.q_net).codes or model._explorer is not None
    if normaliser is not None and normaliser.norm_obs and reads_replay:
        raise InputError(
            "This agent scales and counts observations itself, and needs them to stay as they are. "
            "Leave out `VecNormalize`, or give it `norm_obs=False`."
        )
    if normaliser is not None and normaliser.norm_reward and model.normalize_rewards:
        raise InputError("Rewards would be normalised twice. Set `normalize_rewards=False`, or `norm_reward=False`.")
    model._wiring.start()
    if isinstance(buffer, EpisodeReplayBuffer):
        model.optimize_memory_usage = False  # SB3 would mark the last transition as terminal
    if resets:
        end_episodes(buffer)
    if reset_num_timesteps:
        model._refilled_at = 0
    elif buffer.size() == 0:
        # A loaded model has no replay, and would overfit its first few transitions.
        model._refilled_at = model.num_timesteps + model.learning_starts
    if reset_num_timesteps or buffer.size() == 0:
        model._stopped_rollout = None


def read_masks(model: Any) -> None:
    """Start or stop obeying the env's masks, as the model's setting says."""
    model._last_masks = None
    if model.use_action_masks and model.env is not None:
        if not model.env.has_attr("action_masks"):
            raise InputError("`use_action_masks` needs an env with an `action_masks()` method. Add it, or turn it off.")
        keep_final_masks(model.env)
        model._last_masks = current_masks(model.env, model._numbering)


def after_setup(model: Any, resets: bool) -> None:
    """Finish SB3's `_setup_learn`, which `resets` the env or doesn't."""
    if resets:
        check_normaliser(model.env, model._vec_normalize_env, model._last_obs)
    read_masks(model)
    model._wiring.follow_run_length()
    model._torn, model._stored_at = False, model.num_timesteps
    if model.num_timesteps == 0:
        model.exploration_rate = model.exploration_schedule(1.0)


def collect(
    model: Any,
    sb3s: Callable[..., RolloutReturn],
    env: VecEnv,
    callback: BaseCallback,
    train_freq: TrainFreq,
    *args: Any,
    **kwargs: Any,
) -> RolloutReturn:
    """A rollout by `sb3s`, or the rest of one that was stopped, so that updates fall on the same steps."""
    if model._stopped_rollout is None:
        rollout = sb3s(env, callback, train_freq, *args, **kwargs)
    else:
        steps, episodes = model._stopped_rollout
        done = steps // env.num_envs if train_freq.unit == TrainFrequencyUnit.STEP else episodes
        left, rest = train_freq.frequency - done, RolloutReturn(0, 0, True)
        if left > 0:
            rest = sb3s(env, callback, TrainFreq(left, train_freq.unit), *args, **kwargs)
        model._stopped_rollout = None
        rollout = RolloutReturn(steps + rest.episode_timesteps, episodes + rest.n_episodes, rest.continue_training)
    if not rollout.continue_training:  # The env has taken the step, and SB3 has dropped it.
        step = callback.locals
        model._update_info_buffer(step["infos"], step["dones"])
        names = ("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos")
        model._store_transition(*(step[name] for name in names))
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model._on_step()
        model._episode_num += (ended := int(step["dones"].sum()))
        model._stopped_rollout = [rollout.episode_timesteps, rollout.n_episodes + ended]
    return rollout


def store(
    model: Any,
    buffer: Any,
    actions: np.ndarray,
    new_obs: Any,
    rewards: np.ndarray,
    dones: np.ndarray,
    infos: list[dict[str, Any]],
    sb3s: Callable[..., None] | None = None,
) -> int:
    """Store one step of each env, and return how many episodes it ended.

    :param sb3s: The next `_store_transition` after the shell's, if that may be other than SB3's.
    """
    model._last_episode_starts, model._stored_at, normaliser = dones, model.num_timesteps, model._vec_normalize_env
    model._actor.observe(rewards if normaliser is None else normaliser.get_original_reward(), dones)
    if model._last_masks is not None:
        masks, model._last_masks = model._last_masks, current_masks(model.env, model._numbering)
        buffer = WithMasks(buffer, masks, masks_of_next(model.env, model._last_masks, dones, infos, model._numbering))
    ended = len(dones) - dones.tolist().count(False)
    if (
        normaliser is None
        and isinstance(model.replay_buffer, EpisodeReplayBuffer)
        and (not ended or (sb3s is None and type(new_obs) is np.ndarray))
    ):
        # SB3 copies every observation, which it needs to do only to put a final one in its place.
        next_obs = new_obs.copy() if ended else new_obs
        for env in dones.nonzero()[0].tolist() if ended else ():
            if (final := infos[env].get("terminal_observation")) is not None:
                next_obs[env] = final
        buffer.add(model._last_obs, next_obs, actions, rewards, dones, infos)
        model._last_original_obs, model._last_obs = model._last_obs, new_obs
    else:
        sb3s = sb3s or functools.partial(DQN._store_transition, model)
        _store_as_sb3(model, sb3s, buffer, actions, new_obs, rewards, dones, infos)
    return ended


@uninterrupted
def _store_as_sb3(
    model: Any, sb3s: Callable[..., None], buffer: Any, actions: Any, new_obs: Any, rewards: Any, *endings: Any
) -> None:
    normaliser = model._vec_normalize_env
    if normaliser is None or normaliser.norm_obs or normaliser is model.env:
        return sb3s(buffer, actions, new_obs, rewards, *endings)
    # Only rewards are normalised. SB3 would store observations from inside the wrappers that stack or turn them.
    try:
        model._vec_normalize_env = None
        sb3s(buffer, actions, new_obs, normaliser.get_original_reward(), *endings)
    finally:
        model._vec_normalize_env = normaliser
