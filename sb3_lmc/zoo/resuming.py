"""Lets `sb3-lmc train` stop on a signal, and go on later in the same folder."""

import argparse
import contextlib
import copy
import functools
import json
import multiprocessing
import os
import pickle
import shlex
import signal
import sys
import threading
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import optuna
import yaml
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_lmc.common.checks import InputError, integer
from sb3_lmc.dqn.masks import with_final_mask
from sb3_lmc.persistence.evaluations import resume_evaluations
from sb3_lmc.persistence.files import atomic_write
from sb3_lmc.persistence.saving import read_member
from sb3_lmc.zoo import configs
from sb3_lmc.zoo.hooks import read_entry, share_env_kwargs
from sb3_lmc.zoo.patches import around, swapped
from sb3_lmc.zoo.run_logs import RunCheckpoints, restore_logs
from sb3_lmc.zoo.run_record import RECORD, new_run, set_aside, statistics_of
from sb3_lmc.zoo.session import Session

_SPACES = ("observation_space", "action_space")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def _handling(number: int, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def _in_worker(env: gym.Env, inner: Callable[[gym.Env], gym.Env] | None, masked: bool) -> gym.Env:
    """A terminal or a job scheduler signals the workers too, and the checkpoint needs them alive."""
    if multiprocessing.parent_process() is not None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    # The agent can't reach into a worker to wrap its env.
    return with_final_mask(env, inner) if masked else inner(env) if inner else env


def _close(env: Any) -> None:
    """Release the monitors' files, and end the workers, which ignore the signal that Python sends them on exit."""
    if isinstance(env.unwrapped, SubprocVecEnv):
        for process in env.unwrapped.processes:
            process.kill()
            process.join()
    else:
        # A monitor tries again to write the row that a full disk refused.
        with contextlib.suppress(OSError):
            env.close()


class ResumableManager(ExperimentManager):
    """rl-zoo's manager, with checkpoints. A resumed run takes the path of `--trained-agent`, in its old folder."""

    def __init__(self, session: Session, args: argparse.Namespace, *positional: Any, **named: Any):
        super().__init__(args, *positional, **named)
        self._session, self._resumed = session, session.folder
        self._goes_on = bool(session.checkpoint or session.model)
        self._envs = session.cleanup.enter_context(contextlib.ExitStack())
        self._checkpoints: RunCheckpoints | None = None
        self._restorers: list[Any] = []
        self.continue_training |= self._goes_on
        self._is_exact = hasattr(ALGOS[self.algo], "load_checkpoint")
        has_checkpoints, every = self._is_exact and not self.optimize_hyperparameters, args.checkpoint_freq
        if every is not None and not has_checkpoints:
            raise InputError("`--checkpoint-freq` is for training one of sb3_lmc's DQN agents. Use `--save-freq`.")
        every = None if every is None else integer("--checkpoint-freq", every, at_least=1)
        keep = integer("--keep-checkpoints", args.keep_checkpoints, at_least=1)
        folder = self._resumed or (Path(self.save_path) if args.uuid else new_run(Path(self.log_path), args.env))
        self.save_path, self.params_path = str(folder), str(folder / self.env_name)
        if has_checkpoints:
            self._checkpoints = RunCheckpoints(every, self.save_path, keep, self.verbose)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        record = self._session.record
        if self._resumed is not None:
            settings = dict(record.kept_settings(Path(self.params_path)))
            share_env_kwargs(self, settings)
            return configs.typed(self.algo, settings), settings
        settings, saved = read_entry(self)
        if not self.optimize_hyperparameters:
            record.argv += ["--seed", str(self.seed)]
            record.started_in, record.folder = os.getcwd(), str(Path(self.save_path).resolve())
            record.keep_settings(saved)
            record.files = {
                f"{self.env_name}/config.yml": yaml.dump(saved),
                f"{self.env_name}/args.yml": yaml.dump(OrderedDict(sorted(vars(self.args).items()))),
                f"{self.env_name}/command.txt": shlex.join(["sb3-lmc", "train", *record.argv]),
            }
        return settings, saved

    def create_log_folder(self) -> None:
        if not self.optimize_hyperparameters:
            self._session.record.write(Path(self.save_path))

    def _save_config(self, saved_hyperparams: dict[str, Any]) -> None:
        """`create_log_folder` has written rl-zoo's files, so that a run can be resumed from its first moment."""
        if self._resumed is not None and not self._goes_on:
            print("This run has nothing saved to go on from, and starts again with the same seed.")
            for callback in self.callbacks:
                resume_evaluations(callback, 0)
        print(f"Log path: {self.save_path}")

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        given, untouched = dict(hyperparams), copy.copy(self)
        try:
            settings, wrapper, *rest = super()._preprocess_hyperparams(hyperparams)
        except Exception:
            # rl-zoo evaluates and imports what some settings say, and its errors don't tell which one failed.
            untouched.verbose = 0
            for name, value in given.items():
                try:
                    ExperimentManager._preprocess_hyperparams(copy.copy(untouched), {"n_timesteps": 1, name: value})
                except Exception as error:
                    raise InputError(f"`{name}` can't be {value!r}: {type(error).__name__}: {error}") from error
            raise
        configs.check_policy_kwargs(self.algo, settings)
        if self.vec_env_class is SubprocVecEnv:
            wrapper = functools.partial(_in_worker, inner=wrapper, masked=self._is_exact)
        return settings, wrapper, *rest

    def setup_experiment(self) -> Any:
        prepared = None
        try:
            prepared = super().setup_experiment()
        finally:
            if prepared is None:
                self._discard_new_run()
        return prepared

    def _discard_new_run(self) -> None:
        """A failed start or a search leaves an empty run, which would hide the last real model from `enjoy`."""
        if self._resumed is not None:
            return
        self._envs.close()
        run, params = Path(self.save_path), Path(self.params_path)
        described = [params / name for name in ("args.yml", "command.txt", "config.yml")]
        for file in [*run.glob("*.monitor.csv"), run / RECORD, *described]:
            file.unlink(missing_ok=True)
        for folder in (params, run):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def create_envs(self, *args: Any, **kwargs: Any) -> Any:
        if self._goes_on:
            self.monitor_kwargs = {**self.monitor_kwargs, "override_existing": False}
        env = super().create_envs(*args, **kwargs)
        # rl-zoo closes a trial's envs, of which there may be thousands.
        if not self.optimize_hyperparameters or self.vec_env_class is SubprocVecEnv:
            self._envs.callback(_close, env)
        return env

    def create_callbacks(self) -> None:
        super().create_callbacks()
        for callback in self.callbacks:
            if isinstance(callback, CheckpointCallback):
                # A model that was trained under `normalize` is of little use without its statistics.
                callback.save_vecnormalize = True

    def _maybe_normalize(self, env: Any, eval_env: bool) -> Any:
        statistics = Path(self.params_path, "vecnormalize.pkl")
        if (model := self._session.model) is not None and (own := statistics_of(model)).is_file():
            with atomic_write(statistics) as file:
                file.write(own.read_bytes())
        if self._session.model is not None and statistics.is_file():
            try:
                pickle.loads(statistics.read_bytes())
            except (pickle.UnpicklingError, EOFError):
                set_aside(statistics)
        if self._session.model is not None and self.normalize and not eval_env and not statistics.is_file():
            print(f"There is no {statistics}, so the statistics of `normalize` start afresh.", file=sys.stderr)
        return super()._maybe_normalize(env, eval_env)

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: Any) -> Any:
        if self._session.checkpoint is None:
            self._check_spaces(env)
            # A model of the run itself holds its settings, and loading it converts those of an earlier release.
            model = super()._load_pretrained_agent({"policy": None} if self._goes_on else hyperparams, env)
        else:
            algorithm: Any = ALGOS[self.algo]
            logging = {"verbose": self.verbose, "tensorboard_log": self.tensorboard_log}
            model = algorithm.load_checkpoint(self._session.checkpoint, env, self.device, **logging)
        if self._goes_on:
            self.n_timesteps = max(model._total_timesteps - model.num_timesteps, 0)
            how = "" if self._session.checkpoint else ", from a saved model and so at a new episode"
            print(f"Resuming at step {model.num_timesteps:,}, with {self.n_timesteps:,} to go{how}")
            columns = self.monitor_kwargs.get("info_keywords", ())
            self._restorers = restore_logs(model, Path(self.save_path), self.callbacks, columns)
        return model

    def _check_spaces(self, env: Any) -> None:
        data = read_member(self.trained_agent, "data", f"{self.trained_agent} is not a saved model, or is damaged.")
        spaces = json_to_data(json.dumps({name: data[name] for name in _SPACES if name in (data or ())}))
        shown = ALGOS[self.algo]._wrap_env(env)
        for name, space in spaces.items():
            if space != getattr(shown, name):
                raise InputError(
                    f"{self.trained_agent} does not fit {self.env_name.gym_id}: its {name} is {space}, and the env's "
                    f"{getattr(shown, name)}. Give the `--env`, `--env-kwargs` and wrappers that it was trained with."
                )

    def _on_signal(self, number: int, _: Any) -> None:
        if self._session.exit_status and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._session.exit_status = 128 + number
        if self._checkpoints is not None:
            self._checkpoints.request(stop=True)

    def learn(self, model: Any) -> None:
        for number in _STOP_SIGNALS:
            self._session.cleanup.enter_context(_handling(number, self._on_signal))
        others = list(self.callbacks)
        # rl-zoo calls the first callback's `on_training_end` a second time, even after an error. So the checkpoint
        # callback must not come first.
        going = ConvertCallback(lambda *_: self._checkpoints is not None or not self._session.exit_status)
        self.callbacks += [going, *self._restorers]
        if self._checkpoints is not None:
            self._checkpoints.others = others
            self.callbacks.append(self._checkpoints)
        if self._goes_on:
            learn = functools.partial(model.learn, reset_num_timesteps=False)
            super().learn(types.SimpleNamespace(learn=learn, env=model.env, policy=model.policy))  # type: ignore[arg-type]
            return
        try:
            super().learn(model)
        except InputError:
            # Some mistakes, such as a buffer too large for memory, show only at the first step.
            if model.num_timesteps <= self.n_envs:
                self._discard_new_run()
            raise

    def save_trained_model(self, model: Any) -> None:
        """Write what rl-zoo does, but each file whole or not at all."""
        folder, session = Path(self.save_path), self._session
        finished = not session.exit_status or model.num_timesteps >= model._total_timesteps
        print(f"Saving to {folder}")
        if self.normalize:
            with atomic_write(Path(self.params_path, "vecnormalize.pkl")) as file:
                pickle.dump(model.get_vec_normalize_env(), file)
        with atomic_write(folder / f"{self.env_name}.zip") as file:
            model.save(file)
        needs_replay = not finished and not (self._checkpoints and self._checkpoints.stopped)
        if hasattr(model, "save_replay_buffer") and (self.save_replay_buffer or needs_replay):
            with atomic_write(folder / "replay_buffer.pkl") as file:
                model.save_replay_buffer(file)
        if not finished:
            print(f"Stopped. Go on with: sb3-lmc train --resume {shlex.quote(self.save_path)}", file=sys.stderr)
            return
        session.record.finished = True
        session.record.write(folder)
        if not self.save_replay_buffer:
            # This replay buffer was saved at an earlier stop, and `--trained-agent` would mistake it for the final one.
            (folder / "replay_buffer.pkl").unlink(missing_ok=True)

    def hyperparameters_optimization(self) -> None:
        studies = []

        def keep_study(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            logged = Path(self.optimization_log_path).glob("trial_*") if self.optimization_log_path else ()
            numbers = [int(path.name[6:]) for path in logged if path.name[6:].isdigit()]
            studies.append(study := original(*args, **kwargs))
            if max(numbers, default=-1) >= len(study.trials):
                raise InputError(
                    f"{self.optimization_log_path} holds the trials of another search, which this one would replace. "
                    "Give another `--optimization-log-path`."
                )
            return study

        given = set(self.custom_hyperparams or ())

        def sample(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            sampled = original(*args, **kwargs)
            for name in sorted(given & sampled.keys()):
                given.discard(name)
                warnings.warn(f"The setting `{name}` has no effect, since the search picks its value.", stacklevel=2)
            return sampled

        if self.algo not in HYPERPARAMS_SAMPLER:
            raise InputError(f"rl-zoo has no search space for {self.algo}. Use a sweep with a `grid`.")
        try:
            with (
                swapped(optuna, create_study=around(optuna.create_study, keep_study)),
                swapped(HYPERPARAMS_SAMPLER, **{self.algo: around(HYPERPARAMS_SAMPLER[self.algo], sample)}),
            ):
                super().hyperparameters_optimization()
        except ValueError as error:
            states = {trial.state.name for study in studies for trial in study.trials}
            if not states or "COMPLETE" in states or isinstance(error, InputError):
                raise
            raise InputError(f"No trial ran to its end ({error}). The reasons are printed above.") from error
