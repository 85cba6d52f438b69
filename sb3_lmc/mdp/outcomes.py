"""The sparse form of a model, and the readers that turn users' arrays and tables into it."""

from typing import Any, NamedTuple

import numpy as np

from sb3_lmc.common.checks import InputError, number

MAX_CELLS = 10**8
ROW_SUM_TOLERANCE = 1e-6


class Outcomes(NamedTuple):
    """Everything that can follow each (layer, state, action), as parallel arrays with one entry per outcome.

    A model has one layer if it is the same at every step, and otherwise one per step. A row may list a successor twice,
    with different rewards: that is a random reward.

    :param row: (layer * n_states + state) * n_actions + action.
    :param probability: The outcome's chance. Those of a row sum to 1.
    :param next_state: The state that it leads to.
    :param reward: What it pays.
    :param terminated: Whether it ends the episode.
    """

    row: np.ndarray
    probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def check_size(horizon: int, n_states: int, n_actions: int, limit: int = MAX_CELLS) -> None:
    """Refuse a problem whose table of values would be too large."""
    if horizon * n_states * n_actions > limit:
        raise InputError(
            f"The problem is too large: horizon × states × actions = {horizon:,} × {n_states:,} × {n_actions:,}, "
            f"and the limit is {limit:,}. Use a shorter horizon or fewer states."
        )


def finite_array(name: str, values: Any) -> np.ndarray:
    """Read a rectangular array of finite numbers."""
    if isinstance(values, np.ndarray) and np.iscomplexobj(values):
        raise InputError(f"`{name}` holds complex numbers. Every entry must be a real number.")
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be a rectangular array of numbers.") from error
    if not np.isfinite(array).all():
        where = tuple(np.argwhere(~np.isfinite(array))[0].tolist()) if array.ndim else ()
        raise InputError(f"`{name}` holds NaN or infinity, first at {where}. Every entry must be a finite number.")
    return array


def read_range(value: Any, name: str = "reward_range") -> tuple[float, float]:
    """Read a (least, greatest) pair of rewards."""
    if isinstance(value, str) or np.shape(np.asarray(value, object)) != (2,):
        raise InputError(f"`{name}` must be a pair (least, greatest), not {value!r}.")
    least = number(f"{name}[0]", value[0], at_least=-1e30)
    return least, number(f"{name}[1]", value[1], at_least=least, at_most=1e30)


def reward_array(rewards: Any, horizon: int, n_states: int, n_actions: int) -> np.ndarray:
    """Read rewards of shape (S,A), (H,S,A), (S,A,S) or (H,S,A,S) as (1 or H, S, A, 1 or S)."""
    array = finite_array("rewards", rewards)
    pair = (n_states, n_actions)
    by_step, by_successor = array.shape == (horizon, *pair), array.shape == (*pair, n_states)
    if by_step and by_successor and array.size > 1:
        raise InputError(
            f"`rewards` of shape {array.shape} could be (H,S,A) or (S,A,S), as all three sizes are equal. "
            "Give `rewards[..., None]` for the first or `rewards[None]` for the second."
        )
    if array.shape == pair:
        return array[None, :, :, None]
    if by_step:
        return array[..., None]
    if by_successor:
        return array[None]
    if array.shape in {(layers, *pair, last) for layers in (1, horizon) for last in (1, n_states)}:
        return array
    raise InputError(
        f"`rewards` must have shape (S,A), (H,S,A), (S,A,S) or (H,S,A,S), with H={horizon}, S={n_states} and "
        f"A={n_actions}, not {array.shape}."
    )


def _from_sparse(matrices: list[Any], rewards: Any, horizon: int) -> tuple[Outcomes, int, int]:
    n_states, n_actions = max(np.shape(matrices[0]), default=0), len(matrices)
    if not all(hasattr(matrix, "tocoo") and matrix.shape == (n_states, n_states) for matrix in matrices):
        raise InputError("Sparse `transitions` must be one sparse (S,S) matrix for each action, all of one size.")
    check_size(horizon, n_states, n_actions)
    payoff = reward_array(rewards, horizon, n_states, n_actions)
    payoff = payoff[:1] if (payoff == payoff[0]).all() else payoff
    parts = [matrix.tocoo() for matrix in matrices]
    action = np.repeat(np.arange(n_actions), [part.nnz for part in parts])
    state, reached, probs = (np.concatenate([getattr(part, name) for part in parts]) for name in ("row", "col", "data"))
    layer = np.arange(len(payoff))[:, None]
    paid = np.broadcast_to(payoff, (*payoff.shape[:3], n_states))[layer, state, action, reached]
    columns = np.broadcast_arrays((layer * n_states + state) * n_actions + action, probs, reached, paid, False)
    return Outcomes(*(column.ravel() for column in columns)), n_states, n_actions


def from_arrays(transitions: Any, rewards: Any, horizon: int) -> tuple[Outcomes, int, int]:
    """The outcomes of dense arrays or of a sparse matrix for each action, with the numbers of states and actions."""
    if hasattr(transitions, "tocoo"):
        raise InputError("Give sparse `transitions` as a list with one (S,S) matrix for each action.")
    listed_by_action = isinstance(transitions, list | tuple) or getattr(transitions, "dtype", None) == np.dtype(object)
    if listed_by_action and any(hasattr(matrix, "tocoo") for matrix in transitions):
        return _from_sparse(list(transitions), rewards, horizon)
    kernel = finite_array("transitions", transitions)
    shape = kernel.shape
    if kernel.ndim not in (3, 4) or shape[-1] != shape[-3] or shape[:-3] not in ((), (horizon,)) or not kernel.size:
        raise InputError(f"`transitions` must have shape (S,A,S) or (H,S,A,S) with H={horizon}, not {shape}.")
    n_states, n_actions = shape[-3:-1]
    check_size(horizon, n_states, n_actions)
    kernel = kernel.reshape(-1, n_states, n_actions, n_states)
    payoff = reward_array(rewards, horizon, n_states, n_actions)
    kernel, payoff = (array[:1] if (array == array[0]).all() else array for array in (kernel, payoff))
    kernel, payoff = np.broadcast_arrays(kernel, payoff)
    # Successor 0 is always listed, so that a row of zeros is still there to be reported.
    listed = kernel != 0
    listed[..., 0] = True
    row, next_state = np.divmod(np.flatnonzero(listed), n_states)
    return Outcomes(row, kernel[listed], next_state, payoff[listed], np.zeros(len(row), bool)), n_states, n_actions


def from_table(table: Any, n_states: int, n_actions: int) -> Outcomes:
    """The outcomes of a toy-text table, where `table[s][a]` lists (probability, next state, reward, terminated)."""
    try:
        entries = [
            (state * n_actions + action, probability, next_state, reward, terminated)
            for state in range(n_states)
            for action in range(n_actions)
            for probability, next_state, reward, terminated in table[state][action]
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            "`P[state][action]` must list (probability, next state, reward, terminated) for every state "
            f"below {n_states} and action below {n_actions}."
        ) from error
    return Outcomes(*finite_array("P", entries).reshape(-1, 5).T)


def normalised(outcomes: Outcomes, horizon: int, n_states: int, n_actions: int) -> tuple[Outcomes, np.ndarray]:
    """Check outcomes, sort them by row, merge repeats and drop impossible ones. Also returns each row's offset."""
    columns = [finite_array(name, column) for name, column in zip(Outcomes._fields, outcomes, strict=True)]
    if len({column.shape for column in columns}) > 1 or columns[0].ndim != 1:
        raise InputError("The arrays of `outcomes` must be flat and of one length.")
    row, probability, next_state, reward, terminated = columns
    pairs = n_states * n_actions
    n_rows = pairs if row.max(initial=0) < pairs else horizon * pairs
    for name, column, size in (("row", row, n_rows), ("next state", next_state, n_states)):
        if (bad := (column < 0) | (column >= size) | (column % 1 != 0)).any():
            raise InputError(f"A {name} must be a whole number from 0 to {size - 1}, not {column[bad][0]:g}.")
    row, next_state = row.astype(np.int64), next_state.astype(np.int64)

    def place(index: int) -> str:
        step, state, action = np.unravel_index(index, (horizon, n_states, n_actions))
        return f"state {state}, action {action}" + (f" at step {step}" if n_rows > pairs else "")

    if (probability < 0).any():
        raise InputError(f"A transition probability of {place(row[probability.argmin()])} is negative.")
    totals = np.bincount(row, probability, n_rows)
    worst = int(np.abs(totals - 1).argmax())
    if abs(totals[worst] - 1) > ROW_SUM_TOLERANCE:
        raise InputError(f"The transition probabilities of {place(worst)} sum to {totals[worst]:.9g}, not to 1.")

    keys = (reward, terminated != 0, next_state, row)
    order = np.lexsort(keys)
    order = order[probability[order] > 0]
    repeats = np.logical_and.reduce([key[order[1:]] == key[order[:-1]] for key in keys])
    firsts = np.flatnonzero(np.append(True, ~repeats))
    kept = order[firsts]
    merged = np.add.reduceat(probability[order], firsts) / totals[row[kept]]
    result = Outcomes(row[kept], merged, next_state[kept], reward[kept], terminated[kept] != 0)
    for column in result:
        column.flags.writeable = False
    return result, np.searchsorted(result.row, np.arange(n_rows + 1))


def read_policy(table: Any, horizon: int, n_states: int, n_actions: int) -> np.ndarray:
    """Read (S,) or (H,S) actions as (H,S), or (H,S,A) probabilities."""
    policy = finite_array("table", getattr(table, "table", table))
    shape = (horizon, n_states)
    if policy.shape in (shape, shape[1:]):
        if ((policy < 0) | (policy >= n_actions) | (policy % 1 != 0)).any():
            raise InputError(f"A policy's actions must be whole numbers from 0 to {n_actions - 1}.")
        return np.broadcast_to(policy, shape)
    if policy.shape != (*shape, n_actions):
        raise InputError(
            f"A policy must be actions of shape {shape} or {shape[1:]}, or probabilities of shape "
            f"{(*shape, n_actions)}, not {policy.shape}."
        )
    if policy.min() < 0 or np.abs(policy.sum(axis=2) - 1).max() > ROW_SUM_TOLERANCE:
        raise InputError("A policy's probabilities must be at least 0 and sum to 1 over the actions.")
    return policy
