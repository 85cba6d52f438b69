"""SB3's rollout for a run that no callback or method of the user's takes part in.

It leaves the model, its replay, its logs and the envs as SB3's loop would at every step. What it leaves out is the
upkeep of a callback's `locals`, and the calls that exist to be overridden.
"""

import functools
import itertools
from typing import Any

from stable_baselines3 import DQN
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecTransposeImage

from sb3_lmc.dqn import acting, collecting
from sb3_lmc.dqn.learners.changes import overridden
from sb3_lmc.dqn.single_env import step_all

_OF_EPISODES = frozenset({"episode", "is_success"})  # the keys of an info that SB3 logs
# A user may have replaced one of these on a class, ours or SB3's.
_SKIPPED = ("_sample_action", "_store_transition", "_update_info_buffer", "_update_current_progress_remaining")
_OF_STEPPING = ("step", "step_async", "step_wait", "_save_obs", "_obs_from_buf")


def _is_plain(env: Any) -> bool:
    return type(env) is DummyVecEnv and None in env.buf_obs and not overridden(env, *_OF_STEPPING)


def _step_turned(env: Any, actions: Any) -> Any:
    """The step of the wrapper that SB3 puts around a `DummyVecEnv` of images."""
    observations, rewards, dones, infos = step_all(env.venv, actions)
    for info in itertools.compress(infos, dones.tolist()):
        info["terminal_observation"] = env.transpose_observations(info["terminal_observation"])
    return env.transpose_observations(observations), rewards, dones, infos


def stepper(model: Any) -> Any:
    """The quickest function that steps the model's env. None if SB3's loop is needed even with no callback."""
    env = model.env
    if model.action_noise is not None or model.use_sde or overridden(model, *_SKIPPED):
        return None
    inherited = ("collect_rollouts", *_SKIPPED)  # SB3's `DQN` defines none of them itself.
    if not vars(DQN).keys().isdisjoint(inherited) or overridden(super(DQN, model), *inherited):
        return None
    if model.n_envs > 1 and model.train_freq.unit is TrainFrequencyUnit.EPISODE:  # which SB3's loop refuses
        return None
    if isinstance(env.unwrapped, SubprocVecEnv) or overridden(model.policy, "set_training_mode"):
        return None
    if _is_plain(env):
        return functools.partial(step_all, env)
    is_turned = type(env) is VecTransposeImage and not overridden(env, *_OF_STEPPING)
    return functools.partial(_step_turned, env) if is_turned and _is_plain(env.venv) else env.step


def collect(model: Any, step: Any, train_freq: TrainFreq, log_interval: int | None) -> RolloutReturn:
    """One rollout in the model's own env and replay.

    :param step: What `stepper` gave.
    :param train_freq: How much to collect.
    :param log_interval: The episodes between logs.
    """
    if model._wiring.steady is None:  # Otherwise the compiled learner trains, which leaves the mode alone.
        model.policy.set_training_mode(False)
    counts_steps, steps, episodes = train_freq.unit is TrainFrequencyUnit.STEP, 0, 0
    n_envs, buffer, numbering = model.n_envs, model.replay_buffer, model._numbering
    while (steps if counts_steps else episodes) < train_freq.frequency:
        numbers = acting.act(model, model.num_timesteps < model.learning_starts and model.random_warmup)
        new_obs, rewards, dones, infos = step(numbering.actions(numbers))
        model.num_timesteps += n_envs
        steps += 1
        if not _OF_EPISODES.isdisjoint(itertools.chain(*infos)):
            model._update_info_buffer(infos, dones)
        ended = collecting.store(model, buffer, numbers, new_obs, rewards, dones, infos)
        model._current_progress_remaining = 1.0 - model.num_timesteps / model._total_timesteps
        model._on_step()
        for _ in range(ended):
            episodes += 1
            model._episode_num += 1
            if log_interval is not None and model._episode_num % log_interval == 0:
                model.dump_logs()
    return RolloutReturn(steps * n_envs, episodes, True)
