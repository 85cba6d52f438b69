"""A recipe specifies an agent: the settings that it takes, and the parts that they choose. It holds no state."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.actors import Actor, SampleActor
from sb3_lmc.dqn.averaging import WeightAverage
from sb3_lmc.dqn.configuration import Configuration, Values, fields_of
from sb3_lmc.dqn.deep import recipe as deep
from sb3_lmc.dqn.deep.actor import ChainActor
from sb3_lmc.dqn.deep.posterior import Posterior
from sb3_lmc.dqn.deep.settings import DeepArguments, DeepSettings
from sb3_lmc.dqn.explore import recipe as explore
from sb3_lmc.dqn.explore.actor import ExplorerActor
from sb3_lmc.dqn.explore.intrinsic_value import Explorer
from sb3_lmc.dqn.explore.settings import ExploreArguments, ExploreSettings
from sb3_lmc.dqn.parts import HeadMasks, LayerNoise, Part
from sb3_lmc.dqn.policy_factory import PolicyFactory
from sb3_lmc.dqn.settings import (
    ChainSettings,
    CommonSettings,
    HeadSettings,
    MomentumSettings,
    NoiseSettings,
    PartSettings,
    SamplerSettings,
    Unused,
)
from sb3_lmc.dqn.survey import Survey
from sb3_lmc.networks.any_network import noise_size
from sb3_lmc.networks.q_network import Head

Parts = dict[str, Part]
_MEASURED = ("auto", "centred")


class Recipe:
    """Plain DQN.

    :param more: The groups of settings that the agent takes beyond those of every agent.
    """

    offline: ClassVar[Values] = {}
    """The changes to its settings for learning from a fixed replay."""

    def __init__(self, *more: type[PartSettings]) -> None:
        self.kinds: tuple[type[PartSettings], ...] = (CommonSettings, *more)

    def check(self, settings: Configuration) -> None:
        """Refuse settings that can't work together."""

    def warnings(
        self, settings: Configuration, policy_kwargs: Mapping[str, Any], given: Values, earlier: Mapping[str, Any]
    ) -> Iterator[str]:
        """What to say of the `given` settings, which have replaced `earlier` ones: some may have no effect."""
        names = {*given, *(key for value in given.values() if type(value) is dict for key in value)}
        for unused, cause, fix in self.unused(settings, policy_kwargs):
            if listed := [f"`{name}`" for name in unused if name in names and settings.flat[name] is not None]:
                yield f"{cause}, and ignores {', '.join(listed)}. {fix}."
        period, tau = settings.common.target_update_gradient_steps or 0, settings.common.tau
        if tau < 1 and "tau" not in given and period > (earlier.get("target_update_gradient_steps") or period):
            yield (
                f"The target network now moves by `tau={tau:g}` of the way once in {period} updates, which is slow. "
                "Give `tau` too: 1 makes each move a whole copy."
            )

    def unused(self, settings: Configuration, policy_kwargs: Mapping[str, Any]) -> Iterator[Unused]:
        """The settings that have no effect beside the others."""
        common = settings.common
        if not common.prioritized_replay:
            names = ("priority_exponent", "importance_exponent")
            yield Unused(names, "Replay is not prioritized", "Set `prioritized_replay=True`")
        if common.exploration_initial_eps == common.exploration_final_eps == 0:
            names = ("exploration_fraction", "exploration_steps")
            yield Unused(names, "The agent has no ε", "Set `exploration_initial_eps`")

    def head(self, settings: Configuration) -> Head:
        """What follows the features extractor."""
        common = settings.common
        return Head(
            dueling=common.dueling,
            layer_norm=common.layer_norm,
            tiles=common.input_code == "tiles",
            codes=common.input_code == "auto",
            centred=common.input_code == "centred",
        )

    def needs_own_replay(self, settings: Configuration) -> list[str]:
        """The settings in use that need more of a batch than a buffer's `sample` gives."""
        names = ("prioritized_replay", "use_action_masks", "best_share", "normalize_rewards")
        return [*filter(settings.flat.get, names), *["input_code"] * (settings.common.input_code in _MEASURED)]

    def seeks_rare_rewards(self, settings: Configuration) -> bool:
        """Whether a long time without a reward is to be expected."""
        return False

    def parts(
        self, settings: Configuration, seed: int, factory: PolicyFactory, earlier: Parts, foreign: str | None
    ) -> Parts:
        """The batch transforms and hooks by name, in the order in which they act.

        :param earlier: The parts that these replace. The trainer hands on their state.
        :param foreign: In words, a buffer, optimizer or loss of the user's that only minibatches can work with.
        """
        common, parts = settings.common, Parts()
        if common.input_code in _MEASURED or common.normalize_rewards:
            parts["survey"] = Survey(common, rescales=False, needs_roles=False)
        if size := noise_size(factory.policy.q_net):
            parts["noise"] = LayerNoise(size)
        return parts

    def actor(
        self, settings: Configuration, parts: Parts, draw_member: Callable[[np.random.Generator], int | None]
    ) -> Actor:
        """The part that turns Q-values into actions."""
        noise = parts.get("noise")
        size = noise.size if isinstance(noise, LayerNoise) else 0
        return SampleActor(draw_member, size, settings.common.resample == "episode")


class BootstrapRecipe(Recipe):
    """Several heads, each with its own prior network and its own share of the data."""

    def __init__(self, *more: type[PartSettings]) -> None:
        super().__init__(HeadSettings, *more)

    def head(self, settings: Configuration) -> Head:
        own, head = settings[HeadSettings], super().head(settings)
        return replace(head, members=own.n_heads, shared_torso=own.shared_torso, prior_network_scale=own.prior_scale)

    def needs_own_replay(self, settings: Configuration) -> list[str]:
        return ["mask_probability"] * (settings[HeadSettings].mask_probability < 1) + super().needs_own_replay(settings)

    def parts(
        self, settings: Configuration, seed: int, factory: PolicyFactory, earlier: Parts, foreign: str | None
    ) -> Parts:
        own, parts = settings[HeadSettings], super().parts(settings, seed, factory, earlier, foreign)
        return parts | ({"masks": HeadMasks(own, seed)} if own.mask_probability < 1 else {})


class NoisyRecipe(Recipe):
    """Layers with learned noise."""

    def __init__(self, *more: type[PartSettings]) -> None:
        super().__init__(NoiseSettings, *more)

    def head(self, settings: Configuration) -> Head:
        return replace(super().head(settings), sigma=settings[NoiseSettings].sigma)


class LangevinRecipe(Recipe):
    """Chains of a Langevin sampler, with the Feel-Good term and the parts of the explore and deep presets."""

    offline: ClassVar[Values] = {"explore_share": 0.0, "explorer_kwargs": {"novelty_weight": 0.0}}

    def __init__(self, *more: type[PartSettings]) -> None:
        super().__init__(SamplerSettings, *more, ChainSettings, ExploreArguments, DeepArguments)

    def check(self, settings: Configuration) -> None:
        if settings[SamplerSettings].lr_scale != "paper" and not 0 < settings[MomentumSettings].friction < 2000:
            raise InputError(
                "Each step loses `friction` / 1000 of the momentum, so `friction` must be above 0 and below 2000. "
                'For the values of the published equations, give `lr_scale="paper"` too.'
            )

    def warnings(
        self, settings: Configuration, policy_kwargs: Mapping[str, Any], given: Values, earlier: Mapping[str, Any]
    ) -> Iterator[str]:
        yield from super().warnings(settings, policy_kwargs, given, earlier)
        if settings[SamplerSettings].lr_scale == "curvature" and 0 < settings.at("learning_rate", 1) < 0.05:
            yield "The deep preset's `learning_rate` is a share of a Newton step, and this is too slow. Leave it out."

    def unused(self, settings: Configuration, policy_kwargs: Mapping[str, Any]) -> Iterator[Unused]:
        yield from super().unused(settings, policy_kwargs)
        yield from explore.unused(settings)
        yield from deep.unused(settings)
        chains, preconditions = settings[DeepSettings], settings[SamplerSettings].bias_factor > 0
        has_optimizer = "optimizer_class" in policy_kwargs
        if chains.rescale and chains.prior_scale:
            yield Unused(("rescale",), "The prior is on Q's own weights", "Leave it out")
        if has_optimizer:
            names = tuple(fields_of(SamplerSettings, MomentumSettings))
            yield Unused(names, "`optimizer_class` replaces the sampler", "Put its own settings in `optimizer_kwargs`")
        elif not preconditions:
            yield Unused(("betas", "eps"), "The sampler is not preconditioned", "Raise `bias_factor`")

    def head(self, settings: Configuration) -> Head:
        own = settings[DeepSettings]
        return replace(
            super().head(settings),
            members=own.n_chains,
            units_per_action=own.units_per_action,
            prior_scale=own.prior_scale,
            frozen_features=own.counted,
        )

    def needs_own_replay(self, settings: Configuration) -> list[str]:
        names = ("feel_good", "explore_share", *explore.OF_Q)
        return [*filter(settings.flat.get, names), *super().needs_own_replay(settings)]

    def seeks_rare_rewards(self, settings: Configuration) -> bool:
        return settings[ExploreSettings].is_on() or settings[ChainSettings].prior_scale > 0

    def parts(
        self, settings: Configuration, seed: int, factory: PolicyFactory, earlier: Parts, foreign: str | None
    ) -> Parts:
        own = settings[DeepSettings]
        parts = super().parts(settings, seed, factory, earlier, foreign)
        parts |= deep.parts(settings, seed, factory, earlier.get("posterior"), foreign)
        if own.counted and "posterior" not in parts:
            warnings.warn(deep.why_not_counted(settings, factory.head.factored, foreign), stacklevel=1)
        explores = settings[ExploreSettings].is_on() or "explorer" in earlier
        if (rescales := own.rescale and not own.prior_scale) or explores:
            parts.pop("survey", None)
            parts = {"survey": Survey(settings.common, rescales, explores), **parts}  # It acts first.
        if own.average_over:
            parts["average"] = WeightAverage(own.average_over)
        return parts | explore.parts(settings, seed, factory, parts.get("survey"), earlier.get("explorer"))

    def actor(
        self, settings: Configuration, parts: Parts, draw_member: Callable[[np.random.Generator], int | None]
    ) -> Actor:
        if isinstance(posterior := parts.get("posterior"), Posterior):
            return ChainActor(posterior)
        if isinstance(explorer := parts.get("explorer"), Explorer):
            return ExplorerActor(explorer)
        return super().actor(settings, parts, draw_member)
