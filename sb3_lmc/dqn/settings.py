"""The settings of the DQN agents, in groups. Each field has its type, default, range and meaning, written once.

A field's default is what an agent does without the setting, so a model that was saved before the setting existed gets
it. The presets say what a new agent gets.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from pydantic.fields import FieldInfo
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit

from sb3_lmc.buffers.actions import MAX_LEVELS
from sb3_lmc.common.checks import choice, integer


@dataclass(frozen=True)
class PartSettings:
    """The base of each group of settings. The first line of a group's docstring is its title in `help`."""


def setting(default: Any, check: FieldInfo | Callable[..., Any] | None, meaning: str) -> Any:
    """A field of a group of settings. pydantic checks its type.

    :param check: pydantic's `Field` with the range, or a function `check(name, value)` that returns the plain value or
        raises an `InputError`. A group of settings here makes the field a dict of that group's.
    """
    return dataclasses.field(default=default, metadata={"check": check, "meaning": meaning})


def passed_on(default: Any, meaning: str) -> Any:
    """A field for an argument that is no setting: the constructor uses it as it is, and no preset gives it."""
    return dataclasses.field(default=default, metadata={"passed_on": True, "meaning": meaning})


class Unused(NamedTuple):
    """Settings that have no effect beside the others, with the words of the warning for a user who gives one."""

    names: tuple[str, ...]
    cause: str
    fix: str


def _train_freq(name: str, value: Any) -> TrainFreq:
    count, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    unit = choice(f"{name}[1]", getattr(unit, "value", unit), ("step", "episode"))
    return TrainFreq(integer(name, count, at_least=1), TrainFrequencyUnit(unit))


def _action_bins(name: str, value: Any) -> int | list[int]:
    bins = [integer(name, one, at_least=2, at_most=MAX_LEVELS) for one in np.ravel(np.array(value, object))]
    return bins if np.ndim(np.array(value, object)) else bins[0]


COUNT, POSITIVE_COUNT, MEMBERS = Field(ge=0), Field(ge=1), Field(ge=1, le=1024)
SIZE, SHARE, UP_TO_INFINITY = Field(ge=0, allow_inf_nan=False), Field(ge=0, le=1), Field(gt=0)
DecayRate = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class SB3Settings(PartSettings):
    """The arguments of SB3's DQN, in its order and with its meanings."""

    learning_rate: float | Schedule = setting(1e-4, SIZE, "The step size, on Adam's scale, or a schedule for it.")
    buffer_size: int = setting(10**6, Field(ge=1, le=10**9), "The transitions that replay holds.")
    learning_starts: int = setting(100, COUNT, "The steps to take before the first update.")
    batch_size: int = setting(32, Field(ge=1, le=2**16), "The transitions in an update.")
    tau: float = setting(1.0, SHARE, "The share of the way that the target network moves to the online one.")
    gamma: float = setting(0.99, SHARE, "The discount factor.")
    train_freq: int | tuple[int, str] = setting(
        4, _train_freq, 'The steps between rounds of updates, or a pair such as (2, "episode").'
    )
    gradient_steps: int = setting(1, Field(ge=-1), "The updates in a round. -1 is one for each step.")
    replay_buffer_class: type[ReplayBuffer] | None = passed_on(
        None, "A buffer in place of `EpisodeReplayBuffer`, such as `HerReplayBuffer`."
    )
    replay_buffer_kwargs: dict[str, Any] | None = passed_on(None, "More arguments for the buffer.")
    optimize_memory_usage: bool = setting(False, None, "For SB3's buffer. Ours stores each observation once anyway.")
    n_steps: int = setting(1, Field(ge=1, le=1000), "The most rewards that a return sums.")
    target_update_interval: int | None = setting(
        None, POSITIVE_COUNT, "The steps between moves of the target network. Without `tau`, each is a whole copy."
    )
    exploration_fraction: float | None = setting(None, SIZE, "The share of the run over which ε changes.")
    exploration_initial_eps: float = setting(1.0, SHARE, "The first value of ε, the chance of a random action.")
    exploration_final_eps: float = setting(0.05, SHARE, "The last value of ε.")
    max_grad_norm: float = setting(10.0, UP_TO_INFINITY, "The largest norm of each chain's or head's gradient.")
    stats_window_size: int = setting(100, POSITIVE_COUNT, "The episodes that the log averages over.")
    tensorboard_log: str | None = passed_on(None, "The folder for TensorBoard's logs.")
    policy_kwargs: dict[str, Any] | None = passed_on(None, "More arguments for the policy.")
    verbose: int = passed_on(0, "1 prints the log, and which learner is used.")
    seed: int | None = setting(None, Field(ge=0, lt=2**32), "Fixes the run.")
    device: torch.device | str = passed_on(
        "auto", 'Where torch runs. "auto" keeps a model that the compiled learner takes on the CPU.'
    )
    _init_setup_model: bool = passed_on(True, "")


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(PartSettings):
    """The Q network."""

    net_arch: list[Annotated[int, Field(ge=1)]] | None = setting(
        None, None, "The hidden layer sizes. One in `policy_kwargs` wins."
    )
    action_bins: int | list[int] | None = setting(
        None,
        _action_bins,
        "For `Box` actions, the evenly spaced levels of each dimension, as one number or one for each.",
    )
    action_heads: Literal["auto", "joint", "factored"] = setting(
        "joint",
        None,
        'For actions with several dimensions: "joint", a value for each combination; "factored", one for each choice '
        'of each dimension; or "auto", joint up to 36 combinations.',
    )
    dueling: bool = setting(False, None, "Learn Q as a value plus centred advantages.")
    layer_norm: bool = setting(False, None, "Normalise each hidden layer before its activation.")
    input_code: Literal["none", "tiles", "auto", "centred"] = setting(
        "none",
        None,
        'What is put in front of the network: "tiles", a fixed sparse code; "auto", an input for each category of each '
        'coordinate, and real numbers scaled by their range; "centred", each image less the mean of the first ones; '
        'or "none".',
    )


@dataclass(frozen=True, kw_only=True)
class LearnerSettings(PartSettings):
    """The update."""

    target_update_gradient_steps: int | None = setting(
        None,
        COUNT,
        "The updates between moves of the target network, in place of `target_update_interval`. At 1, with `tau` 1, "
        "targets come from the current weights.",
    )
    warmup_updates: int = setting(
        0, COUNT, "The first updates, over which the learning rate rises from 0 to its value."
    )
    double_q: bool = setting(False, None, "Choose the target's action with the online network.")
    loss: Literal["mse", "huber"] = setting("huber", None, '"mse" or "huber".')
    advantage_learning: float = setting(
        0.0, Field(ge=0, lt=1), "A target loses this share of its action's gap to the best action."
    )
    normalize_rewards: bool = setting(
        False,
        None,
        "Learn Q in units in which a usual step pays 0, whatever the rewards' scale. `q_values` converts back.",
    )
    backend: Literal["auto", "torch", "numba"] = setting(
        "auto", None, '"numba", "torch", or "auto" for the faster learner that applies.'
    )
    precision: Literal["float32", "bfloat16"] = setting(
        "float32",
        None,
        'What a features extractor such as the CNN computes in during updates: "float32", or "bfloat16", which is '
        "faster where the device has it. The weights, the head and acting stay in float32.",
    )


@dataclass(frozen=True, kw_only=True)
class ActorSettings(PartSettings):
    """Acting."""

    exploration_steps: int | None = setting(
        None, COUNT, "The steps over which ε changes, in place of `exploration_fraction`."
    )
    random_warmup: bool = setting(True, None, "Whether to act at random until `learning_starts`, as SB3 does.")
    resample: Literal["step", "episode"] = setting(
        "step", None, '"step" acts with the newest weights. "episode" holds them for an episode.'
    )
    use_action_masks: bool | None = setting(
        None, None, "Whether to obey the env's `action_masks()`. By default, whenever it has that method."
    )


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(PartSettings):
    """How replay is drawn. Turning on one of the first three turns off the others."""

    even_replay: bool = setting(False, None, "Draw evenly over distinct (observation, action) pairs.")
    best_share: float = setting(0.0, SHARE, "The share of a batch that comes from the ends of the best episodes.")
    prioritized_replay: bool = setting(False, None, "Draw transitions by the size of their latest TD error.")
    priority_exponent: float = setting(0.6, SHARE, "A transition's chance goes with its error to this power.")
    importance_exponent: float | Schedule = setting(
        0.4, SHARE, "How far weights undo the uneven drawing, from 0 to 1, or a schedule for that."
    )


@dataclass(frozen=True)
class CommonSettings(ReplaySettings, ActorSettings, LearnerSettings, NetworkSettings, SB3Settings):
    """What all five agents take."""


@dataclass(frozen=True, kw_only=True)
class SamplerSettings(PartSettings):
    """The Langevin sampler."""

    inverse_temperature: float | Schedule = setting(
        math.inf, UP_TO_INFINITY, "β, or a schedule for it. The noise has variance proportional to 1/β."
    )
    bias_factor: float = setting(
        1.0, SIZE, "The weight of Adam's direction in the drift, beside the gradient's 1. 0 is no preconditioning."
    )
    betas: tuple[DecayRate, DecayRate] = setting((0.9, 0.999), None, "The decay rates of Adam's moments.")
    eps: float = setting(1e-8, Field(gt=0, allow_inf_nan=False), "Added to the root of the second moment.")
    weight_decay: float = setting(0.0, SIZE, "The gradient gains this times the weights.")
    lr_scale: Literal["adam", "paper", "curvature"] = setting(
        "paper",
        None,
        '"adam" moves the weights as Adam would at `learning_rate`. "paper" takes that for the step size η of the '
        'published equations. "curvature" is for the deep preset, where it is the share of a Newton step.',
    )


@dataclass(frozen=True, kw_only=True)
class MomentumSettings(PartSettings):
    """The sampler's momentum."""

    friction: float = setting(
        1.0,
        SIZE,
        'Each step loses `friction` / 1000 of the momentum, or `friction` * `learning_rate` with `lr_scale="paper"`.',
    )
    noise_on: Literal["momentum", "weights"] = setting(
        "momentum", None, '"momentum" as in the published algorithm, or "weights" as in the code behind its results.'
    )


@dataclass(frozen=True, kw_only=True)
class ChainSettings(PartSettings):
    """The Markov chains of weights."""

    feel_good: float | Schedule = setting(0.0, SIZE, "The Feel-Good term's weight, or a schedule for it.")
    n_chains: int = setting(1, MEMBERS, "How many networks train on the same batches. Their maximum explores.")
    prior_scale: float = setting(
        0.0,
        SIZE,
        "If positive, the deviation of a Gaussian prior on the first layer. The deep preset's is in units of ten "
        "times the largest return that the rewards so far could add up to.",
    )
    rescale: bool = setting(
        False,
        None,
        "Scale the network's inputs and values to order 1, from the data. Q and `state_dict` stay in the env's units.",
    )
    average_over: int = setting(
        0,
        COUNT,
        "If positive, a `learn` that runs to its end leaves in Q a running mean of its weights, over about this many "
        "updates. Further training goes on from the newest weights.",
    )


@dataclass(frozen=True, kw_only=True)
class HeadSettings(PartSettings):
    """The bootstrap heads."""

    n_heads: int = setting(10, MEMBERS, "How many Q functions are learned, each from its own targets.")
    mask_probability: float = setting(
        1.0, Field(gt=0, le=1), "The chance that a head trains on a transition, decided once."
    )
    prior_scale: float = setting(1.0, SIZE, "The weight of the frozen random network that is added to each head.")
    shared_torso: bool = setting(False, None, "Whether the heads share their hidden layers too.")


@dataclass(frozen=True, kw_only=True)
class NoiseSettings(PartSettings):
    """The noisy layers."""

    sigma: float = setting(0.5, SIZE, "The noise's initial scale. Each layer divides it by the root of its inputs.")
