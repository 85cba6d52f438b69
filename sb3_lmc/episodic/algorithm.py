"""The SB3 algorithm that the tabular and linear agents build on: episodes of a known horizon, and no network."""

import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from sb3_lmc.common.checks import InputError, choice, integer, known_names
from sb3_lmc.envs.vector import as_vec_env
from sb3_lmc.episodic.collector import Collector, Episode
from sb3_lmc.episodic.states import StateIndex
from sb3_lmc.episodic.stepping import Stepper, env_attribute, episode_limit, stepper_for, time_limit
from sb3_lmc.mdp.encodings import Encoding
from sb3_lmc.persistence.evaluations import resume_evaluations
from sb3_lmc.persistence.saving import PathOrFile, SavedAlgorithm, checked_model, setting_names


def passed_on(arguments: dict[str, Any], *own: str) -> dict[str, Any]:
    """A constructor's `locals()`, less its `own` settings, as the keywords of its base class.

    Every agent lists all its arguments for `help` and type checkers. This saves listing them a second time.
    """
    left_out = {"self", "__class__", "unknown", *own}
    return {name: value for name, value in arguments.items() if name not in left_out} | arguments["unknown"]


class EpisodicAlgorithm(SavedAlgorithm):
    """Runs episodes of at most `horizon` steps and hands them to the agent.

    A subclass sets its own settings, calls this constructor and then, if `_init_setup_model`, `_setup_model`.
    It gives `_setup_agent`, `_explore`, `_learn_from`, `_get_state` and `_set_state`, and lists in
    `_excluded_save_params` every attribute that is not a plain setting.

    :param policy: "TabularPolicy" or "LinearPolicy", whichever is the agent's, or a subclass of it.
    :param env: A Gymnasium env with Discrete actions, its id, or a VecEnv.
    :param horizon: The number of steps to plan for. By default, the env's time limit, or else its `horizon`.
    :param stats_window_size: How many of the latest episodes the log's means are over.
    :param tensorboard_log: The folder for TensorBoard's logs. By default there are none.
    :param verbose: 0 is silent, and 1 prints the log.
    :param seed: Fixes the agent's draws and the env's.
    :param device: Accepted for SB3's sake. These agents compute on the CPU.
    :param unknown: Any other keyword is an error, which suggests the nearest valid name.
    """

    policy: Any
    policy_aliases: ClassVar[dict[str, Any]] = {}
    action_space: spaces.Discrete
    horizon: int
    _stepper: Stepper
    # Whether a Box of integers is treated as a finite set of states. Otherwise it is a vector.
    _numbers_boxes: ClassVar[bool] = False
    # The horizon was taken from an attribute of the env, which may mean something else.
    _horizon_is_guessed = False
    # A saved model keeps no VecNormalize, so it records that it needs one.
    _needs_vec_normalize = False

    def __init__(
        self,
        policy: Any,
        env: Any,
        horizon: int | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        **unknown: Any,
    ) -> None:
        known_names(f"{type(self).__name__} setting", unknown, setting_names(type(self)))
        if isinstance(policy, str):
            choice("policy", policy, self.policy_aliases)
        super().__init__(
            policy, env, 0.0, None, stats_window_size, tensorboard_log, verbose, device, support_multi_env=True
        )
        self.horizon, self.seed = horizon, seed  # type: ignore[assignment]
        self._saved: dict[str, Any] = {}
        self._lifetime_steps = 0
        self._running: list[Episode] = []
        self._left_at: Any = None
        self._bar: Any = None

    # What an agent provides

    def _setup_agent(self) -> None:
        """Check the settings, and create `policy` and empty tables. On loading, `_set_state` follows."""
        raise NotImplementedError

    def _explore(self, episode: Episode) -> int:
        """The action, counted from 0, for `episode.states[-1]` at step `len(episode.actions)`."""
        raise NotImplementedError

    def _learn_from(self, episode: Episode) -> None:
        """Take in an episode that has ended, or that a reset abandoned after one step or more."""
        raise NotImplementedError

    def _get_state(self) -> dict[str, Any]:
        """All that was learned, as a flat dict of arrays and plain Python values."""
        raise NotImplementedError

    def _set_state(self, state: dict[str, Any]) -> None:
        """Restore what `_get_state` returned, or raise if it doesn't fit the settings."""
        raise NotImplementedError

    def _finished(self) -> bool:
        """Whether `learn` should return before its budget is spent. Asked after each episode."""
        return False

    def _before_reset(self, env: VecEnv) -> None:
        """Called when `learn` is about to begin new episodes in every env."""

    def _statistics(self) -> dict[str, float]:
        """Figures for the log, under "train/". The progress bar shows the first."""
        return {}

    # Setting up, saving and loading

    def _setup_model(self) -> None:
        if not hasattr(self, "action_space"):
            raise InputError(f"{type(self).__name__} needs an environment. Give `env`.")
        if not isinstance(self.action_space, spaces.Discrete):
            raise InputError(f"{type(self).__name__} needs a Discrete action space, not {self.action_space}.")
        self.n_actions = int(self.action_space.n)
        if self.horizon is None:
            if (limit := episode_limit(self.env)) is None:
                raise InputError("The env has no time limit and no `horizon`. Give `horizon`, the steps in an episode.")
            self.horizon, self._horizon_is_guessed = limit, time_limit(self.env) is None
        self.horizon = integer("horizon", self.horizon, at_least=1)
        self._read_env(self.env, Encoding(*self._saved["encoding"]) if self._saved.get("encoding") else None)

        self.seed = None if self.seed is None else integer("seed", self.seed, at_least=0, at_most=2**32 - 1)
        self.rng = self._new_generator()
        if self._saved and self._saved["seed"] == self.seed:
            self.rng.bit_generator.state = self._saved["rng"]
        self._seed_env()
        self._setup_agent()

    def _new_generator(self) -> np.random.Generator:
        # Gymnasium gives the env `default_rng(seed)`. Ours must be another stream, and one that the data haven't used.
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self._lifetime_steps,)))

    @property
    def _encoding(self) -> Encoding | None:
        return self.state_index.encoding if self.state_index else None

    def _read_env(self, env: VecEnv | None, known: Encoding | None) -> None:
        if (limit := time_limit(env)) is not None and limit < self.horizon:
            raise InputError(f"`horizon` is {self.horizon}, but the env ends its episodes by step {limit}. Lower it.")
        shown = env_attribute(env, "encoding")
        encoding = shown if isinstance(shown, Encoding) else known
        self.state_index = StateIndex.of(self.observation_space, encoding, self._numbers_boxes)

    def _fresh_seed(self) -> int:
        """A new seed for the env. An earlier one would replay random numbers, which would count as independent data."""
        entropy = [int(copy.deepcopy(self.rng).integers(2**63)), self._lifetime_steps]
        return int(np.random.default_rng(entropy).integers(2**31))

    def _seed_env(self) -> None:
        if self.seed is not None:
            super().set_random_seed(self._fresh_seed() if self._lifetime_steps else self.seed)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the agent's own generator and the env, as well as the global generators that SB3 seeds.

        :param seed: From 0 to 2³² - 1. None changes nothing.
        """
        if seed is not None:
            self.seed = integer("seed", seed, at_least=0, at_most=2**32 - 1)
            self.rng.bit_generator.state = self._new_generator().bit_generator.state
            self._seed_env()

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return SavedAlgorithm._wrap_env(as_vec_env(env, monitor_wrapper), verbose, monitor_wrapper)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Continue in another copy of the same environment. A new episode always begins.

        :param env: A Gymnasium env or a VecEnv, with the same spaces.
        :param force_reset: Accepted for SB3's sake.
        """
        env = self._wrap_env(env, self.verbose)
        self._read_env(env, self._encoding)
        self.n_envs = env.num_envs
        super().set_env(env, force_reset=True)
        self.policy.state_index = self.state_index
        self._seed_env()

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the settings, all that was learned and the agent's generator. A running episode is not kept."""
        self._saved = {
            "encoding": dataclasses.astuple(self._encoding) if self._encoding else None,
            "seed": self.seed,
            "rng": self.rng.bit_generator.state,
        }
        if self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs:
            self._needs_vec_normalize = True
        super().save(path, exclude, include)

    def get_parameters(self) -> dict[str, dict]:
        """All that the agent has learned, under "policy". Arrays are copied into tensors."""
        state = self._get_state()
        return {"policy": {k: torch.from_numpy(v.copy()) if isinstance(v, np.ndarray) else v for k, v in state.items()}}

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        """Replace all that the agent has learned, from `get_parameters` or from a saved model.

        :param load_path_or_dict: What `get_parameters` returned, or a saved model's path.
        :param exact_match: Accepted for SB3's sake. The parameters must always be complete.
        :param device: Accepted for SB3's sake.
        """
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            parameters = load_from_zip_file(checked_model(type(self), parameters), load_data=False, device="cpu")[1]
        if set(parameters) != {"policy"}:
            raise InputError(f"Expected what `get_parameters` returns, not a dict of {sorted(parameters)}.")
        state = parameters["policy"]
        self._set_state({k: v.cpu().numpy().copy() if torch.is_tensor(v) else v for k, v in state.items()})

    def _excluded_save_params(self) -> list[str]:
        of_the_run = ["_running", "_stepper", "_left_at", "_bar", "_last_obs", "_last_original_obs"]
        return [*super()._excluded_save_params(), "rng", "state_index", *of_the_run]

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Explore for `total_timesteps` more steps, or until the agent is done. What was learned before is kept.

        :param total_timesteps: The budget, in steps of all envs together.
        :param callback: An SB3 callback, a list of them or a function. A rollout lasts until an episode ends.
        :param log_interval: Episodes between two logs, or None for no log.
        :param tb_log_name: The run's name in TensorBoard. By default, the class's.
        :param reset_num_timesteps: If False, the step count and the running episodes go on too.
        :param progress_bar: Show the steps so far, and the bound if there is one.
        """
        if self.env is None:
            raise InputError("This model has no environment. Give `env` to `load`, or call `set_env`.")
        budget = integer("total_timesteps", total_timesteps, at_least=0)
        self._log_interval = None if log_interval is None else integer("log_interval", log_interval, at_least=1)
        # An episode can go on only if nothing, such as an evaluation, has used the env since.
        restarts = reset_num_timesteps or self._last_obs is None or self._stepper.snapshot() != self._left_at
        if restarts:
            self._last_obs, self._stepper = None, stepper_for(self.env)
            self._collector().hand_over(range(len(self._running)))
            if self._lifetime_steps:
                # Whoever used the env may have seeded it, as an evaluation between `learn` calls often does.
                self.env.seed(self._fresh_seed())
            self._before_reset(self.env)
        name = tb_log_name or type(self).__name__
        total_timesteps, listener = self._setup_learn(budget, callback, reset_num_timesteps, name)
        if self.num_timesteps:
            resume_evaluations(listener, self.num_timesteps)
        if restarts:
            self._collector().begin(self._last_obs)
        listener.on_training_start(locals(), globals())
        # A huge budget only means "until done", so the time to spend it is not shown.
        self._bar = (
            tqdm(total=budget if budget < 1e12 else None, unit=" steps", unit_scale=True) if progress_bar else None
        )
        try:
            listener.on_rollout_start()
            self._collect(None if callback is None else listener)
            listener.on_rollout_end()
            self._last_obs, self._left_at = self._stepper.batch(), self._stepper.snapshot()
        except BaseException:
            # The env may be a step ahead of our record of it.
            self._last_obs = None
            raise
        finally:
            if self._bar is not None:
                self._show_progress()
                self._bar.close()
                self._bar = None
        if self._log_interval is not None:
            self.dump_logs()
        listener.on_training_end()
        return self

    @property
    def _read(self) -> Callable[[Any], Any]:
        return self.state_index.state_of if self.state_index else functools.partial(np.array, dtype=np.float64)

    def _collector(self) -> Collector:
        return Collector(self._stepper, self._running, self.horizon, self._read, self._learn_from)

    def _collect(self, callback: BaseCallback | None) -> None:
        """Step the envs until the budget is spent, the agent is done or the callback says to stop."""
        stepper, running, collector, explore = self._stepper, self._running, self._collector(), self._explore
        env_actions = list(np.arange(self.n_actions) + self.action_space.start)
        n_envs, shared = self.n_envs, stepper.is_shared_with(callback)
        going = not self._finished()
        while going and self.num_timesteps < self._total_timesteps:
            actions = [explore(episode) for episode in running]
            transitions = stepper.step([env_actions[action] for action in actions])
            self.num_timesteps += n_envs
            self._lifetime_steps += n_envs
            if ended := collector.record(actions, transitions):
                for episode in ended:
                    self._note_return(episode, transitions[episode.slot][4])
                collector.turn_over(ended)
                self._count_episodes(len(ended))
                going = not self._finished()
            if callback is not None:
                dones = np.zeros(n_envs, bool)
                dones[[episode.slot for episode in ended]] = True
                self._last_obs, before = stepper.batch(), shared and stepper.snapshot()
                going &= self._notify(
                    callback,
                    new_obs=self._last_obs,
                    actions=np.array(actions) + self.action_space.start,
                    rewards=np.array([transition[1] for transition in transitions], np.float32),
                    dones=dones,
                    infos=[transition[4] for transition in transitions],
                )
                if shared and stepper.snapshot() != before:
                    collector.hand_over(range(n_envs))
                    collector.begin(stepper.env.reset())
                if ended and going:
                    callback.on_rollout_end()
                    callback.on_rollout_start()

    def _notify(self, callback: BaseCallback, **values: Any) -> bool:
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        callback.update_locals(values)
        return bool(callback.on_step())

    def _note_return(self, episode: Episode, info: dict[str, Any]) -> None:
        assert self.ep_info_buffer is not None and self.ep_success_buffer is not None
        self.ep_info_buffer.append(info.get("episode") or {"r": sum(episode.rewards), "l": len(episode.rewards)})
        if "is_success" in info:
            self.ep_success_buffer.append(info["is_success"])

    def _count_episodes(self, count: int) -> None:
        self._episode_num += count
        if self._log_interval is not None and self._episode_num % self._log_interval < count:
            self.dump_logs()
        if self._bar is not None:
            self._show_progress()

    def _show_progress(self) -> None:
        for name, value in list(self._statistics().items())[:1]:
            self._bar.set_postfix_str(f"{name} {value:.4g}", refresh=False)
        self._bar.update(self.num_timesteps - self._num_timesteps_at_start - self._bar.n)

    def dump_logs(self) -> None:
        """Write the log."""
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        record = self.logger.record
        record("time/episodes", self._episode_num, exclude="tensorboard")
        record("time/fps", float((self.num_timesteps - self._num_timesteps_at_start) // seconds))
        record("time/time_elapsed", int(seconds), exclude="tensorboard")
        record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        if recent := self.ep_info_buffer:
            record("rollout/ep_rew_mean", sum(info["r"] for info in recent) / len(recent))
            record("rollout/ep_len_mean", sum(info["l"] for info in recent) / len(recent))
        if successes := self.ep_success_buffer:
            record("rollout/success_rate", sum(successes) / len(successes))
        for name, value in self._statistics().items():
            record(f"train/{name}", value)
        # TensorBoard stores the step in 64 bits, and a simulated run can pass that.
        self.logger.dump(step=min(self.num_timesteps, 2**63 - 1))
