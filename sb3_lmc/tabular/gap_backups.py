"""The passes that bound a policy's gap, and that find the data which would lower that bound.

The notation is that of `backups`. A policy π is (H,S,A) probabilities, `upper` is Qup for the optimal values, and
`lower` is Qlo for π's own.
"""

import math

import numpy as np

from sb3_lmc.confidence.balls import largest_mean
from sb3_lmc.jit.kernels import kernel

# The columns of `attribution`'s arrays: G, Vup and Vlo.
GAP, UP, LO = range(3)
# The most weight that `attribution` passes to unseen outcomes. With more, the states that were seen to follow a rarely
# visited row would get too little.
_MOST_LEAK = 0.1


@kernel(inline="always")
def _top_two(values: np.ndarray) -> tuple[int, int]:
    """The places of the largest value and of the next, which is -1 if there is only one."""
    first, second = 0, -1
    for i in range(1, len(values)):
        if values[i] > values[first]:
            first, second = i, first
        elif second < 0 or values[i] > values[second]:
            second = i
    return first, second


@kernel()
def gap_bounds(
    rows: np.ndarray,
    entries: np.ndarray,
    bases: np.ndarray,
    n_outcomes: int,
    upper: np.ndarray,
    lower: np.ndarray,
    policy: np.ndarray,
    gaps: np.ndarray,
    stays: np.ndarray,
) -> None:
    """Fill the (H,S) `gaps` with G ≥ V* - V^π, and the (H,S,A) `stays` where π can go:

    stay(b)  = max p·G_{h+1} over b's ball, where an unseen outcome has the largest G
    leave(b) = max_{a ≠ b} Qup(a) - Qlo(b)
    G        = Σ_b π(b) min(Vup - Qlo(b), max(stay(b), leave(b)))
    """
    horizon, n_states, n_actions = upper.shape
    after = np.zeros(n_states + 1)
    weights, values = np.empty(len(entries)), np.empty(len(entries))
    for step in range(horizon - 1, -1, -1):
        largest = 0.0
        for state in range(n_states):
            largest = max(largest, after[state])
        for state in range(n_states):
            first, second = _top_two(upper[step, state])
            gap = 0.0
            for action in range(n_actions):
                if not policy[step, state, action]:
                    continue
                row, stay = rows[bases[step] + state * n_actions + action], largest
                if row.total:
                    size, index = 0, row.head
                    while index:
                        entry = entries[index]
                        weights[size], values[size] = entry.count / row.total, after[entry.target]
                        size, index = size + 1, entry.link
                    stay = largest_mean(weights, values, size, largest if size < n_outcomes else -math.inf, row.rate)
                stays[step, state, action] = stay
                own, rival = lower[step, state, action], second if action == first else first
                leave = upper[step, state, rival] - own if rival >= 0 else 0.0
                gap += policy[step, state, action] * min(upper[step, state, first] - own, max(stay, leave))
            gaps[step, state] = max(gap, 0.0)
        for state in range(n_states):
            after[state] = gaps[step, state]


@kernel()
def attribution(
    rows: np.ndarray,
    entries: np.ndarray,
    bases: np.ndarray,
    low: float,
    scale: float,
    upper: np.ndarray,
    lower: np.ndarray,
    policy: np.ndarray,
    values: np.ndarray,
    stays: np.ndarray,
    starts: np.ndarray,
) -> np.ndarray:
    """For each row, about how much of the bound is due to the size of its ball.

    This is the chain rule, run forwards through `gap_bounds`. Each state holds the weights that its G, Vup and Vlo
    have in the bound, and hands them on to the terms that decide those three. A row's share is its weight times
    the distance that its ball adds to the empirical mean. For a value, both sides count: a rival that really is better
    takes the lead only once its lower bound has risen. `values` is (H+1, S+1, 3): G, Vup and Vlo.
    """
    horizon, n_states, n_actions = upper.shape
    attributed, parts = np.zeros(len(rows)), np.zeros((n_actions, 3))
    weights = np.zeros((horizon + 1, n_states + 1, 3))
    for state in range(n_states):
        weights[0, state, GAP] = starts[state]
    for step in range(horizon):
        here, ahead, after = weights[step], weights[step + 1], values[step + 1]
        # Where each of the three takes an unseen outcome to lead.
        worst = best = least = 0
        for state in range(n_states):
            worst = state if after[state, GAP] > after[worst, GAP] else worst
            best = state if after[state, UP] > after[best, UP] else best
            least = state if after[state, LO] < after[least, LO] else least
        for state in range(n_states):
            if not here[state, GAP] + here[state, UP] + here[state, LO]:
                continue
            first, second = _top_two(upper[step, state])
            parts.fill(0.0)
            parts[first, UP] = here[state, UP]
            for action in range(n_actions):
                chance = policy[step, state, action]
                if chance:
                    own, rival = lower[step, state, action], second if action == first else first
                    leave = upper[step, state, rival] - own if rival >= 0 else 0.0
                    stay, weight = stays[step, state, action], chance * here[state, GAP]
                    parts[action, LO] += chance * here[state, LO]
                    if leave <= stay <= upper[step, state, first] - own:
                        parts[action, GAP] += weight
                    else:
                        other = rival if leave > stay else first
                        parts[other, UP] += weight
                        parts[action, LO] += weight
            for action in range(n_actions):
                on_gap, on_up, on_lo = parts[action, GAP], parts[action, UP], parts[action, LO]
                if not on_gap + on_up + on_lo:
                    continue
                place = bases[step] + state * n_actions + action
                row, q_up, q_lo = rows[place], upper[step, state, action], lower[step, state, action]
                gap, up, lo, index = 0.0, 0.0, 0.0, row.head
                leak = min(row.leak, _MOST_LEAK)
                while index:
                    entry = entries[index]
                    share, reward, target = entry.count / row.total, (entry.reward - low) * scale, entry.target
                    gap += share * after[target, GAP]
                    up += share * (reward + after[target, UP])
                    lo += share * (reward + after[target, LO])
                    for column in range(3):
                        ahead[target, column] += share * (1 - leak) * parts[action, column]
                    index = entry.link
                width = q_up - up + lo - q_lo
                ahead[worst, GAP] += leak * on_gap
                ahead[best, UP] += leak * on_up
                ahead[least, LO] += leak * on_lo
                attributed[place] += on_gap * (stays[step, state, action] - gap) + (on_up + on_lo) * width
    return attributed


@kernel()
def plan_empirical(
    rows: np.ndarray,
    entries: np.ndarray,
    bases: np.ndarray,
    n_actions: int,
    row_rewards: np.ndarray,
    paid: float,
    table: np.ndarray,
) -> None:
    """Make the (H,S) `table` greedy on Q = the row's reward + p̂(`paid` r + V), keeping its action in a tie.

    r is in the env's units, and an untried action stays where it is.
    """
    horizon, n_states = table.shape
    after, now = np.zeros(n_states + 1), np.zeros(n_states + 1)
    for step in range(horizon - 1, -1, -1):
        for state in range(n_states):
            best, held = -math.inf, table[step, state]
            for action in range(n_actions):
                place = bases[step] + state * n_actions + action
                row, total = rows[place], 0.0
                index = row.head
                while index:
                    entry = entries[index]
                    total += entry.count * (paid * entry.reward + after[entry.target])
                    index = entry.link
                value = row_rewards[place] + (total / row.total if row.total else after[state])
                if value > best or (value == best and action == held):
                    best, table[step, state] = value, action
            now[state] = best
        after, now = now, after
