"""Chooses the explorer's parts from its settings."""

from collections.abc import Iterator

import torch

from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.dqn.configuration import Configuration, fields_of
from sb3_lmc.dqn.explore.counting import Counter
from sb3_lmc.dqn.explore.intrinsic_value import Explorer
from sb3_lmc.dqn.explore.settings import ExploreSettings
from sb3_lmc.dqn.parts import Part
from sb3_lmc.dqn.policy_factory import PolicyFactory
from sb3_lmc.dqn.settings import Unused
from sb3_lmc.dqn.survey import Survey
from sb3_lmc.networks.any_network import trainable

# These act on Q and on the task's episodes, with or without an explorer.
OF_Q = ("loop_breaker", "novelty_weight", "idle_cost", "imitation_margin")


def unused(settings: Configuration) -> Iterator[Unused]:
    """The settings that have no effect beside the others."""
    own = settings[ExploreSettings]
    if not own.explore_share:
        used = {
            "explore_share",
            "explorer_kwargs",
            *["state_key", "memory"] * own.is_on(),
            *OF_Q,
            *["discovery_bonus"] * bool(own.novelty_weight),
        }
        names = tuple(sorted(fields_of(ExploreSettings).keys() - used))
        yield Unused(names, "There are no exploring episodes", 'Use `preset="explore"`, or raise `explore_share`')
    if own.imitation_margin and not settings.common.best_share:
        yield Unused(("imitation_margin",), "The agent keeps no best episodes", "Raise `best_share`")
    if own.explore_share == 1:
        yield Unused(("step_back",), "Every episode is an exploring one", "Lower `explore_share`")
    if own.is_on() and settings.common.resample == "episode":
        yield Unused(("resample",), "The explorer acts with the newest weights", 'Set `resample="step"`')


def parts(
    settings: Configuration, seed: int, factory: PolicyFactory, survey: Part | None, earlier: Part | None
) -> dict[str, Part]:
    """The explorer, if these settings need one or the agent has one already. That keeps what it has learned."""
    own = settings[ExploreSettings]
    if not isinstance(survey, Survey) or not (earlier or own.is_on()):
        return {}
    numbering = ActionNumbers(factory.action_space, settings.common.action_bins, settings.common.action_heads)
    explorer = (
        earlier if isinstance(earlier, Explorer) else Explorer(own, Counter(own, numbering, seed, factory.verbose))
    )
    explorer.settings = own
    explorer.counter.configure(own, survey)
    if own.explore_share and explorer.policy is None:
        # The intrinsic value network has the layers and the features extractor of Q, but one member, and Adam.
        explorer.policy = factory.build_another(members=1, prior_scale=0.0)
        weights = trainable(explorer.policy.q_net).values()
        explorer.policy.optimizer = torch.optim.Adam(weights, own.explorer_learning_rate, eps=1e-7)
    if explorer.policy is not None:
        explorer.policy.precision = settings.common.precision
    return {"explorer": explorer}
