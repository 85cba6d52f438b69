"""What every learner is told about an update, beside its batches and the optimizer's own settings."""

from typing import NamedTuple

# The bounded step's rate for later layers and for biases. First-layer weights have rate 1.
SLOW_RATE = 0.01


class UpdateRule(NamedTuple):
    """The loss, the clipping and the target's movement. A field without a note comes from the agent's settings."""

    feel_good: float
    huber: bool
    double_q: bool
    max_grad_norm: float
    bounded: bool
    """Take the step bounded by curvature, in place of the optimizer's."""
    own_targets: bool
    """Bootstrap from the current weights, and leave the target network alone."""
    sync_period: int
    """Move the target network by `tau` after every so many updates, or never if 0."""
    tau: float
    updates_done: int
    advantage: float = 0.0
    """The target loses this times the gap between the target network's best action and the one taken."""
