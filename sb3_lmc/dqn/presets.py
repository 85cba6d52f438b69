"""A preset is a pure function from a task to the value of each setting. A user's arguments then replace those values.

The explore and deep presets are in their own folders.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gymnasium import spaces

from sb3_lmc.buffers.actions import MOST_JOINT, level_counts
from sb3_lmc.dqn.configuration import Values, replaced

LEVELS = 3  # of each dimension of a Box


@dataclass(frozen=True)
class Task:
    """All that a preset may depend on: the env, and the policy and the buffer that it is learned with."""

    observation_space: spaces.Space | None = None
    action_space: spaces.Space = field(default_factory=lambda: spaces.Discrete(2))
    n_envs: int = 1
    extractor: Literal["none", "cnn", "other"] = "none"
    """What the policy does to an observation: flatten it, put it through SB3's own untrained CNN, or something else."""
    replay: Literal["own", "sampled", "other", "her"] = "own"
    """The agent's own buffer, a subclass of it that overrides `sample`, any other, or `HerReplayBuffer`."""
    edits_batches: bool = False
    """Whether a subclass's `_prepare` adds to what replay holds."""

    def is_factored(self) -> bool:
        """Whether the actions have too many combinations for joint heads, at the preset's own number of levels."""
        sizes = level_counts(self.action_space, LEVELS)
        return len(sizes) > 1 and math.prod(sizes) > MOST_JOINT

    def is_control(self) -> bool:
        """Whether they have that many, or are continuous. SB3's DQN takes neither."""
        return isinstance(self.action_space, spaces.Box) or self.is_factored()


def _changed(values: Values, edited: Mapping[str, Any], original: Values) -> Values:
    """`values`, with whatever differs between `edited` and the `original` that it was made from."""
    return replaced(
        values, {name: new for name, new in edited.items() if name not in original or new != original[name]}
    )


class Preset(dict[str, Any]):
    """Call it with a `Task` for its values there. As a dict it holds those for one env with vector observations.

    `preset | {"gamma": 0.9}` is the preset with that value in place of its own, as an argument would put it.
    """

    def __init__(self, function: Callable[[Task], Values]) -> None:
        super().__init__(function(Task()))
        self.function = function

    def __call__(self, task: Task) -> Values:
        return _changed(self.function(task), self, self.function(Task()))  # The dict may have been edited.

    def __or__(self, changes: Mapping[str, Any]) -> "Preset":  # type: ignore[override]
        return Preset(lambda task: replaced(self(task), changes))


def resolve(presets: Mapping[str, Mapping[str, Any]], name: str, task: Task) -> Values:
    """The values of one of an agent's presets. One that is a plain dict lists changes to the default, or to SB3's."""
    preset = presets[name]
    if isinstance(preset, Preset):
        values = preset(task)
    else:
        base = sb3_defaults(task) if name == "default" else resolve(presets, "default", task)
        values = _changed(base, preset, base)
    if task.replay in ("other", "her"):  # Only our own buffer knows episodes and pairs.
        values |= {"n_steps": 1, "even_replay": False}
    if task.replay == "her" and values["learning_starts"] < 100:  # It can't be sampled until an episode has ended.
        values["learning_starts"] = 1000
    return values


def sb3_defaults(task: Task) -> Values:
    """The defaults of SB3's DQN."""
    return {
        "learning_rate": 1e-4,
        "buffer_size": 1_000_000,
        "learning_starts": 100,
        "batch_size": 32,
        "tau": 1.0,
        "gamma": 0.99,
        "train_freq": 4,
        "gradient_steps": 1,
        "n_steps": 1,
        "target_update_interval": 10_000,
        "exploration_fraction": 0.1,
        "exploration_initial_eps": 1.0,
        "exploration_final_eps": 0.05,
        "max_grad_norm": 10.0,
        "random_warmup": True,
        "net_arch": None,
        "action_bins": LEVELS if isinstance(task.action_space, spaces.Box) else None,
        "action_heads": "auto",
        "double_q": False,
        "dueling": False,
        "loss": "huber",
        "average_over": 0,
    }


def without_epsilon(task: Task) -> Values:
    """The base of each preset of Bootstrapped DQN, NoisyNet and the Langevin agents."""
    return sb3_defaults(task) | {
        "learning_rate": 1e-3,
        "learning_starts": 1000,
        "batch_size": 128,
        "train_freq": 16,
        "gradient_steps": 4,
        "n_steps": 16,
        "target_update_interval": 250,
        "exploration_initial_eps": 0.0,
        "exploration_final_eps": 0.0,
        "max_grad_norm": math.inf,
        "double_q": True,
        "loss": "mse",
    }


def baseline_default(task: Task) -> Values:
    """The values of Bootstrapped DQN and NoisyNet for ordinary tasks."""
    return without_epsilon(task) | ({} if task.extractor == "none" else behind_an_extractor(task))


# The N-chain protocol of Ishfaq et al. (2024), for any agent.
PAPER: Values = {
    "learning_rate": 1e-3,
    "buffer_size": 10_000,
    "learning_starts": 32,
    "batch_size": 32,
    "train_freq": 10,
    "gradient_steps": 40,
    "n_steps": 1,
    "max_grad_norm": math.inf,
    "target_update_gradient_steps": 100,
    "random_warmup": False,
    "net_arch": [32, 32],
    "double_q": False,
    "loss": "mse",
}
LMC_PAPER: Values = {"lr_scale": "paper", "inverse_temperature": 1e8, "bias_factor": 1.0, "betas": (0.9, 0.999)}
ULMC_PAPER: Values = LMC_PAPER | {"friction": 0.1, "noise_on": "weights"}

LMC: Values = {
    "lr_scale": "adam",
    "inverse_temperature": 1e4,
    "bias_factor": 30.0,
    "betas": (0.9, 0.99),
    "weight_decay": 0.0,
}
# ULMC's momentum takes the place of Adam's. With both, the weights swing, and the maximum over actions turns that into
# values that grow without end.
ULMC: Values = LMC | {"bias_factor": 100.0, "betas": (0.0, 0.99), "friction": 100.0, "noise_on": "momentum"}


def langevin_default(task: Task) -> Values:
    """The Langevin agents' values for ordinary tasks, but for the sampler's."""
    # Torch trains a features extractor or draws from another buffer, and there one update for each step would be slow.
    updates = 16 if task.extractor == "none" and task.replay == "own" else 4
    # Long rounds share the cost of drawing from replay, which matters beside one env's step. Several get SB3's rounds.
    train_freq = 16 if task.n_envs == 1 else 4
    changes = {
        "batch_size": 64,
        "train_freq": train_freq,
        "gradient_steps": updates * train_freq // 16,
        # A table needs no longer returns, whose random actions would bias it.
        "n_steps": 1 if isinstance(task.observation_space, spaces.Discrete) else 3,
        "target_update_gradient_steps": 1,
        "tau": min(0.08 / updates * task.n_envs, 0.05),  # More envs make no more updates.
        "exploration_initial_eps": 1.0,
        "exploration_final_eps": 0.05,
        "exploration_steps": 5000,
        "max_grad_norm": 10.0,
        "average_over": 500,  # The greedy policy of the newest weights swings from one update to the next.
    }
    changes |= (_control(task) if task.is_control() else {}) | (FACTORED if task.is_factored() else {})
    if task.extractor != "none":
        changes |= behind_an_extractor(task)
    if task.extractor == "cnn" and not task.is_factored():  # Its few updates must carry a reward further.
        changes |= {"n_steps": 10}
    return replaced(without_epsilon(task), changes)


def behind_an_extractor(task: Task) -> Values:
    """The changes for a deep network. Large first steps on a bright background would switch off most of its units."""
    centred = task.extractor == "cnn" and task.replay == "own"
    return {
        "learning_rate": 2e-4,
        "warmup_updates": 200,
        "batch_size": 32,
        "input_code": "centred" if centred else "none",
    }


def every(steps: int, round_steps: int, task: Task) -> Values:
    """One update for every so many `steps` of all envs together, made in rounds of about `round_steps`."""
    train_freq = max(round(round_steps / task.n_envs), 1)
    return {"train_freq": train_freq, "gradient_steps": max(round(train_freq * task.n_envs / steps), 1)}


def _control(task: Task) -> Values:
    """The default's changes for actions that SB3's DQN can't take, where no weights need to fit its network."""
    return every(2 if task.extractor == "none" and task.replay == "own" else 4, 16, task) | {
        "learning_rate": 5e-4,
        "batch_size": 128,
        "n_steps": 3,
        "tau": 0.02,
        "net_arch": [128, 128],
        "dueling": True,
        "layer_norm": True,
        "advantage_learning": 0.5,
        "exploration_final_eps": 0.1,
    }


# With many dimensions, nearly every step has a random choice in one of them, which would bias a longer return. And the
# maximum's upward bias adds up over the dimensions, unless advantage learning keeps the best choices well ahead.
FACTORED: Values = {"n_steps": 1, "advantage_learning": 0.9, "loss": "huber", "learning_rate": 2e-3, "tau": 0.007}
