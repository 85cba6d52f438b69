"""The compiled learner. Its kernels work in place on the memory of the parameters and of the optimizer's state."""

import copy
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor, nn

from sb3_lmc.buffers.batches import Batches
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn.learners.compiled.passes import Inputs, Layout, Pass, add_noise, all_values, best_actions
from sb3_lmc.dqn.learners.compiled.steps import Memory, Step
from sb3_lmc.dqn.learners.compiled.updates import Cache, Data, run_updates
from sb3_lmc.dqn.learners.protocol import UpdateRule
from sb3_lmc.dqn.learners.torch.learner import TorchLearner
from sb3_lmc.networks.ensemble import EnsembleMLP
from sb3_lmc.networks.q_network import QNetwork
from sb3_lmc.optim.tensors import STATE_NAMES


def _floats(*shape: int) -> np.ndarray:
    """Zeros that start at a cache line. BLAS may round differently at another alignment, and is slower."""
    room = np.zeros(math.prod(shape) + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)


def _flatten(tensors: Sequence[Tensor]) -> np.ndarray:
    """Move tensors into one flat array, of which they become views."""
    flat, start = _floats(sum(tensor.numel() for tensor in tensors)), 0
    for tensor in tensors:
        view = torch.from_numpy(flat[start : start + tensor.numel()]).view(tensor.shape)
        tensor.data = view.copy_(tensor.detach())
        start += tensor.numel()
    return flat


def _vector(name: str, given: Any, size: int) -> np.ndarray:
    if np.shape(given) != (size,):
        raise InputError(f"The {name} don't fit the network: they have the shape {np.shape(given)}.")
    return np.ascontiguousarray(given, np.float32)


def _layout(network: QNetwork) -> Layout:
    head: Any = network.q_net
    if isinstance(head, EnsembleMLP):
        weights, biases, sizes, mlps = list(head.weights), list(head.biases), head.sizes, head.count
    else:
        weights, biases, mlps = [layer.weight for layer in head[::2]], [layer.bias for layer in head[::2]], 1
        sizes = [weights[0].shape[1], *map(len, biases)]
    starts = np.cumsum([0, *(parameter.numel() for parameter in head.parameters())])
    start_of = dict(zip(head.parameters(), starts, strict=False))
    weight_at, bias_at = (np.array([start_of[tensor] for tensor in tensors]) for tensors in (weights, biases))
    actions = int(network.action_space.n)
    groups = network.head.groups or (actions,)
    shape = (len(weights), mlps, network.head.members, actions, len(groups), np.cumsum([0, *groups]))
    options = (
        network.head.dueling,
        network.activation_fn is nn.Tanh,
        isinstance(head, EnsembleMLP),
        network.head.layer_norm,
    )
    return Layout(np.array(sizes), weight_at, bias_at, *shape, *options)


def _sparse(positions: np.ndarray, values: np.ndarray) -> Inputs:
    return Inputs(len(positions), None, positions, values, positions.shape[1])


class CompiledLearner:
    """Acts and trains in numba. `support.obstacle` says which policies it supports.

    It sees in-place edits of the weights. After any other change to the policy or its optimizer, make a new one.

    :param policy: Its networks' weights and its optimizer's state become views of flat arrays.
    """

    def __init__(self, policy: Any) -> None:
        self.policy, self.network, self.code = policy, policy.q_net, policy.q_net.code
        self.net, self.groups = _layout(self.network), self.network.head.groups
        self.grid = self.code.grid.numpy() if self.network.head.tiles else None
        self.encoder, self.is_sparse = self.network.encoder, self.network.head.codes
        self.q_shape, self.features = (self.net.members, self.net.actions), self.network.features_dim
        self.prior_scale = np.float32(self.network.head.prior_network_scale)
        space = policy.observation_space
        self.plain_vectors = isinstance(space, spaces.Box | spaces.MultiBinary) and not is_image_space(space)
        self.plain_vectors &= not self.is_sparse
        self.first_state = int(space.start) if isinstance(space, spaces.Discrete) else None
        self.acting_room = self._pass(32)
        self.room_for = (0, 0)
        self.totals = np.zeros(2)
        self.noise_size = getattr(self.network.q_net, "noise_size", 0)
        self._bind()

    def _bind(self) -> None:
        optimizer = self.policy.optimizer
        parameters, targets = (list(net.q_net.parameters()) for net in (self.network, self.policy.q_net_target))
        priors = [] if self.network.prior is None else list(self.network.prior.q_net.parameters())
        self.adam = isinstance(optimizer, torch.optim.Adam)
        names = (*STATE_NAMES[:2], "step") if self.adam else optimizer.state_names
        states = [optimizer.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            for name in set(names) - state.keys():
                state[name] = torch.zeros(() if name == "step" else parameter.shape)
        flat = {name: _flatten([state[name] for state in states if name in names]) for name in (*STATE_NAMES, "step")}
        weights, self.prior, self.adam_steps = _flatten(parameters), _flatten(priors), flat["step"]
        means = len(weights) // 2 if self.network.head.sigma is not None else 0
        scratch = (_floats(len(weights) + 1), _floats(means), _floats(means))  # the gradient ends with its norm
        norms = np.zeros(self.net.members) if self.net.members > 1 and not self.network.head.shared_torso else None
        mean, square, momentum = (flat[name] for name in STATE_NAMES)
        self.memory = Memory(weights, _flatten(targets), mean, square, momentum, *scratch, norms, len(weights))
        self.first_tensors = [parameters[0], *(states[0][name] for name in STATE_NAMES[:2] if name in names)]
        self.live = (
            np.zeros(self.net.sizes[0], bool)
            if (self.code is not None or self.is_sparse) and self.net.input_major and not means
            else None
        )
        self.live_versions: list[int] = []
        self.read_options = operator.itemgetter(*optimizer.defaults.keys() & optimizer.param_groups[0].keys())
        self.options: tuple = ()

    def state_dict(self) -> dict[str, Any]:
        return TorchLearner(self.policy).state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        TorchLearner(self.policy).load_state_dict(state)
        self._bind()

    def _pass(self, rows: int) -> Pass:
        layers, stride = self.net.layers, rows * self.net.mlps * int(self.net.sizes[1:].max())
        gathered = _floats(0 if self.code is not None or self.is_sparse else rows * int(self.net.sizes[0]))
        outputs, deltas, q = _floats(layers, stride), _floats(layers, stride), _floats(rows, *self.q_shape)
        normalised = _floats(layers, stride * self.net.layer_norm), _floats(layers, rows * self.net.mlps)
        return Pass(rows, stride, np.zeros(rows, np.int64), gathered, outputs, deltas, q, *normalised)

    def _make_room(self, batch_size: int, inputs: int) -> None:
        """Untouched zeros take no memory, so the parts that a model never uses cost nothing."""
        self.room_for, rows, members = (batch_size, inputs), 2 * batch_size, self.q_shape[0]
        self.room = self._pass(rows)
        values = _floats(inputs, *self.q_shape), _floats(inputs, *self.q_shape)
        choices = (rows, members, self.net.dimensions)
        numbers = [np.zeros(shape, np.int64) for shape in ((3, inputs), inputs, rows, choices)]
        slopes, rivals, shortfalls = _floats(rows, members), numbers[3].copy(), _floats(*choices)
        self.cache = Cache(*values, numbers[0], numbers[1], numbers[2], numbers[3], slopes, rivals, shortfalls)

    def _one_hot(self, positions: np.ndarray) -> Inputs:
        """A position past the last stands for the zero vector, unless the tile code has a row for it."""
        positions, size = positions.astype(np.uint64).reshape(-1, 1), int(self.net.sizes[0])
        return _sparse(np.minimum(positions, size - 1).view(np.int64), (positions < size).astype(np.float32))

    def _inputs(self, observations: Any) -> Inputs:
        """The kernels check no index, so observations outside the space are refused here."""
        encoder = self.encoder
        if self.is_sparse:
            return _sparse(*encoder.encode(observations))
        if self.first_state is not None:
            states = observations - self.first_state
            if states.min() < 0 or states.max() >= self.features:
                raise ValueError(f"An observation in {observations} is outside {self.policy.observation_space}.")
            return self._one_hot(states)
        if self.plain_vectors:
            if encoder is not None and encoder.has_origin:
                observations = encoder.layout.rows(observations, encoder.origin)
            features = np.ascontiguousarray(observations, np.float32)
            features = features if features.ndim == 2 else features.reshape(len(features), -1)
        else:
            tensors = obs_as_tensor(observations, self.policy.device)
            features = (
                self.network.features(tensors if encoder is None else encoder.shifted(tensors)).contiguous().numpy()
            )
        if features.ndim != 2 or features.shape[1] != self.features:
            raise InputError(f"The network takes {self.features} numbers, not the shape {features.shape}.")
        if self.code is None:
            return Inputs(len(features), features if encoder.is_identity else encoder.encode(features))
        return _sparse(*self.code.encode(features, self.grid))

    def _values(self, weights: np.ndarray, inputs: Inputs) -> np.ndarray:
        values = np.empty((inputs.rows, *self.q_shape), np.float32)
        all_values(self.net, weights, inputs, self.acting_room, values)
        return values

    def codes(self, observations: Any) -> tuple[np.ndarray, np.ndarray]:
        inputs: Any = self._inputs(observations)
        return inputs.positions, inputs.values

    def snapshot(self) -> np.ndarray:
        return self.memory.weights.copy()

    def values(self, observations: Any, held: np.ndarray | None = None, noise: np.ndarray | None = None) -> np.ndarray:
        inputs = self._inputs(observations)
        weights = self.memory.weights if held is None else _vector("held weights", held, len(self.memory.weights))
        if noise is not None:
            noise = _vector("noise factors", noise, self.noise_size or -1)
            add_noise(self.net, weights, noise, self.memory.products, self.memory.effective, self.memory.size // 2)
            weights = self.memory.effective
        values = self._values(weights, inputs)
        values = values + self.prior_scale * self._values(self.prior, inputs) if len(self.prior) else values
        return self.network.scale.values(values)

    def best_actions(self, observations: Any) -> np.ndarray:
        """For each observation, the action to which any member gives the largest value. It needs joint heads."""
        if len(self.prior):
            return self.values(observations).max(1).argmax(1)
        inputs = self._inputs(observations)
        actions = np.empty(inputs.rows, np.int64)
        best_actions(self.net, self.memory.weights, inputs, self.acting_room, actions)
        return actions

    def update(self, batches: Batches, rule: UpdateRule) -> tuple[float, float]:
        if rule.feel_good and len(batches.observations) < 3:
            raise ValueError("The rule doesn't fit these batches.")
        batches.conform(*self.q_shape, self.noise_size, len(self.groups))
        if (scale := self.network.scale).is_identity():
            return self._update(batches, rule)
        # The kernels work on the network's outputs.
        offsets = None if batches.target_offsets is None else batches.target_offsets / scale.unit
        scaled = copy.copy(batches)
        scaled.returns, scaled.target_offsets = scale.returns(batches.returns, batches.discounts), offsets
        scaled.margins = None if batches.margins is None else batches.margins / scale.unit
        loss, first_value = self._update(
            scaled, rule._replace(feel_good=rule.feel_good / scale.unit) if rule.feel_good else rule
        )
        if batches.errors is not None:
            batches.errors *= scale.unit
        if batches.futures is not None:
            batches.futures = scale.values(batches.futures)
        return loss * scale.unit**2, scale.values(first_value)

    def _update(self, batches: Batches, rule: UpdateRule) -> tuple[float, float]:
        count, batch_size = batches.shape
        if batches.hot_positions is not None and self.plain_vectors and getattr(self.encoder, "is_identity", True):
            inputs = self._one_hot(batches.hot_positions)
        else:
            inputs = self._inputs(batches.read(batches.rows))
        known = max(inputs.rows, 3 * count * batch_size)
        if batch_size != self.room_for[0] or known > self.room_for[1]:
            self._make_room(batch_size, known)
        data = Data(
            count,
            batch_size,
            len(batches.observations),
            self.noise_size,
            batches.observations,
            batches.actions,
            batches.returns,
            batches.discounts,
            batches.masks,
            batches.member_weights,
            batches.target_offsets,
            batches.noise,
            batches.weights,
            batches.errors,
            batches.futures,
            batches.current_masks,
            batches.margins,
            self.prior_scale * self._values(self.prior, inputs) if len(self.prior) else None,
        )
        totals, step = self.totals, self._take_steps(count)
        if not run_updates(self.net, self.memory, inputs, data, rule, step, self.room, self.cache, totals):
            raise InputError(
                f"A batch has an action outside 0 to {np.diff(self.net.starts).squeeze() - 1}, or an observation that "
                "it doesn't hold. Check what was written into the replay buffer."
            )
        terms = count * batch_size * self.q_shape[0]
        return totals.item(0) / terms, totals.item(1) / terms

    def _live_rows(self, group: dict[str, Any]) -> np.ndarray | None:
        """The first weight's rows that may have a gradient or moments. Most sparse inputs are always 0."""
        if group["weight_decay"]:
            self.live = None
        if self.live is not None and (versions := [one._version for one in self.first_tensors]) != self.live_versions:
            self.live_versions = versions
            for moment in self.first_tensors[1:]:
                self.live |= moment.numpy().any(1)
        return self.live

    def _take_steps(self, count: int) -> Step:
        """Describe the optimizer as it is now, and move its counter past `count` steps."""
        optimizer = self.policy.optimizer
        group = optimizer.param_groups[0]
        live = self._live_rows(group) if count else None
        if self.adam:
            taken = int(self.adam_steps.item(0))
            self.adam_steps += np.float32(count)
            return Step(True, np.array([group["lr"], *group["betas"], group["eps"]], float), 0, taken, None, live)
        # The betas may be a list that is edited in place.
        if (options := (self.read_options(group), *group.get("betas", ()))) != self.options:
            self.options, self.settings = options, optimizer.kernel_settings(group)
        counter = group["noise_counter"]
        group["noise_counter"] += count * self.memory.size
        return Step(False, self.settings, group["noise_key"], counter, optimizer.sums, live)
