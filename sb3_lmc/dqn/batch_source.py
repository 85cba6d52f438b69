"""Where an agent's batches come from: its own replay buffer, or any other that a user gives it."""

import contextlib
import os
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.buffers.batches import Batches, from_samples
from sb3_lmc.buffers.files import read_replay
from sb3_lmc.buffers.frames import frame_stacks
from sb3_lmc.buffers.selectors import SAVED_SELECTORS, BestEpisodesSelector, PrioritizedSelector, Selector
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.generators import global_seed
from sb3_lmc.dqn.policies import with_flat_codes
from sb3_lmc.dqn.settings import CommonSettings
from sb3_lmc.networks.edits import overridden
from sb3_lmc.persistence.saving import PathOrFile, find_saved

# The arguments of our buffer that are the agent's settings too.
_SHARED_ARGUMENTS = {"n_steps": "n_steps", "gamma": "gamma", "even": "even_replay"}
_OF_SAMPLING = ("sample", "_get_samples", "to_torch")
# The most transitions, and the most entries of their observations or values, that are drawn at once.
_DRAWN_TRANSITIONS, _DRAWN_ENTRIES = 2**14, 2**23


def kind_of(buffer: Any) -> Literal["own", "sampled", "other", "her"]:
    """What a buffer, or a class of them, is to the agent. `presets.Task` explains the words."""
    kind = buffer if isinstance(buffer, type) else type(buffer)
    if issubclass(kind, EpisodeReplayBuffer):
        return "sampled" if overridden(buffer, *_OF_SAMPLING) else "own"
    return "her" if issubclass(kind, HerReplayBuffer) else "other"


def shared_settings(kind: type, options: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The settings that a buffer's keyword arguments give, since our buffer has some of the agent's."""
    shared = _SHARED_ARGUMENTS.items() if issubclass(kind, EpisodeReplayBuffer) else ()
    for argument, name in shared:
        if options.get(argument) is not None and given.get(name, options[argument]) != options[argument]:
            raise InputError(f"`{name}` and `{argument}` in `replay_buffer_kwargs` differ. Give only `{name}`.")
    return {name: options[argument] for argument, name in shared if options.get(argument) is not None}


def _form(space: Any) -> Any:
    """What a network must agree on with a space. A Box's bounds are not part of it."""
    if isinstance(space, spaces.Dict):
        return {key: _form(part) for key, part in space.items()}
    return space.shape if isinstance(space, spaces.Box) else space


class BatchSource:
    """Makes, checks and draws from an agent's replay buffer.

    :param observation_space: The env's.
    :param action_space: The env's.
    :param numbering: That of its actions.
    :param n_envs: The transitions in each step.
    :param options: The user's `replay_buffer_kwargs`.
    :ivar buffer: The one that was last taken over.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        numbering: ActionNumbers,
        n_envs: int,
        options: dict[str, Any],
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.numbering, self.n_envs, self.options = numbering, n_envs, options
        self.entries, self.n_actions = spaces.flatdim(observation_space), numbering.count
        self.buffer: Any = None
        self.draws_slots = False

    def _actions_in(self, kind: type) -> spaces.Space:
        """Ours numbers combinations itself, and gets a Box as its levels. Another buffer gets the numbers' space."""
        if issubclass(kind, EpisodeReplayBuffer) and isinstance(self.action_space, spaces.Box):
            return spaces.MultiDiscrete(self.numbering.sizes)
        plain = (issubclass(kind, EpisodeReplayBuffer) and not self.numbering.groups) or isinstance(
            self.action_space, spaces.Discrete
        )
        return self.action_space if plain else self.numbering.numbered_space

    def make(self, kind: type, settings: CommonSettings, env: VecEnv | None, device: torch.device) -> ReplayBuffer:
        """An empty buffer of this class."""
        space, options = self.observation_space, dict(self.options)
        if issubclass(kind, HerReplayBuffer):
            if env is None:
                raise InputError("A model with `HerReplayBuffer` needs its env. Pass `env=` to `load`.")
            options["env"] = env
        if issubclass(kind, EpisodeReplayBuffer) and self.numbering.groups:
            options["factored"] = True
        if issubclass(kind, NStepReplayBuffer) and settings.n_steps > 1:
            options.setdefault("n_steps", settings.n_steps)
        if with_flat_codes(space) is not space and not issubclass(kind, EpisodeReplayBuffer):
            raise InputError(f"{kind.__name__} can't hold a MultiDiscrete of several axes. Use the agent's own buffer.")
        placing = {"device": device, "n_envs": self.n_envs, "optimize_memory_usage": settings.optimize_memory_usage}
        return kind(settings.buffer_size, space, self._actions_in(kind), **placing, **options)

    def check(self, buffer: Any, settings: CommonSettings, needs_own: list[str], file: Any = None) -> None:
        """Refuse a buffer that doesn't fit the env, or can't do what the settings ask.

        :param needs_own: The settings in use that need more of a batch than `sample` gives.
        :param file: Where it came from, if from a file. It must then be from just such envs as the agent's.
        """
        ours = {"observation_space": self.observation_space, "action_space": self._actions_in(type(buffer))}
        for name, value in (ours | ({} if file is None else {"n_envs": self.n_envs})).items():
            theirs = getattr(buffer, name, value)
            if theirs != value and (file is not None or _form(theirs) != _form(value)):
                raise InputError(
                    f"The {name} of {file or 'the replay buffer'} is {theirs}, and this model's is {value}. "
                    "They must match."
                )
        if isinstance(buffer, EpisodeReplayBuffer) and buffer.factored != bool(self.numbering.groups):
            heads = "factored" if buffer.factored else "joint"
            raise InputError(
                f"The actions in {file or 'the replay buffer'} are for {heads} heads, and this model has the other "
                f'kind. Make it with `action_heads="{heads}"`.'
            )
        if (kind := kind_of(buffer)) == "sampled" and needs_own:
            raise InputError(
                f"`{needs_own[0]}` needs more of a batch than `sample` gives, and this buffer overrides "
                f"`{overridden(buffer, *_OF_SAMPLING)}`. Override `draw` or `gather` instead, or turn that setting off."
            )
        needs = needs_own + ["even_replay"] * settings.even_replay
        needs += ["n_steps"] * (settings.n_steps not in (1, getattr(buffer, "n_steps", 1)))
        if kind in ("other", "her") and needs:
            raise InputError(
                f"`{needs[0]}` needs the agent's own replay buffer, and this one is a {type(buffer).__name__}. "
                f"{'Set `n_steps=1`' if needs[0] == 'n_steps' else f'Turn `{needs[0]}` off'}, or use the agent's own."
            )

    def load(self, path: PathOrFile, settings: CommonSettings, needs_own: list[str], env: VecEnv | None) -> Any:
        """The buffer in a replay file of ours or of SB3's, if it passes `check`."""
        source = find_saved(path, ".pkl")
        with open(source, "rb") if isinstance(source, os.PathLike) else contextlib.nullcontext(source) as file:
            buffer = read_replay(file, source)
        if not hasattr(buffer, "handle_timeout_termination"):  # from SB3 before 2.1
            buffer.handle_timeout_termination, buffer.timeouts = False, np.zeros_like(buffer.dones)
        self.check(buffer, settings, needs_own, source)
        if isinstance(buffer, HerReplayBuffer):
            if env is None:
                raise InputError("A `HerReplayBuffer` needs the model's env. Pass `env=` to `load`, or call `set_env`.")
            buffer.set_env(env)
        return buffer

    def take_over(self, buffer: Any, rng: np.random.Generator) -> None:
        """Draw from this checked buffer from now on, with this generator."""
        self.buffer, self.rng = buffer, rng
        if isinstance(buffer, EpisodeReplayBuffer):
            buffer.rng = rng

    def configure(self, settings: CommonSettings, env: VecEnv | None) -> None:
        """Give the buffer these settings."""
        buffer, self.draws_slots = self.buffer, kind_of(self.buffer) == "own"
        if isinstance(buffer, NStepReplayBuffer) and "gamma" not in self.options:
            buffer.gamma = settings.gamma
        if not isinstance(buffer, EpisodeReplayBuffer):
            return
        buffer.n_steps, buffer.gamma = settings.n_steps, settings.gamma
        buffer.index_pairs(settings.even_replay)
        buffer.share_frames(frame_stacks(env))
        capacity = buffer.buffer_size * buffer.n_envs
        if settings.best_share:
            buffer.select_by(BestEpisodesSelector, capacity=capacity, n_envs=buffer.n_envs, share=settings.best_share)
        elif settings.prioritized_replay:
            buffer.select_by(PrioritizedSelector, capacity=capacity, exponent=settings.priority_exponent)
        elif type(buffer.selector) in SAVED_SELECTORS.values():
            buffer.select_by(Selector)

    def draw(
        self, count: int, size: int, gamma: float, normaliser: VecNormalize | None, first: bool, members: int
    ) -> Batches:
        """Up to `count` batches of `size` transitions: as many as may be drawn at once.

        :param first: Whether to add each episode's first observation.
        :param members: The chains or heads, whose values for the batches take memory too.
        """
        buffer = self.buffer
        if type(buffer) is not EpisodeReplayBuffer or not self.draws_slots:  # It may use the global generators.
            with global_seed(int(self.rng.integers(2**62)), numpy=True):
                if self.draws_slots:
                    return buffer.draw(1, size, normaliser, first)
                return from_samples(buffer.sample(size, env=normaliser), gamma)
        if buffer.selector.wants_errors:  # Each update changes the chances of the next.
            count = 1
        elif count > 1:
            entries = max(self.entries, members * self.n_actions // 2, 1)
            count = min(count, max(1, min(_DRAWN_TRANSITIONS, _DRAWN_ENTRIES // entries) // size))
        return buffer.draw(count, size, normaliser, first)

    def end_episodes(self) -> None:
        """The envs are about to be reset, and no return or goal may reach across that."""
        buffer = self.buffer
        if isinstance(buffer, EpisodeReplayBuffer):
            buffer.end_episodes()
        elif isinstance(buffer, HerReplayBuffer):
            buffer.truncate_last_trajectory()
        elif isinstance(buffer, NStepReplayBuffer) and buffer.size():
            last = buffer.pos - 1
            buffer.timeouts[last] = np.logical_or(buffer.timeouts[last], buffer.dones[last] == 0)
