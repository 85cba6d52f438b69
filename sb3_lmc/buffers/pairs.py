"""Transitions grouped by (observation, action) pair, for even replay."""

from typing import Any

import numpy as np


class PairIndex:
    """The buffer's slots, grouped by pair. Adding, removing and drawing a slot each take constant time."""

    def __init__(self) -> None:
        self.keys: list[int] = []
        self.slots: list[list[int]] = []  # the slots of each pair in `keys`
        self.number_of: dict[int, int] = {}  # where each key is in `keys`
        self.place_of: dict[int, int] = {}  # where each slot is in its pair's list

    def __len__(self) -> int:
        return len(self.keys)

    def add(self, key: int, slot: int) -> None:
        """Add a `slot` to the pair of this `key`."""
        if key not in self.number_of:
            self.number_of[key] = len(self.keys)
            self.keys.append(key)
            self.slots.append([])
        slots = self.slots[self.number_of[key]]
        self.place_of[slot] = len(slots)
        slots.append(slot)

    def remove(self, key: int, slot: int) -> None:
        """Drop a slot. The pair's last slot fills the gap, and the last pair fills that of an empty one."""
        slots = self.slots[self.number_of[key]]
        place, last = self.place_of.pop(slot), slots.pop()
        if last != slot:
            slots[place], self.place_of[last] = last, place
        if not slots:
            number, moved, its_slots = self.number_of.pop(key), self.keys.pop(), self.slots.pop()
            if moved != key:
                self.keys[number], self.slots[number], self.number_of[moved] = moved, its_slots, number

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Slots drawn uniformly over pairs, then uniformly over each pair's slots."""
        outer, inner = rng.random((2, count))
        groups = list(map(self.slots.__getitem__, (outer * len(self.slots)).astype(int).tolist()))
        places = (inner * np.fromiter(map(len, groups), int, count)).astype(int).tolist()
        return np.fromiter(map(list.__getitem__, groups, places), np.int64, count)

    def state_dict(self) -> dict[str, Any]:
        return {"pairs": {"key": self.keys, "slots": self.slots}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.keys, self.slots = state["pairs"]["key"], state["pairs"]["slots"]
        self.number_of = {key: number for number, key in enumerate(self.keys)}
        self.place_of = {slot: place for slots in self.slots for place, slot in enumerate(slots)}
