"""The one backward pass of least-squares value iteration. Agents differ only in the data that they hand it."""

from typing import NamedTuple

import numpy as np

from sb3_lmc.jit.kernels import FAST_MATH, kernel
from sb3_lmc.linear.regression import Sums, times, transpose_times
from sb3_lmc.optim.kernels import sampler_step
from sb3_lmc.optim.noise import fill_normal


class Scoring(NamedTuple):
    """How weights become action values. Values are in units of the reward range's width. All fields are floats."""

    unit: float
    """The width of the reward range."""
    worst: float
    """The least that one step pays, in those units. Targets are clipped to the steps left times `worst` and `best`."""
    best: float
    clip: float = 1.0
    """0 turns that clipping off."""
    bonus: float = 0.0
    """The weight of the width u = sqrt(φᵀ Λ⁻¹ φ)."""
    trust_width: float = 0.0
    """If not 0, a pair is worth the best return at this width and above, and φ·w at half of it and below."""


class Draw(NamedTuple):
    """How the weights are drawn: by `steps` Langevin steps if that is not 0, and otherwise as ŵ + R z."""

    offsets: np.ndarray
    """z, (B, M, d). M draws act by their maximum."""
    rules: np.ndarray = np.empty((0, 0))
    """An `optim.rule.Rule` for each regression, (B, 10)."""
    momentum: np.ndarray = np.empty((0, 0))
    steps: int = 0
    feel_good: float = 0.0
    """The weight of Σ_episodes max_a φ(s_1, a)·w in the loss."""
    key: int = 0
    """Names the stream of Langevin noise."""


@kernel(fastmath=FAST_MATH)
def action_values(
    features: np.ndarray, root: np.ndarray, weights: np.ndarray, scoring: Scoring, steps_left: int, out: np.ndarray
) -> None:
    """Write the unclipped Q into the first n rows of `out`, for features (n, A, d) and weights (M, d)."""
    n_states, n_actions, d = features.shape
    pairs = n_states * n_actions
    if pairs == 0:
        return
    q, rows = out.reshape(out.size), features.reshape(pairs, d)
    values = np.dot(weights, rows.T) if d else weights
    for pair in range(pairs):
        q[pair] = values[0, pair]
    for member in range(1, weights.shape[0]):
        for pair in range(pairs):
            q[pair] = max(q[pair], values[member, pair])
    if scoring.bonus == 0 and scoring.trust_width == 0:
        return
    # In slices, so that the product stays in the cache however many states there are.
    for start in range(0, pairs, 256):
        whitened = np.dot(rows[start : start + 256], root) if d else root
        for pair in range(start, min(start + 256, pairs)):
            square = 0.0
            for i in range(d):
                square += whitened[pair - start, i] ** 2
            width = np.sqrt(square) if d else root[0, pair]
            q[pair] += scoring.bonus * width
            if scoring.trust_width:
                trust = min(1.0, max(0.0, 2.0 - 2.0 * width / scoring.trust_width))
                q[pair] = trust * q[pair] + (1.0 - trust) * steps_left * scoring.best


@kernel(fastmath=FAST_MATH)
def _target_moment(
    sums: Sums, block: int, next_q: np.ndarray, scoring: Scoring, steps_left: int, out: np.ndarray
) -> None:
    """b = Σ φ y, with y = r + max_a Q(s', a) clipped to what the `steps_left` steps from s' on can pay."""
    for i in range(out.size):
        out[i] = sums.rewards[block, i] / scoring.unit
    if steps_left == 0:
        return
    values = np.empty(next_q.shape[0])
    for state in range(values.size):
        value = next_q[state, 0]
        for action in range(1, next_q.shape[1]):
            value = max(value, next_q[state, action])
        if scoring.clip:
            value = min(max(value, steps_left * scoring.worst), steps_left * scoring.best)
        values[state] = value
    flows, successors = sums.flows[block], sums.successors[block]
    for slot in range(successors.shape[0]):
        for i in range(out.size):
            out[i] += flows[slot, i] * values[successors[slot, i]]
    if successors.size == 0:
        for state in range(values.size):
            for i in range(out.size):
                out[i] += flows[state, i] * values[state]


@kernel()
def _matrix_of(matrices: np.ndarray, sums: Sums, block: int) -> np.ndarray:
    """A regression's Λ or root. At a step that no episode has reached it is a multiple of I: give its diagonal."""
    return matrices[block] if sums.sizes[block] else np.full((1, matrices.shape[2]), matrices[block, 0, 0])


@kernel(fastmath=FAST_MATH)
def _add_feel_good(features: np.ndarray, weights: np.ndarray, state: int, weight: float, gradient: np.ndarray) -> None:
    """Add the gradient of -weight * max_a φ(state, a)·w."""
    _, n_actions, d = features.shape
    greedy, top = 0, -np.inf
    for action in range(n_actions):
        value = 0.0 if d else weights[state * n_actions + action]
        for i in range(d):
            value += features[state, action, i] * weights[i]
        if value > top:
            greedy, top = action, value
    for i in range(d):
        gradient[i] -= weight * features[state, greedy, i]
    if d == 0:
        gradient[state * n_actions + greedy] -= weight


@kernel(fastmath=FAST_MATH)
def _run_chain(sums: Sums, block: int, moment: np.ndarray, draw: Draw, weights: np.ndarray) -> None:
    """Langevin steps on L = Σ (y - φ·w)² + λ‖w‖², whose gradient is 2(Λw - b), with Feel-Good at the first step."""
    d = weights.size
    gram, features = _matrix_of(sums.gram, sums, block), sums.features[0]
    rule, momentum = draw.rules[block], draw.momentum[block]
    gradient, unused = np.empty(d), np.empty(0)
    starts, n_starts = np.empty(sums.sizes[0], np.int64), 0
    if block == 0 and draw.feel_good:
        for state in range(starts.size):
            starts[n_starts] = state
            n_starts += sums.starts[state] > 0
    for step in range(draw.steps):
        times(gram, weights, gradient)
        for i in range(d):
            gradient[i] = 2.0 * (gradient[i] - moment[i])
        for i in range(n_starts):
            _add_feel_good(features, weights, starts[i], draw.feel_good * sums.starts[starts[i]], gradient)
        position = (block * draw.steps + step) * d
        sampler_step(weights, gradient, unused, unused, momentum, rule, draw.key, position, unused)


@kernel(fastmath=FAST_MATH)
def backward_pass(
    sums: Sums, horizon: int, scoring: Scoring, draw: Draw, weights: np.ndarray, q: np.ndarray, score_first: bool
) -> None:
    """Refit `weights` (B, M, d) in place from the last step to the first, and write the action values to `q` (B, N, A).

    A single regression for all steps takes its targets from the `weights` that it comes in with. No target needs
    the first regression's new values, so they are written only if `score_first`.
    """
    blocks, members, d = weights.shape
    moment, whitened, shifted = np.empty(d), np.empty(d), np.empty(d)
    # A single regression gets one turn more, in which it only scores the old weights.
    for turn in range(blocks if blocks == horizon else 2):
        block = max(blocks - 1 - turn, 0)
        root, following = _matrix_of(sums.root, sums, block), min(block + 1, blocks - 1)
        steps_left = horizon - block
        if blocks < horizon and turn == 0:
            steps_left -= 1
        else:
            _target_moment(sums, block, q[following, : sums.sizes[following]], scoring, steps_left - 1, moment)
            if draw.steps:
                _run_chain(sums, block, moment, draw, weights[block, 0])
            else:
                transpose_times(root, moment, whitened)
                for member in range(members):
                    for i in range(d):
                        shifted[i] = whitened[i] + draw.offsets[block, member, i]
                    times(root, shifted, weights[block, member])
            if block == 0 and not score_first:
                return
        features = sums.features[min(block, sums.features.shape[0] - 1), : sums.sizes[block]]
        action_values(features, root, weights[block], scoring, steps_left, q[block])


@kernel()
def greedy_actions(q: np.ndarray, key: int) -> np.ndarray:
    """The best action in each row of `q` (n, A). Ties are broken at random, by the noise stream `key`."""
    n_states, n_actions = q.shape
    tie_breaks, actions = np.empty(q.size), np.zeros(n_states, np.int64)
    fill_normal(tie_breaks, key, 0)
    for state in range(n_states):
        best, row = 0, state * n_actions
        for action in range(1, n_actions):
            lead = q[state, action] - q[state, best]
            if lead > 0 or (lead == 0 and tie_breaks[row + action] > tie_breaks[row + best]):
                best = action
        actions[state] = best
    return actions
