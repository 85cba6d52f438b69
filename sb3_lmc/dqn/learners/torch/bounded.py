"""The step bounded by curvature, which needs no step size and leaves unvisited directions alone.

With errors δ_i = Q_i - y_i, J_ij = ∂Q_i/∂w_j, and a rate c_j of 1 for first-layer weights and `SLOW_RATE` for the rest:

    w_j ← w_j - c_j Σ_i δ_i J_ij / Σ_i (|J_ij| Σ_k c_k |J_ik|)          (0 where the sum below is 0)

The denominator bounds the Gauss-Newton matrix from above. Each member's sums are its own.
"""

import torch
from torch import Tensor

from sb3_lmc.dqn.learners.protocol import SLOW_RATE, UpdateRule
from sb3_lmc.dqn.learners.torch.learner import TorchLearner
from sb3_lmc.dqn.learners.torch.losses import (
    Minibatch,
    note_errors,
    td_losses,
    weighted_mean,
)
from sb3_lmc.dqn.learners.torch.passes import joined
from sb3_lmc.networks.action_head import best_values, taken_values
from sb3_lmc.networks.ensemble import EnsembleMLP, SparseInput


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator == 0, 0, numerator / denominator)


def _descend_sparse(weight: Tensor, inputs: SparseInput, pull: Tensor, bound: Tensor) -> None:
    touched, places = inputs.positions.unique(return_inverse=True)
    compact = pull.new_zeros(len(pull), len(touched))
    signed, sizes = (compact.scatter_add(1, places, values) for values in (inputs.values, inputs.values.abs()))
    weight[touched] -= _ratio(signed.T @ pull, sizes.T @ bound)


def bounded_step(mlps: EnsembleMLP, trace: list[tuple], values: Tensor, errors: Tensor) -> None:
    """Step `mlps`, given the (members, terms) `values` and `errors`, and the `trace` of the pass that made them."""
    members, terms = values.shape
    # A row of a layer's output reaches only its own term's values, and a unit only its own member's.
    # So one backward pass gives every Jacobian: J_ij is that layer's input times its delta.
    deltas = torch.autograd.grad(values.sum(), [output for _, output in trace])
    with torch.no_grad():
        reach = values.new_zeros(terms, members)
        for layer, ((inputs, _), delta) in enumerate(zip(trace, deltas, strict=True)):
            entries = inputs.values if isinstance(inputs, SparseInput) else inputs
            norms = entries.abs().sum(-1).reshape(terms, -1) * (SLOW_RATE if layer else 1) + SLOW_RATE
            reach += (norms * delta.abs().view(terms, mlps.count, -1).sum(2)).view(terms, members, -1).sum(2)
        for layer, ((inputs, _), delta) in enumerate(zip(trace, deltas, strict=True)):
            by_member, weight = delta.view(terms, members, -1), mlps.weights[layer]
            pull, bound = (by_member * errors.T[..., None]).flatten(1), (by_member.abs() * reach[..., None]).flatten(1)
            if mlps.biases[layer].requires_grad:
                mlps.biases[layer].sub_(SLOW_RATE * _ratio(pull.sum(0), bound.sum(0)))
            if not weight.requires_grad:
                continue
            if isinstance(inputs, SparseInput):
                _descend_sparse(weight, inputs, pull, bound)
            elif layer == 0:
                weight.sub_(_ratio(inputs.T @ pull, inputs.abs().T @ bound))
            else:
                pull, bound = pull.view(terms, mlps.count, -1), bound.view(terms, mlps.count, -1)
                sums = (torch.einsum("btu,bti->tui", *pair) for pair in ((pull, inputs), (bound, inputs.abs())))
                weight.sub_(SLOW_RATE * _ratio(*sums))


class BoundedLearner(TorchLearner):
    """Takes the bounded step in torch, in place of the optimizer's. The network must have `EnsembleMLP`."""

    def _step(self, batch: Minibatch, rule: UpdateRule) -> tuple[Tensor, Tensor]:
        size, observations = len(batch.actions), batch.observations
        trace: list[tuple] = []
        if rule.feel_good:
            observations = joined(observations, batch.first_observations)
        q = self.network(observations, members=True, trace=trace)
        values = taken_values(q[:, :size], batch.actions, self.groups)
        note_errors(batch, values)
        unit = self.network.scale.unit
        loss = weighted_mean(td_losses(values, batch.targets, rule.huber, unit), batch.member_weights)
        errors, first_value = values.detach() - batch.targets, loss.new_zeros(())
        errors = errors.clamp(-unit, unit) if rule.huber else errors
        errors = errors if batch.member_weights is None else errors * batch.member_weights
        if rule.feel_good:
            # The Feel-Good term's slope, in the units in which a squared error's slope is the error.
            firsts = best_values(q[:, size:], batch.first_masks, None, self.groups)
            lift = torch.full_like(errors, -rule.feel_good * (1 if rule.huber else 0.5))
            lift = lift if batch.weights is None else lift * batch.weights
            values, errors = torch.cat([values, firsts], 1), torch.cat([errors, lift], 1)
            first_value = weighted_mean(firsts, batch.weights)
        if batch.step_fractions is not None:
            errors = errors * batch.step_fractions.repeat(errors.shape[1] // size)
        bounded_step(self.network.q_net, trace, values, errors)
        return loss, first_value
