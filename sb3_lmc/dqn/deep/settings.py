"""The deep preset's settings, and its values for them."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from sb3_lmc.buffers.actions import MAX_COMBINATIONS, level_counts
from sb3_lmc.dqn.configuration import Values, replaced
from sb3_lmc.dqn.presets import LEVELS, Task, without_epsilon
from sb3_lmc.dqn.settings import ChainSettings, PartSettings, setting


@dataclass(frozen=True, kw_only=True)
class DeepKwargs(PartSettings):
    """The keys of `deep_kwargs`."""

    counted: bool = setting(
        False,
        None,
        "Count the transitions, and sample the posterior of a linear Q with exact gradients from those counts. If "
        "false, train on minibatches.",
    )
    prior_period: int = setting(
        32,
        Field(ge=1),
        "The number of env steps between Langevin steps on the weights that have no data, such as those of untried "
        "actions. The pause lets the other values catch up.",
    )
    work: int = setting(
        2**14,
        Field(ge=1),
        "A chain's compute budget for one round of `learn`, as Langevin steps times (state, action) pairs. So a "
        "large problem gets fewer steps.",
    )
    feel_good_on: Literal["first", "all"] = setting(
        "first",
        None,
        'Which values the Feel-Good term raises. "first" is the best action in each episode\'s first state, as '
        'published. "all" is every action in every state.',
    )
    units_per_action: bool = setting(
        False, None, "Split each hidden layer among the actions, so that each action has its own small MLP."
    )


@dataclass(frozen=True, kw_only=True)
class DeepArguments(PartSettings):
    """The deep preset."""

    deep_kwargs: dict[str, Any] | None = setting(
        None,
        DeepKwargs,
        "Further settings of the deep preset, for ablations. Each key that you give replaces the preset's value for "
        "that key.",
    )


@dataclass(frozen=True, kw_only=True)
class DeepSettings(DeepKwargs, ChainSettings):
    """All that the deep preset's parts read."""


LMC: Values = {"learning_rate": 1.0, "inverse_temperature": 1.0, "lr_scale": "curvature"}
# The values of states in a cycle oscillate and diverge unless η (1 + μ) ≤ 1 - μ. Here the momentum μ is 0.1.
ULMC: Values = LMC | {"learning_rate": 0.8, "friction": 900.0}


def deep(task: Task) -> Values:
    """The deep preset's values, except for the sampler's settings, which are in `LMC` and `ULMC`."""
    has_tiles = task.extractor == "none"
    actions = min(math.prod(level_counts(task.action_space, LEVELS)), MAX_COMBINATIONS)
    changes = {
        "learning_starts": 0,
        "batch_size": 64,
        "train_freq": max(8 // task.n_envs, 1),
        "gradient_steps": 128 if has_tiles and task.replay == "own" else 4,
        "n_steps": 1,
        "target_update_gradient_steps": 1,
        "random_warmup": False,
        "double_q": False,
        "input_code": "tiles" if has_tiles else "none",
        "net_arch": [] if has_tiles else [32 * actions],
        "action_heads": "joint",
        "n_chains": 2,
        "prior_scale": 4.0,
        "deep_kwargs": {"counted": True, "units_per_action": True},
    }
    return replaced(without_epsilon(task), changes)
