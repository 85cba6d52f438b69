"""Makes an agent's replay buffer, and takes in any other that a user gives it."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.frames import frame_stacks
from sb3_lmc.buffers.selectors import SAVED_SELECTORS, BestEpisodesSelector, PrioritizedSelector, Selector
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.policies import with_flat_codes

# The arguments of our buffer that are the agent's settings too.
SHARED_ARGUMENTS = {"n_steps": "n_steps", "gamma": "gamma", "even": "even_replay"}


def own_sampling(buffer: Any) -> str | None:
    """The method by which a subclass or instance of our buffer changes what `sample` gives, if there is one."""
    for name in ("sample", "_get_samples", "to_torch"):
        method = getattr(buffer, name)
        if getattr(method, "__func__", method) is not getattr(EpisodeReplayBuffer, name):
            return name
    return None


def draws_slots(buffer: Any) -> bool:
    """Whether batches can be drawn from this buffer, or class of buffers, without its `sample`."""
    kind = buffer if isinstance(buffer, type) else type(buffer)
    return issubclass(kind, EpisodeReplayBuffer) and own_sampling(buffer) is None


def _action_space(model: Any, kind: type) -> spaces.Space:
    """Any other buffer is given combinations of actions by their numbers."""
    plain = issubclass(kind, EpisodeReplayBuffer) or isinstance(model.action_space, spaces.Discrete)
    return model.action_space if plain else spaces.Discrete(model.n_actions)


def make_buffer(model: Any) -> ReplayBuffer:
    kind, options = model.replay_buffer_class or EpisodeReplayBuffer, dict(model.replay_buffer_kwargs)
    if issubclass(kind, HerReplayBuffer):
        if model.env is None:
            raise InputError("A model with `HerReplayBuffer` needs its env. Pass `env=` to `load`.")
        options["env"] = model.env
    if issubclass(kind, NStepReplayBuffer) and model.n_steps > 1:
        options.setdefault("n_steps", model.n_steps)
    space = model.observation_space
    if with_flat_codes(space) is not space and not issubclass(kind, EpisodeReplayBuffer):
        raise InputError(f"{kind.__name__} can't hold a MultiDiscrete of several axes. Use the agent's own buffer.")
    placing = {"device": model.device, "n_envs": model.n_envs, "optimize_memory_usage": model.optimize_memory_usage}
    return kind(model.buffer_size, space, _action_space(model, kind), **placing, **options)


def _form(space: Any) -> Any:
    """What a network must agree on with a space. A Box's bounds are not part of it."""
    if isinstance(space, spaces.Dict):
        return {key: _form(part) for key, part in space.items()}
    return space.shape if isinstance(space, spaces.Box) else space


def check_buffer(model: Any, buffer: Any, needs_slots: dict[str, bool], source: Any = None) -> None:
    """Refuse a buffer that doesn't fit the model, or can't do what its settings ask.

    :param source: The file that it came from, if any. It must then be from just such envs as the model's.
    """
    ours = {"observation_space": model.observation_space, "action_space": _action_space(model, type(buffer))}
    for name, value in (ours | ({} if source is None else {"n_envs": model.n_envs})).items():
        theirs = getattr(buffer, name, value)
        if theirs != value and (source is not None or _form(theirs) != _form(value)):
            raise InputError(
                f"The {name} of {source or 'the replay buffer'} is {theirs}, and this model's is {value}. "
                "They must match."
            )
    if model.best_share and (model.even_replay or model.prioritized_replay):
        raise InputError(
            "Replay that is even or prioritized takes no share from the best episodes. Set `best_share=0`."
        )
    if model.even_replay and model.prioritized_replay:
        raise InputError("Replay can't be both even and prioritized. Turn off `even_replay` or `prioritized_replay`.")
    if draws_slots(buffer):
        return
    if isinstance(buffer, EpisodeReplayBuffer):
        for name in filter(needs_slots.__getitem__, needs_slots):
            raise InputError(
                f"`{name}` needs more of a batch than `sample` gives, and this buffer overrides "
                f"`{own_sampling(buffer)}`. Override `draw` or `gather` instead, or turn `{name}` off."
            )
        return
    needs = needs_slots | {"even_replay": model.even_replay}
    needs["n_steps"] = model.n_steps not in (1, getattr(buffer, "n_steps", 1))
    for name in filter(needs.__getitem__, needs):
        raise InputError(
            f"`{name}` needs the agent's own replay buffer, and this one is a {type(buffer).__name__}. "
            f"{'Set `n_steps=1`' if name == 'n_steps' else f'Turn `{name}` off'}, or use the agent's own."
        )


def adopt_buffer(model: Any, buffer: Any, rng: np.random.Generator, pair_statistics: bool) -> None:
    """Give a checked buffer the model's settings."""
    buffer.device = model.device
    if isinstance(buffer, NStepReplayBuffer) and "gamma" not in model.replay_buffer_kwargs:
        buffer.gamma = model.gamma
    if isinstance(buffer, EpisodeReplayBuffer):
        buffer.rng, buffer.n_steps, buffer.gamma = rng, model.n_steps, model.gamma
        buffer.index_pairs(model.even_replay, pair_statistics)
        buffer.share_frames(frame_stacks(model.env))
        capacity = buffer.buffer_size * buffer.n_envs
        if model.best_share:
            buffer.select_by(BestEpisodesSelector, capacity=capacity, n_envs=buffer.n_envs, share=model.best_share)
        elif model.prioritized_replay:
            buffer.select_by(PrioritizedSelector, capacity=capacity, exponent=model.priority_exponent)
        elif type(buffer.selector) in SAVED_SELECTORS.values():
            buffer.select_by(Selector)


def end_episodes(buffer: Any) -> None:
    """The envs are about to be reset, and no return or goal may reach across that."""
    if isinstance(buffer, EpisodeReplayBuffer):
        buffer.end_episodes()
    elif isinstance(buffer, HerReplayBuffer):
        buffer.truncate_last_trajectory()
    elif isinstance(buffer, NStepReplayBuffer) and buffer.size():
        buffer.timeouts[buffer.pos - 1] = np.logical_or(
            buffer.timeouts[buffer.pos - 1], buffer.dones[buffer.pos - 1] == 0
        )
