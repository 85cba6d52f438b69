"""Weight averaging. Between calls of `learn`, Q holds a mean of its recent weights, which gives a better policy."""

from typing import Any

import numpy as np
import torch

from sb3_lmc.buffers.batches import Batches
from sb3_lmc.dqn.parts import Context, UpdateHook
from sb3_lmc.networks.any_network import trainable
from sb3_lmc.networks.edits import checksums
from sb3_lmc.persistence.interrupts import uninterrupted

Weights = dict[str, np.ndarray]
_PERIOD = 16  # updates between the weights that enter the mean
# The mean spans at most this share of all updates so far. Early in training, older weights are simply worse.
_LARGEST_SHARE = 1 / 40
_GLANCED = 32  # about how many entries of each parameter are checked for a user's edits during `learn`


def _array(weight: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16."""
    return (weight.float() if weight.dtype == torch.bfloat16 else weight).numpy(force=True)


def _read(network: Any) -> Weights:
    return {name: _array(weight) for name, weight in trainable(network).items()}


def _write(network: Any, weights: Weights) -> None:
    with torch.no_grad():
        for name, weight in trainable(network).items():
            if name in weights:
                weight.copy_(torch.as_tensor(weights[name]))


class WeightAverage(UpdateHook):
    """An exponential moving average of Q's weights. Training never uses it, and continues from the sampler's weights.

    :param span: About how many updates the average covers. At 0 the hook only restores the sampler's weights.
    :ivar sampled: The sampler's weights, which are kept here while Q holds the average.
    :ivar left: The checksums of Q when training paused. They show whether the user has edited Q since.
    :ivar seen: Checksums of some of Q's entries. They show whether a callback has edited Q between two updates.
    """

    def __init__(self, span: int) -> None:
        self.span, self.updates, self.waited = span, 0, 0
        self.mean: Weights = {}
        self.sampled: Weights = {}
        self.left: dict[str, int] | None = None
        self.seen: dict[str, int] | None = None

    def _with(self, weights: Weights) -> Weights:
        """The mean with the newest weights in it. A weight that it doesn't know is taken as it is."""
        rate, mean = self.waited / min(self.span, self.updates * _LARGEST_SHARE), {}
        for name, weight in weights.items():
            old = self.mean.get(name)
            if old is None or old.shape != weight.shape or rate >= 1:
                mean[name] = weight.copy()
            else:
                mean[name] = new = np.subtract(weight, old, out=np.empty_like(weight))
                new *= rate
                new += old
        return mean

    def _forget(self) -> None:
        self.mean, self.updates, self.waited = {}, 0, 0

    def watch(self, network: Any) -> None:
        """Record Q's checksums, because a user's code may run and edit Q before the next update."""
        self.seen = checksums(network, _GLANCED) if self.mean else None

    def notice_changes(self, network: Any) -> None:
        """Start afresh if Q has changed since `watch`."""
        if self.seen is not None and self.seen != checksums(network, _GLANCED):
            self._forget()
        self.seen = None

    def after_update(self, batches: Batches, context: Context) -> None:
        if context.network in context.converted:
            self.mean = {}
        self.updates, self.waited = self.updates + len(batches.actions), self.waited + len(batches.actions)
        if self.waited >= _PERIOD and self.span:
            self.mean, self.waited = self._with(_read(context.network)), 0

    @uninterrupted
    def pause(self, network: Any, averaged: bool) -> None:
        """Training pauses. If `averaged`, put the average into Q. Otherwise leave Q as it is."""
        self.notice_changes(network)
        if self.left is None and self.mean:
            if averaged:
                self.sampled = {name: weight.copy() for name, weight in _read(network).items()}
                _write(network, self._with(self.sampled))
            self.left = checksums(network)

    def resume(self, network: Any) -> None:
        """Put the sampler's weights back. If the user has changed Q, start afresh from that."""
        if self.left is not None:
            self._take_back(network)

    @uninterrupted
    def _take_back(self, network: Any) -> None:
        if self.left != checksums(network):
            self._forget()
        elif self.sampled:
            _write(network, self.sampled)
        if not self.span:
            self._forget()
        self.sampled, self.left = {}, None
        self.watch(network)

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("updates", "waited", "mean", "sampled", "left", "seen")}
