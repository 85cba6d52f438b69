"""What SB3 callbacks have counted and collected, so that a resumed run goes on as an unbroken one would."""

import contextlib
import inspect
import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import gymnasium as gym
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_lmc.persistence.env_state import EnvStateError, restore_env, save_env

_SET_BY_SB3 = {"model", "parent", "locals", "globals"}
# A copy of one of these would be cut off from the run.
_LIVE = (BaseAlgorithm, BaseCallback, BaseBuffer, VecEnv, gym.Env, Logger, io.IOBase, torch.nn.Module)
State = list[tuple[str, dict[str, tuple[str, Any]]]]


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> None:
        if isinstance(value, _LIVE):
            raise pickle.PicklingError


def _as_callbacks(value: Any) -> list[BaseCallback]:
    items = value if isinstance(value, list) else [value]
    return items if all(isinstance(item, BaseCallback) for item in items) else []


def _state_of(callback: BaseCallback) -> dict[str, tuple[str, Any]]:
    # The arguments of SB3's and rl-zoo's callbacks are not saved, so that the resumed run's flags can change them.
    of_a_host = type(callback).__module__.startswith(("stable_baselines3.", "sb3_contrib.", "rl_zoo3."))
    settings = inspect.signature(type(callback)).parameters if of_a_host else ()
    state: dict[str, tuple[str, Any]] = {}
    for name, value in vars(callback).items():
        if name in _SET_BY_SB3 or isinstance(callback, ProgressBarCallback):
            continue
        if isinstance(value, VecEnv):
            if value is not callback.model.env:
                state[name] = "env", save_env(value)
        elif inner := _as_callbacks(value):
            state[name] = "callbacks", save_callbacks(inner)
        elif name not in settings:
            # What doesn't pickle, such as an open file, stays as the new callback makes it.
            with contextlib.suppress(Exception):
                _Pickler(file := io.BytesIO()).dump(value)
                state[name] = "value", file.getvalue()
    return state


def save_callbacks(callbacks: Sequence[BaseCallback]) -> State:
    """The attributes of some callbacks, with the envs and the callbacks that they hold."""
    return [(type(callback).__name__, _state_of(callback)) for callback in callbacks]


def restore_callbacks(callbacks: Sequence[BaseCallback], saved: State) -> None:
    """Give each callback the state of the first one of its class that is left."""
    waiting = list(saved)
    for callback in callbacks:
        place = next((i for i, (name, _) in enumerate(waiting) if name == type(callback).__name__), None)
        for name, (kind, data) in ({} if place is None else waiting.pop(place)[1]).items():
            held = getattr(callback, name, None)
            if kind == "value":
                setattr(callback, name, pickle.loads(data))
            elif kind == "callbacks":
                restore_callbacks(_as_callbacks(held), data)
            elif isinstance(held, VecEnv):
                # An evaluation begins with a reset, so an env that can't be restored only draws other episodes.
                with contextlib.suppress(EnvStateError):
                    restore_env(held, data)


class RestoreCallbacks(BaseCallback):
    """Goes last among a resumed run's callbacks, and restores the others once they have set themselves up."""

    def __init__(self, callbacks: Sequence[BaseCallback], saved: State) -> None:
        super().__init__()
        self._others, self._saved = list(callbacks), saved

    def _on_training_start(self) -> None:
        restore_callbacks(self._others, self._saved)

    def _on_step(self) -> bool:
        return True
