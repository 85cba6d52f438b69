"""What follows the backward pass: computing the weights' gradient, clipping it, and the optimizer's step."""

from typing import NamedTuple

import numpy as np

from sb3_lmc.dqn.learners.compiled.blas import matmul
from sb3_lmc.dqn.learners.compiled.passes import Inputs, Layout, Pass, layer_gradient, sparse_gradient
from sb3_lmc.jit.routines import Doubles, Flags, Floats, routine
from sb3_lmc.optim.kernels import adam_step, sample_span


class Memory(NamedTuple):
    """Flat arrays. The first five are the memory of the torch parameters and of the optimizer's state."""

    weights: Floats
    target: Floats
    mean: Floats
    square: Floats
    momentum: Floats
    gradient: Floats  # it ends with its squared norm
    effective: Floats  # for noisy layers, half as many as the weights
    products: Floats
    norms: Doubles  # one for each member, if each is clipped by its own
    size: int


class Step(NamedTuple):
    """The optimizer. Adam's `settings` are (lr, beta1, beta2, eps), and its `counter` is the steps taken."""

    adam: bool
    settings: Doubles
    key: int
    counter: int
    sums: Doubles
    # If given, the first weight's rows that have had a gradient. The others get only the sampler's noise and momentum.
    live: Flags


@routine()
def _scale(values: Floats, factor: np.float32, size: int) -> None:
    for j in range(size):
        values[j] *= factor


@routine()
def _multiply(out: Floats, left: Floats, right: Floats, size: int) -> None:
    for j in range(size):
        out[j] = left[j] * right[j]


@routine()
def _clip_members(net: Layout, slope: Floats, norms: Doubles, limit: float) -> None:
    """Clip each member's part of the gradient of `EnsembleMLP`: a pass for the squared norms, and then one to scale."""
    members = net.members
    for member in range(members):
        norms[member] = 0
    for scaling in range(2):
        for part in range(2 * net.layers):
            layer, is_bias = part // 2, part % 2
            span = net.mlps * net.sizes[layer + 1] // members * (net.sizes[layer] if part and not is_bias else 1)
            at = net.bias_at[layer] if is_bias else net.weight_at[layer]
            # The first weight has a row for each input. In the others, each member's entries lie together.
            for block in range(members * (1 if part else net.sizes[0])):
                own, member = slope + at + block * span, block % members
                if scaling:
                    _scale(own, np.float32(min(limit / (np.sqrt(norms[member]) + 1e-6), 1.0)), span)
                else:
                    for j in range(span):
                        norms[member] += own[j] * own[j]


@routine()
def descend(
    net: Layout, memory: Memory, inputs: Inputs, room: Pass, n: int, step: Step, limit: float, g: int, last: bool
) -> None:
    """The g-th step of a call, after `backward` on n rows.

    :param limit: The largest norm of the gradient.
    :param last: Whether this step adds to `step.sums`.
    """
    slope, size, below = memory.gradient, memory.size, room.gathered
    if not inputs.dense:
        sparse_gradient(net, inputs, room, n, slope, step.live)
        below = inputs.dense
    for layer in range(net.layers):
        layer_gradient(net, layer, below, room.deltas + layer * room.stride, n, slope)
        below = room.outputs + layer * room.stride
    if memory.products:
        _multiply(slope + size // 2, slope, memory.products, size // 2)
    if limit < np.inf and memory.norms:
        _clip_members(net, slope, memory.norms, limit)
    elif limit < np.inf:
        matmul((slope + size, 1, False), (slope, size, False), (slope, size, True), (1, size, 1))
        factor = np.float32(limit / (np.sqrt(slope[size]) + 1e-6))
        if factor < 1:
            _scale(slope, factor, size)

    # Each run of live or of idle rows is one span, and so is all that follows the first weight.
    state = (memory.weights, slope, memory.mean, memory.square, memory.momentum)
    rows, width, row, start = net.sizes[0] if step.live else 0, net.mlps * net.sizes[1], 0, 0
    while start < size:
        idle = row < rows and not step.live[row]
        while row < rows and step.live[row] != idle:
            row += 1
        end = row * width if idle or row < rows else size
        if not step.adam:
            sample_span(state, start, end, idle, step.settings, step.key, step.counter + g * size, step.sums, last)
        elif not idle:
            weights, mean, square = memory.weights + start, memory.mean + start, memory.square + start
            adam_step(weights, slope + start, mean, square, end - start, step.settings, step.counter + g + 1)
        start = end
