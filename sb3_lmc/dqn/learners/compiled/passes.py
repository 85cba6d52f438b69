"""The forward and backward passes of `EnsembleMLP`, and of SB3's MLP as a single one, on flat weights.

Each option has a routine of its own, so that a run compiles only what it uses. The shapes in comments are those of the
arrays that the pointers lead to.
"""

from typing import NamedTuple

import numpy as np

from sb3_lmc.dqn.learners.compiled.blas import matmul
from sb3_lmc.dqn.learners.compiled.sparse_rows import sum_rows
from sb3_lmc.jit.kernels import FAST_MATH
from sb3_lmc.jit.routines import Flags, Floats, Integers, routine

ZERO, ONE = np.float32(0), np.float32(1)


class Layout(NamedTuple):
    """A network's shape, and where its layers are in the flat weights."""

    sizes: Integers  # (layers + 1,) the input size, then each layer's units in one MLP
    weight_at: Integers  # (layers,)
    bias_at: Integers
    layers: int
    mlps: int
    members: int
    actions: int  # the values that a member gives
    dimensions: int  # of factored heads, or 1
    starts: Integers  # (dimensions + 1,) where each one's choices begin
    dueling: bool
    tanh: bool
    input_major: bool  # the first weight is (inputs, units) as in `EnsembleMLP`, not (units, inputs) as in `nn.Linear`
    layer_norm: bool


class Inputs(NamedTuple):
    """R inputs: `dense`, or else sparse with K entries each."""

    rows: int  # R
    dense: Floats  # (R, inputs)
    positions: Integers = None  # (R, K)
    values: Floats = None  # (R, K)
    per_row: int = 0  # K


class Pass(NamedTuple):
    """Preallocated arrays for one pass over up to N inputs. A layer's entries are stored as (n, mlps * units), flat."""

    capacity: int  # N
    stride: int  # N * the widest layer
    rows: Integers  # (N,) which inputs
    gathered: Floats  # (N, inputs) their dense form
    outputs: Floats  # (layers, stride), after the activation
    deltas: Floats  # (layers, stride), derivatives by the outputs before the activation
    q: Floats  # (N, members, actions)
    normalised: Floats  # like `outputs`, after the layer norm and before the activation
    gains: Floats  # (layers, N * mlps), the reciprocal of each deviation that the layer norm divided by


@routine()
def copy(out: Floats, source: Floats, size: int) -> None:
    """out = source"""
    for j in range(size):
        out[j] = source[j]


@routine()
def add_scaled(out: Floats, scale: np.float32, source: Floats, size: int) -> None:
    """out += scale * source"""
    for j in range(size):
        out[j] += scale * source[j]


@routine()
def clear(out: Floats, size: int) -> None:
    """out = 0"""
    for j in range(size):
        out[j] = ZERO


@routine(fastmath=FAST_MATH)
def _normalise(out: Floats, kept: Floats, gains: Floats, count: int, size: int) -> None:
    """Give each of `count` vectors mean 0 and variance 1, as torch's `layer_norm` does, and copy them into `kept`."""
    share = np.float32(1 / size)
    for i in range(count):
        row, own, mean, square = out + i * size, kept + i * size, ZERO, ZERO
        for j in range(size):
            mean += row[j]
        mean *= share
        for j in range(size):
            square += (row[j] - mean) * (row[j] - mean)
        gains[i] = gain = ONE / np.sqrt(square * share + np.float32(1e-5))
        for j in range(size):
            row[j] = own[j] = (row[j] - mean) * gain


@routine(fastmath=FAST_MATH)
def _through_norm(delta: Floats, kept: Floats, gains: Floats, count: int, size: int) -> None:
    """Turn derivatives by the normalised vectors into those by the raw ones."""
    share = np.float32(1 / size)
    for i in range(count):
        row, own, gain, mean, along = delta + i * size, kept + i * size, gains[i], ZERO, ZERO
        for j in range(size):
            mean += row[j]
            along += row[j] * own[j]
        mean, along = mean * share, along * share
        for j in range(size):
            row[j] = gain * (row[j] - mean - along * own[j])


@routine()
def _tanh(out: Floats, size: int) -> None:
    for j in range(size):
        out[j] = np.tanh(out[j])


@routine()
def _through_tanh(delta: Floats, output: Floats, size: int) -> None:
    for j in range(size):
        delta[j] *= ONE - output[j] * output[j]


@routine()
def _duel(q: Floats, last: Floats, count: int, actions: int, gain: np.float32) -> None:
    """Q from `count` rows of advantages that each end with the state's value. The advantages count `gain` times."""
    for i in range(count):
        own, total = last + i * (actions + 1), ZERO
        for a in range(actions):
            total += own[a]
        shift = own[actions] - gain * total / np.float32(actions)
        for a in range(actions):
            q[i * actions + a] = gain * own[a] + shift


@routine()
def _through_duel(last: Floats, q: Floats, count: int, actions: int, gain: np.float32) -> None:
    for i in range(count):
        own, slopes, total = last + i * (actions + 1), q + i * actions, ZERO
        for a in range(actions):
            total += slopes[a]
        own[actions], mean = total, total / np.float32(actions)
        for a in range(actions):
            own[a] = gain * (slopes[a] - mean)


@routine()
def _add_sparse(net: Layout, weight: Floats, inputs: Inputs, room: Pass, n: int) -> None:
    """Add the first layer's product with sparse inputs to its outputs."""
    fan_in, width, per_row = net.sizes[0], net.mlps * net.sizes[1], inputs.per_row
    for i in range(n):
        out, start = room.outputs + i * width, room.rows[i] * per_row
        positions, values = inputs.positions + start, inputs.values + start
        if net.input_major:
            sum_rows(out, weight, width, positions, values, per_row)
            continue
        for k in range(per_row):
            column, value = weight + positions[k], values[k]
            for j in range(width if value != 0 else 0):
                out[j] += value * column[j * fan_in]


@routine()
def forward(net: Layout, weights: Floats, inputs: Inputs, room: Pass, n: int) -> None:
    """Fill `room.outputs` and `room.q` for the first n of `room.rows`."""
    out, mlps = room.outputs, net.mlps
    for layer in range(net.layers):
        fan_in, units = net.sizes[layer], net.sizes[layer + 1]
        below, out = out, room.outputs + layer * room.stride
        width, weight, bias = mlps * units, weights + net.weight_at[layer], weights + net.bias_at[layer]
        for i in range(n):
            copy(out + i * width, bias, width)
        if layer > 0:
            for t in range(mlps):
                own_inputs, own = (
                    (below + t * fan_in, mlps * fan_in, False),
                    (weight + t * units * fan_in, fan_in, True),
                )
                matmul((out + t * units, width, True), own_inputs, own, (n, fan_in, units))
        elif inputs.dense:
            for i in range(n):
                copy(room.gathered + i * fan_in, inputs.dense + room.rows[i] * fan_in, fan_in)
            first = (weight, width if net.input_major else fan_in, not net.input_major)
            matmul((out, width, True), (room.gathered, fan_in, False), first, (n, fan_in, width))
        else:
            _add_sparse(net, weight, inputs, room, n)
        if layer == net.layers - 1:
            break
        if net.layer_norm:
            gains = room.gains + layer * room.capacity * mlps
            _normalise(out, room.normalised + layer * room.stride, gains, n * mlps, units)
        if net.tanh:
            _tanh(out, n * width)
        else:
            for j in range(n * width):
                out[j] = ZERO if out[j] < ZERO else out[j]  # NaN passes, so that divergence is seen
    if net.dueling:
        _duel(room.q, out, n * net.members, net.actions, np.float32(net.dimensions))
    else:
        copy(room.q, out, n * net.members * net.actions)


@routine()
def backward(net: Layout, weights: Floats, room: Pass, n: int) -> None:
    """Fill `room.deltas`, given the derivatives by Q in `room.q`."""
    delta, mlps = room.deltas + (net.layers - 1) * room.stride, net.mlps
    if net.dueling:
        _through_duel(delta, room.q, n * net.members, net.actions, np.float32(net.dimensions))
    else:
        copy(delta, room.q, n * net.members * net.actions)
    for layer in range(net.layers - 1, 0, -1):
        fan_in, units, at = net.sizes[layer], net.sizes[layer + 1], (layer - 1) * room.stride
        above, delta, output, weight = delta, room.deltas + at, room.outputs + at, weights + net.weight_at[layer]
        for t in range(mlps):
            own_deltas, own = (above + t * units, mlps * units, False), (weight + t * units * fan_in, fan_in, False)
            matmul((delta + t * fan_in, mlps * fan_in, False), own_deltas, own, (n, units, fan_in))
        if net.tanh:
            _through_tanh(delta, output, n * mlps * fan_in)
        else:
            for j in range(n * mlps * fan_in):
                slope = delta[j]
                delta[j] = slope if output[j] > ZERO else ZERO
        if net.layer_norm:
            gains = room.gains + (layer - 1) * room.capacity * mlps
            _through_norm(delta, room.normalised + at, gains, n * mlps, fan_in)


@routine()
def layer_gradient(net: Layout, layer: int, below: Floats, delta: Floats, n: int, out: Floats) -> None:
    """Write one layer's part of the flat `out`: the sums over n rows of `delta`, and of `below` times `delta`.

    Without `below`, the weight's part is left alone.
    """
    fan_in, units = net.sizes[layer], net.sizes[layer + 1]
    width, weight, bias = net.mlps * units, out + net.weight_at[layer], out + net.bias_at[layer]
    clear(bias, width)
    for i in range(n):
        add_scaled(bias, ONE, delta + i * width, width)
    if not below:
        return
    if layer == 0 and net.input_major:
        matmul((weight, width, False), (below, fan_in, True), (delta, width, False), (fan_in, n, width))
    else:
        for t in range(net.mlps):
            own_inputs, own = (
                (below + t * fan_in, net.mlps * fan_in, False),
                (weight + t * units * fan_in, fan_in, False),
            )
            matmul(own, (delta + t * units, width, True), own_inputs, (units, n, fan_in))


@routine()
def sparse_gradient(net: Layout, inputs: Inputs, room: Pass, n: int, out: Floats, live: Flags) -> None:
    """Write the first weight's part of the flat `out`, for sparse inputs.

    :param live: If given, the rows of that part that may be other than 0. It gains those that the inputs touch.
    """
    fan_in, width, weight = net.sizes[0], net.mlps * net.sizes[1], out + net.weight_at[0]
    if live:
        for row in range(fan_in):
            if live[row]:
                clear(weight + row * width, width)
    else:
        clear(weight, fan_in * width)
    for i in range(n):
        delta, start = room.deltas + i * width, room.rows[i] * inputs.per_row
        for k in range(start, start + inputs.per_row):
            position, value = inputs.positions[k], inputs.values[k]
            if value != 0 and net.input_major:
                add_scaled(weight + position * width, value, delta, width)
                if live:
                    live[position] = True
            elif value != 0:
                for j in range(width):
                    weight[j * fan_in + position] += value * delta[j]


@routine()
def add_noise(net: Layout, weights: Floats, noise: Floats, products: Floats, out: Floats, size: int) -> None:
    """NoisyNet's map to `size` effective weights: out = mean + spread * products, for `weights` = [means, spreads]."""
    for layer in range(net.layers):
        fan_in, units = net.sizes[layer], net.sizes[layer + 1]
        of_inputs, of_units, noise = noise, noise + fan_in, noise + fan_in + units
        slow, rows, fast, columns = (
            (of_units, units, of_inputs, fan_in) if layer else (of_inputs, fan_in, of_units, units)
        )
        for i in range(rows):
            row, factor = products + net.weight_at[layer] + i * columns, slow[i]
            for j in range(columns):
                row[j] = factor * fast[j]
        copy(products + net.bias_at[layer], of_units, units)
    for j in range(size):
        out[j] = weights[j] + weights[size + j] * products[j]


@routine()
def all_values(net: Layout, weights: Floats, inputs: Inputs, room: Pass, out: Floats) -> None:
    """Write the Q-values of every input into `out`, which is (R, members, actions)."""
    each = net.members * net.actions
    for start in range(0, inputs.rows, room.capacity):
        n = room.capacity if start + room.capacity < inputs.rows else inputs.rows - start
        for i in range(n):
            room.rows[i] = start + i
        forward(net, weights, inputs, room, n)
        copy(out + start * each, room.q, n * each)


@routine()
def best_actions(net: Layout, weights: Floats, inputs: Inputs, room: Pass, out: Integers) -> None:
    """Write into `out`, for every input, the first action to which any member gives the largest value."""
    for start in range(0, inputs.rows, room.capacity):
        n = room.capacity if start + room.capacity < inputs.rows else inputs.rows - start
        for i in range(n):
            room.rows[i] = start + i
        forward(net, weights, inputs, room, n)
        for i in range(n):
            q, best = room.q + i * net.members * net.actions, 0
            for a in range(net.actions):
                for entry in range(a, net.members * net.actions, net.actions):
                    if q[entry] > q[best]:
                        best = entry
            out[start + i] = best % net.actions
