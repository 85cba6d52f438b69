"""Looking into a VecEnv, and stepping it one transition per env, with each episode's true last observation."""

import contextlib
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.vector import has_attr, length_limit
from sb3_lmc.episodic.states import StateIndex, split_batch
from sb3_lmc.persistence.env_state import EnvStateError, in_env, layers_of

# The observation reached, the reward, terminated, truncated, and the info.
Transition = tuple[Any, float, bool, bool, dict[str, Any]]
# What asking a worker can raise after Ctrl-C has ended it, or left its last answer unread.
LOST_WORKER = (EOFError, OSError, TypeError, ValueError)


def _innermost(env: VecEnv) -> list[Any]:
    """The objects that hold a VecEnv's state, as far as this process can see them."""
    core = env.unwrapped
    return [one.unwrapped for one in core.envs] if isinstance(core, DummyVecEnv) else [core]


def _layers(env: VecEnv) -> list[gym.Env]:
    """A VecEnv's envs and all their wrappers, if they are in this process."""
    core = env.unwrapped
    return [layer for one in core.envs for layer in layers_of(one)] if isinstance(core, DummyVecEnv) else []


def env_attribute(env: VecEnv | None, name: str) -> Any:
    """An attribute of the first env or of one of its wrappers, or None."""
    return env.get_attr(name, 0)[0] if env is not None and has_attr(env, name) else None


def finite_states(env: VecEnv) -> StateIndex | None:
    """The numbering of an env's observations, or None if they are continuous."""
    return StateIndex.of(env.observation_space, env_attribute(env, "encoding"), boxes=True)


def in_each_env(
    env: VecEnv, function: Callable[..., Any], *arguments: Any, indices: Iterable[int] | None = None
) -> list[Any]:
    """`function(one, *arguments)` for each env, run in that env's process. Empty if the VecEnv shows no envs."""
    core, indices = env.unwrapped, range(env.num_envs) if indices is None else indices
    if isinstance(core, DummyVecEnv):
        return [function(core.envs[index], *arguments) for index in indices]
    if not isinstance(core, SubprocVecEnv):
        return []
    try:
        return [in_env(core, index, function, *arguments) for index in indices]
    except EnvStateError as error:
        raise InputError(f"An env in another process can't be looked into ({error}). Use a DummyVecEnv.") from error


def _swap(env: Any, name: str, values: Any) -> list[Any]:
    """Set an attribute on every layer that has it, to one value or from a list, and return what it was."""
    layers = [layer for layer in layers_of(env) if name in vars(layer) or hasattr(type(layer), name)]
    before = [getattr(layer, name) for layer in layers]
    for place, layer in enumerate(layers):
        setattr(layer, name, values[place] if isinstance(values, list) else values)
    return before


@contextlib.contextmanager
def held_at(env: VecEnv, name: str, value: bool) -> Iterator[None]:
    """While this lasts, every env and Gymnasium wrapper that has the attribute `name` has this value for it."""
    before = in_each_env(env, _swap, name, value)
    try:
        yield
    finally:
        with contextlib.suppress(*LOST_WORKER):
            for index, values in enumerate(before):
                if any(old != value for old in values):
                    in_each_env(env, _swap, name, values, indices=[index])


def is_ours(env: Any) -> bool:
    """Whether an unwrapped env is one of this package's, or of a subclass."""
    return any(kind.__module__.startswith("sb3_lmc.") for kind in type(env).__mro__)


def _is_time_limit(layer: Any) -> bool:
    # Importing rl-zoo rebinds Gymnasium's name to a subclass, so `isinstance` could miss the original.
    return any(
        kind.__name__ == "TimeLimit" and kind.__module__.startswith("gymnasium.") for kind in type(layer).__mro__
    )


def _limits_of(env: gym.Env) -> list[Any]:
    # An outer time limit hides an inner one, which still ends the episodes.
    limits = [layer._max_episode_steps for layer in layers_of(env) if _is_time_limit(layer)]
    return [*limits, getattr(env.unwrapped, "horizon", None) if is_ours(env.unwrapped) else None]


def _least(limits: Iterable[Any]) -> int | None:
    return min((int(limit) for limit in limits if isinstance(limit, numbers.Integral)), default=None)


def time_limit(env: VecEnv | None) -> int | None:
    """The most steps that an episode can have, by a `TimeLimit` wrapper or the horizon of one of our envs."""
    return None if env is None else _least(limit for limits in in_each_env(env, _limits_of) for limit in limits)


def episode_limit(env: VecEnv | None) -> int | None:
    """The `time_limit`, or else the length that an attribute of the env suggests.

    Such an attribute may mean something else, so a certificate that relies on it must check that episodes end there.
    """
    named = [env_attribute(env, name) for name in ("horizon", "_max_episode_steps")]
    return time_limit(env) or _least([*named, env and length_limit(env)])


class Stepper:
    """Drives any VecEnv. `observations` holds the current observation of each of its envs."""

    def __init__(self, env: VecEnv) -> None:
        self.env = env
        self.observations: list[Any] = []

    def show(self, batch: Any) -> None:
        """Take a batch that the VecEnv returned as the current observations."""
        self.observations = split_batch(self.env.observation_space, batch)[0]

    def batch(self) -> Any:
        """The current observations, as the VecEnv would return them."""
        space = self.env.observation_space
        empty: Any = create_empty_array(space, self.env.num_envs)
        return concatenate(space, self.observations, empty)

    def is_shared_with(self, callback: Any) -> bool:
        """Whether a callback, or one inside it, evaluates on the very envs that are being trained on."""
        other = getattr(callback, "eval_env", None)
        if isinstance(other, VecEnv) and set(map(id, _innermost(other))) & set(map(id, _innermost(self.env))):
            return True
        children = [*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)]
        return any(child is not None and self.is_shared_with(child) for child in children)

    def snapshot(self) -> Any:
        """A value that changes if someone else steps or resets the envs: their counters, positions and generators."""
        core = self.env.unwrapped
        if not isinstance(core, DummyVecEnv):
            return core.get_attr("total_steps") if has_attr(core, "total_steps") else object()
        marks: list[Any] = []
        for layer in _layers(core):
            for value in vars(layer).values():
                if isinstance(value, np.random.Generator):
                    marks.append(repr(value.bit_generator.state))
                elif isinstance(value, np.ndarray) and value.size <= 1024:
                    marks.append(value.tobytes())
                elif isinstance(value, numbers.Number) or (isinstance(value, tuple | list) and len(value) <= 16):
                    marks.append(repr(value))
        return marks

    def step(self, actions: list[Any]) -> list[Transition]:
        """Step every env. One whose episode ends is reset."""
        batch, rewards, dones, infos = self.env.step(np.array(actions))
        self.show(batch)
        transitions = []
        for observation, reward, done, info in zip(self.observations, rewards, dones, infos, strict=True):
            truncated = bool(done and info.get("TimeLimit.truncated", False))
            reached = info["terminal_observation"] if done else observation
            transitions.append((reached, float(reward), bool(done) and not truncated, truncated, info))
        return transitions

    def restart(self, slots: list[int]) -> list[int]:
        """Reset some envs in mid-episode. Returns those that were reset: all, since a VecEnv has no other way."""
        self.show(self.env.reset())
        return list(range(self.env.num_envs))


class DirectStepper(Stepper):
    """Steps the envs inside a DummyVecEnv itself, since that class's deep copies cost more than a small env's step."""

    env: DummyVecEnv

    def step(self, actions: list[Any]) -> list[Transition]:
        transitions = []
        for slot, env in enumerate(self.env.envs):
            reached, reward, terminated, truncated, info = env.step(actions[slot])
            self.observations[slot] = reached
            if terminated or truncated:
                # The reset may write into the array that the step returned.
                reached = reached.copy() if isinstance(reached, np.ndarray) else reached
                info = {**info, "terminal_observation": reached, "TimeLimit.truncated": truncated and not terminated}
                self.restart([slot])
            transitions.append((reached, float(reward), terminated, truncated, info))
        return transitions

    def restart(self, slots: list[int]) -> list[int]:
        for slot in slots:
            self.observations[slot], self.env.reset_infos[slot] = self.env.envs[slot].reset()
        return slots


def stepper_for(env: VecEnv) -> Stepper:
    """The fastest way to step `env` that skips none of its wrappers."""
    return DirectStepper(env) if type(env) is DummyVecEnv else Stepper(env)
