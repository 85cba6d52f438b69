"""Transitions grouped by (observation, action) pair, for even replay and for statistics of each pair's outcomes."""

import dataclasses
import math
import operator
from typing import Any

import numpy as np


@dataclasses.dataclass(slots=True)
class Pair:
    """One pair's transitions. The flags stay set for as long as the pair has any."""

    key: int
    reward: float  # the first one seen. The sums are of differences from it, so that they don't cancel.
    successor: int  # the first one seen
    slots: list[int] = dataclasses.field(default_factory=list)
    total: float = 0.0
    squares: float = 0.0
    noisy: bool = False  # the reward has varied
    branches: bool = False  # the successor has varied

    def mean_reward(self) -> float:
        return self.reward + self.total / len(self.slots)

    def reward_deviation(self) -> float:
        return math.sqrt(max(self.squares / len(self.slots) - (self.total / len(self.slots)) ** 2, 0))


class PairIndex:
    """The buffer's slots, grouped by pair. Adding, removing and drawing a slot each take constant time."""

    def __init__(self) -> None:
        self.pairs: list[Pair] = []
        self.number_of: dict[int, int] = {}  # where each key's pair is in `pairs`
        self.place_of: dict[int, int] = {}  # where each slot is in its pair's list
        self.random = False  # whether any pair has had two different outcomes

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, key: int) -> Pair:
        return self.pairs[self.number_of[key]]

    def add(self, key: int, slot: int, reward: float, successor: int) -> None:
        """Add a `slot` to the pair of this `key`. `successor` is the next row, or -1 at a termination."""
        if key not in self.number_of:
            self.number_of[key] = len(self.pairs)
            self.pairs.append(Pair(key, reward, successor))
        pair = self[key]
        self.place_of[slot] = len(pair.slots)
        pair.slots.append(slot)
        if reward != pair.reward:
            pair.total += reward - pair.reward
            pair.squares += (reward - pair.reward) ** 2
            pair.noisy = self.random = True
        if successor != pair.successor:
            pair.branches = self.random = True

    def remove(self, key: int, slot: int, reward: float) -> None:
        """Drop a slot. The pair's last slot fills the gap, and the last pair fills that of an empty one."""
        pair = self[key]
        pair.total -= reward - pair.reward
        pair.squares -= (reward - pair.reward) ** 2
        place, last = self.place_of.pop(slot), pair.slots.pop()
        if last != slot:
            pair.slots[place], self.place_of[last] = last, place
        if not pair.slots:
            number, moved = self.number_of.pop(key), self.pairs.pop()
            if moved is not pair:
                self.pairs[number], self.number_of[moved.key] = moved, number

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Slots drawn uniformly over pairs, then uniformly over each pair's slots."""
        outer, inner = rng.random((2, count))
        pairs = map(self.pairs.__getitem__, (outer * len(self.pairs)).astype(int).tolist())
        groups = list(map(operator.attrgetter("slots"), pairs))
        places = (inner * np.fromiter(map(len, groups), int, count)).astype(int).tolist()
        return np.fromiter(map(operator.getitem, groups, places), np.int64, count)

    def state_dict(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(Pair)]
        return {"random": self.random, "pairs": {name: [getattr(pair, name) for pair in self.pairs] for name in names}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.random, columns = state["random"], state["pairs"]
        self.pairs = [Pair(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
        self.number_of = {pair.key: number for number, pair in enumerate(self.pairs)}
        self.place_of = {slot: place for pair in self.pairs for place, slot in enumerate(pair.slots)}
