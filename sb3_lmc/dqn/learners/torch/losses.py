"""Targets and losses in torch. Q-values are (members, batch, actions), and masks (batch, actions)."""

from typing import NamedTuple

import torch
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_lmc.dqn.learners.protocol import UpdateRule
from sb3_lmc.dqn.learners.torch.passes import distinct_rows, is_plain_cnn, joined
from sb3_lmc.networks.action_head import Groups, best_values, by_dimension, outputs_of, taken_values
from sb3_lmc.networks.any_network import head_of, member_values, scale_of


class Minibatch(NamedTuple):
    """One batch on the model's device, as `compute_loss` gets it."""

    observations: PyTorchObs
    actions: Tensor  # (batch,), or (batch, dimensions) for factored heads, counted from 0
    targets: Tensor  # (members, batch)
    first_observations: PyTorchObs | None  # None without the Feel-Good term
    first_masks: Tensor | None
    member_weights: Tensor | None  # (members, batch), with the importance weights multiplied in
    noise: Tensor | None  # for noisy layers
    weights: Tensor | None = None  # (batch,), the importance weights
    errors: Tensor | None = None  # (batch,), which `td_loss` fills for prioritized replay
    margins: Tensor | None = None  # (batch,), how far each action should lead all others, or 0
    masks: Tensor | None = None  # the legal actions, if `margins` need them


def td_losses(values: Tensor, targets: Tensor, huber: bool, unit: float = 1.0) -> Tensor:
    """Huber's loss turns from quadratic to linear at an error of `unit`, which is that of the value scale."""
    if huber:
        return torch.nn.functional.huber_loss(values, targets, reduction="none", delta=unit)
    return torch.nn.functional.mse_loss(values, targets, reduction="none")


def margin_losses(
    values: Tensor, actions: Tensor, margins: Tensor, masks: Tensor | None, groups: Groups = ()
) -> Tensor:
    """The square of what each choice lacks of its margin over the best other legal one (Hester et al. 2018)."""
    taken = outputs_of(actions, groups)
    is_rival = torch.ones_like(values[0], dtype=torch.bool).scatter_(1, taken, False)
    rivals = values.masked_fill(~(is_rival if masks is None else is_rival & masks), -torch.inf)
    leads = values.gather(2, taken.expand(len(values), -1, -1)) - by_dimension(rivals, groups).max(3).values
    return (margins[:, None] - leads).relu().square().mean(2) * (margins > 0)


def weighted_mean(terms: Tensor, weights: Tensor | None) -> Tensor:
    return (terms if weights is None else terms * weights).mean()


def note_errors(batch: Minibatch, values: Tensor) -> None:
    """Fill in the batch's `errors`, if it wants them, from the `values` of its actions."""
    if batch.errors is not None:
        batch.errors.copy_((values.detach() - batch.targets).abs().mean(0))


def _current_and_first_values(network: nn.Module, batch: Minibatch) -> tuple[Tensor, Tensor | None]:
    if batch.first_observations is None:
        return member_values(network, batch.observations, batch.noise), None
    if not is_plain_cnn(network):
        current = member_values(network, batch.observations, batch.noise)
        return current, member_values(network, batch.first_observations, batch.noise)
    # Episodes begin in few ways, and one pass reads and writes the wide layer's weights once.
    firsts, places = distinct_rows(batch.first_observations)
    both, size = member_values(network, joined(batch.observations, firsts), batch.noise), len(batch.actions)
    return both[:, :size], both[:, size:] if places is None else both.index_select(1, size + places)


def td_loss(network: nn.Module, batch: Minibatch, rule: UpdateRule) -> tuple[Tensor, Tensor]:
    """The mean TD loss, and the mean best value of the first observations, which `rule.feel_good` rewards."""
    current, firsts = _current_and_first_values(network, batch)
    groups = head_of(network).groups
    values = taken_values(current, batch.actions, groups)
    note_errors(batch, values)
    loss = weighted_mean(td_losses(values, batch.targets, rule.huber, scale_of(network).unit), batch.member_weights)
    if batch.margins is not None:
        loss = loss + margin_losses(current, batch.actions, batch.margins, batch.masks, groups).mean()
    if firsts is None:
        return loss, loss.new_zeros(())
    return loss, weighted_mean(best_values(firsts, batch.first_masks, None, groups), batch.weights)
