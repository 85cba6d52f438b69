"""The regression whose posterior the deep preset samples, and its exact gradient from the counts.

Q(s, a) = φ(s) · w_a. A pair's target y is the mean of r + γ max Q(s', ·) over its n transitions, and the negative
log-likelihood is the sum of (Q - y)² / (2 τ²) over pairs. τ², the variance of that mean, is

    τ² = (the sum of the targets' squared deviations + σ₀² ω) / n² + (V π 0.75ⁿ⁻¹)² + floor² / n

A pair is a (state, action). It counts as random once it has had two different outcomes or rewards.

- σ₀² is the pooled variance of the random pairs' targets. ω is 1 for a random pair. For any other, ω starts at 1 and
  falls with each try.
- The second term allows for an outcome that all n tries have missed. V is the largest absolute value or reward, and π
  is the fraction of this action's pairs that are random.
- The floor keeps τ above 0.

As in LMC-LSVI, a chain's targets clip max Q at a ceiling. Many untried actions then have that same value, and
discounting leads the agent to the nearest.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_lmc.dqn.deep.counts import Problem
from sb3_lmc.jit.kernels import kernel
from sb3_lmc.optim.preconditioned import Dynamics, compiled_step, fill_step_sizes, step_sizes, torch_step

# A state that has been reached this often, and never acted from, lies past the time limit.
_GIVE_UP = 3
_FLOOR = 1e-5  # The least noise in a target, as a share of the largest reward.
_MISSED = np.concatenate([[1], 0.75 ** np.arange(100), [0]])
_ONE = np.uint64(1)


class Regression(NamedTuple):
    """What stays fixed during a round of steps. A pair is a state times A plus an action, and likewise a weight."""

    counts: np.ndarray  # (S A,)
    rewards: np.ndarray  # (S A,) each pair's mean reward
    precisions: np.ndarray  # (S A,) 1 / τ², or 0 for an untried pair
    chances: np.ndarray  # (E,) each outcome's probability times γ, or 0 if it ends the episode
    curvature: np.ndarray  # (L A,) a bound on the negative log-likelihood's curvature, for each weight
    known: np.ndarray  # (S A,) whether a pair is legal, and there is data about all of its weights
    optimistic: np.ndarray  # (S A,) whether the chains maximise over it: it is known, or legal and can still be tried
    ceiling: float  # A chain's values of the states are clipped at this.


class Lift(NamedTuple):
    """The Feel-Good term, as a rise of the targets."""

    sizes: np.ndarray  # (S,) half its weight, times the transitions for which it is taken at each state. Empty if off.
    on_every_action: bool


@kernel()
def _missed(tries: float) -> float:
    """The chance that the tries after the first all missed an outcome."""
    return _MISSED[min(int(tries), len(_MISSED) - 1)]


@kernel()
def regression_of(
    problem: Problem, values: np.ndarray, gamma: float, largest: float, ceiling: float, n_rows: int
) -> Regression:
    """Measure the noise in the targets, with these (S,) values of the states and the size of the largest reward."""
    states, actions = problem.legal.shape
    size, legal = states * actions, problem.legal.ravel()
    counts, rewards, means, squares = np.zeros(size), np.zeros(size), np.zeros(size), np.zeros(size)
    chances, varied = np.empty(len(problem.pairs)), np.zeros(size, np.bool_)
    for e, pair in enumerate(problem.pairs):
        times, target = (
            problem.times[e],
            problem.rewards[e] + problem.goes_on[e] * gamma * values[problem.successors[e]],
        )
        varied[pair] |= counts[pair] > 0 or problem.squares[e] > 0
        share, surprise = times / (counts[pair] + times), target - means[pair]
        squares[pair] += problem.squares[e] + surprise**2 * share * counts[pair]
        means[pair] += share * surprise
        rewards[pair] += share * (problem.rewards[e] - rewards[pair])
        counts[pair] += times
    total = varied_count = 0.0
    for e, pair in enumerate(problem.pairs):
        chances[e] = gamma * problem.times[e] / counts[pair] * problem.goes_on[e]
    random, evidence = np.zeros(actions), np.ones(actions)
    for pair in range(size):
        total, varied_count = total + squares[pair], varied_count + (counts[pair] - 1) * varied[pair]
        random[pair % actions] += varied[pair]
        evidence[pair % actions] += 1.0 if varied[pair] else 1 - _missed(counts[pair])
    usual, precisions, curvature = total / max(varied_count, 1), np.zeros(size), np.zeros(n_rows * actions)
    stakes = (random + 1 / evidence) / evidence * max(np.abs(values).max() if len(values) else 0.0, largest)
    for s in range(states):
        entries, reach = range(problem.starts[s], problem.starts[s + 1]), 0.0
        for k in entries:
            reach += problem.amounts[k]
        for a in range(actions):
            pair, n = s * actions + a, counts[s * actions + a]
            if n:
                seen = (
                    squares[pair] + usual * (1.0 if varied[pair] else _missed(n) ** 3) + n * (_FLOOR * largest) ** 2
                ) / n**2
                precisions[pair] = 1 / (seen + (stakes[a] * _missed(n)) ** 2)
                for k in entries:
                    curvature[problem.rows[k] * actions + a] += precisions[pair] * problem.amounts[k] * reach
    known, optimistic = legal.copy(), legal.copy()
    for s in range(states):
        tries = 0.0
        for a in range(actions):
            tries += counts[s * actions + a]
            for k in range(problem.starts[s], problem.starts[s + 1]):
                known[s * actions + a] &= curvature[problem.rows[k] * actions + a] > 0
        if not tries and problem.arrivals[s] >= _GIVE_UP:
            optimistic[s * actions : (s + 1) * actions] = known[s * actions : (s + 1) * actions]
    return Regression(counts, rewards, precisions, chances, curvature, known, optimistic, ceiling)


@kernel(_nrt=False)
def fill_values(problem: Problem, weights: np.ndarray, among: np.ndarray, q: np.ndarray, values: np.ndarray) -> None:
    """Fill `q`, and each state's best of the pairs `among`. A state with none of them gets the least of the others."""
    actions, lowest = np.uint64(problem.legal.shape[1]), np.inf
    for s in range(np.uint64(len(values))):
        best, start, end = -np.inf, np.uint64(problem.starts[s]), np.uint64(problem.starts[s + _ONE])
        for a in range(actions):
            total = problem.amounts[start] * weights[problem.rows[start] * actions + a]
            for k in range(start + _ONE, end):
                total += problem.amounts[k] * weights[problem.rows[k] * actions + a]
            q[s * actions + a] = total
            best = max(best, total if among[s * actions + a] else -np.inf)
        values[s], lowest = best, min(lowest, best if best > -np.inf else np.inf)
    for s in range(len(values)):
        values[s] = max(values[s], lowest if lowest < np.inf else 0.0)


@kernel(_nrt=False)
def _subtract_targets(problem: Problem, fit: Regression, values: np.ndarray, q: np.ndarray) -> None:
    for pair in range(len(q)):
        q[pair] -= fit.rewards[pair]
    for e in range(len(problem.pairs)):
        q[problem.pairs[e]] -= fit.chances[e] * values[problem.successors[e]]


@kernel(_nrt=False)
def _fill_gradient(problem: Problem, slopes: np.ndarray, gradient: np.ndarray) -> None:
    """From the derivatives by Q to those by the weights."""
    actions = np.uint64(problem.legal.shape[1])
    gradient[:] = 0
    for s in range(np.uint64(len(problem.legal))):
        for k in range(np.uint64(problem.starts[s]), np.uint64(problem.starts[s + _ONE])):
            for a in range(actions):
                gradient[problem.rows[k] * actions + a] += problem.amounts[k] * slopes[s * actions + a]


@kernel()
def _lifts(fit: Regression, lift: Lift, q: np.ndarray, values: np.ndarray, prior_precision: float) -> np.ndarray:
    """The Feel-Good term's derivatives by Q. It raises an untried pair's prior as it would a first try's target."""
    actions, slopes = len(q) // len(values), np.zeros(len(q))
    for pair in range(len(q)):
        if fit.optimistic[pair] and (lift.on_every_action or q[pair] == values[pair // actions]):
            weight = fit.precisions[pair] / fit.counts[pair] if fit.counts[pair] else prior_precision
            slopes[pair] = -lift.sizes[pair // actions] * weight
    return slopes


@kernel()
def sample(
    problem: Problem,
    fit: Regression,
    lift: Lift,
    chains: np.ndarray,
    velocities: np.ndarray,
    dynamics: Dynamics,
    noise: tuple[int, int],
    steps: int,
) -> None:
    """Langevin steps on each of the `chains`, each step with the targets that the chain's newest weights give.

    :param noise: The stream's key, and the position in it.
    """
    size, (key, counter) = len(fit.curvature), noise
    q, values, gradient = np.empty(len(fit.counts)), np.empty(len(problem.legal)), np.empty(size)
    sizes = (np.empty(size), np.empty(size))
    fill_step_sizes(fit.curvature, dynamics, sizes[0], sizes[1])
    for step in range(len(chains) * steps):
        weights, velocity = chains[step // steps].ravel()[:size], velocities[step // steps].ravel()[:size]
        fill_values(problem, weights, fit.optimistic, q, values)
        lifts = _lifts(fit, lift, q, values, dynamics.prior_precision) if len(lift.sizes) else q[:0]
        _subtract_targets(problem, fit, np.minimum(values, fit.ceiling, values), q)
        for pair in range(len(q)):
            q[pair] *= fit.precisions[pair]
        for pair in range(len(lifts)):
            q[pair] += lifts[pair]
        _fill_gradient(problem, q, gradient)
        compiled_step(weights, velocity, gradient, sizes, dynamics, key, counter + step * size)


def sample_in_torch(
    problem: Problem,
    fit: Regression,
    lift: Lift,
    chains: np.ndarray,
    velocities: np.ndarray,
    dynamics: Dynamics,
    noise: tuple[int, int],
    steps: int,
) -> None:
    """The reference for `sample`."""
    size, (key, counter), sizes = len(fit.curvature), noise, step_sizes(torch.from_numpy(fit.curvature), dynamics)
    for step in range(len(chains) * steps):
        weights, velocity = (torch.from_numpy(one[step // steps].ravel()[:size]) for one in (chains, velocities))
        gradient = _torch_gradient(problem, fit, lift, weights, dynamics.prior_precision)
        torch_step(weights, velocity, gradient, sizes, dynamics, key, counter + step * size)


def _torch_gradient(problem: Problem, fit: Regression, lift: Lift, weights: Tensor, prior_precision: float) -> Tensor:
    (states, actions), tensor = problem.legal.shape, torch.from_numpy
    weights, owners = weights.detach().requires_grad_(), tensor(np.repeat(np.arange(states), np.diff(problem.starts)))
    with torch.enable_grad():
        terms = tensor(problem.amounts)[:, None] * weights.view(-1, actions)[tensor(problem.rows.astype(int))]
        q = terms.new_zeros(states, actions).index_add(0, owners, terms)
        optimistic, precisions, counts = (
            tensor(one).view_as(q) for one in (fit.optimistic, fit.precisions, fit.counts)
        )
        values = q.detach().masked_fill(~optimistic, -torch.inf).amax(1)
        values = values.clamp(min=values[optimistic.any(1)].min().item() if optimistic.any() else 0.0)
        futures = tensor(fit.chances) * values.clamp(max=fit.ceiling)[tensor(problem.successors.astype(int))]
        targets = tensor(fit.rewards).index_add(0, tensor(problem.pairs.astype(int)), futures).view_as(q)
        loss = (precisions * (q - targets).square()).sum() / 2
        if len(lift.sizes):
            lifted = optimistic if lift.on_every_action else optimistic & (q == values[:, None])
            shares = torch.where(counts > 0, precisions / counts, prior_precision)
            loss = loss - (tensor(lift.sizes)[:, None] * shares * lifted * q).sum()
        return torch.autograd.grad(loss, weights)[0]


@kernel()
def settle(
    problem: Problem,
    fit: Regression,
    weights: np.ndarray,
    values: np.ndarray,
    earlier: np.ndarray,
    trust: float,
    steps: int,
) -> float:
    """Noise-free steps on the flat `weights`, with no optimism about untried pairs. Return the mean squared error.

    :param values: An output, for the states' values.
    :param earlier: Each pair's value before any of these data, or empty. Untried pairs then keep it.
    :param trust: The precision of those values.
    """
    q, gradient, loss = np.empty(len(fit.counts)), np.empty(len(weights)), 0.0
    for _ in range(steps):
        fill_values(problem, weights, problem.legal.ravel() if len(earlier) else fit.known, q, values)
        drift, loss = q[: len(earlier)] - earlier, 0.0
        _subtract_targets(problem, fit, values, q)
        for pair in range(len(earlier)):
            q[pair] += trust / (trust + fit.precisions[pair]) * (drift[pair] - q[pair])
        for pair in range(len(q)):
            loss += fit.counts[pair] * q[pair] ** 2
            q[pair] *= fit.precisions[pair]
        _fill_gradient(problem, q, gradient)
        for j in range(len(weights)):
            weights[j] -= gradient[j] / fit.curvature[j] if fit.curvature[j] else 0.0
    return loss / max(fit.counts.sum(), 1)
