"""Langevin samplers of a posterior, with the drift and the noise both preconditioned by a bound on its curvature.

The target is exp(-β U), with U = L + ‖w‖² / (2 σ²). L is the negative log-likelihood *summed* over the data, and σ is
the standard deviation of a normal prior. For each weight, let c be the bound on L's curvature, v the velocity, and z a
standard normal. η is `lr`, μ is `momentum`, and ρ is `prior_rate`:

    Λ = c + 1/σ²        a = η (1 - μ) (c + ρ/σ²) / Λ        s² = a (1 - μ) (2 + 2μ - a) / ((1 + μ) β Λ)
    v ← μ v - a ∂U/∂w / Λ + s z        w ← w + v

A weight with much data moves by the fraction η of a Newton step. A weight with no data wanders over its prior, ρ times
as fast. If Λ is the exact curvature, as with one-hot features, this noise size s leaves no bias from the step size. If
a data point depends on several weights, the bound is loose, and the variance is too small by a fraction of at most η/2.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sb3_lmc.common.checks import InputError, integer, number
from sb3_lmc.jit.kernels import kernel
from sb3_lmc.optim._intrinsics import stack_array
from sb3_lmc.optim.noise import CHUNK, SCRATCH, draw_chunk
from sb3_lmc.optim.tensors import derive_key, normals_like, working_dtype


class Dynamics(NamedTuple):
    """η, μ, β, 1/σ² and ρ."""

    lr: float
    momentum: float
    inverse_temperature: float
    prior_precision: float
    prior_rate: float


def step_sizes(curvature: Any, dynamics: Dynamics) -> tuple[Any, Any]:
    """a / Λ and s, for a number, an array or a tensor."""
    mu, precision = dynamics.momentum, curvature + dynamics.prior_precision
    share = dynamics.lr * (1 - mu) * (curvature + dynamics.prior_rate * dynamics.prior_precision) / precision
    rate = share / precision
    return rate, (rate * (2 + 2 * mu - share) * ((1 - mu) / (1 + mu) / dynamics.inverse_temperature)) ** 0.5


_step_sizes = kernel()(step_sizes)


@kernel(_nrt=False)
def fill_step_sizes(curvature: np.ndarray, dynamics: Dynamics, rates: np.ndarray, noise_sizes: np.ndarray) -> None:
    """`step_sizes` of a flat array, in place."""
    for j in range(len(curvature)):
        rates[j], noise_sizes[j] = _step_sizes(curvature[j], dynamics)


@kernel(fastmath=False, _nrt=False)
def compiled_step(
    weights: np.ndarray,
    velocity: np.ndarray,
    gradient: np.ndarray,
    sizes: tuple[np.ndarray, np.ndarray],
    dynamics: Dynamics,
    key: int,
    counter: int,
) -> None:
    """`torch_step` on flat arrays."""
    scratch, (rates, noise_sizes) = stack_array(SCRATCH, np.float32), sizes
    for start in range(0, len(weights), CHUNK):
        w, v, g = weights[start : start + CHUNK], velocity[start:], gradient[start:]
        rate, noise_size, z = (
            rates[start:],
            noise_sizes[start:],
            scratch[draw_chunk(scratch, key, counter + start, len(w)) :],
        )
        for j in range(len(w)):
            v[j] = dynamics.momentum * v[j] - rate[j] * (g[j] + dynamics.prior_precision * w[j]) + noise_size[j] * z[j]
            w[j] += v[j]


def torch_step(
    weights: Tensor,
    velocity: Tensor,
    gradient: Tensor,
    sizes: Sequence[Tensor],
    dynamics: Dynamics,
    key: int,
    counter: int,
) -> None:
    """One step in place, with the noise from position `counter` of stream `key`.

    :param gradient: The gradient of L.
    :param sizes: What `step_sizes` gave.
    """
    (normals,), (rates, noise_sizes) = normals_like([weights], key, [counter]), sizes
    slope = gradient + dynamics.prior_precision * weights
    weights += velocity.mul_(dynamics.momentum).sub_(rates * slope).add_(noise_sizes * normals)


class PreconditionedULMC(torch.optim.Optimizer):
    """Samples a posterior from the gradient of the summed negative log-likelihood, and a bound on its curvature.

        loss = ((inputs @ weights - targets) ** 2).sum() / (2 * noise**2)
        curvature = inputs.abs().T @ inputs.abs().sum(1) / noise**2

    The gradient must be exact. A minibatch gradient adds noise of its own, which makes the spread too wide.

    :param params: Parameters, or param groups, as for any torch optimizer.
    :param lr: η, the step size as a fraction of a Newton step. Up to 1 is stable.
    :param inverse_temperature: β. 1 is the posterior, and `math.inf` finds its mode.
    :param prior_scale: σ, the standard deviation of the normal prior on each weight.
    :param prior_rate: ρ, how fast a weight with no data moves, relative to the others.
    :param seed: Fixes the noise. By default it is drawn once from torch's global generator.
    :param momentum: μ, the fraction of the velocity that a step keeps.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.5,
        inverse_temperature: float = 1.0,
        prior_scale: float = 1.0,
        prior_rate: float = 1.0,
        seed: int | None = None,
        momentum: float = 0.5,
    ) -> None:
        defaults = {"lr": lr, "inverse_temperature": inverse_temperature, "momentum": momentum}
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else integer("seed", seed)
        defaults |= {"prior_scale": prior_scale, "prior_rate": prior_rate, "noise_key": derive_key(seed)}
        self._dynamics(defaults)
        super().__init__(params, defaults | {"noise_counter": 0})

    @staticmethod
    def _dynamics(group: dict[str, Any]) -> Dynamics:
        return Dynamics(
            number("lr", group["lr"], at_least=0, below=2),
            number("momentum", group["momentum"], at_least=0, below=1),
            number("inverse_temperature", group["inverse_temperature"], above=0, allow_inf=True),
            number("prior_scale", group["prior_scale"], above=0) ** -2,
            number("prior_rate", group["prior_rate"], above=0, at_most=1),
        )

    def step(self, closure: Callable[[], Any] | None = None, *, curvatures: Sequence[Tensor] = ()) -> Any:
        """Move every parameter that has a gradient, and return the closure's loss if there is one.

        :param closure: Computes the loss and its gradients, before the step.
        :param curvatures: For each parameter in order, the bound c. The diagonal matrix of these numbers must be at
            least the Hessian, as the sums of its rows' absolute values are.
        """
        members = [(place, group, one) for place, group in enumerate(self.param_groups) for one in group["params"]]
        if [one.shape for *_, one in members] != [one.shape for one in curvatures]:
            raise InputError("`step` needs `curvatures=`, with a tensor of each parameter's shape, in their order.")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for (place, group, weights), curvature in zip(members, curvatures, strict=True):
                if weights.grad is None:
                    continue
                dynamics, state = self._dynamics(group), self.state[weights]
                if not state:
                    state["velocity"] = torch.zeros_like(weights, dtype=working_dtype(weights))
                noise = (group["noise_key"] ^ place, group["noise_counter"])
                torch_step(weights, state["velocity"], weights.grad, step_sizes(curvature, dynamics), dynamics, *noise)
                group["noise_counter"] += weights.numel()
        return loss


class PreconditionedLMC(PreconditionedULMC):
    """`PreconditionedULMC` with no momentum.

    :param params: Parameters, or param groups, as for any torch optimizer.
    :param lr: η, the step size as a fraction of a Newton step. Up to 1 is stable.
    :param inverse_temperature: β. 1 is the posterior, and `math.inf` finds its mode.
    :param prior_scale: σ, the standard deviation of the normal prior on each weight.
    :param prior_rate: ρ, how fast a weight with no data moves, relative to the others.
    :param seed: Fixes the noise. By default it is drawn once from torch's global generator.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.5,
        inverse_temperature: float = 1.0,
        prior_scale: float = 1.0,
        prior_rate: float = 1.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(params, lr, inverse_temperature, prior_scale, prior_rate, seed, momentum=0.0)
