"""The transitions so far, counted by state, action and outcome. They are all that a linear Q's posterior depends on."""

from typing import Any, NamedTuple

import numpy as np

ENDED = -1  # in place of the next state


class Problem(NamedTuple):
    """The counts as flat arrays, with the states' features as a sparse matrix in compressed rows.

    There are S states and A actions. The states use L distinct features, and have N nonzero features in all. An outcome
    is a distinct (state, action, next state), and there are E of them.

    Indices are unsigned, which spares numba its check for negative ones.
    """

    starts: np.ndarray  # (S + 1,) where each state's entries of the next two begin
    rows: np.ndarray  # (N,) which of the L inputs
    amounts: np.ndarray  # (N,) its value
    legal: np.ndarray  # (S, A)
    arrivals: np.ndarray  # (S,) the transitions that led to each state
    begun: np.ndarray  # (S,) the transitions of the episodes that began in it
    pairs: np.ndarray  # (E,) each outcome's state times A, plus its action
    successors: np.ndarray  # (E,) its next state
    goes_on: np.ndarray  # (E,) false if it ends the episode, and so has no next state
    times: np.ndarray  # (E,) how often it has happened
    rewards: np.ndarray  # (E,) the mean of its rewards
    squares: np.ndarray  # (E,) the sum of their squared deviations


def with_room(array: np.ndarray, size: int, axis: int = 0) -> np.ndarray:
    """The array, or a copy that is padded with zeros to twice `size` if it is shorter than that."""
    if array.shape[axis] >= size:
        return array
    return np.pad(array, [(0, (2 * size - length) * (own == axis)) for own, length in enumerate(array.shape)])


class Counts:
    """Builds a `Problem`, whose arrays grow as states and outcomes appear. A state is a distinct feature vector.

    :param n_inputs: The number of features, which are the network's inputs.
    :ivar inputs: The input that each of the L rows stands for.
    :ivar row_of: The reverse, with -1 for an input that no state has.
    :ivar largest: The largest absolute reward.
    :ivar lasting: The largest absolute reward of a step that did not end its episode.
    """

    def __init__(self, n_inputs: int, n_actions: int) -> None:
        self.arrays: dict[str, np.ndarray] = {name: np.zeros(0, np.uint32) for name in ("rows", "pairs", "successors")}
        self.arrays |= {name: np.zeros(0) for name in ("amounts", "arrivals", "begun", "times", "rewards", "squares")}
        self.arrays |= {"starts": np.zeros(1, np.uint32), "legal": np.zeros((0, n_actions), bool)}
        self.arrays |= {"goes_on": np.zeros(0, bool)}
        self.states: dict[bytes, int] = {}
        self.outcomes: dict[tuple[int, int], int] = {}
        self.inputs: list[int] = []
        self.row_of, self.n_actions, self.largest = np.full(n_inputs, -1), n_actions, 0.0
        self.lasting = 0.0
        self._problem: Problem | None = None

    def _grow(self, size: int, *names: str) -> None:
        self.arrays |= {name: with_room(self.arrays[name], size) for name in names}
        self._problem = None

    def state(self, positions: np.ndarray, amounts: np.ndarray) -> int:
        """The number of the state with these sparse features, which is added if it is new."""
        if (found := self.states.get(key := positions[amounts > 0].tobytes())) is not None:
            return found
        found = self.states[key] = len(self.states)
        start, used = self.arrays["starts"].item(found), amounts.nonzero()[0]
        for position in positions[used].tolist():
            if self.row_of[position] < 0:
                self.row_of[position] = len(self.inputs)
                self.inputs.append(position)
        self._grow(found + 2, "starts", "legal", "arrivals", "begun")
        self._grow(end := start + len(used), "rows", "amounts")
        self.arrays["starts"][found + 1] = end
        self.arrays["rows"][start:end], self.arrays["amounts"][start:end] = self.row_of[positions[used]], amounts[used]
        return found

    def add(self, first: int, state: int, action: int, reward: float, successor: int) -> None:
        """Count one transition of an episode that began in the state `first`."""
        pair = state * self.n_actions + action
        if (outcome := self.outcomes.get((pair, successor))) is None:
            outcome = self.outcomes[pair, successor] = len(self.outcomes)
            self._grow(outcome + 1, "pairs", "successors", "goes_on", "times", "rewards", "squares")
            self.arrays["pairs"][outcome], self.arrays["successors"][outcome] = pair, max(successor, 0)
            self.arrays["goes_on"][outcome] = successor != ENDED
            self.arrays["legal"][state, action] = True
        arrays, self.largest = self.arrays, max(self.largest, abs(reward))
        self.lasting = max(self.lasting, abs(reward) * (successor != ENDED))
        times = arrays["times"][outcome] = arrays["times"].item(outcome) + 1
        if surprise := reward - arrays["rewards"].item(outcome):
            arrays["rewards"][outcome] += surprise / times
            arrays["squares"][outcome] += surprise**2 * (1 - 1 / times)
        arrays["begun"][first] += 1
        arrays["arrivals"][successor] += successor != ENDED

    def problem(self) -> Problem:
        """Views of the filled parts."""
        if self._problem is None:
            states, outcomes = len(self.states), len(self.outcomes)
            lengths = (states + 1, *[self.arrays["starts"].item(states)] * 2, *[states] * 3, *[outcomes] * 6)
            self._problem = Problem(*(self.arrays[name][:n] for name, n in zip(Problem._fields, lengths, strict=True)))
        return self._problem

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_problem": None}  # A copy of a view would no longer follow its array.

    def state_dict(self) -> dict[str, Any]:
        keys = ("states", "outcomes", "inputs", "row_of", "largest", "lasting")
        return {key: getattr(self, key) for key in keys} | {"arrays": self.problem()._asdict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _problem=None)
