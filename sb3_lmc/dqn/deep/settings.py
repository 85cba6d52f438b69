"""The deep preset's settings, and its values for them."""

import math
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from sb3_lmc.buffers.actions import MAX_COMBINATIONS, level_counts
from sb3_lmc.dqn.configuration import Values, replaced
from sb3_lmc.dqn.presets import LEVELS, Task, without_epsilon
from sb3_lmc.dqn.settings import ChainSettings, PartSettings, setting


@dataclass(frozen=True, kw_only=True)
class DeepKwargs(PartSettings):
    """The keys of `deep_kwargs`."""

    units_per_action: bool = setting(False, None, "Split each hidden layer among the actions.")
    prior_rate: float = setting(
        0.0,
        Field(ge=0, le=0.01),
        "The rate of a Langevin step on the prior alone, which keeps unvisited weights random.",
    )
    bounded_step: bool = setting(
        False,
        None,
        "Take a step bounded by curvature, in place of the sampler's. It has no step size, momentum or noise, and "
        "leaves a features extractor as it was drawn.",
    )
    step_fraction: float = setting(1.0, Field(gt=0, le=1), "The share of that step that is taken.")
    pair_statistics: bool = setting(
        False,
        None,
        "While observations recur, learn from each (observation, action) pair's record: take a full step if it has "
        "one successor, use its mean reward, and keep the chains in doubt about that mean.",
    )
    solve_cycles: bool = setting(
        False,
        None,
        "Where replay shows cycles, a short time limit or large rewards, also fit the network to the exact solution of "
        "the transitions that it has counted. It needs the deep preset's statistics, step and tiles.",
    )
    continuous_n_steps: int = setting(
        0,
        Field(ge=0, le=1000),
        "If positive, it replaces `n_steps` while observations don't recur. It needs `pair_statistics`.",
    )


@dataclass(frozen=True, kw_only=True)
class DeepArguments(PartSettings):
    """The deep preset."""

    deep_kwargs: dict[str, Any] | None = setting(
        None, DeepKwargs, "The preset's own parts, for ablations. Each key replaces the preset's value for that key."
    )


@dataclass(frozen=True, kw_only=True)
class DeepSettings(DeepKwargs, ChainSettings):
    """All that the deep preset's parts read."""


def deep(task: Task) -> Values:
    """The deep preset's values."""
    has_tiles, has_pairs = task.extractor == "none", task.replay == "own"
    changes = {
        "learning_starts": 0,
        "batch_size": 64,
        "train_freq": 4,
        "gradient_steps": 2,
        "n_steps": 1,
        "target_update_gradient_steps": 1,
        "random_warmup": False,
        "double_q": False,
        "even_replay": True,
        "input_code": "tiles" if has_tiles else "none",
        "net_arch": []
        if has_tiles
        else [32 * min(math.prod(level_counts(task.action_space, LEVELS)), MAX_COMBINATIONS)],
        "action_heads": "joint",
        "n_chains": 16,
        "prior_scale": 4.0,
        "deep_kwargs": {
            "units_per_action": True,
            "prior_rate": 1e-6,
            "bounded_step": True,
            "step_fraction": 0.1,
            "pair_statistics": has_pairs,
            "solve_cycles": not task.edits_batches,  # The solution would undo what edited batches teach.
            "continuous_n_steps": 6 if has_pairs else 0,
        },
    }
    return replaced(without_epsilon(task), changes)
