"""Chooses the deep preset's parts from its settings."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.configuration import Configuration, fields_of
from sb3_lmc.dqn.deep.pair_targets import PairTargets
from sb3_lmc.dqn.deep.prior_step import PriorStep
from sb3_lmc.dqn.deep.settings import DeepSettings
from sb3_lmc.dqn.deep.value_iteration import SolvedTargets
from sb3_lmc.dqn.parts import Part
from sb3_lmc.dqn.settings import MomentumSettings, SamplerSettings, Unused

_TURN_OFF = 'Set `deep_kwargs={"bounded_step": False}`'


def _is_table(settings: Configuration) -> bool:
    """Whether the network can take any value at each pair, in the env's units, and a step takes it there."""
    common, own = settings.common, settings[DeepSettings]
    is_linear = common.input_code == "tiles" and common.net_arch == [] and not common.normalize_rewards
    return (
        is_linear
        and own.pair_statistics
        and own.bounded_step
        and common.n_steps == 1
        and common.action_heads == "joint"
    )


def check(settings: Configuration, policy_kwargs: Mapping[str, Any], has_own_loss: bool) -> None:
    """Refuse what the bounded step can't work with."""
    if not settings[DeepSettings].bounded_step:
        return
    if "optimizer_class" in policy_kwargs or has_own_loss:
        raise InputError(f"The bounded step uses no optimizer or loss of yours. {_TURN_OFF}.")
    if policy_kwargs.get("activation_fn", torch.nn.ReLU) is not torch.nn.ReLU:
        raise InputError(
            f"The bounded step needs ReLU: where a unit saturates, its step grows without limit. {_TURN_OFF}, or leave "
            "out `activation_fn`."
        )
    if settings.common.layer_norm or settings.common.input_code == "auto":
        raise InputError('The bounded step takes neither `layer_norm` nor `input_code="auto"`. Turn one side off.')


def unused(settings: Configuration) -> Iterator[Unused]:
    """The settings that have no effect beside the others."""
    own = settings[DeepSettings]
    if own.solve_cycles and not _is_table(settings):
        cause = "Only a table with joint heads, pair statistics, the bounded step and one-step rewards is solved"
        yield Unused(("solve_cycles",), cause, 'Use `preset="deep"` as it is')
    if not own.prior_scale:
        yield Unused(("prior_rate",), "The weights have no prior", "Raise `prior_scale`")
    if not own.pair_statistics:
        yield Unused(("continuous_n_steps",), "Nothing tells when observations recur", "Turn `pair_statistics` on")
    elif own.continuous_n_steps and settings.common.n_steps > 1:
        cause = f"While observations don't recur, the agent sums {own.continuous_n_steps} rewards"
        yield Unused(("n_steps",), cause, 'Set `deep_kwargs={"continuous_n_steps": 0}`')
    if own.bounded_step:
        names = ("learning_rate", *fields_of(SamplerSettings, MomentumSettings), "max_grad_norm")
        yield Unused(names, "The bounded step replaces the sampler", f"{_TURN_OFF} to use the sampler")
    else:
        yield Unused(("step_fraction",), "The sampler takes whole steps", "Turn `bounded_step` on")


def parts(settings: Configuration, seed: int) -> dict[str, Part]:
    """The batch transforms and hooks that these settings ask for, by name."""
    own, found = settings[DeepSettings], dict[str, Part]()
    if own.pair_statistics or own.bounded_step:
        found["pairs"] = (SolvedTargets if own.solve_cycles and _is_table(settings) else PairTargets)(own, seed)
    if own.prior_scale:
        found["prior"] = PriorStep(own.prior_rate, settings.common.batch_size, seed, found.get("pairs"))
    return found
