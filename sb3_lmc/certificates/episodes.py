"""Playing whole episodes in any env, and yielding their returns in an order that can't bias the mean."""

import contextlib
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, VecNormalize, is_vecenv_wrapped

from sb3_lmc.certificates.players import Player
from sb3_lmc.common.checks import InputError, integer
from sb3_lmc.envs.vector import RESET_STEP, as_vec_env, has_attr, try_seed
from sb3_lmc.episodic.stepping import DirectStepper, episode_limit, held_at, in_each_env, stepper_for
from sb3_lmc.persistence.env_state import layers_of
from sb3_lmc.persistence.generators import generators_kept
from sb3_lmc.tabular import random_streams, wrappers

# Keeps a certificate's random numbers apart from those of a training run with the same seed.
_STREAM = 0xCE27


@contextlib.contextmanager
def vectorised(env: Any, seed: int | None) -> Iterator[tuple[VecEnv, np.random.Generator]]:
    """`env` as a reseeded VecEnv with frozen normalisers. Also seeds the global generators, and restores them after."""
    seed = None if seed is None else integer("seed", seed, at_least=0)
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_STREAM,)))
    with contextlib.ExitStack() as undo:
        if isinstance(env, str):
            env = undo.enter_context(gym.make(env))
        if not isinstance(env := as_vec_env(env, monitor=False), gym.Env | VecEnv):
            raise InputError(f"`env` must be a Gymnasium env, its id, or a vector env, not a {type(env).__name__}.")
        envs = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
        undo.enter_context(held_at(envs, "update_running_mean", False))
        for normaliser in (layer for layer in layers_of(envs) if isinstance(layer, VecNormalize)):
            undo.callback(setattr, normaliser, "training", normaliser.training)
            undo.callback(setattr, normaliser, "norm_reward", normaliser.norm_reward)
            normaliser.training = normaliser.norm_reward = False
        devices = undo.enter_context(generators_kept())
        for_python, for_numpy, for_torch, for_envs = rng.integers(2**31, size=4).tolist()
        random.seed(for_python)
        np.random.seed(for_numpy)
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in devices)):
            generator.manual_seed(for_torch)
        random_streams.reseed(envs, for_envs)
        if not try_seed(envs, for_envs + envs.num_envs):
            raise InputError(
                "The vector env has no `seed` method that works, so it might repeat the episodes that the policy was "
                "trained or chosen on. Give it one that reseeds its envs, or pass the envs that it wraps."
            )
        random_streams.refuse_shared_streams(envs)
        envs.seed(for_envs)
        yield envs, rng


def _changed_after_monitor(env: gym.Env) -> bool:
    """Whether a wrapper outside the env's Monitor may change its rewards."""
    layers = layers_of(env)
    outside = layers[: next((place for place, one in enumerate(layers) if isinstance(one, Monitor)), 0)]
    return any(layer in outside for layer in wrappers.changers(env))


class Referee:
    """Plays episodes, and decides when each has ended and what its return was.

    :param horizon: Cut episodes short at this many steps.
    """

    def __init__(self, env: VecEnv, horizon: int | None) -> None:
        self._env, self._cut, self._limit = env, horizon, episode_limit(env)
        # The ALE ends a game by itself, after a set number of frames.
        if horizon is None and self._limit is None and not has_attr(env, "ale"):
            raise InputError("The env has no time limit, and an episode may never end. Give `horizon`, or add one.")
        self.horizon = min(filter(None, (horizon, self._limit)), default=None)
        # A Monitor sees the rewards before they are clipped or shaped, but a VecMonitor overwrites its report.
        self._monitored = all(env.env_is_wrapped(Monitor)) and not is_vecenv_wrapped(env, VecMonitor)
        self._lives = has_attr(env, "was_real_done")
        if self._lives and (horizon is not None or not self._monitored):
            raise InputError("The env ends an episode at each lost life. Make it with `terminal_on_life_loss=False`.")
        self._reshaped = self._unreported = self._reported = False
        outer = set(wrappers.vector_changers(env)) - {"VecNormalize"}
        self._wrapped = bool(outer) or any(in_each_env(env, _changed_after_monitor))

    @property
    def by_monitor(self) -> bool:
        """Whether the returns were those of a Monitor, inside wrappers that may pay something else."""
        return self._reshaped or (self._wrapped and self._reported)

    def returns(self, players: Sequence[Player], episodes: int) -> Iterator[float]:
        """The returns of up to so many episodes, which the players take in turn.

        They are yielded in the order in which they began. The order in which they end would favour short episodes.
        """
        env, stepper = self._env, stepper_for(self._env)
        if self._lives:
            env.env_method("set_wrapper_attr", "was_real_done", True)
        stepper.show(env.reset())
        slots = range(env.num_envs)
        # An env that was cut short and can't be reset on its own is idle, and has the number -1. It stays so until its
        # episode ends or all the envs are idle.
        numbers, steps, totals, actions = list(slots), [0] * len(slots), [0.0] * len(slots), [None] * len(slots)
        begun, given, ended = len(slots), 0, dict[int, float]()
        while given < episodes:
            for turn, player in enumerate(players):
                if own := [slot for slot in slots if numbers[slot] >= 0 and numbers[slot] % len(players) == turn]:
                    for slot, action in zip(own, player.act(stepper, own, steps), strict=True):
                        actions[slot] = action
            fresh = []
            for slot, (_, reward, terminated, truncated, info) in enumerate(stepper.step(actions)):
                if RESET_STEP in info:
                    continue
                steps[slot] += 1
                totals[slot] += reward
                over = "episode" in info if self._lives else terminated or truncated
                if numbers[slot] >= 0 and (over or steps[slot] == self._cut):
                    ended[numbers[slot]], numbers[slot] = self._paid(totals[slot], info), -1
                    if not over and isinstance(stepper, DirectStepper):
                        fresh += stepper.restart([slot])
                elif numbers[slot] >= 0 and steps[slot] == self._limit and self._cut is None:
                    raise InputError(f"An episode went on past the env's limit of {self._limit} steps. Give `horizon`.")
                if over:
                    fresh.append(slot)
            if not fresh and max(numbers) < 0:
                fresh = stepper.restart(list(slots))
            for slot in fresh:
                numbers[slot], steps[slot], totals[slot], begun = begun, 0, 0.0, begun + 1
            while given in ended and given < episodes:
                yield ended.pop(given)
                given += 1

    def _paid(self, total: float, info: dict[str, Any]) -> float:
        """An episode's return in the env's own rewards."""
        if self._monitored and "episode" in info:
            reported, self._reported = float(info["episode"]["r"]), True
            # A Monitor rounds to six decimals, and a VecEnv to float32.
            if abs(reported - total) > 1e-6 + 1e-5 * abs(total):
                if not self._reshaped:
                    warnings.warn(
                        f"The env's Monitor recorded a return of {reported:g}, and the wrappers around it paid "
                        f"{total:g}. The certificate is for the Monitor's. To count the wrappers' rewards, "
                        "put a Monitor outside them.",
                        stacklevel=2,
                    )
                total, self._reshaped = reported, True
        else:
            self._unreported = True
        if self._reshaped and self._unreported:
            raise InputError(
                "A wrapper changes the rewards that the env's Monitor sees, and some episodes end without the Monitor "
                "knowing. Put the time limit inside the Monitor, or remove that wrapper."
            )
        return total
