"""All the updates of a `train()` call in one routine. The torch learner is the reference."""

from typing import NamedTuple

import numpy as np

from sb3_lmc.buffers.batches import FIRST, NEXT
from sb3_lmc.dqn.learners.compiled.passes import (
    ONE,
    ZERO,
    Inputs,
    Layout,
    Pass,
    add_noise,
    add_scaled,
    backward,
    clear,
    copy,
    forward,
)
from sb3_lmc.dqn.learners.compiled.steps import Memory, Step, descend
from sb3_lmc.dqn.learners.protocol import UpdateRule
from sb3_lmc.jit.routines import Doubles, Flags, Floats, Integers, routine


class Data(NamedTuple):
    """G batches of B transitions. `Batches` gives the shapes of its arrays."""

    batches: int  # G
    size: int  # B
    kinds: int  # of observations: 2, or 3 with FIRST
    noise_size: int
    observations: Integers
    actions: Integers
    returns: Floats
    discounts: Floats
    masks: Flags
    member_weights: Floats
    target_offsets: Floats
    noise: Floats
    weights: Floats
    errors: Floats
    futures: Floats
    current_masks: Flags
    margins: Floats
    prior: Floats  # (R, members, actions) the frozen network's part of Q


class Cache(NamedTuple):
    """Q-values by input, so that one that recurs is computed once for each version of the weights."""

    of_target: Floats  # (R, members, actions)
    of_online: Floats
    versions: Integers  # (3, R): of those two, and of `places`
    places: Integers  # (R,) each input's row in the training pass
    terms: Integers  # (2 B,) each loss term's row in that pass
    chosen: Integers  # (2 B, members, dimensions) the choices whose mean value each loss term moves
    slopes: Floats  # (2 B, members) the loss's derivative by that value
    rivals: Integers  # (B, members, dimensions) the choice that comes nearest to the one that should lead by a margin
    shortfalls: Floats  # (B, members, dimensions) how much of the margin is missing


@routine()
def _values(net: Layout, weights: Floats, inputs: Inputs, room: Pass, prior: Floats, n: int) -> None:
    """`forward`, with the prior added to `room.q`."""
    forward(net, weights, inputs, room, n)
    each = net.members * net.actions
    for i in range(n if prior else 0):
        add_scaled(room.q + i * each, ONE, prior + room.rows[i] * each, each)


@routine()
def _refresh(
    net: Layout,
    weights: Floats,
    inputs: Inputs,
    room: Pass,
    prior: Floats,
    wanted: Integers,
    size: int,
    values: Floats,
    versions: Integers,
    version: int,
) -> None:
    """Bring the `values` of `size` wanted inputs up to this version of the weights."""
    n, each = 0, net.members * net.actions
    for i in range(size):
        row = wanted[i]
        if versions[row] != version:
            versions[row], room.rows[n] = version, row
            n += 1
    if n:
        _values(net, weights, inputs, room, prior, n)
    for i in range(n):
        copy(values + room.rows[i] * each, room.q + i * each, each)


@routine()
def _best(net: Layout, d: int, values: Floats, masks: Flags, row: int) -> int:
    """Where the best legal choice of dimension d is among the `values`."""
    best = -1
    for a in range(net.starts[d], net.starts[d + 1]):
        if (not masks or masks[row * net.actions + a]) and (best < 0 or values[a] > values[best]):
            best = a
    return best if best > 0 else net.starts[d]


@routine()
def _best_value(net: Layout, values: Floats, chooser: Floats, masks: Flags, row: int) -> np.float32:
    """The value of the action that `chooser` ranks first."""
    total = ZERO
    for d in range(net.dimensions):
        total += values[_best(net, d, chooser, masks, row)]
    return total / np.float32(net.dimensions)


@routine()
def _value(net: Layout, values: Floats, chosen: Integers) -> np.float32:
    """The value of an action, which is the mean of the values of its choices in each dimension."""
    total = ZERO
    for d in range(net.dimensions):
        total += values[chosen[d]]
    return total / np.float32(net.dimensions)


@routine()
def _loss(net: Layout, data: Data, rule: UpdateRule, q: Floats, cache: Cache, g: int, totals: Doubles) -> None:
    """Fill `cache.chosen` and `cache.slopes`, and add the summed loss to `totals`."""
    size, members, actions, everything = data.size, net.members, net.actions, data.batches * data.size
    chooser = cache.of_online if rule.double_q else cache.of_target
    for i in range(size):
        at, errors, futures = g * size + i, ZERO, ZERO
        current, following = data.observations[at], data.observations[NEXT * everything + at]
        for m in range(members):
            chosen, ahead = cache.chosen + (i * members + m) * net.dimensions, (following * members + m) * actions
            for d in range(net.dimensions):
                chosen[d] = net.starts[d] + data.actions[at * net.dimensions + d]
            future = _best_value(net, cache.of_target + ahead, chooser + ahead, data.masks, at)
            target = data.returns[at] + data.discounts[at] * future
            if rule.advantage:
                now = cache.of_target + (current * members + m) * actions
                gap = _best_value(net, now, now, data.current_masks, at) - _value(net, now, chosen)
                target -= np.float32(rule.advantage) * gap
            if data.target_offsets:
                target += data.target_offsets[at * members + m]
            error = _value(net, q + (cache.terms[i] * members + m) * actions, chosen) - target
            errors, futures = errors + abs(error) / np.float32(members), futures + future / np.float32(members)
            weight = data.member_weights[at * members + m] if data.member_weights else ONE
            if not rule.huber:
                loss, slope = float(error * error), 2.0 * error
            elif abs(error) > 1:
                loss, slope = abs(error) - 0.5, 1.0 if error > 0 else -1.0
            else:
                loss, slope = 0.5 * error * error, 1.0 * error
            totals[0] += weight * loss
            cache.slopes[i * members + m] = weight * slope
        if data.errors:
            data.errors[at] = errors
        if data.futures:
            data.futures[at] = futures


@routine()
def _margins(net: Layout, data: Data, q: Floats, cache: Cache, g: int, totals: Doubles) -> None:
    """Fill `cache.rivals` and `cache.shortfalls`: the best other choice, and how far it is within the margin."""
    for term in range(data.size * net.members):
        i = term // net.members
        at, values = g * data.size + i, q + (cache.terms[i] * net.members + term % net.members) * net.actions
        for d in range(net.dimensions):
            own = term * net.dimensions + d
            cache.rivals[own], cache.shortfalls[own] = 0, ZERO
            for a in range(net.starts[d], net.starts[d + 1] if data.margins[at] > 0 else 0):
                shortfall = values[a] + data.margins[at] - values[cache.chosen[own]]
                is_legal = data.current_masks[at * net.actions + a] if data.current_masks else True
                if a != cache.chosen[own] and is_legal and shortfall > cache.shortfalls[own]:
                    cache.rivals[own], cache.shortfalls[own] = a, shortfall
            totals[0] += cache.shortfalls[own] ** 2 / net.dimensions


@routine()
def _feel_good(net: Layout, data: Data, weight: float, q: Floats, cache: Cache, g: int, totals: Doubles) -> None:
    """`_loss` for the terms that reward the best value of each first observation."""
    size, members = data.size, net.members
    for i in range(size):
        at = g * size + i
        importance = data.weights[at] if data.weights else ONE
        for m in range(members):
            first, term = q + (cache.terms[size + i] * members + m) * net.actions, (size + i) * members + m
            chosen = cache.chosen + term * net.dimensions
            for d in range(net.dimensions):
                chosen[d] = _best(net, d, first, data.masks, data.batches * size + at)
            totals[1] += importance * _value(net, first, chosen)
            cache.slopes[term] = -weight * importance


@routine()
def _slopes_by_q(net: Layout, data: Data, q: Floats, cache: Cache, terms: int) -> None:
    """Add the derivatives of the mean loss to `q`, which is zero."""
    members, dimensions, count = net.members, net.dimensions, np.float32(data.size * net.dimensions)
    for term in range(terms):
        for m in range(members):
            own, slopes = term * members + m, q + (cache.terms[term] * members + m) * net.actions
            for k in range(own * dimensions, (own + 1) * dimensions):
                slopes[cache.chosen[k]] += cache.slopes[own] / count
    for own in range(data.size * members if data.margins else 0):
        slopes = q + (cache.terms[own // members] * members + own % members) * net.actions
        for k in range(own * dimensions, (own + 1) * dimensions):
            slope = 2 * cache.shortfalls[k] / count
            slopes[cache.rivals[k]] += slope
            slopes[cache.chosen[k]] -= slope


@routine()
def _blend(target: Floats, weights: Floats, size: int, tau: float) -> None:
    keep, gain = np.float32(1 - tau), np.float32(tau)
    for j in range(size):
        target[j] = keep * target[j] + gain * weights[j]


@routine()
def _are_below(values: Integers, size: int, stride: int, limit: int) -> bool:
    for i in range(size):  # noqa: SIM110  numba has no `all`
        if not 0 <= values[i * stride] < limit:
            return False
    return True


@routine(nogil=True)
def run_updates(
    net: Layout,
    memory: Memory,
    inputs: Inputs,
    data: Data,
    rule: UpdateRule,
    step: Step,
    room: Pass,
    cache: Cache,
    totals: Doubles,
) -> bool:
    """Make one update for each batch. `totals` gets the sums of the loss and of the first-observation values.

    Return False, having done nothing, if an action or the number of an observation is out of range.
    """
    size, members, actions, everything = data.size, net.members, net.actions, data.batches * data.size
    terms, prior, versions, known = 2 * size if rule.feel_good else size, data.prior, cache.versions, inputs.rows
    for d in range(net.dimensions):
        if not _are_below(data.actions + d, everything, net.dimensions, net.starts[d + 1] - net.starts[d]):
            return False
    if not _are_below(data.observations, data.kinds * everything, 1, known):
        return False
    for row in range(3 * known):
        versions[row] = -1
    totals[0] = totals[1] = 0.0
    target_version = 0
    for g in range(data.batches):
        online, target = memory.weights, memory.weights if rule.own_targets else memory.target
        current, noise = data.observations + g * size, data.noise + 2 * g * data.noise_size
        following = current + NEXT * everything
        if data.noise:
            add_noise(net, target, noise + data.noise_size, memory.products, memory.effective, memory.size // 2)
            target = memory.effective
        _refresh(net, target, inputs, room, prior, following, size, cache.of_target, versions, target_version)
        if rule.advantage:
            _refresh(net, target, inputs, room, prior, current, size, cache.of_target, versions, target_version)
        if data.noise:
            add_noise(net, online, noise, memory.products, memory.effective, memory.size // 2)
            online = memory.effective
        if rule.double_q:
            _refresh(net, online, inputs, room, prior, following, size, cache.of_online, versions + known, g)

        # Terms on one input share a row of the pass.
        n = 0
        for term in range(terms):
            row = current[term if term < size else FIRST * everything + term - size]
            if versions[2 * known + row] != g:
                versions[2 * known + row], cache.places[row], room.rows[n] = g, n, row
                n += 1
            cache.terms[term] = cache.places[row]
        _values(net, online, inputs, room, prior, n)
        _loss(net, data, rule, room.q, cache, g, totals)
        if rule.feel_good:
            _feel_good(net, data, rule.feel_good, room.q, cache, g, totals)

        if data.margins:
            _margins(net, data, room.q, cache, g, totals)

        clear(room.q, n * members * actions)
        _slopes_by_q(net, data, room.q, cache, terms)
        backward(net, online, room, n)
        descend(net, memory, inputs, room, n, step, rule.max_grad_norm, g, g == data.batches - 1)

        synced = rule.sync_period > 0 and (rule.updates_done + g + 1) % rule.sync_period == 0
        if synced and rule.tau == 1:
            copy(memory.target, memory.weights, memory.size)
        elif synced:
            _blend(memory.target, memory.weights, memory.size, rule.tau)
        if synced or data.noise or rule.own_targets:
            target_version += 1
    return True
