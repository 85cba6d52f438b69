"""The action head: from a network's values to the best choices, the value of an action, and the env's actions.

Joint heads have a value for each action. Factored ones (Seyde et al. 2023) have a value q_d for each choice of each
dimension d, side by side, and Q(s, a) is the mean of q_d(s, a_d) over d. So the best action is the best choice in each.
`groups` gives each dimension's number of choices, and is empty for joint heads.
"""

import torch
from torch import Tensor

from sb3_lmc.buffers.actions import ActionNumbers, columns_of

Groups = tuple[int, ...]


def by_dimension(values: Tensor, groups: Groups) -> Tensor:
    """(..., choices) as (..., D, the most choices). Joint heads have one dimension."""
    if not groups:
        return values.unsqueeze(-2)
    return values[..., torch.as_tensor(columns_of(groups), device=values.device)]


def for_each_choice(of_dimensions: Tensor, groups: Groups) -> Tensor:
    """(..., D), with each dimension's entry repeated for its choices. For joint heads it is left to broadcast."""
    if not groups:
        return of_dimensions
    owners = [dimension for dimension, size in enumerate(groups) for _ in range(size)]
    return of_dimensions[..., torch.tensor(owners, device=of_dimensions.device)]


def outputs_of(actions: Tensor, groups: Groups) -> Tensor:
    """(batch, D): which values a batch of numbered actions takes."""
    if not groups:
        return actions.unsqueeze(1)
    return actions + torch.as_tensor(columns_of(groups)[:, 0], device=actions.device)


def best_legal(scores: Tensor, masks: Tensor | None, groups: Groups = ()) -> Tensor:
    """Each row's numbered legal action with the highest score. A legal one wins even with a score of -inf."""
    if masks is not None:
        scores = scores.clamp(min=torch.finfo(torch.float32).min).masked_fill(~masks, -torch.inf)
    return by_dimension(scores, groups).argmax(2) if groups else scores.argmax(1)


def best_values(values: Tensor, masks: Tensor | None, chooser: Tensor | None = None, groups: Groups = ()) -> Tensor:
    """Each member's value of its best legal action, from (members, batch, choices).

    :param chooser: For double Q-learning, the values that decide which is best.
    """
    ranking = (values if chooser is None else chooser).detach()
    if masks is not None:
        ranking = ranking.masked_fill(~masks, -torch.inf)
    best = by_dimension(ranking, groups).argmax(3, keepdim=True)
    return by_dimension(values, groups).gather(3, best).mean((2, 3))


def taken_values(values: Tensor, actions: Tensor, groups: Groups = ()) -> Tensor:
    """Each member's value of a batch of numbered `actions`, from (members, batch, choices)."""
    return values.gather(2, outputs_of(actions, groups).expand(len(values), -1, -1)).mean(2)


def narrowed(values: Tensor, advantage: float, masks: Tensor | None = None, groups: Groups = ()) -> Tensor:
    """Q from what advantage learning has learned, which puts each action 1 / (1 - α) times as far below the best."""
    if not advantage:
        return values
    legal = values if masks is None else values.masked_fill(~masks, -torch.inf)
    best = for_each_choice(by_dimension(legal, groups).amax(-1), groups)
    return best + (1 - advantage) * (values - best)


def choice_values(values: Tensor, masks: Tensor | None, groups: Groups) -> Tensor:
    """For each choice, the value of the best action that has it. Only the mean of the q_d is fixed by learning."""
    if not groups:
        return values
    best = by_dimension(values if masks is None else values.masked_fill(~masks, -torch.inf), groups).amax(-1)
    return best.mean(-1, keepdim=True) + (values - for_each_choice(best, groups)) / len(groups)


def env_actions(numbers: Tensor, numbering: ActionNumbers) -> Tensor:
    """`numbering.actions` in torch. Actions in float64 are on the CPU, since MPS has no such numbers."""
    if numbering.table is None and not numbering.groups:
        return numbers + numbering.start
    table = torch.as_tensor(numbering.levels if numbering.groups else numbering.table)
    numbers = numbers.cpu() if table.dtype == torch.float64 else numbers
    if not numbering.groups:
        return table.to(numbers.device)[numbers]
    return table.to(numbers.device)[outputs_of(numbers, numbering.groups)].reshape(-1, *numbering.shape)
