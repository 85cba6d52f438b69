"""One description of a sampler's update, read by the torch path and, as a vector, by the kernel."""

from typing import NamedTuple

OVERDAMPED, EULER, SEMI_IMPLICIT, NOISE_ON_WEIGHTS = range(4)


class Rule(NamedTuple):
    """The constants of one step. `kernels.sampler_step` gives the equations, and reads the fields in this order."""

    dynamics: int
    preconditioned: bool
    lr: float
    noise_size: float
    keep: float
    """The share of the momentum that friction leaves: 1 - friction * lr."""
    weight_decay: float
    bias_factor: float
    beta1: float
    beta2: float
    eps: float
    preconditions_noise: bool = False
    """Whether the noise is preconditioned as the gradient is. Only the torch implementation supports that."""
