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

    learning_rate: float | Schedule = setting(
        1e-4, SIZE, "The learning rate, or a schedule for it. It is on Adam's scale, unless `lr_scale` says otherwise."
    )
    buffer_size: int = setting(10**6, Field(ge=1, le=10**9), "The capacity of the replay buffer, in transitions.")
    learning_starts: int = setting(100, COUNT, "The steps to take before the first update.")
    batch_size: int = setting(32, Field(ge=1, le=2**16), "The number of transitions in each gradient update.")
    tau: float = setting(
        1.0, SHARE, "The soft update coefficient of the target network. At 1, each target update is a full copy."
    )
    gamma: float = setting(0.99, SHARE, "The discount factor.")
    train_freq: int | tuple[int, str] = setting(
        4, _train_freq, 'The number of env steps between two rounds of updates, or a pair such as (2, "episode").'
    )
    gradient_steps: int = setting(
        1, Field(ge=-1), "The number of gradient updates in a round. -1 makes one for each env step collected."
    )
    replay_buffer_class: type[ReplayBuffer] | None = passed_on(
        None, "A replay buffer class to use in place of `EpisodeReplayBuffer`, such as `HerReplayBuffer`."
    )
    replay_buffer_kwargs: dict[str, Any] | None = passed_on(None, "More arguments for the buffer.")
    optimize_memory_usage: bool = setting(
        False, None, "As in SB3, for SB3's replay buffer. It has no effect on ours, which stores each observation once."
    )
    n_steps: int = setting(1, Field(ge=1, le=1000), "The n of the n-step returns.")
    target_update_interval: int | None = setting(
        None,
        POSITIVE_COUNT,
        "The number of env steps between updates of the target network. If you give it without `tau`, each update "
        "is a full copy.",
    )
    exploration_fraction: float | None = setting(None, SIZE, "The fraction of the run over which ε decays.")
    exploration_initial_eps: float = setting(1.0, SHARE, "The initial value of ε, the probability of a random action.")
    exploration_final_eps: float = setting(0.05, SHARE, "The final value of ε.")
    max_grad_norm: float = setting(
        10.0, UP_TO_INFINITY, "The gradient is clipped to this norm, separately for each chain or head."
    )
    stats_window_size: int = setting(100, POSITIVE_COUNT, "The number of recent episodes that the logged means cover.")
    tensorboard_log: str | None = passed_on(None, "The folder for TensorBoard's logs.")
    policy_kwargs: dict[str, Any] | None = passed_on(None, "More arguments for the policy.")
    verbose: int = passed_on(0, "1 prints the log, and whether training runs in torch or in compiled code.")
    seed: int | None = setting(None, Field(ge=0, lt=2**32), "The random seed. It fixes the whole run.")
    device: torch.device | str = passed_on(
        "auto", 'Where torch runs. With "auto", a model that can train in compiled code stays on the CPU.'
    )
    _init_setup_model: bool = passed_on(True, "")


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(PartSettings):
    """The Q network."""

    net_arch: list[Annotated[int, Field(ge=1)]] | None = setting(
        None, None, "The hidden layer sizes. A `net_arch` in `policy_kwargs` takes precedence."
    )
    action_bins: int | list[int] | None = setting(
        None,
        _action_bins,
        "For `Box` actions, how many evenly spaced levels each dimension is cut into. Give one number, or one for "
        "each dimension.",
    )
    action_heads: Literal["auto", "joint", "factored"] = setting(
        "joint",
        None,
        'For actions with several dimensions. "joint" learns a value for each combination of choices. "factored" '
        'learns a value for each choice in each dimension. "auto" is joint up to 36 combinations.',
    )
    dueling: bool = setting(
        False, None, "Use a dueling network, which learns Q as a state value plus centred advantages."
    )
    layer_norm: bool = setting(False, None, "Apply LayerNorm to each hidden layer, before its activation.")
    input_code: Literal["none", "tiles", "auto", "centred"] = setting(
        "none",
        None,
        'How observations are encoded for the network. "auto" one-hot encodes categorical coordinates, and scales '
        'real ones by their range. "tiles" is a fixed, sparse tile coding. "centred" subtracts the mean of the '
        'first images from each image. "none" adds no encoding.',
    )


@dataclass(frozen=True, kw_only=True)
class LearnerSettings(PartSettings):
    """The gradient update."""

    target_update_gradient_steps: int | None = setting(
        None,
        COUNT,
        "The number of gradient updates between updates of the target network, in place of "
        "`target_update_interval`. If this and `tau` are both 1, targets come from the current weights.",
    )
    warmup_updates: int = setting(
        0, COUNT, "The learning rate rises from 0 to its full value over this many gradient updates."
    )
    double_q: bool = setting(False, None, "Use double Q-learning: choose the target's action with the online network.")
    loss: Literal["mse", "huber"] = setting("huber", None, 'The loss on the TD error: "mse" or "huber".')
    advantage_learning: float = setting(
        0.0,
        Field(ge=0, lt=1),
        "The coefficient α of advantage learning, which widens the gaps between actions. Each target is lowered by "
        "α (max Q(s, ·) - Q(s, a)). 0 turns it off.",
    )
    normalize_rewards: bool = setting(
        False,
        None,
        "Train on shifted and scaled rewards, so that a typical step earns 0 and the rewards' scale doesn't matter. "
        "`q_values` are still in the env's units.",
    )
    random_shift: int = setting(
        0,
        COUNT,
        "Data augmentation, as in DrQ: in each update, every image is moved by up to this many pixels along each "
        "axis. 4 is usual for 84 × 84 images. Leave it at 0 if so small a move can change the best action.",
    )
    backend: Literal["auto", "torch", "numba"] = setting(
        "auto",
        None,
        'What computes the updates: "numba" for compiled code, "torch", or "auto" for the faster one that supports '
        "the model.",
    )
    precision: Literal["float32", "bfloat16"] = setting(
        "float32",
        None,
        'The dtype that a features extractor, such as the CNN, computes in during updates: "float32" or "bfloat16". '
        "The second is faster on devices that support it. The weights, the Q head and action selection stay in "
        "float32.",
    )


@dataclass(frozen=True, kw_only=True)
class ActorSettings(PartSettings):
    """How actions are chosen."""

    exploration_steps: int | None = setting(
        None, COUNT, "The number of env steps over which ε decays, in place of `exploration_fraction`."
    )
    random_warmup: bool = setting(True, None, "Whether to act at random until `learning_starts`, as SB3 does.")
    resample: Literal["step", "episode"] = setting(
        "step",
        None,
        'When the agent takes a new sample of Q to act on. "step" always uses the newest weights. "episode" keeps '
        "the same weights for a whole episode.",
    )
    use_action_masks: bool | None = setting(
        None,
        None,
        "Whether to obey the env's `action_masks()`. By default the agent does so if the env has that method.",
    )


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(PartSettings):
    """How replay is sampled. Turning on one of the first three turns off the others."""

    even_replay: bool = setting(
        False, None, "Sample uniformly over distinct (observation, action) pairs, and not over transitions."
    )
    best_share: float = setting(
        0.0,
        SHARE,
        "The fraction of each batch that is sampled from the best episodes, in the steps that lead up to their last "
        "reward.",
    )
    prioritized_replay: bool = setting(
        False, None, "Use prioritized replay, which samples transitions by the size of their latest TD error."
    )
    priority_exponent: float = setting(
        0.6, SHARE, "In prioritized replay, a transition's probability is proportional to its error to this power."
    )
    importance_exponent: float | Schedule = setting(
        0.4,
        SHARE,
        "The exponent of prioritized replay's importance weights, or a schedule for it. 0 is no correction, and 1 "
        "is full correction.",
    )


@dataclass(frozen=True)
class CommonSettings(ReplaySettings, ActorSettings, LearnerSettings, NetworkSettings, SB3Settings):
    """What all five agents take."""


@dataclass(frozen=True, kw_only=True)
class SamplerSettings(PartSettings):
    """The Langevin sampler."""

    inverse_temperature: float | Schedule = setting(
        math.inf,
        UP_TO_INFINITY,
        "The inverse temperature β, or a schedule for it. The variance of the noise is proportional to 1/β.",
    )
    bias_factor: float = setting(
        1.0,
        SIZE,
        "Each step follows the gradient plus this times Adam's update direction. At 0 it follows the plain gradient.",
    )
    betas: tuple[DecayRate, DecayRate] = setting((0.9, 0.999), None, "The decay rates of Adam's moments.")
    eps: float = setting(
        1e-8,
        Field(gt=0, allow_inf_nan=False),
        "Added to the square root of Adam's second moment, to keep the division finite.",
    )
    weight_decay: float = setting(0.0, SIZE, "L2 regularisation: this times the weights is added to the gradient.")
    lr_scale: Literal["adam", "paper", "curvature"] = setting(
        "paper",
        None,
        'What `learning_rate` means. With "adam", the weights move as far as Adam would move them at that rate. '
        'With "paper", it is the step size η of the published equations. With "curvature", which is for the deep '
        "preset, it is a fraction of a Newton step.",
    )


@dataclass(frozen=True, kw_only=True)
class MomentumSettings(PartSettings):
    """The sampler's momentum."""

    friction: float = setting(
        1.0,
        SIZE,
        'Each step loses the fraction `friction` / 1000 of the momentum. With `lr_scale="paper"`, that fraction is '
        "`friction` * `learning_rate`.",
    )
    noise_on: Literal["momentum", "weights"] = setting(
        "momentum",
        None,
        'Where the noise is added: to the "momentum", as in the published algorithm, or to the "weights", as in the '
        "code that produced the published results.",
    )


@dataclass(frozen=True, kw_only=True)
class ChainSettings(PartSettings):
    """The Q networks that the sampler trains, which are called chains."""

    feel_good: float | Schedule = setting(
        0.0,
        SIZE,
        "The weight of the Feel-Good term, or a schedule for it. That term of the loss favours high values in each "
        "episode's first state.",
    )
    n_chains: int = setting(
        1,
        MEMBERS,
        "How many Q networks train on the same batches, each with its own noise. The agent explores by the largest "
        "value that any of them gives.",
    )
    prior_scale: float = setting(
        0.0,
        SIZE,
        "If positive, the standard deviation of a Gaussian prior on the first layer's weights. In the deep preset "
        "its unit is the value ceiling, which is ten times the largest return that the rewards seen so far could "
        "add up to.",
    )
    rescale: bool = setting(
        False,
        None,
        "Scale the network's inputs and outputs to about unit size, by statistics of the replay buffer. Q and "
        "`state_dict` stay in the env's units.",
    )
    average_over: int = setting(
        0,
        COUNT,
        "If positive, a `learn` that runs to its end leaves Q with a moving average of its weights, over about this "
        "many updates. Further training continues from the newest weights.",
    )


@dataclass(frozen=True, kw_only=True)
class HeadSettings(PartSettings):
    """The bootstrap heads."""

    n_heads: int = setting(10, MEMBERS, "How many Q functions are learned, each from its own targets.")
    mask_probability: float = setting(
        1.0,
        Field(gt=0, le=1),
        "The probability that a head trains on a transition. It is decided once for each transition and head.",
    )
    prior_scale: float = setting(1.0, SIZE, "The weight of the frozen random network that is added to each head.")
    shared_torso: bool = setting(False, None, "Whether the heads share their hidden layers too.")


@dataclass(frozen=True, kw_only=True)
class NoiseSettings(PartSettings):
    """The noisy layers."""

    sigma: float = setting(
        0.5, SIZE, "The initial scale of the noise. Each layer divides it by the square root of its number of inputs."
    )
