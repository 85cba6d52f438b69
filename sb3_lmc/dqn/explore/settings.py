"""The explore preset's settings, and its values for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.configuration import Values, replaced
from sb3_lmc.dqn.presets import FACTORED, Task, behind_an_extractor, every, without_epsilon
from sb3_lmc.dqn.settings import SHARE, SIZE, PartSettings, setting
from sb3_lmc.exploration import MEASURES, Novelty


def _novelty(name: str, value: Any) -> Any:
    if isinstance(value, Novelty) or (isinstance(value, str) and value in MEASURES):
        return value
    raise InputError(
        f"`{name}` must be one of {', '.join(map(repr, MEASURES))}, or an instance of `Novelty`, not {value!r}."
    )


def _state_key(name: str, value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list | tuple) and names and all(isinstance(one, str) for one in names):
        return list(names)
    if value is None or callable(value):
        return value
    raise InputError(f"`{name}` must be some names of a Dict observation, or a function of a batch, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class ExplorerKwargs(PartSettings):
    """The keys of `explorer_kwargs`."""

    explorer_gamma: float = setting(0.97, Field(gt=0, lt=1), "The intrinsic value network's discount factor.")
    explorer_learning_rate: float = setting(5e-4, SIZE, "The step size of that network's Adam.")
    explorer_steps: int | None = setting(
        None,
        Field(ge=1, le=100),
        "The n of that network's n-step returns. By default 5 for categorical observations, else 1.",
    )
    bonus_power: float | None = setting(
        None,
        Field(gt=0, le=2),
        "The bonus is the novelty to this power. By default 1/2 for categorical observations, else 1.",
    )
    loop_breaker: float = setting(
        0.0,
        SIZE,
        "On categorical observations, how much an action's score falls each time that an episode takes it again in "
        "the same state, as a share of the gap between the highest and the lowest score.",
    )
    novelty_weight: float = setting(
        0.0, SIZE, "On categorical observations, the weight of the episodic bonus in Q's rewards."
    )
    idle_cost: float = setting(
        0.0, SIZE, "On categorical observations, the penalty in Q's reward when a rarely working action does nothing."
    )
    imitation_margin: float = setting(
        0.0,
        SIZE,
        "On categorical observations, how far an action of the best episodes should lead all others, as a share of the "
        "largest reward. Steps that only led back to the same state are not imitated.",
    )
    discovery_bonus: float = setting(
        20.0,
        SIZE,
        "On categorical observations, the weight of the bonus for seeing a kind of object for the first time in an "
        "episode, such as an open door. The bonus for a state that is new to the episode is about 1.",
    )
    first_tries: int = setting(
        8,
        Field(ge=0, le=255),
        "How many times exploring episodes try each action next to the same objects, before they follow the intrinsic "
        "value network there. If the observation is one index, they try each action once in each state.",
    )
    step_back: float = setting(
        0.0,
        Field(ge=0, lt=1),
        "The most that the odds of an exploring episode are cut, as a share, in a task whose rewards are dense and "
        "whose categorical states seldom repeat. Counts add little there.",
    )


@dataclass(frozen=True, kw_only=True)
class ExploreArguments(PartSettings):
    """The explore preset."""

    explore_share: float = setting(
        0.0, SHARE, "The share of training episodes that follow the intrinsic value network."
    )
    task_weight: float = setting(
        0.3, SIZE, "In exploring episodes, the weight of Q in an action's score. The intrinsic value has the weight 1."
    )
    novelty: str | Novelty = setting(
        "auto",
        _novelty,
        'How visits are counted: "auto", "exact", "cells", "frames", or your own `sb3_lmc.exploration.Novelty`.',
    )
    state_key: list[str] | Callable[[Any], Any] | None = setting(
        None,
        _state_key,
        "What counts as the state, for novelty and the loop breaker: a list of a Dict observation's names, or a "
        "function from a batch of observations to a batch of numbers. By default the agent finds what its "
        "actions affect, and leaves out clocks, noise and batteries.",
    )
    memory: bool = setting(
        False,
        None,
        "Keep the loop breaker, which avoids repeating an action in the same state, in the deployed policy. "
        "`predict` then needs its `state` argument, and an export takes and returns a memory tensor.",
    )
    explorer_kwargs: dict[str, Any] | None = setting(
        None, ExplorerKwargs, "The explorer's heuristics, for ablations. Each key replaces the preset's value for it."
    )


@dataclass(frozen=True, kw_only=True)
class ExploreSettings(ExplorerKwargs, ExploreArguments):
    """All that the explorer's parts read."""

    def is_on(self) -> bool:
        """Whether these settings need the explorer's parts."""
        return bool(
            self.explore_share or self.loop_breaker or self.novelty_weight or self.idle_cost or self.imitation_margin
        )


HEURISTICS: Values = {
    "loop_breaker": 0.5,
    "novelty_weight": 0.01,
    "idle_cost": 0.03,
    "imitation_margin": 0.25,
    "step_back": 0.9,
}
# The drift is nearly all Adam's, and each update adds noise of variance 1e-7.
LMC: Values = {"inverse_temperature": 10.0, "bias_factor": 1000.0, "betas": (0.9, 0.99), "eps": 1e-7}
ULMC: Values = LMC | {"friction": 500.0}


def explore(task: Task) -> Values:
    """The explore preset's values, but for the sampler's."""
    is_flat = task.extractor == "none"
    changes = {
        "learning_rate": 5e-4,
        "buffer_size": 300_000,
        "batch_size": 128,
        # Updates made together share the cost of drawing from replay, which is as much as a compiled update's.
        **every(16, 64 if is_flat else 16, task),
        "input_code": "auto",
        "n_steps": 5,
        "target_update_gradient_steps": 100,
        "exploration_initial_eps": 0.02,
        "exploration_final_eps": 0.02,
        "net_arch": [128, 128],
        "dueling": True,
        "layer_norm": True,
        "normalize_rewards": True,
        "advantage_learning": 0.5,
        "best_share": 0.125,
        "average_over": 500,
        "explore_share": 0.5,
        "explorer_kwargs": dict(HEURISTICS),
    }
    if task.is_control():  # Fine control takes more updates, and a target that keeps up with them.
        changes |= every(4, 32, task) | {"n_steps": 6, "target_update_gradient_steps": 1, "tau": 0.02}
        changes |= {
            "exploration_initial_eps": 0.1,
            "exploration_final_eps": 0.1,
            "task_weight": 1.0,
            "learning_rate": 1e-3,
        }
    if task.is_factored():  # A good episode still has bad choices in most steps, so none is imitated.
        changes |= FACTORED | {"explorer_kwargs": HEURISTICS | {"imitation_margin": 0.0}}
    return replaced(without_epsilon(task), changes if is_flat else changes | behind_an_extractor(task))
