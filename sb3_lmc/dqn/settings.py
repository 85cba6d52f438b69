"""The settings of the DQN agents, by the part that reads them. Each field has its type, default, range and meaning.

A default is what an agent does without the setting: a model that was saved before the setting existed gets it. The
presets say what a new agent gets.
"""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit

from sb3_lmc.common.checks import InputError, choice, flag, integer, number
from sb3_lmc.exploration import MEASURES, Novelty
from sb3_lmc.optim.base import decay_rates

Check = Callable[[str, Any], Any]


def _optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _schedule(check: Check) -> Check:
    """A number, or a function of the remaining progress, which is tried at both ends: a run reaches both."""

    def read(name: str, value: Any) -> Any:
        if not callable(value):
            return check(name, value)
        for remaining in (1.0, 0.0):
            check(f"{name}({remaining})", value(remaining))
        return value

    return read


def _train_freq(name: str, value: Any) -> TrainFreq:
    count, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    unit = choice(f"{name}[1]", getattr(unit, "value", unit), ("step", "episode"))
    return TrainFreq(integer(name, count, at_least=1), TrainFrequencyUnit(unit))


def _layers(name: str, value: Any) -> list[int]:
    if np.ndim(value) != 1:
        raise InputError(f"`{name}` must be a list of layer sizes such as [64, 64], not {value!r}.")
    return [integer(name, units, at_least=1) for units in value]


_count, _positive_count = partial(integer, at_least=0), partial(integer, at_least=1)
_size, _share = partial(number, at_least=0), partial(number, at_least=0, at_most=1)
_members = partial(integer, at_least=1, at_most=1024)

# The range of each value that a schedule gives.
SCHEDULED: dict[str, Check] = {
    "learning_rate": _size,
    "inverse_temperature": partial(number, above=0, allow_inf=True),
    "feel_good": _size,
    "importance_exponent": _share,
}


def _novelty(name: str, value: Any) -> Any:
    if isinstance(value, Novelty) or (isinstance(value, str) and value in MEASURES):
        return value
    raise InputError(
        f"`{name}` must be one of {', '.join(map(repr, MEASURES))}, or an instance of `Novelty`, not {value!r}."
    )


def _words(*options: str) -> Check:
    return partial(choice, options=options)


def setting(default: Any, check: Check, meaning: str) -> Any:
    """A field of a part's settings. `check(name, value)` returns the plain value, or raises an `InputError`."""
    return dataclasses.field(default=default, metadata={"check": check, "meaning": meaning})


@dataclass(frozen=True)
class PartSettings:
    """The base of each part's settings. They are checked as they are made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, field.metadata["check"](field.name, getattr(self, field.name)))


@dataclass(frozen=True)
class LoopSettings(PartSettings):
    learning_starts: int = setting(100, _count, "The steps to take before the first update.")
    train_freq: Any = setting(4, _train_freq, 'The steps between rounds of updates, or a pair such as (2, "episode").')
    gradient_steps: int = setting(1, partial(integer, at_least=-1), "The updates in a round. -1 is one for each step.")
    batch_size: int = setting(32, partial(integer, at_least=1, at_most=2**16), "The transitions in an update.")
    target_update_interval: int = setting(10_000, _positive_count, "The steps between moves of the target network.")
    stats_window_size: int = setting(100, _positive_count, "The episodes that the log averages over.")
    seed: int | None = setting(None, _optional(partial(integer, at_least=0, at_most=2**32 - 1)), "Fixes the run.")
    use_action_masks: bool | None = setting(
        None, _optional(flag), "Whether to obey the env's `action_masks()`. By default, whenever it has that method."
    )
    backend: str = setting(
        "auto", _words("auto", "torch", "numba"), '"numba", "torch", or "auto" for the faster learner that applies.'
    )


@dataclass(frozen=True)
class NetworkSettings(PartSettings):
    net_arch: list[int] | None = setting(
        None, _optional(_layers), "The hidden layer sizes. One in `policy_kwargs` wins."
    )
    dueling: bool = setting(False, flag, "Learn Q as a value plus centred advantages.")
    layer_norm: bool = setting(False, flag, "Normalise each hidden layer before its activation.")
    input_code: str = setting(
        "none",
        _words("none", "tiles", "auto", "centred"),
        'What is put in front of the network: "tiles", a fixed sparse code; "auto", an input for each category of each '
        'coordinate, and real numbers scaled by their range; "centred", each image less the mean of the first ones; '
        'or "none".',
    )


@dataclass(frozen=True)
class LearnerSettings(PartSettings):
    learning_rate: float | Schedule = setting(1e-4, _schedule(_size), "The step size, or a schedule for it.")
    tau: float = setting(1.0, _share, "The share of the way that the target network moves to the online one.")
    max_grad_norm: float = setting(
        10.0, partial(number, above=0, allow_inf=True), "The largest norm of each chain's or head's gradient."
    )
    target_update_gradient_steps: int = setting(
        0,
        _count,
        "If positive, move the target network after every so many updates, in place of `target_update_interval`. "
        "At 1, with `tau` 1, targets come from the current weights.",
    )
    double_q: bool = setting(False, flag, "Choose the target's action with the online network.")
    loss: str = setting("huber", _words("mse", "huber"), '"mse" or "huber".')
    advantage_learning: float = setting(
        0.0, partial(number, at_least=0, below=1), "A target loses this share of its action's gap to the best action."
    )
    normalize_rewards: bool = setting(
        False,
        flag,
        "Learn Q in units in which a usual step pays 0, whatever the rewards' scale. `q_values` converts back.",
    )
    precision: str = setting(
        "float32",
        _words("float32", "bfloat16"),
        'What a features extractor such as the CNN computes in during updates: "float32", or "bfloat16", which is '
        "faster where the device has it. The weights, the head and acting stay in float32.",
    )


@dataclass(frozen=True)
class ActorSettings(PartSettings):
    exploration_fraction: float = setting(0.1, _size, "The share of the run over which ε changes.")
    exploration_initial_eps: float = setting(1.0, _share, "The first value of ε, the chance of a random action.")
    exploration_final_eps: float = setting(0.05, _share, "The last value of ε.")
    exploration_steps: int = setting(
        0, _count, "If positive, ε changes over this many steps, whatever the run's length."
    )
    random_warmup: bool = setting(True, flag, "Whether to act at random until `learning_starts`, as SB3 does.")
    resample: str = setting(
        "step", _words("step", "episode"), '"step" acts with the newest weights. "episode" holds them for an episode.'
    )


@dataclass(frozen=True)
class ReplaySettings(PartSettings):
    buffer_size: int = setting(10**6, partial(integer, at_least=1, at_most=10**9), "The transitions that replay holds.")
    optimize_memory_usage: bool = setting(False, flag, "For SB3's buffer. Ours stores each observation once anyway.")
    gamma: float = setting(0.99, _share, "The discount factor.")
    n_steps: int = setting(1, partial(integer, at_least=1, at_most=1000), "The most rewards that a return sums.")
    even_replay: bool = setting(False, flag, "Draw evenly over distinct (observation, action) pairs.")
    prioritized_replay: bool = setting(False, flag, "Draw transitions by the size of their latest TD error.")
    best_share: float = setting(0.0, _share, "The share of a batch that comes from the ends of the best episodes.")
    priority_exponent: float = setting(0.6, _share, "A transition's chance goes with its error to this power.")
    importance_exponent: float | Schedule = setting(
        0.4, _schedule(_share), "How far weights undo the uneven drawing, from 0 to 1, or a schedule for that."
    )


@dataclass(frozen=True)
class SamplerSettings(PartSettings):
    inverse_temperature: float | Schedule = setting(
        math.inf,
        _schedule(SCHEDULED["inverse_temperature"]),
        "β, or a schedule for it. The noise has variance proportional to 1/β.",
    )
    bias_factor: float = setting(1.0, _size, "The weight of Adam's direction in the drift. 0 is no preconditioning.")
    betas: tuple[float, float] = setting((0.9, 0.999), decay_rates, "The decay rates of Adam's moments.")
    eps: float = setting(1e-8, partial(number, above=0), "Added to the root of the second moment.")
    weight_decay: float = setting(0.0, _size, "The gradient gains this times the weights.")


@dataclass(frozen=True)
class MomentumSettings(PartSettings):
    friction: float = setting(1.0, _size, "γ. Each step keeps 1 - γ * `learning_rate` of the momentum.")
    noise_on: str = setting(
        "momentum",
        _words("momentum", "weights"),
        '"momentum" as in the published algorithm, or "weights" as in the code behind its results.',
    )


@dataclass(frozen=True)
class ChainSettings(PartSettings):
    """The Langevin agents' chains, their Feel-Good term, and the parts of the deep preset."""

    feel_good: float | Schedule = setting(0.0, _schedule(_size), "The Feel-Good term's weight, or a schedule for it.")
    rescale: bool = setting(
        False,
        flag,
        "Take each step as if rewards and vector observations were of order 1. The network stays in the env's units. "
        "It pauses while a loss, hook, layer or optimizer of yours would see the change.",
    )
    average_over: int = setting(
        0,
        partial(integer, at_least=0),
        "If positive, a `learn` that runs to its end leaves in Q a running mean of its weights, over about this many "
        "updates. Further training goes on from the newest weights.",
    )
    n_chains: int = setting(1, _members, "How many networks train on the same batches. Their maximum explores.")
    units_per_action: bool = setting(False, flag, "Split each hidden layer among the actions.")
    prior_scale: float = setting(0.0, _size, "If positive, the deviation of a Gaussian prior on the first layer.")
    prior_rate: float = setting(
        0.0,
        partial(number, at_least=0, at_most=0.01),
        "The rate of a Langevin step on that prior alone, which keeps unvisited weights random.",
    )
    bounded_step: bool = setting(
        False,
        flag,
        "Take a step bounded by curvature, in place of the sampler's. It has no step size, momentum or noise, and "
        "leaves a features extractor as it was drawn.",
    )
    step_fraction: float = setting(1.0, partial(number, above=0, at_most=1), "The share of that step that is taken.")
    pair_statistics: bool = setting(
        False,
        flag,
        "While observations recur, learn from each (observation, action) pair's record: take a full step if it has "
        "one successor, use its mean reward, and keep the chains in doubt about that mean.",
    )
    solve_cycles: bool = setting(
        False,
        flag,
        "Where replay shows cycles, a short time limit or large rewards, also fit the network to the exact solution of "
        "the transitions that it has counted. It needs the deep preset's statistics, step and tiles.",
    )
    continuous_n_steps: int = setting(
        0,
        partial(integer, at_least=0, at_most=1000),
        "If positive, it replaces `n_steps` while observations don't recur. It needs `pair_statistics`.",
    )


@dataclass(frozen=True)
class ExploreSettings(PartSettings):
    """The explorer, whose network W values novelty."""

    explore_share: float = setting(0.0, _share, "The share of episodes that the explorer plays.")
    task_weight: float = setting(0.3, _size, "The weight of Q in the explorer's score, beside W's 1.")
    novelty: str | Novelty = setting(
        "auto", _novelty, '"auto", "exact", "cells", "frames", or a `sb3_lmc.exploration.Novelty` of your own.'
    )
    explorer_gamma: float = setting(0.97, partial(number, above=0, below=1), "W's discount factor.")
    explorer_learning_rate: float = setting(5e-4, _size, "The step size of W's Adam.")
    explorer_steps: int | None = setting(
        None,
        _optional(partial(integer, at_least=1, at_most=100)),
        "The bonuses that W's returns sum. By default 5 for vectors of codes, and else 1.",
    )
    bonus_power: float | None = setting(
        None,
        _optional(partial(number, above=0, at_most=2)),
        "The bonus is the novelty to this power. By default 1/2 for vectors of codes, and else 1.",
    )
    loop_breaker: float = setting(
        0.0, _size, "On vectors of codes, how much an action is held against having been tried here in this episode."
    )
    novelty_weight: float = setting(
        0.0, _size, "On vectors of codes, the weight in Q's rewards of showing the episode something new."
    )
    idle_cost: float = setting(
        0.0, _size, "On vectors of codes, what Q's reward loses when an action that seldom works changes nothing."
    )
    discovery_bonus: float = setting(
        20.0, _size, "On vectors of codes, the worth of showing the episode a new kind of thing, beside a new view's 1."
    )
    first_tries: int = setting(
        8,
        partial(integer, at_least=0, at_most=255),
        "How often the explorer tries each action with the same things within reach, before it trusts W. From an "
        "observation that is an index, it tries each once.",
    )
    step_back: float = setting(
        0.0,
        partial(number, at_least=0, below=1),
        "In a game whose boards seldom recur and in which the explorer mostly scores, the share of its odds of playing "
        "an episode that it gives up. Above 0, the loop breaker is more lenient there too.",
    )


@dataclass(frozen=True)
class HeadSettings(PartSettings):
    n_heads: int = setting(10, _members, "How many Q functions are learned, each from its own targets.")
    mask_probability: float = setting(
        1.0, partial(number, above=0, at_most=1), "The chance that a head trains on a transition, decided once."
    )
    prior_scale: float = setting(1.0, _size, "The weight of the frozen random network that is added to each head.")
    shared_torso: bool = setting(False, flag, "Whether the heads share their hidden layers too.")


@dataclass(frozen=True)
class NoiseSettings(PartSettings):
    sigma: float = setting(0.5, _size, "The noise's initial scale. Each layer divides it by the root of its inputs.")


COMMON = (LoopSettings, NetworkSettings, LearnerSettings, ActorSettings, ReplaySettings)
_OTHER_ARGUMENTS = {
    "policy": '"MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a class.',
    "env": "An env, a `VecEnv` or a Gymnasium id.",
    "preset": "A key of the class's `presets`. An explicit argument wins over it.",
    "replay_buffer_class": "A buffer in place of `EpisodeReplayBuffer`, such as `HerReplayBuffer`.",
    "replay_buffer_kwargs": "More arguments for the buffer.",
    "policy_kwargs": "More arguments for the policy.",
    "tensorboard_log": "The folder for TensorBoard's logs.",
    "verbose": "1 prints the log, and which learner is used.",
    "device": 'Where torch runs. "auto" keeps a model that the compiled learner takes on the CPU.',
}
Kind = TypeVar("Kind", bound=PartSettings)


def fields_of(kinds: Iterable[type[PartSettings]]) -> dict[str, dataclasses.Field]:
    return {field.name: field for kind in kinds for field in dataclasses.fields(kind)}


def describe_settings(kinds: Iterable[type[PartSettings]]) -> str:
    """The part of an agent's docstring that lists its arguments."""
    meanings = _OTHER_ARGUMENTS | {name: field.metadata["meaning"] for name, field in fields_of(kinds).items()}
    lines = (textwrap.fill(f":param {name}: {text}", 112, subsequent_indent="    ") for name, text in meanings.items())
    return "\n".join(
        ["It takes all of DQN's arguments, with their meaning. The preset fills in those left at None.", "", *lines]
    )


class Configuration:
    """An agent's checked settings. `configuration[kind]` gives one part's: the defaults, if it has no such part.

    :param values: Flat, by name. One that is missing or None gets its default.
    :ivar flat: The checked values, by name.
    """

    def __init__(self, kinds: Iterable[type[PartSettings]], values: Mapping[str, Any]) -> None:
        self._parts: dict[type, Any] = {}
        self.flat: dict[str, Any] = {}
        for kind in kinds:
            self._parts[kind] = kind(**{n: values[n] for n in fields_of([kind]) if values.get(n) is not None})
            self.flat |= vars(self._parts[kind])

    def __getitem__(self, kind: type[Kind]) -> Kind:
        if kind not in self._parts:
            self._parts[kind] = kind()
        return self._parts[kind]


# Checks by name. A subclass that has no settings class of its own may enter its arguments here.
CHECKS: dict[str, Check] = {
    name: field.metadata["check"] for name, field in fields_of(PartSettings.__subclasses__()).items()
}
