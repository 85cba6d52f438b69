"""What a buffer hands to a learner: all the batches of a `train()` call, as plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sb3_lmc.buffers.store import Observation
from sb3_lmc.common.checks import InputError

CURRENT, NEXT, FIRST = range(3)


@dataclass
class Batches:
    """G batches of B transitions. Observations are referred to by index, so one that recurs is read only once.

    The target of a transition is `returns + discounts * value of its NEXT observation`.
    """

    rows: np.ndarray  # (R,) the distinct observations, as `read` knows them
    read: Callable[[np.ndarray], Observation]  # rows -> observations, normalised as the network sees them
    observations: np.ndarray  # (2 or 3, G, B) positions in `rows`: CURRENT, NEXT and, if asked for, FIRST
    actions: np.ndarray  # (G, B) int64, counted from 0. For factored heads, (G, B, dimensions).
    returns: np.ndarray  # (G, B) float32
    discounts: np.ndarray  # (G, B) float32, 0 after termination
    slots: np.ndarray | None = None  # (G, B) where in the buffer each transition is
    hot_positions: np.ndarray | None = None  # (R,) set when the observations are one-hot
    masks: np.ndarray | None = None  # (2, G, B, actions) the legal actions at NEXT and at FIRST
    member_weights: np.ndarray | None = None  # (G, B, members) float32, each member's weight in each loss term
    target_offsets: np.ndarray | None = None  # (G, B, members) float32, added to each member's target
    noise: np.ndarray | None = None  # (G, 2, size) float32, for noisy layers: the online network's, the target's
    weights: np.ndarray | None = None  # (G, B) float32, each transition's importance weight
    errors: np.ndarray | None = (
        None  # (G, B) float32. An optional output: the absolute TD errors, averaged over members.
    )
    current_masks: np.ndarray | None = None  # (G, B, actions) the legal actions at CURRENT, if the update needs them
    futures: np.ndarray | None = None  # (G, B) float32. An optional output: the values that the targets bootstrap from.
    margins: np.ndarray | None = None  # (G, B) float32, how far each action should lead all others, or 0

    @property
    def shape(self) -> tuple[int, int]:
        """(G, B)."""
        return self.actions.shape[:2]

    def conform(self, members: int, actions: int | None, noise_size: int, dimensions: int = 0) -> None:
        """Give each array its shape and dtype, or refuse it. A subclass's hook or buffer may have set any of them.

        :param members: The network's chains or heads.
        :param actions: Its number of actions, or None to read that from the masks.
        :param noise_size: How many noise values its noisy layers take.
        :param dimensions: The number of action dimensions if its heads are factored, or else 0.
        """
        shape = self.shape
        self.observations = _conformed("observations", self.observations, (len(self.observations), *shape), np.int64)
        self.actions = _conformed("actions", self.actions, (*shape, dimensions) if dimensions else shape, np.int64)
        self.returns = _conformed("returns", self.returns, shape)
        self.discounts = _conformed("discounts", self.discounts, shape)
        if not (self.weights is self.errors is self.futures is self.margins is None):
            for name in ("weights", "errors", "futures", "margins"):
                if (array := getattr(self, name)) is not None:
                    setattr(self, name, _conformed(name, array, shape))
        if self.member_weights is not None:
            self.member_weights = _conformed("member_weights", self.member_weights, (*shape, members))
        if self.target_offsets is not None:
            self.target_offsets = _conformed("target_offsets", self.target_offsets, (*shape, members))
        if self.masks is not None:
            self.masks = _conformed("masks", self.masks, (2, *shape, actions or self.masks.shape[-1]), np.bool_)
        if self.current_masks is not None:
            wanted = (*shape, actions or self.current_masks.shape[-1])
            self.current_masks = _conformed("current_masks", self.current_masks, wanted, np.bool_)
        if self.noise is not None:
            self.noise = _conformed("noise", self.noise, (shape[0], 2, noise_size or -1))


def _conformed(name: str, array: Any, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    if getattr(array, "shape", None) != shape:
        try:
            array = np.broadcast_to(array, shape).copy()
        except ValueError:
            raise InputError(f"A batch's `{name}` must have shape {shape}, not {np.shape(array)}.") from None
    return np.ascontiguousarray(array, dtype)


def from_samples(samples: Any, gamma: float) -> Batches:
    """One batch from the `sample()` of a buffer that is not ours, such as HER. It may have a field `weights`."""

    def join(current: Any, following: Any) -> np.ndarray:
        return np.concatenate([current.cpu().numpy(), following.cpu().numpy()])

    def per_transition(values: Any, dtype: type) -> np.ndarray:
        return torch.as_tensor(values).detach().cpu().numpy().astype(dtype).reshape(1, -1)

    def read(rows: np.ndarray) -> Observation:
        return {key: part[rows] for key, part in table.items()} if isinstance(table, dict) else table[rows]

    table: Observation
    if isinstance(samples.observations, dict):
        table = {key: join(part, samples.next_observations[key]) for key, part in samples.observations.items()}
    else:
        table = join(samples.observations, samples.next_observations)
    given, weights = getattr(samples, "discounts", None), getattr(samples, "weights", None)
    discounts = (1 - samples.dones) * (gamma if given is None else given)
    size, actions = len(samples.actions), per_transition(samples.actions, np.int64)
    rows = np.arange(2 * size)
    return Batches(
        rows=rows,
        read=read,
        observations=rows.reshape(2, 1, -1),
        actions=actions if actions.size == size else actions.reshape(1, size, -1),
        returns=per_transition(samples.rewards, np.float32),
        discounts=per_transition(discounts, np.float32),
        weights=None if weights is None else per_transition(weights, np.float32),
    )
