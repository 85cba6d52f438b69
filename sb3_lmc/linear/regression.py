"""The sufficient statistics of LSVI's ridge regressions, which let every target be recomputed without the old data."""

from typing import Any, NamedTuple

import numpy as np

from sb3_lmc.common import memory
from sb3_lmc.jit.kernels import FAST_MATH, kernel

TERMINAL = -1
"""The next state of a transition that has no future: the env terminated, or the horizon is over."""


class Sums(NamedTuple):
    """The arrays that the kernels read, for B regressions (one per step, or one for all), N states and d features.

    One-hot features are never spelled out: `features` has d = 0, Λ and its root are diagonals of shape (B, 1, d), and
    `flows` holds counts for the few next states that each pair has led to, which `successors` names.
    """

    features: np.ndarray
    """φ, (1 or B, N, A, d)."""
    sizes: np.ndarray
    """How many of the N states each regression uses, (B,)."""
    gram: np.ndarray
    """Λ = λI + Σ φφᵀ, (B, d, d)."""
    root: np.ndarray
    """R with R Rᵀ = Λ⁻¹, (B, d, d)."""
    rewards: np.ndarray
    """Σ φ r, (B, d)."""
    flows: np.ndarray
    """Σ φ over the transitions into each next state, (B, N, d)."""
    successors: np.ndarray
    starts: np.ndarray
    """The number of episodes that began in each state, (N,)."""


@kernel(fastmath=FAST_MATH)
def times(matrix: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    """out = matrix @ vector. A matrix of one row is a diagonal."""
    if matrix.shape[0] == 1:
        for i in range(out.size):
            out[i] = matrix[0, i] * vector[i]
        return
    for i in range(out.size):
        total = 0.0
        for j in range(out.size):
            total += matrix[i, j] * vector[j]
        out[i] = total


@kernel(fastmath=FAST_MATH)
def transpose_times(matrix: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    """out = matrix.T @ vector. A matrix of one row is a diagonal."""
    if matrix.shape[0] == 1:
        times(matrix, vector, out)
        return
    for j in range(out.size):
        out[j] = 0.0
    for i in range(out.size):
        for j in range(out.size):
            out[j] += matrix[i, j] * vector[i]


@kernel(fastmath=FAST_MATH)
def _add_dense(sums: Sums, states: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
    """Add an episode. The root takes Potter's rank-one update, which can't turn Λ⁻¹ indefinite as Woodbury's can."""
    blocks, d = sums.rewards.shape
    whitened, gain = np.empty(d), np.empty(d)
    for step in range(actions.size):
        block = min(step, blocks - 1)
        phi = sums.features[min(block, sums.features.shape[0] - 1), states[step], actions[step]]
        gram, root = sums.gram[block], sums.root[block]
        transpose_times(root, phi, whitened)
        times(root, whitened, gain)
        spread = 1.0
        for i in range(d):
            spread += whitened[i] * whitened[i]
        shrink = 1.0 / (spread + np.sqrt(spread))
        for i in range(d):
            sums.rewards[block, i] += phi[i] * rewards[step]
            if states[step + 1] != TERMINAL:
                sums.flows[block, states[step + 1], i] += phi[i]
            left, pull = phi[i], shrink * gain[i]
            for j in range(d):
                gram[i, j] += left * phi[j]
                root[i, j] -= pull * whitened[j]


@kernel()
def _add_one_hot(sums: Sums, states: np.ndarray, actions: np.ndarray, rewards: np.ndarray, first: int) -> int:
    """Add an episode from step `first` on. Returns its length, or the step whose next state found no room."""
    blocks, slots, _ = sums.flows.shape
    for step in range(first, actions.size):
        block, pair = min(step, blocks - 1), states[step] * sums.features.shape[2] + actions[step]
        if states[step + 1] != TERMINAL:
            slot = 0
            while sums.flows[block, slot, pair] and sums.successors[block, slot, pair] != states[step + 1]:
                slot += 1
                if slot == slots:
                    return step
            sums.successors[block, slot, pair] = states[step + 1]
            sums.flows[block, slot, pair] += 1.0
        sums.gram[block, 0, pair] += 1.0
        sums.root[block, 0, pair] = 1.0 / np.sqrt(sums.gram[block, 0, pair])
        sums.rewards[block, pair] += rewards[step]
    return actions.size


def require_memory(numbers: int, cause: str) -> None:
    """Refuse to allocate more float64 numbers than fit in the free memory."""
    memory.require_memory(8 * numbers, f"Holding {cause}", "Use fewer features, a shorter horizon or `per_step=False`")


def _grown(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    larger = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger


class Regressions:
    """One ridge regression per step, or one for all steps.

    :param features: φ as (S, A, d); as (S, A, 0) for one-hot; or as (0, A, d) when the states aren't known in advance.
        Those are then listed as they come, by `state_index`.
    :param blocks: The number of regressions: the horizon, or 1.
    :param ridge: λ.
    """

    def __init__(self, features: np.ndarray, blocks: int, ridge: float) -> None:
        n_states, n_actions, width = features.shape
        d = width or n_states * n_actions
        rows, slots = (d, max(n_states, 1)) if width else (1, 1)
        require_memory(blocks * d * (2 * rows + slots + 6), f"{blocks:,} regressions on {d:,} features")
        identity = np.tile(np.eye(d) if width else np.ones((1, d)), (blocks, 1, 1))
        self.sums = Sums(
            features=np.ascontiguousarray(features[None], float) if n_states else np.zeros((blocks, 1, n_actions, d)),
            sizes=np.full(blocks, n_states, np.int64),
            gram=ridge * identity,
            root=np.divide(identity, np.sqrt(ridge), out=identity),
            rewards=np.zeros((blocks, d)),
            flows=np.zeros((blocks, slots, d)),
            successors=np.zeros((blocks, 0 if width else slots, d), np.int32),
            starts=np.zeros(max(n_states, 1)),
        )
        self.ridge, self._lists_states = ridge, n_states == 0
        # Each Λ's least and greatest eigenvalue and its trace, as of its last decomposition.
        self._spectrum = np.tile([ridge, ridge, ridge * d], (blocks, 1)).astype(float)
        self._known: dict[tuple[int, int], int] | None = None

    @property
    def one_hot(self) -> bool:
        return self.sums.features.shape[3] == 0

    def add_episode(self, states: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        """Add T transitions from the start of an episode. `states` has T + 1 entries, and the last may be TERMINAL."""
        self.sums.starts[states[0]] += 1
        if not self.one_hot:
            _add_dense(self.sums, states, actions, rewards)
            return
        step = 0
        while (step := _add_one_hot(self.sums, states, actions, rewards, step)) < actions.size:
            slots = min(2 * self.sums.flows.shape[1], self.sums.starts.size)
            require_memory(2 * slots * self.sums.rewards.size, "the counts of the next states so far")
            flows, successors = _grown(self.sums.flows, 1, slots), _grown(self.sums.successors, 1, slots)
            self.sums = self.sums._replace(flows=flows, successors=successors)

    def state_index(self, step: int, features: np.ndarray) -> int:
        """The place of a state with these (A, d) features in its step's list. A state that returns keeps its place."""
        sums = self.sums
        if self._known is None:
            places = ((block, place) for block, size in enumerate(sums.sizes) for place in range(size))
            self._known = {(block, hash(sums.features[block, place].tobytes())): place for block, place in places}
        block = min(step, sums.sizes.size - 1)
        key = (block, hash(features.tobytes()))
        place = self._known.get(key)
        if place is None or not np.array_equal(sums.features[block, place], features):
            place = int(sums.sizes[block])
            if place == sums.starts.size:
                self._make_room(place + place // 2 + 8)
            self.sums.features[block, place] = features
            self.sums.sizes[block] += 1
            self._known[key] = place
        return place

    def _in_use(self) -> dict[str, tuple[np.ndarray, ...]]:
        """Where listed states have put data. Every step has room for the longest list, and most need far less."""
        sizes, places = self.sums.sizes, np.arange(self.sums.starts.size)
        following, reached = np.append(sizes[1:], sizes[-1]), sizes.nonzero()
        listed, led_to = (np.nonzero(places < counts[:, None]) for counts in (sizes, following))
        return {"features": listed, "flows": led_to, "gram": reached, "root": reached}

    def _make_room(self, size: int) -> None:
        sums, in_use = self.sums, self._in_use()
        width = sums.features[:, 0].size + sums.flows[:, 0].size
        require_memory(size * width, "the features of the observations so far")
        grown = {"starts": _grown(sums.starts, 0, size)}
        # Only the parts in use are written, so the pages of the others take no memory.
        for name in ("features", "flows"):
            old = getattr(sums, name)
            grown[name] = np.zeros((len(old), size, *old.shape[2:]))
            grown[name][in_use[name]] = old[in_use[name]]
        self.sums = sums._replace(**grown)

    def rescale(self, factors: np.ndarray) -> None:
        """Make it as if each listed state's features had been multiplied by these (d,) factors from the start."""
        sums, prior = self.sums, self.ridge * np.eye(factors.size)
        for array in (sums.features, sums.flows, sums.rewards):
            array *= factors
        sums.gram[:] = (sums.gram - prior) * np.outer(factors, factors) + prior
        values, vectors = np.linalg.eigh(sums.gram)
        values = values.clip(min=self.ridge)
        sums.root[:] = vectors / np.sqrt(values)[:, None]
        self._spectrum = np.column_stack([values[:, 0], values[:, -1], sums.gram.trace(axis1=1, axis2=2)])
        self._known = None

    def eigenvalue_bounds(self, slack: float = 0.05) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on each Λ's least and greatest eigenvalue, from below and above. The latter is within `slack`.

        Data raises no eigenvalue by more than it adds to the trace, so decompositions get rarer as Λ grows.
        """
        gram = self.sums.gram
        if self.one_hot:
            return gram.min((1, 2)), gram.max((1, 2))
        least, greatest, trace_then = self._spectrum.T
        trace = gram.trace(axis1=1, axis2=2)
        for block in np.flatnonzero(trace - trace_then > slack * greatest):
            values = np.linalg.eigvalsh(gram[block])
            self._spectrum[block] = max(values[0], least[block]), values[-1], trace[block]
        return least, greatest + (trace - trace_then)

    def state_dict(self) -> dict[str, np.ndarray]:
        state = self.sums._asdict()
        if self._lists_states:
            state |= {name: state[name][index][None] for name, index in self._in_use().items()}
        return state | {"spectrum": self._spectrum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Fill regressions that have no data yet."""
        packed = self._in_use() if self._lists_states else {}
        if packed:
            self._make_room(state["starts"].size)
        self.sums = self.sums._replace(
            **{name: np.array(state[name], order="C") for name in Sums._fields if name not in packed}
        )
        if packed:
            for name, index in self._in_use().items():
                getattr(self.sums, name)[index] = state[name][0]
        self._spectrum, self._known = np.array(state["spectrum"]), None
