"""Counts of the outcomes seen after each (layer, state, action), in memory that grows with what was seen."""

import math
from typing import Any

import numpy as np

from sb3_lmc.common.memory import require_memory
from sb3_lmc.confidence.thresholds import rates
from sb3_lmc.jit.kernels import kernel

# A row is one (layer, state, action). Its entries form a list that starts at `head` and ends at index 0.
# The rest caches β/n, β*/n and 1 - exp(-β/n), as of when the total n was `rated`.
ROW = np.dtype(
    {
        "names": ["total", "head", "seen", "rated", "rate", "star_rate", "leak"],
        "formats": ["i8", "i4", "i4", "i8", "f8", "f8", "f8"],
    },
    align=True,
)
# An entry is one outcome. `target` is its state, or n_states if it ends the episode. Rewards are in the env's units.
# Entry 0 is a sentinel. Its `link` is the index of the last entry in use. Keeping that number inside the array means
# that Ctrl-C can't leave the two inconsistent.
ENTRY = np.dtype(
    [("count", "i8"), ("reward", "f8"), ("link", "i4"), ("target", "i4"), ("state", "i4"), ("row", "i4")], align=True
)


@kernel(inline="always")
def record(rows: np.ndarray, entries: np.ndarray, row: int, state: int, target: int, reward: float, count: int) -> None:
    """Count one outcome `count` times.

    Rewards are told apart in single precision, since that is all that a VecEnv passes on.
    """
    owner = rows[row]
    owner.total += count
    index = owner.head
    while index:
        entry = entries[index]
        if entry.state == state and entry.target == target and np.float32(entry.reward) == np.float32(reward):
            break
        index = entry.link
    if not index:
        entries[0].link += 1
        index = entries[0].link
        entry = entries[index]
        entry.reward, entry.link, entry.target, entry.state, entry.row = reward, owner.head, target, state, row
        owner.head = index
        owner.seen += 1
    entries[index].count += count


@kernel()
def _record_all(
    rows: np.ndarray,
    entries: np.ndarray,
    row: np.ndarray,
    state: np.ndarray,
    target: np.ndarray,
    reward: np.ndarray,
    count: np.ndarray,
) -> None:
    for i in range(len(row)):
        if count[i]:
            record(rows, entries, row[i], state[i], target[i], reward[i], count[i])


@kernel()
def any_clash(entries: np.ndarray, first: int, last: int, by_outcome: bool) -> bool:
    """Whether one of the entries from `first` up to `last` pays another reward than an older one in its row.

    With `by_outcome`, only entries for the same outcome are compared.
    """
    for new in range(first, last):
        entry = entries[new]
        index = entry.link
        while index:
            old = entries[index]
            comparable = not by_outcome or (old.state == entry.state and old.target == entry.target)
            if comparable and np.float32(old.reward) != np.float32(entry.reward):
                return True
            index = old.link
    return False


@kernel()
def update_rates(kind: int, n_outcomes: int, log_union: float, log_star: float, rows: np.ndarray) -> None:
    """Bring the cached rates of the rows whose counts changed up to date."""
    for i in range(len(rows)):
        row = rows[i]
        if row.rated != row.total:
            row.rate, row.star_rate = rates(kind, n_outcomes, log_union, log_star, float(row.total), row.seen)
            row.leak, row.rated = -math.expm1(-row.rate), row.total


class Counts:
    """The counts of one problem: a layer per step, or if `pooled` one for the last step and one for all others.

    The last step is apart because there `terminated` may only be a time limit.
    """

    def __init__(self, horizon: int, n_states: int, n_actions: int, pooled: bool) -> None:
        self.horizon, self.n_states, self.n_actions = horizon, n_states, n_actions
        steps = np.arange(horizon)
        self.layers = steps // max(horizon - 1, 1) if pooled else steps
        self.n_layers = int(self.layers[-1]) + 1
        # The first row of each step.
        self.bases = self.layers * n_states * n_actions
        self.rows = np.zeros(self.n_layers * n_states * n_actions, ROW)
        self.entries = np.zeros(64, ENTRY)
        self.starts = np.zeros(n_states, np.int64)
        # Goes up with every change, so that a plan knows whether it is current.
        self.version = 0
        self._tidied = 0

    @property
    def used(self) -> int:
        """The number of entries in use, entry 0 included."""
        return self.entries["link"].item(0) + 1

    @property
    def seen(self) -> np.ndarray:
        """The entries in use."""
        return self.entries[1 : self.used]

    @property
    def visits(self) -> np.ndarray:
        """A copy of the rows' totals, of shape (layers, S, A)."""
        return self.rows["total"].reshape(self.n_layers, self.n_states, self.n_actions).copy()

    def reserve(self, size: int) -> None:
        """Make room for `size` entries in all."""
        if size > len(self.entries):
            size = max(size, 2 * len(self.entries))
            # `tidy` holds a second copy, and a backup three numbers for each entry.
            require_memory(3 * size * ENTRY.itemsize, f"Counting {size:,} outcomes", "Use fewer states or steps")
            entries = np.zeros(size, ENTRY)
            entries[: self.used] = self.entries[: self.used]
            self.entries = entries

    def tidy(self) -> bool:
        """Put each row's entries side by side, once many are scattered. Returns whether any may have moved.

        A backup that follows links all over memory gets slower as entries are added. Their order in a row is kept.
        """
        used = self.used
        if used < 4096 or used < 1.05 * self._tidied:
            return False
        order = np.append(0, 1 + np.argsort(self.seen["row"], kind="stable"))
        moved = np.empty(used, np.int32)
        moved[order] = np.arange(used)
        entries, rows = self.entries.copy(), self.rows.copy()
        entries[:used] = self.entries[order]
        entries["link"][1:used], rows["head"] = moved[entries["link"][1:used]], moved[rows["head"]]
        # One call, so that Ctrl-C can't leave the rows and the entries inconsistent.
        vars(self).update(entries=entries, rows=rows, _tidied=used)
        return True

    def add(self, row: Any, state: Any, terminated: Any, reward: Any, count: Any) -> None:
        """Count outcomes, given as parallel arrays."""
        self.reserve(self.used + len(row))
        row, state, count = (np.array(column, np.int64) for column in (row, state, count))
        target = np.where(terminated, self.n_states, state)
        reward = np.array(reward, np.float64)
        self.version += 1
        _record_all(self.rows, self.entries, row, state, target, reward, count)

    def table(self) -> dict[str, np.ndarray]:
        """The outcomes seen, as the arguments of `add`."""
        seen = self.seen
        columns = {name: seen[name].copy() for name in ("row", "state", "reward", "count")}
        return {**columns, "terminated": seen["target"] == self.n_states}

    def get_state(self, prefix: str) -> dict[str, np.ndarray]:
        """Plain arrays that `restore` reads."""
        return {f"{prefix}.{name}": array for name, array in {**self.table(), "starts": self.starts}.items()}

    def restore(self, state: dict[str, Any], prefix: str) -> None:
        """Add the counts that `get_state` wrote."""
        self.add(*(state[f"{prefix}.{name}"] for name in ("row", "state", "terminated", "reward", "count")))
        self.starts += state[f"{prefix}.starts"]
