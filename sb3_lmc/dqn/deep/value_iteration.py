"""Solves the finite problem that replay has seen, where backups from drawn transitions would stall.

A backup lowers a value by at most 1 - γ of it, so optimism that has entered a cycle outlasts the untried action that it
came from by hundreds of passes over the replay. Value iteration on the counted transitions makes those passes at once.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sb3_lmc.buffers.batches import CURRENT, FIRST, NEXT, Batches
from sb3_lmc.dqn.deep.pair_targets import PairTargets
from sb3_lmc.dqn.deep.settings import DeepSettings
from sb3_lmc.dqn.learners.protocol import UpdateRule
from sb3_lmc.dqn.parts import Context, UpdateHook
from sb3_lmc.jit.kernels import kernel

_SWEEPS, _TOLERANCE = 500, 1e-6
_LONGEST_HORIZON = 1000
# An observation that has been reached this often, and never acted from, lies past the time limit.
_GIVE_UP = 3
# A pair with several successors takes less than `step_fraction` once it has this many transitions.
_AVERAGED = 4
# An outcome that a try misses with this chance is looked for, until the chance of having missed one is below the next.
_MISS, _RISK = 0.7, 0.01
_HURRY = 8  # solutions come this much sooner while the agent is trying new things
# After this many updates with no new try, optimism is kept for only one such stretch in so many.
_PATIENCE, _RESTS = 400, 32
_OPTIMISM = 2.5  # an untried action's least value, in deviations of the prior
_ROWS_AT_ONCE = 1024
_FIT = UpdateRule(bounded=True, own_targets=True)


class Counted(NamedTuple):
    """The problem as replay has seen it. A state is a row of the replay's store, and pair s A + a is action a in s."""

    counts: np.ndarray  # (S, A)
    means: np.ndarray  # (S, A) of the rewards, and their
    deviations: np.ndarray
    arrivals: sparse.csr_array  # (S A, S) how often each pair led to each state without ending the episode
    legal: np.ndarray  # (S, A), false throughout for a row that holds no state

    def has_cycle(self) -> bool:
        """Whether any state has led back to itself."""
        pairs, successors = self.arrivals.nonzero()
        states, size = pairs // self.counts.shape[1], len(self.counts)
        graph = sparse.csr_array((np.ones(len(states)), (states, successors)), (size, size))
        return bool((states == successors).any() or connected_components(graph, connection="strong")[0] < size)

    def tries_needed(self) -> np.ndarray:
        """For each action, the tries before a pair's outcomes are trusted: more, the more often it is random."""
        successors = np.diff(self.arrivals.indptr).reshape(self.counts.shape)
        gone_on = self.arrivals.sum(1).reshape(self.counts.shape)
        is_random = (successors + (gone_on < self.counts) > 1) | self.is_noisy()
        evidence = np.where(is_random, 1, 1 - _MISS ** np.maximum(self.counts - 1, 0)).sum(0)
        share = (is_random.sum(0) + 0.5) / (evidence + 1)
        return 1 + np.ceil(np.maximum(np.log(_RISK / share) / np.log(_MISS), 0))

    def is_noisy(self) -> np.ndarray:
        """For each pair, whether its reward has varied."""
        return self.deviations > 1e-6 * np.abs(self.means)

    def out_of_reach(self) -> np.ndarray:
        """For each state, whether it has often been reached and never acted from."""
        return (self.arrivals.sum(0) >= _GIVE_UP) & ~self.counts.any(1)

    def lasting_rewards(self) -> np.ndarray:
        """The mean rewards of the pairs after which an episode has gone on."""
        return self.means.ravel()[np.diff(self.arrivals.indptr) > 0]


def count(buffer: Any, normaliser: Any = None) -> Counted:
    """Count a buffer's transitions, with rewards as the `normaliser` would give them."""
    filled, states, actions = buffer.size() * buffer.n_envs, len(buffer.store.references), buffer.n_actions
    rows, rewards = buffer.rows.reshape(-1, 3)[:filled].astype(np.int64), buffer.rewards.ravel()[:filled].astype(float)
    rewards = rewards if normaliser is None else normaliser.normalize_reward(rewards)
    pairs = rows[:, CURRENT] * actions + buffer.actions.ravel()[:filled]
    goes_on = buffer.dones.ravel()[:filled] <= buffer.timeouts.ravel()[:filled]
    counts = np.bincount(pairs, minlength=states * actions)
    means = np.bincount(pairs, rewards, states * actions) / np.maximum(counts, 1)
    variances = np.bincount(pairs, (rewards - means[pairs]) ** 2, states * actions) / np.maximum(counts, 1)
    steps = (np.ones(goes_on.sum()), (pairs[goes_on], rows[goes_on, NEXT]))
    legal = np.zeros((states, actions), bool)
    if buffer.masks is None:
        legal[rows[:, CURRENT]] = legal[rows[goes_on, NEXT]] = True
    else:
        masks = buffer.masks.reshape(-1, 2, actions)[:filled]
        legal[rows[:, FIRST]], legal[rows[goes_on, NEXT]] = masks[:, 1], masks[goes_on, 0]
        legal.put(pairs, True)
    tables = (one.reshape(states, actions) for one in (counts, means, np.sqrt(variances)))
    return Counted(*tables, sparse.csr_array(steps, (states * actions, states)), legal)  # type: ignore[call-arg]


@kernel()
def iterate(
    values: np.ndarray, rewards: np.ndarray, counts: np.ndarray, legal: np.ndarray, arrivals: tuple, gamma: float
) -> None:
    """Value iteration in place, on the pairs that have a count. The others keep their values. Each table is (S, A).

    :param arrivals: The `indptr`, `indices` and `data` of `Counted.arrivals`.
    """
    starts, successors, times = arrivals
    states, actions = values.shape
    best = np.full(states, -np.inf)
    for s in range(states):
        for a in range(actions):
            best[s] = max(best[s], values[s, a]) if legal[s, a] else best[s]
    for sweep in range(_SWEEPS):
        change = size = 0.0
        for step in range(states):
            s, top = step if sweep % 2 else states - 1 - step, -np.inf  # news travels far in one of the two orders
            for a in range(actions):
                if counts[s, a]:
                    total = 0.0
                    for k in range(starts[s * actions + a], starts[s * actions + a + 1]):
                        total += times[k] * best[successors[k]]
                    values[s, a] = rewards[s, a] + gamma / counts[s, a] * total
                top = max(top, values[s, a]) if legal[s, a] else top
            if top > -np.inf:
                change, size, best[s] = max(change, abs(top - best[s])), max(size, abs(top)), top
        if change <= _TOLERANCE * size:
            break


class SolvedTargets(PairTargets, UpdateHook):
    """`PairTargets` that, now and then, also fits the network to the solution of the counted problem.

    It starts once replay shows a cycle, a time limit that cuts the problem off, or rewards whose sum the prior doesn't
    reach. As in R-max, a pair that needs more tries is then worth the most that the rewards so far could add up to.

    :param settings: The deep preset's.
    :param seed: Fixes each pair's normals.
    """

    def __init__(self, settings: DeepSettings, seed: int) -> None:
        super().__init__(settings, seed)
        self.solves, self.needed, self.has_named_gamma = False, np.zeros(0), False
        self.known = self.tries = 0  # the pairs and the needed tries at the last solution
        self.waited = self.wait = self.idle = 0  # in updates: since that, until the next, and since `tries` grew

    def fractions(self, branches: np.ndarray, counts: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """A drawn transition must not end the optimism about a pair that needs more tries, or blur an exact mean."""
        if not self.solves:
            return super().fractions(branches, counts, actions)
        averaged = self.settings.step_fraction * np.minimum(_AVERAGED / counts, 1)
        return np.where(branches, averaged, 1) * (counts >= self.needed[actions])

    def normals(self, keys: np.ndarray) -> np.ndarray:
        """The chains share one optimistic solution. Greedy on the mean of several, an agent could go round for ever."""
        return np.ones((*keys.shape, self.settings.n_chains)) if self.solves else super().normals(keys)

    def after_update(self, batches: Batches, context: Context) -> None:
        """Solve the counted problem and fit the network to it, if that is due."""
        buffer = context.buffer
        self.waited += len(batches.actions)
        self._warn_of_lost_replay(buffer)
        if not (self._is_due(buffer) and self._applies(buffer)):
            return
        seen, horizon = count(buffer, context.normaliser), 1 / max(1 - buffer.gamma, 1 / _LONGEST_HORIZON)
        lasting = seen.lasting_rewards()
        lowest, highest = horizon * lasting.min(initial=0), horizon * lasting.max(initial=0)
        if not self.solves:
            self.solves = bool(highest > self.settings.prior_scale or seen.has_cycle() or seen.out_of_reach().any())
        # Counting costs as much as replay is long, and solving as there are pairs. Each is spread over enough updates.
        self.known, filled = len(buffer.pairs), buffer.size() * buffer.n_envs
        self.wait = max(32, self.known // 16, filled // (500 if self.solves else 16))
        if self.solves:
            self._warn_of_gamma(seen, buffer.gamma)
            self._note_tries(seen, buffer.full)
            optimism = max(highest, seen.means.max(), _OPTIMISM * self.settings.prior_scale)
            self._solve(seen, lowest, optimism if self._is_optimistic(seen) else None, batches.shape[1], context)
        self.waited = 0

    def _is_due(self, buffer: Any) -> bool:
        has_news = self.solves and len(buffer.pairs or ()) != self.known
        return self.waited >= self.wait or (has_news and self.waited >= self.known // 16 // _HURRY + 4)

    def _warn_of_lost_replay(self, buffer: Any) -> None:
        if self.solves and buffer.size() * buffer.n_envs < self.known:
            self.known = 0
            warnings.warn(
                "The deep preset takes what its replay lacks to be untried, so without the replay that it learned from "
                "it explores and learns afresh. To go on, use `load_checkpoint` or `load_replay_buffer`.",
                stacklevel=2,
            )

    def _warn_of_gamma(self, seen: Counted, gamma: float) -> None:
        if gamma == 1 and not self.has_named_gamma and (seen.lasting_rewards() >= 0).any() and seen.has_cycle():
            self.has_named_gamma = True
            warnings.warn(
                "With `gamma=1`, optimism never fades from a cycle that costs nothing, and the deep preset may go "
                "round it for ever. Use a `gamma` below 1, such as 0.999.",
                stacklevel=2,
            )

    def _note_tries(self, seen: Counted, forgets: bool) -> None:
        self.needed = np.ones(seen.counts.shape[1]) if forgets else seen.tries_needed()
        tries = int(np.minimum(seen.counts, self.needed).sum())
        self.idle, self.tries = self.idle + self.waited if tries == self.tries else 0, tries
        self.wait //= 1 if self.idle else _HURRY

    def _is_optimistic(self, seen: Counted) -> bool:
        """What is left to try may be out of reach, as where two places look alike. Then a known reward comes first."""
        return seen.means.max() <= 0 or self.idle // max(_PATIENCE, self.known // 2) % _RESTS == 0

    def _solve(self, seen: Counted, lowest: float, optimism: float | None, batch_size: int, context: Context) -> None:
        buffer, states = context.buffer, np.flatnonzero(seen.legal.any(1))
        least, most = np.zeros((2, *seen.counts.shape))  # over the chains
        for rows in np.array_split(states, len(states) // _ROWS_AT_ONCE + 1):
            earlier = context.learner.values(buffer._read(context.normaliser, rows))
            least[rows], most[rows] = earlier.min(1), earlier.max(1)
        values, rewards = most.copy(), seen.means.copy()
        counts = seen.counts if optimism is None else seen.counts * (seen.counts >= self.needed)
        if not buffer.full:  # Later, a pair with no count may have been tried and dropped, and it keeps its value.
            values[counts == 0] = lowest if optimism is None else optimism
        values[seen.out_of_reach()] = lowest
        if buffer.pairs.random:
            self.spread = float(np.sqrt(np.average(seen.deviations**2, weights=seen.counts)))
            rewards += self.doubts(np.maximum(seen.counts, 1), seen.deviations, seen.is_noisy())
        links = (seen.arrivals.indptr.astype(np.int64), seen.arrivals.indices.astype(np.int64), seen.arrivals.data)
        iterate(values, rewards, counts, seen.legal, links, float(buffer.gamma))
        moved = np.maximum(values - least, most - values) > _TOLERANCE * np.abs(values).max()
        if len(pairs := np.flatnonzero(moved & seen.legal)):
            _fit(values.reshape(-1, 1), pairs, batch_size, context)

    def state_dict(self) -> dict[str, Any]:
        keys = ("solves", "spread", "needed", "has_named_gamma", "known", "tries", "waited", "wait", "idle")
        return {key: getattr(self, key) for key in keys}


def _fit(values: np.ndarray, pairs: np.ndarray, batch_size: int, context: Context) -> None:
    """Take whole bounded steps to these pairs' values. The first pass moves the biases, and the second makes up."""
    buffer, size = context.buffer, batch_size * max(_ROWS_AT_ONCE // batch_size, 1)
    for start in 2 * list(range(0, len(pairs), size)):
        part = pairs[start : start + size]
        part = np.resize(part, (math.ceil(len(part) / batch_size), batch_size))
        rows, numbers = np.unique(part // buffer.n_actions, return_inverse=True)
        zeros = np.zeros(part.shape, np.float32)
        batches = Batches(
            rows=rows,
            read=lambda rows: buffer._read(context.normaliser, rows),
            observations=np.stack([numbers.reshape(part.shape)] * 2),
            actions=part % buffer.n_actions,
            returns=zeros,
            discounts=zeros,
            target_offsets=values[part].astype(np.float32),
            step_fractions=zeros + 1,
        )
        context.learner.update(batches, _FIT)
