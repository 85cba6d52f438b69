"""The backward passes of the rules that certify.

Rewards are rescaled to [0, 1] as (reward - `low`) * `scale`. Values at the next step have one more entry than there
are states: an ended episode, which is paid the rescaled 0 in each step that remains. `depth` is the H of the
formulas, which counts a dummy first step if the start is random. n is a row's total and p̂ its empirical
distribution; β/n and β*/n are the rates cached in it.
"""

import math

import numpy as np

from sb3_lmc.confidence.balls import largest_mean_given_leak
from sb3_lmc.jit.kernels import kernel


@kernel(inline="always")
def prefers(value: float, untried: bool, free: float, best: float, best_untried: bool, best_free: float) -> bool:
    """The order of actions: by clipped value, then untried first, then by the recursion without its clipping.

    For the first thousands of visits every clipped value equals the cap, so the last two decide where the agent goes.
    """
    if value != best:
        return value > best
    return untried if untried != best_untried else free > best_free


@kernel()
def bpi_ucbvi(
    rows: np.ndarray,
    entries: np.ndarray,
    bases: np.ndarray,
    low: float,
    scale: float,
    depth: int,
    untried_rate: float,
    upper: np.ndarray,
    lower: np.ndarray,
    gaps: np.ndarray,
    table: np.ndarray,
) -> None:
    """Fill the (H,S,A) bounds Qup and Qlo, the (H,S) gap bounds G and the greedy policy π. With v = Var_p̂(r + Vup):

    b   = 3 sqrt(v β*/n) + 14 H² β/n + p̂(Vup - Vlo)/H
    Qup = min(H, p̂(r + Vup) + b);   Qlo = max(0, p̂(r + Vlo) - b)
    G   = min(H, 6 sqrt(v β*/n) + 36 H² β/n + (1 + 3/H) p̂G) at π
    """
    horizon, n_states, n_actions = upper.shape
    cap = float(depth)
    # The columns are Vup, Vlo, G, and Vup without its clipping.
    after, now = np.zeros((n_states + 1, 4)), np.zeros((n_states + 1, 4))
    most_free = 0.0
    for step in range(horizon - 1, -1, -1):
        ended = -low * scale * (horizon - 1 - step)
        after[n_states, 0] = after[n_states, 1] = after[n_states, 3] = ended
        untried_free, most_free = 1 + most_free + 14 * cap**2 * untried_rate, 0.0
        for state in range(n_states):
            best, best_untried, best_free, best_gap, best_lower = -1.0, False, 0.0, 0.0, 0.0
            for action in range(n_actions):
                row = rows[bases[step] + state * n_actions + action]
                q_up, q_lo, gap, free = cap, 0.0, cap, untried_free
                if row.total:
                    up = square = lo = gap = free = 0.0
                    index = row.head
                    while index:
                        entry = entries[index]
                        count, reward, target = float(entry.count), (entry.reward - low) * scale, entry.target
                        up += count * (reward + after[target, 0])
                        square += count * (reward + after[target, 0]) ** 2
                        lo += count * (reward + after[target, 1])
                        gap += count * after[target, 2]
                        free += count * (reward + after[target, 3])
                        index = entry.link
                    share = 1 / row.total
                    up, lo = up * share, lo * share
                    root = math.sqrt(max(square * share - up**2, 0.0) * row.star_rate)
                    bonus = 3 * root + 14 * cap**2 * row.rate + (up - lo) * (1 / cap)
                    q_up, q_lo, free = min(cap, up + bonus), max(0.0, lo - bonus), free * share + bonus
                    gap = min(cap, 6 * root + 36 * cap**2 * row.rate + (1 + 3 / cap) * gap * share)
                upper[step, state, action], lower[step, state, action] = q_up, q_lo
                best_lower = max(best_lower, q_lo)
                if prefers(q_up, row.total == 0, free, best, best_untried, best_free):
                    best, best_untried, best_free, best_gap = q_up, row.total == 0, free, gap
                    table[step, state] = action
            now[state, 0], now[state, 1], now[state, 2], now[state, 3] = best, best_lower, best_gap, best_free
            gaps[step, state] = best_gap
            most_free = max(most_free, best_free)
        after, now = now, after


@kernel()
def bpi_ucrl(
    rows: np.ndarray,
    entries: np.ndarray,
    bases: np.ndarray,
    low: float,
    scale: float,
    n_outcomes: int,
    terminates: bool,
    outcome_rewards: bool,
    lumped: int,
    limits: np.ndarray,
    policy: np.ndarray,
    upper: np.ndarray,
    lower: np.ndarray,
    exploring: np.ndarray,
    table: np.ndarray,
) -> None:
    """Fill Qup and Qlo, the extremes of p·(r + V) over KL(p̂‖p) ≤ β/n, and the greedy policy of each.

    An unseen outcome may lead to the best or the worst state, and pays 1 or 0 unless the row fixes its reward.
    So does reaching the state `lumped`. V is the maximum over actions, or the mean under the (H,S,A) `policy` if
    that isn't empty. The (H,2) `limits` are the least and the greatest that r + V can be at each step.
    """
    horizon, n_states, n_actions = upper.shape
    after, now = np.zeros((n_states + 1, 2)), np.zeros((n_states + 1, 2))
    weights, highs, negated_lows = np.empty(len(entries)), np.empty(len(entries)), np.empty(len(entries))
    for step in range(horizon - 1, -1, -1):
        after[n_states, 0] = after[n_states, 1] = -low * scale * (horizon - 1 - step)
        most, least = -math.inf, math.inf
        for state in range(n_states + terminates):
            most, least = max(most, after[state, 0]), min(least, after[state, 1])
        floor, cap = limits[step, 0], limits[step, 1]
        for state in range(n_states):
            best_up, best_lo, fewest, up_of_best_lo = -math.inf, -math.inf, 0, 0.0
            mean_up = mean_lo = 0.0
            for action in range(n_actions):
                row = rows[bases[step] + state * n_actions + action]
                q_up, q_lo = min(1 + most, cap), max(least, floor)
                if row.seen == 1:
                    entry = entries[row.head]
                    reward, leak = (entry.reward - low) * scale, row.leak if n_outcomes > 1 else 0.0
                    up, lo = reward + after[entry.target, 0], reward + after[entry.target, 1]
                    if entry.state == lumped:
                        up, lo = 1 + after[entry.target, 0], after[entry.target, 1]
                    up, lo = min(up, cap), max(lo, floor)
                    if not outcome_rewards:
                        q_up, q_lo = reward + most, reward + least
                    q_up, q_lo = up + (q_up - up) * leak, lo + (q_lo - lo) * leak
                elif row.seen:
                    size, index, reward, share = 0, row.head, 0.0, 1 / row.total
                    while index:
                        entry = entries[index]
                        reward = (entry.reward - low) * scale
                        weights[size] = entry.count * share
                        up = (1.0 if entry.state == lumped else reward) + after[entry.target, 0]
                        lo = (0.0 if entry.state == lumped else reward) + after[entry.target, 1]
                        highs[size], negated_lows[size] = min(up, cap), -max(lo, floor)
                        size, index = size + 1, entry.link
                    if size == n_outcomes:
                        q_up, q_lo = -math.inf, math.inf
                    elif not outcome_rewards:
                        q_up, q_lo = reward + most, reward + least
                    q_up = largest_mean_given_leak(weights, highs, size, q_up, row.rate, row.leak)
                    q_lo = -largest_mean_given_leak(weights, negated_lows, size, -q_lo, row.rate, row.leak)
                upper[step, state, action], lower[step, state, action] = q_up, q_lo
                if q_up > best_up or (q_up == best_up and row.total < fewest):
                    best_up, fewest, exploring[step, state] = q_up, row.total, action
                if q_lo > best_lo or (q_lo == best_lo and q_up > up_of_best_lo):
                    best_lo, up_of_best_lo, table[step, state] = q_lo, q_up, action
                if len(policy):
                    mean_up += policy[step, state, action] * q_up
                    mean_lo += policy[step, state, action] * q_lo
            now[state, 0], now[state, 1] = (mean_up, mean_lo) if len(policy) else (best_up, best_lo)
        after, now = now, after


@kernel()
def reward_free(
    rows: np.ndarray,
    entries: np.ndarray,
    bases: np.ndarray,
    n_actions: int,
    caps: np.ndarray,
    linear: np.ndarray,
    root: float,
    gain: float,
    untried_rate: float,
    errors: np.ndarray,
    table: np.ndarray,
) -> None:
    """Fill the (H,S) maximum over actions, and the maximiser, of

        E_h = min(cap_h, `linear` β/n + cap_h sqrt(`root` β/n) + `gain` p̂ max_a E_{h+1})

    RF-Express's W has only the linear term, and RF-UCRL's E only the root. `linear` is (H,2): for the rows that
    have shown one outcome, and for the others.
    """
    horizon, n_states = errors.shape
    after, now = np.zeros((n_states + 1, 2)), np.zeros((n_states + 1, 2))
    most_free = 0.0
    for step in range(horizon - 1, -1, -1):
        cap = caps[step]
        untried_free = linear[step, 1] * untried_rate + cap * math.sqrt(root * untried_rate) + gain * most_free
        most_free = 0.0
        for state in range(n_states):
            best, best_untried, best_free = -1.0, False, 0.0
            for action in range(n_actions):
                row = rows[bases[step] + state * n_actions + action]
                error, free = cap, untried_free
                if row.total:
                    error = free = 0.0
                    index = row.head
                    while index:
                        entry = entries[index]
                        error += entry.count * after[entry.target, 0]
                        free += entry.count * after[entry.target, 1]
                        index = entry.link
                    bonus = linear[step, min(row.seen, 2) - 1] * row.rate + cap * math.sqrt(root * row.rate)
                    share = gain / row.total
                    error, free = min(cap, bonus + error * share), bonus + free * share
                if prefers(error, row.total == 0, free, best, best_untried, best_free):
                    best, best_untried, best_free, table[step, state] = error, row.total == 0, free, action
            now[state, 0], now[state, 1], errors[step, state] = best, best_free, best
            most_free = max(most_free, best_free)
        after, now = now, after
