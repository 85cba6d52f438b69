"""One run of a sweep, from plain settings to a plain result."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import scipy.linalg  # noqa: F401  Its BLAS, which numba calls, must be loaded before its threads can be limited.
import torch
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_wrapper_class
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack
from threadpoolctl import threadpool_limits

from sb3_lmc.dqn import BaseDQN
from sb3_lmc.dqn.shell.single_env import SingleEnv
from sb3_lmc.dqn.watchdog import StuckWarning
from sb3_lmc.experiments.checkpoints import RunCheckpoint
from sb3_lmc.experiments.evaluation import Evaluator
from sb3_lmc.experiments.inputs import digest_of, locate, named_paths, versions
from sb3_lmc.experiments.solving import SolvedRule
from sb3_lmc.experiments.store import Record
from sb3_lmc.experiments.watching import watched
from sb3_lmc.persistence.callback_state import RestoreCallbacks, save_callbacks
from sb3_lmc.persistence.env_state import EnvStateError, restore_env, save_env
from sb3_lmc.zoo.algorithms import algorithm_class
from sb3_lmc.zoo.configs import check_policy_kwargs
from sb3_lmc.zoo.patches import swapped
from sb3_lmc.zoo.user_code import import_modules

# Seeds are below this, so no run is evaluated on an env seeded as any run's training env.
_EVALUATION_SEEDS = 2**31
_NO_LIMIT = 2**62


def located(env: Record, folders: list[str]) -> Record:
    """An env's settings, with the path of each file that lies in one of `folders` and not in the current one."""
    return {**env, "kwargs": locate(env["kwargs"], folders)}


def paths_in(settings: Record, folders: list[str]) -> dict[str, str]:
    """The files and folders that a run's settings and its env's registration name, by their labels."""
    env = settings["env"]
    arguments = gym.spec(env["id"]).kwargs | env["kwargs"]
    return named_paths([arguments, env["wrappers"], settings.get("params")], folders)


def make_env(env: Record, seed: int) -> gym.Env:
    """The env of a sweep entry. Its wrappers are part of the task, so returns are measured outside them."""
    kwargs = copy.deepcopy(env["kwargs"]) | dict.fromkeys(env["seed_kwargs"], seed)
    made = gym.make(env["id"], **kwargs)
    wrap = get_wrapper_class({"env_wrapper": env["wrappers"]})
    return wrap(made) if wrap else made


def build(settings: Record) -> tuple[Any, VecEnv, list[BaseCallback]]:
    """The model, its evaluation env, and its zoo entry's callbacks."""
    env, seed = settings["env"], settings["seed"]
    zoo = ExperimentManager(argparse.Namespace(), settings["algo"], env["id"], log_folder=".", verbose=0)
    entry = {**copy.deepcopy(settings["params"]), "n_timesteps": 1}
    params, env_wrapper, callbacks, vec_env_wrapper = zoo._preprocess_hyperparams(entry)
    check_policy_kwargs(settings["algo"], params)
    algorithm = algorithm_class(settings["algo"])

    def make_one(evaluation: bool) -> gym.Env:
        made = make_env(env, seed)
        ends_by_itself = zoo.is_atari(env["id"]) or (made.spec is not None and made.spec.max_episode_steps)
        # A greedy policy can loop for ever where there is no time limit.
        return gym.wrappers.TimeLimit(made, settings["max_eval_steps"]) if evaluation and not ends_by_itself else made

    def make_many(evaluation: bool) -> VecEnv:
        many = make_vec_env(
            make_one,
            n_envs=1 if evaluation else zoo.n_envs,
            seed=seed + evaluation * _EVALUATION_SEEDS,
            wrapper_class=env_wrapper,
            env_kwargs={"evaluation": evaluation},
            monitor_kwargs=zoo.monitor_kwargs,
            vec_env_cls=SingleEnv if issubclass(algorithm, BaseDQN) else None,
        )
        many = zoo._maybe_normalize(vec_env_wrapper(many) if vec_env_wrapper else many, evaluation)
        return VecFrameStack(many, zoo.frame_stack) if zoo.frame_stack else many

    training_env = make_many(evaluation=False)
    params = zoo._preprocess_action_noise(params, {}, training_env)
    model = algorithm(env=training_env, seed=seed, **params)
    model.set_logger(Logger(None, []))
    return model, make_many(evaluation=True), callbacks


class _Stopped(Exception):
    """Ends the training of an algorithm that ignores a callback's False, as ARS does."""


class _Recorder(BaseCallback):
    """Logs training episodes, evaluates every `eval_freq` steps, and stops at an episode budget or once solved."""

    def __init__(self, settings: Record, evaluator: Evaluator, env: VecEnv):
        super().__init__()
        self.episodes: Record = {"timesteps": [], "returns": [], "successes": []}
        self._evaluator = evaluator
        self._eval_freq = self._next_evaluation = settings["eval_freq"]
        self._budget = settings["episodes"] or _NO_LIMIT
        self._rule = SolvedRule(**settings["stop_when"]) if settings["stop_when"] else None
        # These are the monitors' own lists. Not every algorithm shows its `infos` to callbacks.
        self._monitored = env.get_attr("episode_returns")
        self._seen = [0] * env.num_envs
        self._going = True
        self.before_rollout: Callable[[], None] | None = None

    def state(self) -> Record:
        return {name: getattr(self, name) for name in ("episodes", "_next_evaluation", "_rule", "_going")}

    def restore(self, state: Record) -> None:
        vars(self).update(state)
        self._seen = list(map(len, self._monitored))

    def _on_rollout_start(self) -> None:
        if self.before_rollout is not None:
            self.before_rollout()

    def _on_step(self) -> bool:
        if not self._going:
            raise _Stopped
        for index, returns in enumerate(self._monitored):
            if self._going and len(returns) > self._seen[index]:
                self._seen[index] = len(returns)
                success = self.locals["infos"][index].get("is_success") if "infos" in self.locals else None
                self._going = self._end_episode(float(returns[-1]), None if success is None else bool(success))
        if self.num_timesteps >= self._next_evaluation:
            self._evaluator.evaluate()
            self._next_evaluation = (self.num_timesteps // self._eval_freq + 1) * self._eval_freq
        return self._going

    def _end_episode(self, episode_return: float, success: bool | None) -> bool:
        for column, value in zip(self.episodes.values(), (self.num_timesteps, episode_return, success), strict=True):
            column.append(value)
        solved = self._rule is not None and self._rule.add(episode_return, success)
        return not solved and len(self.episodes["returns"]) < self._budget


def _learn(model: Any, settings: Record, recorder: _Recorder, callbacks: list[BaseCallback]) -> None:
    timesteps, episodes = settings["timesteps"], settings["episodes"]
    if episodes and getattr(model, "simulate", False):
        # An agent that simulates its episodes never steps the env, so only a count of steps can stop it.
        timesteps = min(timesteps or _NO_LIMIT, episodes * model.horizon)
    elif timesteps is None:
        timesteps = _NO_LIMIT

        def follow_episodes(*_: int) -> None:
            model._current_progress_remaining = 1 - len(recorder.episodes["returns"]) / episodes

        # Schedules, such as ε's, run over the budget of episodes.
        model._update_current_progress_remaining = follow_episodes
        # A callback or a checkpoint may save the model, and these two belong to this process alone.
        unsaved = [*model._excluded_save_params(), "_update_current_progress_remaining", "_excluded_save_params"]
        model._excluded_save_params = lambda: list(unsaved)
    with contextlib.suppress(_Stopped):
        callback = [recorder, *callbacks] if callbacks else recorder
        resumed = {"reset_num_timesteps": False} if model.num_timesteps else {}
        model.learn(max(timesteps - model.num_timesteps, 0), callback=callback, log_interval=None, **resumed)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """The number of threads changes the order of sums, and results must not depend on where a run lands."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def _stuck_warnings() -> Iterator[list[str]]:
    """Collect these instead of showing them, so that the sweep's own process can say which run they are about."""
    messages: list[str] = []
    show = warnings.showwarning

    def divert(message: Any, category: type[Warning], *place: Any, **named: Any) -> None:
        if issubclass(category, StuckWarning):
            messages.append(str(message))
        else:
            show(message, category, *place, **named)

    # This also forgets that an earlier run gave the same warning.
    with warnings.catch_warnings():
        warnings.showwarning = divert
        yield messages


def _train(
    model: Any,
    evaluation_env: VecEnv,
    callbacks: list[BaseCallback],
    settings: Record,
    checkpoint: RunCheckpoint | None,
) -> tuple[Any, Evaluator, _Recorder]:
    """Train from the start, or from the checkpoint if it holds a model. That one is then returned."""
    model, saved = checkpoint.read(model, settings["params"].get("device", "auto")) if checkpoint else (model, {})
    evaluator = Evaluator(model, evaluation_env, settings)
    recorder = _Recorder(settings, evaluator, model.env)
    restorers = [RestoreCallbacks(callbacks, saved["callbacks"])] if saved else []
    if saved:
        evaluator.history = saved["evaluations"]
        recorder.restore(saved["recorder"])
        with contextlib.suppress(EnvStateError):
            restore_env(evaluation_env, saved["evaluation_env"])

    def state() -> Record:
        return {
            "recorder": recorder.state(),
            "callbacks": save_callbacks(callbacks),
            "evaluations": evaluator.history,
            "evaluation_env": save_env(evaluation_env),
        }

    if checkpoint:
        recorder.before_rollout = functools.partial(checkpoint.write_if_due, model, state)
    if settings["train"]:
        _learn(model, settings, recorder, [*callbacks, *restorers])
    evaluator.evaluate()
    return model, evaluator, recorder


def run(task: Record) -> Record:
    """Train and evaluate one agent on one env with one seed."""
    settings, env_id, folders = task["settings"], task["settings"]["env"]["id"], task["folders"]
    with watched():
        import_modules(task["imports"])
        lacking = {} if env_id in gym.registry else {env_id: cloudpickle.loads(task["spec"])}
    started, path = time.process_time(), Path(task["checkpoint"])
    with swapped(gym.registry, **lacking), _one_thread(), watched(named := paths_in(settings, folders)) as reads:
        reads.modules.update(task["modules"])
        # Compiled code, such as MuJoCo's or HDF5's, opens files unseen. So a path in the settings counts as read.
        reads.add({label: digest_of(label, folders) for label in named})

        def footprint() -> Record:
            reads.add({label: digest_of(label, folders) for label in named})
            return {"versions": versions(), "inputs": reads.inputs(), "folders": folders}

        model, evaluation_env, callbacks = build({**settings, "env": located(settings["env"], folders)})
        # A worker on another machine may not see the sweep's folder.
        resumable = isinstance(model, BaseDQN) and path.parent.parent.is_dir()
        checkpoint = RunCheckpoint(path, task["checkpoint_freq"], footprint, reads.add) if resumable else None
        with contextlib.closing(model.env), contextlib.closing(evaluation_env), _stuck_warnings() as stuck:
            model, evaluator, recorder = _train(model, evaluation_env, callbacks, settings, checkpoint)
    seconds = time.process_time() - started + (checkpoint.earlier_seconds if checkpoint else 0)
    certificate = getattr(model, "certificate", None)
    return {
        "evaluations": evaluator.history,
        "training": recorder.episodes,
        "optimal_value": evaluator.optimal_value,
        "certificate": None if certificate is None else dataclasses.asdict(certificate),
        "cpu_seconds": round(seconds, 3),
        **footprint(),
        **({"stuck": stuck} if stuck else {}),
    }
