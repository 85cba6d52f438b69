"""Observations, each stored once however many transitions refer to it."""

import hashlib
from typing import Any

import numpy as np

from sb3_lmc.buffers.columns import ArrayColumn, Column

Observation = np.ndarray | dict[str, np.ndarray]

# Looking up equal observations saves memory on tasks with few states. On the others, these limits keep it cheap.
LOOKUP_ROWS = 1024
LOOKUP_BYTES = 2048


def as_bytes(observation: Observation) -> bytes:
    """The contents of one observation, to compare it with another."""
    if isinstance(observation, dict):
        return b"".join(observation[key].tobytes() for key in sorted(observation))
    return observation.tobytes()


class ObservationStore:
    """Rows of observations with reference counts. A row is reused once nothing refers to it.

    :param columns: One column for each key of a Dict space, or one under the key None for any other space.
    """

    def __init__(self, columns: dict[Any, Column]) -> None:
        self.columns = columns
        self.merge_all = False  # whether equal observations must always share a row
        self.references: list[int] = []
        self.free: list[int] = []
        self.row_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}

    def put(self, observation: Observation, contents: bytes) -> int:
        """Store an observation whose `as_bytes` is `contents`, and return its row with one reference taken."""
        key = None
        if len(contents) <= LOOKUP_BYTES:
            key = contents
        elif self.merge_all:
            key = hashlib.sha256(contents).digest()
        if key in self.row_of:
            row = self.row_of[key]
            self.references[row] += 1
            return row
        if not self.free:
            self.free.append(len(self.references))
            self.references.append(0)
        row = self.free.pop()
        self.references[row] = 1
        for name, column in self.columns.items():
            column.write(row, observation[name] if isinstance(observation, dict) else observation)
        if key is not None and (self.merge_all or len(self.row_of) < LOOKUP_ROWS):
            self.row_of[key], self.key_of[row] = row, key
        return row

    def hold(self, row: int) -> None:
        """Take one more reference to a row."""
        self.references[row] += 1

    def release(self, row: int) -> None:
        """Give up a reference to a row. The last one frees it."""
        self.references[row] -= 1
        if self.references[row] == 0:
            self.free.append(row)
            if row in self.key_of:
                del self.row_of[self.key_of.pop(row)]
            for column in self.columns.values():
                column.erase(row)

    def read(self, rows: np.ndarray) -> Observation:
        if None in self.columns:
            return self.columns[None].read(rows)
        return {name: column.read(rows) for name, column in self.columns.items()}

    def hot_positions(self, rows: np.ndarray) -> np.ndarray | None:
        """Each row's `hot_position`, if all observations so far have been one-hot."""
        column = self.columns.get(None)
        return column.data.take(rows) if isinstance(column, ArrayColumn) and column.one_hot else None

    def expected_bytes(self, examples: Observation | None) -> int:
        """The memory that a full store takes if its observations are like these, or with None at worst."""
        parts: dict[Any, Any] = examples if isinstance(examples, dict) else dict.fromkeys(self.columns, examples)
        return sum(column.expected_bytes(parts[name]) for name, column in self.columns.items())

    def present_bytes(self) -> int:
        """The memory that a full store takes, if its observations are like those so far."""
        return self.expected_bytes(self.read(np.zeros(1, np.int64)))

    def state_dict(self) -> dict[str, Any]:
        columns = {name: column.state_dict() for name, column in self.columns.items()}
        return {"columns": columns, "references": self.references, "free": self.free, "row_of": self.row_of}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, column in self.columns.items():
            column.load_state_dict(state["columns"][name])
        self.references, self.free, self.row_of = state["references"], state["free"], state["row_of"]
        self.key_of = {row: key for key, row in self.row_of.items()}
