"""Several MLPs on one input, computed together: the Q head behind chains, heads, dueling and noisy layers."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


def is_exporting() -> bool:
    """Whether torch is recording a graph, which may hold only plain operators."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


class SparseInput(NamedTuple):
    """A batch of mostly zero vectors, as some entries' (batch, K) values and their (batch, K) or (K,) positions."""

    positions: Tensor
    values: Tensor


class EnsembleMLP(nn.Module):
    """T MLPs with the same layer sizes and input. Their outputs are laid side by side.

    The first layer's weight is (inputs, T * units), so that a sparse input reads whole rows. Later weights are
    (T, units, inputs). Every bias is (T * units,).

    :param sizes: The input size, then each layer's units in one MLP.
    :param prior_scale: If positive, first-layer weights start as N(0, prior_scale²), later ones as N(0, 1/inputs)
        and biases as 0. Otherwise all start as in `nn.Linear`.
    :param sigma: If given, the layers are NoisyNet's, with factorised noise of this initial scale.
    :param layer_norm: Normalise each hidden layer before its activation, with no gain. The outputs start near 0.
    :param active: With `layer_norm`, how many inputs are taken to be nonzero as the first layer is drawn.
    :param count: T.
    :param activation_fn: The hidden layers' activation.
    """

    layer_norm = False  # for a network that was pickled whole

    def __init__(
        self,
        count: int,
        sizes: Sequence[int],
        activation_fn: type[nn.Module],
        prior_scale: float = 0.0,
        sigma: float | None = None,
        layer_norm: bool = False,
        active: int | None = None,
    ) -> None:
        super().__init__()
        self.count, self.sizes, self.layer_norm = count, list(sizes), layer_norm
        # The compiled learner relies on this order: the spreads follow the means, and mirror them.
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        self.weight_spreads, self.bias_spreads = nn.ParameterList(), nn.ParameterList()
        self.activations = nn.ModuleList(activation_fn() for _ in sizes[2:])
        for layer, (inputs, units) in enumerate(itertools.pairwise(sizes)):
            weight = torch.empty((count, units, inputs) if layer else (inputs, count * units))
            bias, bound = torch.zeros(count * units), 1 / math.sqrt(inputs)
            if prior_scale > 0:
                weight.normal_(0, bound if layer else prior_scale)
            elif layer_norm:
                weight.normal_(
                    0, 1e-3 if layer == len(sizes) - 2 else bound if layer else 0.5 / math.sqrt(active or inputs)
                )
                # The norm would hide the size of dense inputs, but for biases that are about as large.
                bias.normal_(0, 0.05 if active else 1).mul_(layer == 0 < len(sizes) - 2)
            else:
                weight.uniform_(-bound, bound)
                bias.uniform_(-bound, bound)
            self.weights.append(weight)
            self.biases.append(bias)
            if sigma is not None:
                self.weight_spreads.append(torch.full_like(weight, sigma * bound))
                self.bias_spreads.append(torch.full_like(bias, sigma * bound))
        self.noise_size = 0 if sigma is None else sum(sizes[:-1]) + sum(sizes[1:])

    def by_mlp(self) -> list[tuple[nn.Parameter, int]]:
        """Each parameter, with the number of runs in which its entries pass through all the MLPs in turn."""
        firsts = [self.weights[0], *list(self.weight_spreads)[:1]]
        return [(p, self.sizes[0] if any(p is first for first in firsts) else 1) for p in self.parameters()]

    def effective(self, noise: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        """Each layer's weight and bias. `noise` holds each layer's factors: first its inputs', then its units'."""
        layers = list(zip(self.weights, self.biases, strict=True))
        if noise is not None:
            factors = noise.split([size for pair in itertools.pairwise(self.sizes) for size in pair])
            for layer, (weight, bias) in enumerate(layers):
                inputs, units = factors[2 * layer : 2 * layer + 2]
                product = torch.outer(units, inputs) if layer else torch.outer(inputs, units)
                layers[layer] = (weight + self.weight_spreads[layer] * product, bias + self.bias_spreads[layer] * units)
        return layers

    def forward(self, inputs: Tensor | SparseInput, noise: Tensor | None = None) -> Tensor:
        """The outputs, (batch, T * output units)."""
        hidden = inputs
        for layer, (weight, bias) in enumerate(self.effective(noise)):
            if isinstance(hidden, SparseInput) and hidden.positions.ndim == 1:
                output = hidden.values @ weight.index_select(0, hidden.positions)
            elif isinstance(hidden, SparseInput) and is_exporting():
                output = (weight[hidden.positions] * hidden.values[..., None]).sum(1)
            elif isinstance(hidden, SparseInput):
                output = nn.functional.embedding_bag(
                    hidden.positions, weight, per_sample_weights=hidden.values, mode="sum"
                )
            elif layer == 0:
                output = hidden @ weight
            else:
                hidden = hidden.reshape(-1, self.sizes[layer])
                hidden = nn.functional.layer_norm(hidden, [self.sizes[layer]]) if self.layer_norm else hidden
                hidden = self.activations[layer - 1](hidden)
                hidden = hidden.reshape(-1, self.count, self.sizes[layer])
                output = torch.einsum("bti,tui->btu", hidden, weight).flatten(1)
            hidden = output = output + bias
        return output
