"""Replay selectors. Each chooses which slots of the buffer go into a batch, and their weights in the loss.

A slot holds one transition. Its number is its position in the buffer times the number of envs, plus its env.
"""

from typing import Any

import numpy as np

from sb3_lmc.buffers.pairs import PairIndex
from sb3_lmc.jit.kernels import kernel

# Added to each error, so that no transition's probability becomes 0.
PRIORITY_FLOOR = 1e-6
# An episode may never end. So code that waits for its end treats it as ended after this many steps.
LONGEST_EPISODE = 4096


class Selector:
    """Draws uniformly from slots 0 to `filled` - 1. It is the base of the other selectors.

    :ivar settings: The arguments that it was built from.
    :ivar follows_storing: Whether it must be told of each transition that is stored.
    :ivar wants_errors: Whether it must be told each batch's TD errors before it draws the next.
    """

    follows_storing = wants_errors = False
    slot_bytes = 0

    def __init__(self, **settings: Any) -> None:
        self.settings = settings

    def stored(self, first: int, rewards: np.ndarray, ends: np.ndarray) -> None:
        """One transition of each env is now in the slots from `first` on. `ends` marks those that end an episode.

        :param first: The first env's slot.
        :param rewards: Each env's reward.
        :param ends: Each env's `done`.
        """

    def interrupted(self) -> None:
        """The episodes in progress will not go on."""

    def choose(self, rng: np.random.Generator, filled: int, shape: tuple[int, int]) -> np.ndarray:
        """The slots of `shape[0]` batches.

        :param rng: The only source of randomness, so that a seed fixes the run.
        :param filled: The number of slots in use.
        :param shape: (batches, transitions in each).
        """
        return rng.integers(filled, size=shape)

    def weights(self, slots: np.ndarray) -> np.ndarray | None:
        """Each chosen transition's weight in the loss, or None if all have 1.

        :param slots: What `choose` gave.
        """
        return None

    def report(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """These transitions had these absolute TD errors.

        :param slots: What `choose` gave.
        :param errors: Of the shape of `slots`.
        """

    def state_dict(self) -> dict[str, Any]:
        """What a replay file keeps."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` gave, perhaps under other settings.

        :param state: The state of a selector of this class.
        """


class EvenSelector(Selector):
    """Draws uniformly over distinct (observation, action) pairs, and then over each pair's transitions.

    :param pairs: The buffer's index of them.
    """

    def __init__(self, pairs: PairIndex) -> None:
        super().__init__()
        self.pairs = pairs

    def choose(self, rng: np.random.Generator, filled: int, shape: tuple[int, int]) -> np.ndarray:
        """A random slot of a random pair, for each place in the batches."""
        return self.pairs.draw(rng, shape[0] * shape[1]).reshape(shape)


@kernel(_nrt=False)
def _set_leaves(tree: np.ndarray, slots: np.ndarray, masses: np.ndarray) -> None:
    """Node i is the sum of nodes 2i and 2i + 1. Sums are made afresh, so that no rounding builds up."""
    for i in range(len(slots)):
        node = len(tree) // 2 + slots[i]
        tree[node] = masses[i]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel(_nrt=False)
def _find_leaves(tree: np.ndarray, shares: np.ndarray, slots: np.ndarray) -> None:
    """The leaf at which each share of the total mass is reached. Rounding never leads into an empty branch."""
    for i in range(len(shares)):
        node, mass = 1, shares[i] * tree[1]
        while node < len(tree) // 2:
            node *= 2
            if mass >= tree[node] and tree[node + 1] > 0:
                mass -= tree[node]
                node += 1
        slots[i] = node - len(tree) // 2


class PrioritizedSelector(Selector):
    """Proportional prioritized replay (Schaul et al. 2016).

    With priority p = |latest TD error| + `PRIORITY_FLOOR`, or the largest so far for a new transition:

        P(i) = p_i^a / Σ_k p_k^a          w_i = P(i)^-b / (the largest P^-b of its batch)

    :param capacity: The number of slots.
    :param exponent: a. At 0 every transition is as likely as any other.
    :ivar importance_exponent: b. At 1 the weights undo the uneven drawing.
    """

    follows_storing = wants_errors = True
    slot_bytes = 40

    def __init__(self, capacity: int, exponent: float) -> None:
        super().__init__(capacity=capacity, exponent=exponent)
        self.exponent, self.importance_exponent = exponent, 1.0
        self.priorities, self.largest, self.filled = np.zeros(capacity), 1.0, 0
        self.tree = np.zeros(2 << (capacity - 1).bit_length())

    def _assign(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self.priorities[slots] = priorities
        _set_leaves(self.tree, slots, self.priorities[slots] ** self.exponent)

    def stored(self, first: int, rewards: np.ndarray, ends: np.ndarray) -> None:
        """Give the new transitions the largest priority so far."""
        self._assign(np.arange(first, first + len(rewards)), np.full(len(rewards), self.largest))
        self.filled = max(self.filled, first + len(rewards))

    def choose(self, rng: np.random.Generator, filled: int, shape: tuple[int, int]) -> np.ndarray:
        """Sample slots with the probabilities P."""
        slots = np.empty(shape, np.int64)
        _find_leaves(self.tree, rng.random(slots.size), slots.reshape(-1))
        return slots

    def weights(self, slots: np.ndarray) -> np.ndarray:
        """The importance weights w."""
        priorities = self.priorities[slots]
        ratios = priorities.min(-1, keepdims=True) / priorities
        return (ratios ** (self.exponent * self.importance_exponent)).astype(np.float32)

    def report(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Set the slots' priorities from their errors."""
        slots, priorities = np.asarray(slots, np.int64).ravel(), np.abs(errors, dtype=float).ravel() + PRIORITY_FLOOR
        if slots.min() < 0 or slots.max() >= self.filled or not np.isfinite(priorities).all():
            raise ValueError(f"Priorities need finite errors, at slots from 0 to {self.filled - 1}.")
        self._assign(slots, priorities)
        self.largest = max(self.largest, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        """The priorities."""
        return {"priorities": self.priorities[: self.filled], "largest": self.largest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the priorities, under this selector's exponent."""
        self.filled, self.largest = len(state["priorities"]), state["largest"]
        self._assign(np.arange(self.filled), state["priorities"])


class BestEpisodesSelector(Selector):
    """Draws a share of each batch from the tails of the best episodes, and the rest uniformly.

    An episode's score is the sum of its positive rewards, and its tail is the steps that lead up to the last of them.
    So an episode that reached the goal at a high cost ranks above one that did nothing. If an episode has no positive
    reward, its score is its return, and its tail is its last steps.

    An episode is among the best while its score is at least a tenth of the way from the typical score to the highest so
    far. The typical score is the median of the first episodes, so the rewards' scale and sign don't matter.
    """

    follows_storing, slot_bytes = True, 16
    TAIL, FIRST_EPISODES, LATEST, REFRESH, OUTLIER = 100, 20, 100, 16, 10_000

    def __init__(self, capacity: int, n_envs: int, share: float) -> None:
        super().__init__(capacity=capacity, n_envs=n_envs, share=share)
        self.returns = np.full(capacity, -np.inf, np.float32)  # of each slot's episode, if the slot is in its tail
        self.first_returns: list[float] = []
        self.highest, self.pool, self.draws = -np.inf, np.zeros(0, np.int64), 0
        self.lately, self.episodes, self.peaks = 0.0, 0, list[float]()
        self.interrupted()

    def interrupted(self) -> None:
        """Forget what the episodes in progress have earned."""
        # For each env's episode: its return and gains, its length, and its length at the latest gain.
        self.earned, self.gained = np.zeros((2, self.settings["n_envs"]))
        self.lengths, self.gained_at = np.zeros((2, self.settings["n_envs"]), int)

    def stored(self, first: int, rewards: np.ndarray, ends: np.ndarray) -> None:
        """Add up each env's rewards, and mark the tail of an episode with its score."""
        self.returns[first : first + len(rewards)] = -np.inf
        self.lengths += 1
        if np.count_nonzero(rewards):
            self.earned += rewards
            self.gained += np.maximum(rewards, 0)
            np.copyto(self.gained_at, self.lengths, where=rewards > 0)
        for env in np.logical_or(ends, self.lengths >= LONGEST_EPISODE).nonzero()[0].tolist():
            score, length = float(np.float32(self.gained[env] or self.earned[env])), self.lengths[env]
            since = length - (self.gained_at[env] or length)
            back = np.arange(since, min(length, since + self.TAIL, len(self.returns) // len(rewards)))
            self.returns[(first + env - len(rewards) * back) % len(self.returns)] = score
            self._rank(score)
            self.first_returns += [score] * (len(self.first_returns) < self.FIRST_EPISODES)
            self.earned[env] = self.gained[env] = self.lengths[env] = self.gained_at[env] = 0

    def _rank(self, score: float) -> None:
        """Update the highest and the mean score. A score far above the third best is treated as an outlier."""
        self.peaks, self.episodes = sorted([*(self.peaks or [self.highest]), score])[-3:], self.episodes + 1
        least = min((peak for peak in self.peaks if peak > 0), default=np.inf)
        self.highest = max(peak for peak in self.peaks if peak <= self.OUTLIER * least)
        self.lately += (min(score, self.highest) - self.lately) / min(self.episodes, self.LATEST)
        self.lately = min(self.lately, self.highest)

    def quality(self, slots: np.ndarray) -> np.ndarray:
        """For each slot in a tail: 0 up to the latest episodes' mean score, and 1 from halfway to the highest."""
        if not self.highest > self.lately:
            return np.zeros(slots.shape, np.float32)
        return np.clip((self.returns.take(slots) - self.lately) * (2 / (self.highest - self.lately)), 0, 1)

    def choose(self, rng: np.random.Generator, filled: int, shape: tuple[int, int]) -> np.ndarray:
        """Sample slots uniformly, and then replace the first few of each batch by slots from the best episodes."""
        if self.first_returns and self.draws % self.REFRESH < shape[0]:
            typical = sorted(self.first_returns)[(len(self.first_returns) - 1) // 2]
            typical = max(typical, 0) if self.highest > 0 else typical
            self.pool = np.flatnonzero(self.returns[:filled] > typical + 0.1 * (self.highest - typical))
        self.draws += shape[0]
        slots, count = super().choose(rng, filled, shape), round(self.settings["share"] * shape[1])
        if len(self.pool):
            slots[:, :count] = self.pool[(rng.random((shape[0], count)) * len(self.pool)).astype(int)]
        return slots

    def state_dict(self) -> dict[str, Any]:
        """The returns, of past episodes and of those in progress."""
        return {name: value for name, value in vars(self).items() if name != "settings"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the returns."""
        vars(self).update({name: state[name] for name in self.state_dict().keys() & state.keys()})


# The selectors whose state a replay file holds, by the name that it gives them.
SAVED_SELECTORS: dict[str, type[Selector]] = {"prioritized": PrioritizedSelector, "best": BestEpisodesSelector}
