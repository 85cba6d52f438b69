"""The backward passes of UCBVI and EULER, which seek low regret and certify nothing. The notation is `backups`'."""

import math

import numpy as np

from sb3_lmc.jit.kernels import kernel
from sb3_lmc.tabular.backups import prefers


@kernel()
def ucbvi(
    rows: np.ndarray,
    entries: np.ndarray,
    bases: np.ndarray,
    low: float,
    scale: float,
    log_term: float,
    bernstein: bool,
    bonus_scale: float,
    upper: np.ndarray,
    exploring: np.ndarray,
    table: np.ndarray,
) -> None:
    """Lower the (H,S,A) `upper` to Q = min(previous Q, H, p̂(r + V) + b), where, with L = `log_term`,

        Hoeffding  b = 7HL/sqrt(n)
        Bernstein  b = sqrt(8L Var_p̂(r + V)/n) + 14HL/(3n) + sqrt((8/n) Σ_y p̂(y) min(1e4 H³S²AL²/N_{h+1}(y), H²))

    `exploring` is greedy on Q. `table` is greedy on the empirical model, in which an untried action is worth least.
    """
    horizon, n_states, n_actions = upper.shape
    cap = float(horizon)
    crowd = 1e4 * cap**3 * float(n_states) ** 2 * n_actions * log_term**2
    # The columns are V, V without its clipping, V without a bonus, and the minimum in Bernstein's last term.
    after, now = np.zeros((n_states + 1, 4)), np.zeros((n_states + 1, 4))
    untried_bonus = 28 / 3 * cap * log_term + 4 * cap if bernstein else 7 * cap * log_term * math.sqrt(2)
    most_free = 0.0
    for step in range(horizon - 1, -1, -1):
        after[n_states, 0] = after[n_states, 1] = after[n_states, 2] = -low * scale * (horizon - 1 - step)
        untried_free, most_free = 1 + most_free + bonus_scale * untried_bonus, 0.0
        for state in range(n_states):
            best, best_untried, best_free, best_plain, visits = -math.inf, False, 0.0, -math.inf, 0.0
            for action in range(n_actions):
                row = rows[bases[step] + state * n_actions + action]
                q, free, plain = upper[step, state, action], untried_free, 0.0
                if row.total:
                    mean = square = free = doubt = 0.0
                    index = row.head
                    while index:
                        entry = entries[index]
                        count, reward, target = float(entry.count), (entry.reward - low) * scale, entry.target
                        mean += count * (reward + after[target, 0])
                        square += count * (reward + after[target, 0]) ** 2
                        free += count * (reward + after[target, 1])
                        plain += count * (reward + after[target, 2])
                        doubt += count * after[target, 3]
                        index = entry.link
                    share = 1 / row.total
                    mean, plain, visits = mean * share, plain * share, visits + row.total
                    if bernstein:
                        bonus = math.sqrt(8 * log_term * max(square * share - mean**2, 0.0) * share)
                        bonus += 14 / 3 * cap * log_term * share + math.sqrt(8 * doubt) * share
                    else:
                        bonus = 7 * cap * log_term * math.sqrt(share)
                    q, free = min(q, mean + bonus_scale * bonus), free * share + bonus_scale * bonus
                    upper[step, state, action] = q
                if prefers(q, row.total == 0, free, best, best_untried, best_free):
                    best, best_untried, best_free, exploring[step, state] = q, row.total == 0, free, action
                if plain > best_plain:
                    best_plain, table[step, state] = plain, action
            now[state, 0], now[state, 1], now[state, 2] = best, best_free, best_plain
            now[state, 3] = crowd / visits if visits * cap**2 > crowd else cap**2
            most_free = max(most_free, best_free)
        after, now = now, after


@kernel(inline="always")
def _euler_bonus(variance: float, width: float, n: float, horizon: int, log_term: float) -> float:
    lower_order = horizon * (log_term / (3 * max(1.0, n - 1)) + (4 / 3 * log_term + math.sqrt(2 * log_term)) / n)
    return math.sqrt(2 * log_term / n) * (math.sqrt(max(variance, 0.0)) + width) + lower_order


@kernel()
def euler(
    rows: np.ndarray,
    entries: np.ndarray,
    bases: np.ndarray,
    n_actions: int,
    goal_step: int,
    goal_state: int,
    log_term: float,
    bonus_scale: float,
    table: np.ndarray,
) -> np.ndarray:
    """Fill the greedy policy for a reward of 1 at one (step, state), and return the (H,S,2) bounds Vup and Vlo.

    b(V) = sqrt(2L Var_p̂(V)/n) + HL/(3 max(1, n-1)) + (4HL/3 + H sqrt(2L))/n + sqrt(2L p̂(Vup - Vlo)²/n)
    Qup  = min(steps left, r + p̂Vup + b(Vup));   Vlo = max(0, r + p̂Vlo - b(Vlo)) at the greedy action
    """
    horizon, n_states = table.shape
    # The last column is Vup without its clipping.
    values = np.zeros((horizon + 1, n_states + 1, 3))
    untried_bonus = bonus_scale * _euler_bonus(0.0, 0.0, 0.5, horizon, log_term)
    most_free = 0.0
    for step in range(horizon - 1, -1, -1):
        after, cap = values[step + 1], float(horizon - step)
        untried_free, most_free = most_free + untried_bonus, 0.0
        for state in range(n_states):
            reward = 1.0 if step == goal_step and state == goal_state else 0.0
            best, best_untried, best_free, best_lower = -1.0, False, 0.0, 0.0
            for action in range(n_actions):
                row = rows[bases[step] + state * n_actions + action]
                q_up, q_lo, free = cap, 0.0, reward + untried_free
                if row.total:
                    n = float(row.total)
                    up = up_square = lo = lo_square = apart = free = 0.0
                    index = row.head
                    while index:
                        entry = entries[index]
                        weight, v_up, v_lo = entry.count / n, after[entry.target, 0], after[entry.target, 1]
                        up, up_square = up + weight * v_up, up_square + weight * v_up**2
                        lo, lo_square = lo + weight * v_lo, lo_square + weight * v_lo**2
                        apart += weight * (v_up - v_lo) ** 2
                        free += weight * after[entry.target, 2]
                        index = entry.link
                    raised = bonus_scale * _euler_bonus(up_square - up**2, math.sqrt(apart), n, horizon, log_term)
                    lowered = bonus_scale * _euler_bonus(lo_square - lo**2, math.sqrt(apart), n, horizon, log_term)
                    q_up, q_lo = min(cap, reward + up + raised), max(0.0, reward + lo - lowered)
                    free += reward + raised
                if prefers(q_up, row.total == 0, free, best, best_untried, best_free):
                    best, best_untried, best_free, best_lower = q_up, row.total == 0, free, q_lo
                    table[step, state] = action
            values[step, state, 0], values[step, state, 1], values[step, state, 2] = best, best_lower, best_free
            most_free = max(most_free, best_free)
    return values[:horizon, :n_states, :2]
