"""Chooses the deep preset's parts from its settings."""

from collections.abc import Iterator
from typing import Any

from sb3_lmc.dqn.configuration import Configuration
from sb3_lmc.dqn.deep.posterior import Posterior
from sb3_lmc.dqn.deep.settings import DeepSettings
from sb3_lmc.dqn.parts import Part
from sb3_lmc.dqn.policy_factory import PolicyFactory
from sb3_lmc.dqn.settings import Unused

# These settings need more than a linear Q that is fitted to one-step targets.
_BEYOND_A_TABLE = ("dueling", "normalize_rewards", "advantage_learning", "explore_share", "average_over")
_OF_MINIBATCHES = (
    *("batch_size", "tau", "target_update_interval", "target_update_gradient_steps", "double_q", "loss"),
    *("max_grad_norm", "even_replay", "best_share", "prioritized_replay", "resample", "layer_norm"),
    *("bias_factor", "betas", "eps", "weight_decay", "noise_on", "random_shift"),
)


def obstacle(settings: Configuration, is_factored: bool = False) -> str | None:
    """The name of a setting that rules out sampling a linear Q's posterior from counts, or None if none does."""
    common = settings.common
    found = {
        "input_code": common.input_code != "tiles",
        "net_arch": common.net_arch != [],
        "n_steps": common.n_steps > 1,
        "action_heads": is_factored,
        "prior_scale": not settings[DeepSettings].prior_scale,
        "lr_scale": settings.values["lr_scale"] != "curvature",
    }
    return next((name for name in (*found, *_BEYOND_A_TABLE) if found.get(name, settings.flat[name])), None)


def why_not_counted(settings: Configuration, is_factored: bool, foreign: str | None) -> str:
    """The warning for an agent that was to sample from counts, and can't."""
    name = obstacle(settings, is_factored)
    cause = f"`{name}` is {settings.flat[name]!r}" if name else foreign
    return (
        f"The deep preset can't sample a linear Q's posterior, because {cause}. It keeps no counts, and trains on "
        'minibatches instead, which explores far less. Use "MlpPolicy" with the preset\'s own settings, or '
        '`preset="explore"`.'
    )


def unused(settings: Configuration) -> Iterator[Unused]:
    """The settings that have no effect beside the others."""
    if settings[DeepSettings].counted and not obstacle(settings):
        cause = "The deep preset takes exact gradients from its counts"
        yield Unused(_OF_MINIBATCHES, cause, 'Leave that out, or use `preset="explore"`')
    else:
        yield Unused(
            ("prior_period", "work", "feel_good_on"),
            "No posterior is sampled from counts",
            'Use `preset="deep"` with its own settings',
        )


def parts(
    settings: Configuration, seed: int, factory: PolicyFactory, earlier: Any, foreign: str | None
) -> dict[str, Part]:
    """The posterior, if these settings ask for it and allow it. One that the agent has already keeps its counts."""
    if not settings[DeepSettings].counted or obstacle(settings, factory.head.factored) or foreign:
        return {}
    posterior = earlier or Posterior(settings, seed, factory.policy.q_net)
    posterior.configure(settings, seed)
    return {"posterior": posterior}
