"""What every learner offers, and what it is told about an update."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from sb3_lmc.buffers.batches import Batches


class UpdateRule(NamedTuple):
    """The loss, the clipping and the target's movement. The defaults are a squared TD error and a fixed target."""

    feel_good: float = 0.0
    huber: bool = False
    double_q: bool = False
    max_grad_norm: float = math.inf
    own_targets: bool = False
    """Bootstrap from the current weights, and leave the target network alone."""
    sync_period: int = 0
    """Move the target network by `tau` after every so many updates, or never if 0."""
    tau: float = 1.0
    updates_done: int = 0
    advantage: float = 0.0
    """The target loses this times the gap between the target network's best action and the one taken."""
    random_shift: int = 0
    """Each image is moved by up to this many pixels before a features extractor reads it."""


class Learner(Protocol):
    """What actors and the shell need of a learner. Its state is that of its policy and the policy's optimizer."""

    def values(self, observations: Any, held: np.ndarray | None = None, noise: np.ndarray | None = None) -> np.ndarray:
        """Q as (batch, members, actions), under a `snapshot` if one is `held`, and with the layers' `noise`.

        A snapshot must stay as it is once it has been given here, since a GPU keeps its copy.
        """

    def codes(self, observations: Any) -> tuple[np.ndarray, np.ndarray]:
        """For a network with a tile code, the (batch, K) positions and values of its nonzero inputs."""

    def snapshot(self) -> np.ndarray:
        """A copy of the trainable weights, flat."""

    def update(self, batches: Batches, rule: UpdateRule) -> tuple[float, float]:
        """Make one update for each batch. Return the mean loss, and the mean best value of the first observations."""

    def state_dict(self) -> dict[str, Any]:
        """The states of the policy and of its optimizer, as SB3's `get_parameters` names them."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load what `state_dict` gave."""
