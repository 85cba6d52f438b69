"""Makes each update in coordinates in which rewards and real-valued observations are of order 1.

The network stays SB3's, in the env's units. Its first and last layers are converted for the length of an update and
then converted back, so that Q is the same function before and after a change of scale.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_lmc.buffers.batches import Batches
from sb3_lmc.dqn.learners.cache import LearnerCache
from sb3_lmc.dqn.learners.compiled.support import has_its_layers
from sb3_lmc.dqn.learners.protocol import Learner, UpdateRule
from sb3_lmc.dqn.parts import Part
from sb3_lmc.networks.edits import first_edit
from sb3_lmc.networks.ensemble import EnsembleMLP
from sb3_lmc.networks.q_network import QNetwork

_GROWTH = 1.5  # scales are measured again each time that the updates have grown by this factor
_LARGEST = 128  # no return counts as more units than this, however small the usual one is
_MOST_INPUTS = 1024
# A coordinate that has hardly moved yet must not be magnified without limit. It is taken to span at least this share
# of its bounds, or of 1 if that is less.
_LEAST_SPAN = 1 / 32


class Edges(NamedTuple):
    """Views of a network's first layer, with its weight as (units, inputs), and of its last. NumPy's on the CPU."""

    weight: Any
    bias: Any
    last: tuple[Any, Any]
    space: spaces.Box | None
    """The observations, if the first layer reads them as they are."""

    def like(self, array: np.ndarray) -> Any:
        """`array` as a tensor on the layers' device, or as it is if they are NumPy's."""
        return array if isinstance(self.bias, np.ndarray) else torch.as_tensor(array, device=self.bias.device)

    def fingerprint(self) -> tuple[float, float]:
        """Two sums that change when the weights do."""
        return float(self.weight.sum()), float(self.last[0].sum())


def _edges_of(network: Any) -> Edges | None:
    if type(network) is not QNetwork or network.head.prior_scale or not has_its_layers(network):
        return None
    layers: Any = network.q_net
    space = network.observation_space
    if first_edit([network, *layers.modules(), *layers.parameters()]):
        return None
    if isinstance(layers, EnsembleMLP):
        tensors = [layers.weights[0].T, layers.biases[0], layers.weights[-1], layers.biases[-1]]
    else:
        tensors = [layers[0].weight, layers[0].bias, layers[-1].weight, layers[-1].bias]
    if any(tensor.dtype != torch.float32 for tensor in tensors):
        return None
    weight, bias, *last = (tensor.detach().numpy() if tensor.is_cpu else tensor.detach() for tensor in tensors)
    extractor = network.features_extractor
    is_plain = type(extractor) is FlattenExtractor and not first_edit(extractor.modules())
    is_vector = isinstance(space, spaces.Box) and not is_image_space(space) and network.features_dim <= _MOST_INPUTS
    reads = is_plain and is_vector and network.code is None
    return Edges(weight, bias, (last[0], last[1]), space if reads else None)  # type: ignore[arg-type]


def edges_of(policy: Any) -> tuple[Edges, Edges] | None:
    """Q's and its target's. None if they are not known to be plain layers, or a user's hook would see the change."""
    online, target = _edges_of(policy.q_net), _edges_of(policy.q_net_target)
    shared = len(list(policy.parameters())) < 2 * len(list(policy.q_net.parameters()))
    watched = first_edit([policy.optimizer])
    return None if online is None or target is None or shared or watched else (online, target)


def _power_of_two(size: Any) -> Any:
    """Multiplying by one is exact."""
    return np.exp2(np.round(np.log2(size)))


@contextlib.contextmanager
def _standard_inputs(edges: tuple[Edges, Edges], reading: np.ndarray, target_moves: bool) -> Iterator[None]:
    """Meanwhile the first layers take (observation - centre) / spread, the two rows of `reading`."""
    target = edges[1]
    (centre, spread), target_bias = target.like(reading), target.bias + 0
    for weight, bias, *_ in edges:
        bias += weight @ centre
        weight *= spread
    try:
        yield
    finally:
        for weight, bias, *_ in edges:
            weight /= spread
            bias -= weight @ centre
        if not target_moves:  # Then it should not move by rounding.
            target.bias[:] = target_bias


@contextlib.contextmanager
def _values_in(unit: float, edges: tuple[Edges, Edges]) -> Iterator[None]:
    """Meanwhile the last layers give Q / unit."""
    lasts = (*edges[0].last, *edges[1].last) if unit != 1 else ()
    for values in lasts:
        values /= unit
    try:
        yield
    finally:
        for values in lasts:
            values *= unit


class Rescaling(Part):
    """Q is learned in units of the median return that isn't 0, from inputs whose range is about [-2, 2].

    A coordinate that is only ever 0 or 1 stays as it is. Weights that are still as the agent drew them are taken to
    have been drawn in these units, once the units are known.
    """

    def __init__(self) -> None:
        self.unit, self.next_measure = 0.0, 0
        self.seen: np.ndarray | None = None  # (3, inputs): the least and largest values, and if any was not 0 or 1
        self.reading: np.ndarray | None = None  # (2, inputs): centres and spreads
        self.drawn: tuple[float, float] | None = None
        self.learner: Learner | None = None
        self.edges: tuple[Edges, Edges] | None = None

    def _measure_rewards(self, returns: Any, redrawn: tuple[Edges, ...]) -> None:
        sizes = np.abs(returns[returns != 0])
        if len(sizes) and np.isfinite(sizes).all():
            is_first = not self.unit
            self.unit = float(_power_of_two(max(np.median(sizes), sizes.max() / _LARGEST)))
            for network in redrawn if is_first else ():
                for values in network.last:
                    values *= self.unit

    def _measure_inputs(self, observations: Any, space: spaces.Box, redrawn: tuple[Edges, ...]) -> None:
        rows = np.asarray(observations, np.float32).reshape(len(observations), -1)
        low, high, real = rows.min(0), rows.max(0), ((rows != 0) & (rows != 1)).any(0)
        if not np.isfinite(high - low).all():
            return
        if (earlier := self.seen) is not None:
            low, high, real = np.minimum(low, earlier[0]), np.maximum(high, earlier[1]), real | (earlier[2] > 0)
        least = _LEAST_SPAN * np.clip(space.high.astype(float) - space.low, 1e-30, 1).ravel()
        spread = _power_of_two(np.where(high > low, np.maximum(high - low, least) / 4, 1))
        self.seen = np.array([low, high, real], np.float32)
        if real.any():
            self.reading = np.where(real, [low / 2 + high / 2, spread], [[0], [1]]).astype(np.float32)
            for weight, bias, *_ in redrawn if earlier is None else ():
                centre, spread = redrawn[0].like(self.reading)
                weight /= spread
                bias -= weight @ centre

    def _measure(self, batches: Batches, rule: UpdateRule, edges: tuple[Edges, Edges]) -> None:
        online = edges[0]
        if self.drawn is not None and self.drawn != online.fingerprint():
            self.drawn = None
        redrawn, is_due = () if self.drawn is None else edges, rule.updates_done >= self.next_measure
        if not rule.huber and (is_due or not self.unit):
            self._measure_rewards(np.asarray(batches.returns), redrawn)
        if is_due:
            self.next_measure = math.ceil(_GROWTH * rule.updates_done)
            if online.space is not None and batches.hot_positions is None:
                self._measure_inputs(batches.read(batches.rows), online.space, redrawn)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"learner": None, "edges": None}

    def around(self, cache: LearnerCache, batches: Batches, rule: UpdateRule) -> tuple[float, float]:
        """The learner's update in the new coordinates. What it reports is in the env's units."""
        update, group = cache.learner.update, cache.policy.optimizer.param_groups[0]
        if cache.learner is not self.learner:
            self.learner, self.edges = cache.learner, None if cache.needs.compute_loss else edges_of(cache.policy)
        if (edges := self.edges) is None or not (group["lr"] and group.get("bias_factor")):
            return update(batches, rule)
        self._measure(batches, rule, edges)
        online, reading = edges[0], self.reading
        unit = 1.0 if rule.huber else self.unit or 1.0  # Huber's threshold is in the env's units.
        scaled = dataclasses.replace(batches, returns=batches.returns / unit)
        if batches.target_offsets is not None:
            scaled.target_offsets = batches.target_offsets / unit
        inputs: contextlib.AbstractContextManager = contextlib.nullcontext()
        if reading is not None and online.space is not None and reading.shape[1] == online.weight.shape[1]:
            centre, spread = reading.reshape(2, *online.space.shape)
            scaled.read, scaled.hot_positions = lambda rows: (batches.read(rows) - centre) / spread, None
            period = rule.sync_period
            target_moves = bool(period) and rule.updates_done % period + len(batches.actions) >= period
            inputs = _standard_inputs(edges, reading, target_moves)
        with inputs, _values_in(unit, edges):
            loss, first_value = update(scaled, rule._replace(feel_good=rule.feel_good / unit))
        if scaled.errors is not None:
            batches.errors = scaled.errors * unit
        if scaled.futures is not None:
            batches.futures = scaled.futures * unit
        if self.drawn is not None:
            self.drawn = None if self.unit or rule.huber else online.fingerprint()
        return loss * unit**2, first_value * unit

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("unit", "next_measure", "seen", "reading", "drawn")}
