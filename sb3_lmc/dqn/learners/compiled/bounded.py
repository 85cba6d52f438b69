"""The step bounded by curvature. `dqn/learners/bounded.py` gives the formula, and is the reference."""

from typing import NamedTuple

import numpy as np

from sb3_lmc.dqn.learners.compiled.blas import matmul
from sb3_lmc.dqn.learners.compiled.passes import ONE, ZERO, Inputs, Layout, Pass, add_scaled, clear, layer_gradient
from sb3_lmc.dqn.learners.protocol import SLOW_RATE
from sb3_lmc.jit.routines import Floats, Integers, routine

_SLOW = np.float32(SLOW_RATE)


class BoundedRoom(NamedTuple):
    """Room for a step on up to N terms."""

    errors: Floats  # (N, members) δ
    reach: Floats  # (N, members) Σ_k c_k |J_ik|
    of_inputs: Floats  # (N * mlps,) L1 norms of each MLP's inputs
    of_deltas: Floats  # and of its deltas
    ones: Floats  # (the largest size,)
    sizes: Floats  # like `Pass.deltas`: their absolute values, then times `reach`
    gathered: Floats  # the absolute values of `Pass.gathered`
    outputs: Floats  # and of `Pass.outputs`
    numerator: Floats  # like the weights. A sparse first layer uses only its first row of both.
    denominator: Floats
    latest: Integers  # (inputs,) the last entry of the batch at each sparse position, or -1
    earlier: Integers  # (N * K,) the entry before, at the same position


@routine()
def _absolute(out: Floats, source: Floats, norms: Floats, ones: Floats, count: int, size: int) -> None:
    """Write the absolute values of `count` vectors of one size, and their sums."""
    for j in range(count * size):
        out[j] = abs(source[j])
    matmul((norms, count, False), (ones, size, False), (out, size, True), (1, size, count))


@routine()
def _descend(weights: Floats, rate: np.float32, numerator: Floats, denominator: Floats, size: int) -> None:
    for j in range(size):
        above, below = rate * numerator[j], denominator[j]
        weights[j] -= ZERO if below == ZERO else above / below


@routine()
def _sparse_layer(net: Layout, weights: Floats, inputs: Inputs, room: Pass, own: BoundedRoom, n: int) -> None:
    """Step the first layer's rows that the batch touches, one at a time."""
    width, per_row, start = net.mlps * net.sizes[1], inputs.per_row, net.weight_at[0]
    for entry in range(n * per_row):
        position = inputs.positions[room.rows[entry // per_row] * per_row + entry % per_row]
        own.earlier[entry], own.latest[position] = own.latest[position], entry
    numerator, denominator = own.numerator + start, own.denominator + start
    for any_entry in range(n * per_row):
        position = inputs.positions[room.rows[any_entry // per_row] * per_row + any_entry % per_row]
        entry, own.latest[position] = own.latest[position], -1
        if entry >= 0:
            clear(numerator, width)
            clear(denominator, width)
            while entry >= 0:
                i = entry // per_row
                value = inputs.values[room.rows[i] * per_row + entry % per_row]
                if value != 0:
                    add_scaled(numerator, value, room.deltas + i * width, width)
                    add_scaled(denominator, abs(value), own.sizes + i * width, width)
                entry = own.earlier[entry]
            _descend(weights + start + position * width, ONE, numerator, denominator, width)


@routine()
def _find_reach(net: Layout, inputs: Inputs, room: Pass, own: BoundedRoom, n: int) -> None:
    """Fill `own.reach`, and the absolute values of each layer's inputs and deltas."""
    members, per_member, of_inputs = net.members, net.mlps // net.members, own.of_inputs
    clear(own.reach, n * members)
    for layer in range(net.layers):
        fan_in, units, at = net.sizes[layer], net.sizes[layer + 1], layer * room.stride
        _absolute(own.sizes + at, room.deltas + at, own.of_deltas, own.ones, n * net.mlps, units)
        if layer > 0:
            at -= room.stride
            _absolute(own.outputs + at, room.outputs + at, of_inputs, own.ones, n * net.mlps, fan_in)
        elif inputs.dense:
            _absolute(own.gathered, room.gathered, of_inputs, own.ones, n, fan_in)
        else:
            for i in range(n):
                of_inputs[i] = ZERO
                for k in range(inputs.per_row):
                    of_inputs[i] += abs(inputs.values[room.rows[i] * inputs.per_row + k])
        for i in range(n):
            for term in range(i * members, (i + 1) * members):
                for t in range(term * per_member, (term + 1) * per_member):
                    own.reach[term] += own.of_deltas[t] * (_SLOW + (_SLOW * of_inputs[t] if layer else of_inputs[i]))


@routine()
def bounded_step(net: Layout, weights: Floats, inputs: Inputs, room: Pass, own: BoundedRoom, n: int) -> None:
    """Step `weights`, given `own.errors` and the `room.deltas` of each row's chosen Q-values."""
    _find_reach(net, inputs, room, own, n)
    below, magnitudes = (room.gathered, own.gathered) if inputs.dense else (inputs.dense, inputs.dense)
    for layer in range(net.layers):
        fan_in, width, start = net.sizes[layer], net.mlps * net.sizes[layer + 1], layer * room.stride
        delta, size, span = room.deltas + start, own.sizes + start, width // net.members
        for term in range(n * net.members):
            own_delta, own_size, error, reach = (
                delta + term * span,
                size + term * span,
                own.errors[term],
                own.reach[term],
            )
            for j in range(span):
                own_delta[j] *= error
                own_size[j] *= reach
        layer_gradient(net, layer, below, delta, n, own.numerator)
        layer_gradient(net, layer, magnitudes, size, n, own.denominator)
        at = net.bias_at[layer]
        _descend(weights + at, _SLOW, own.numerator + at, own.denominator + at, width)
        if below:
            at = net.weight_at[layer]
            _descend(weights + at, _SLOW if layer else ONE, own.numerator + at, own.denominator + at, fan_in * width)
        else:
            _sparse_layer(net, weights, inputs, room, own, n)
        below, magnitudes = room.outputs + start, own.outputs + start
