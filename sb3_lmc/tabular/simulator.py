"""A batch of episodes under one policy, drawn from a known model at a cost that doesn't depend on its size."""

import numpy as np

from sb3_lmc.jit.kernels import kernel
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.tabular.assumptions import Assumptions
from sb3_lmc.tabular.counts import Counts, record
from sb3_lmc.tabular.draws import binomial

# In a policy table, this action stands for a uniformly random one.
ANY_ACTION = -1
# `share` is an outcome's probability given that none before it in its row happened. The agent is shown `reward`,
# or with probability `lift` the top of the reward range. `paid` is the true reward, for the log.
OUTCOME = np.dtype(
    [("share", "f8"), ("reward", "f8"), ("lift", "f8"), ("paid", "f8"), ("state", "i4"), ("target", "i4")], align=True
)


@kernel()
def _shares(probability: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    shares = np.empty(len(probability))
    for row in range(len(offsets) - 1):
        tail = 0.0
        for i in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            tail += probability[i]
            shares[i] = probability[i] / tail
    return shares


@kernel()
def _run(
    words: np.ndarray,
    episodes: int,
    table: np.ndarray,
    outcomes: np.ndarray,
    offsets: np.ndarray,
    rows_per_step: int,
    n_actions: int,
    top: float,
    rows: np.ndarray,
    entries: np.ndarray,
    bases: np.ndarray,
    starts: np.ndarray,
) -> tuple[int, int, float]:
    """Carry the number of episodes in each state forward, splitting it by multinomial draws.

    The model's last row holds the starts. Returns the steps taken as multiples of 2^32 and a
    remainder (their sum can pass 2^63), and the total reward.
    """
    horizon, n_states = table.shape
    here, ahead = np.zeros(n_states + 1, np.int64), np.zeros(n_states + 1, np.int64)
    for i in range(offsets[-2], offsets[-1]):
        count = binomial(words, episodes, outcomes[i].share)
        here[outcomes[i].state] = count
        starts[outcomes[i].state] += count
        episodes -= count
        if not episodes:
            break
    high, low, paid = 0, 0, 0.0
    for step in range(horizon):
        for state in range(n_states):
            waiting = here[state]
            if not waiting:
                continue
            here[state] = 0
            high, low = high + (waiting >> 32), low + (waiting & (2**32 - 1))
            chosen = table[step, state]
            action = max(chosen, 0)
            while waiting:
                left = binomial(words, waiting, 1 / (n_actions - action)) if chosen == ANY_ACTION else waiting
                waiting -= left
                pair = state * n_actions + action
                i = offsets[step * rows_per_step + pair]
                while left:
                    outcome = outcomes[i]
                    count = binomial(words, left, outcome.share)
                    left -= count
                    ahead[outcome.target] += count
                    paid += count * outcome.paid
                    lifted = binomial(words, count, outcome.lift) if outcome.lift > 0 else 0
                    for reward, times in ((outcome.reward, count - lifted), (top, lifted)):
                        if times:
                            row = bases[step] + pair
                            record(rows, entries, row, outcome.state, outcome.target, reward, times)
                    i += 1
                action += 1
        here, ahead = ahead, here
    return high, low, paid


class Simulator:
    """Adds to an agent's counts what stepping `mdp` would add, with the same distribution."""

    def __init__(self, mdp: FiniteMDP, assumptions: Assumptions) -> None:
        model, starts = mdp.outcomes, np.flatnonzero(mdp.start)
        size = len(model.row)
        self._offsets = np.append(mdp.offsets, size + len(starts))
        self._outcomes = outcomes = np.zeros(self._offsets[-1], OUTCOME)
        outcomes["share"] = _shares(np.append(model.probability, mdp.start[starts]), self._offsets)
        outcomes["state"] = np.append(model.next_state, starts)
        outcomes["target"][:size] = np.where(model.terminated, mdp.n_states, model.next_state)
        outcomes["paid"][:size] = model.reward
        outcomes["reward"][:size], outcomes["lift"][:size] = assumptions.shown(model.reward)
        self._top = assumptions.reward_range[1]
        self._rows_per_step = 0 if mdp.stationary else mdp.n_states * mdp.n_actions

    def run(self, table: np.ndarray, episodes: int, counts: Counts, rng: np.random.Generator) -> tuple[int, float]:
        """Play `episodes` episodes of the (H,S) `table`. Returns their total steps and reward."""
        possible = 2 * len(self._outcomes) * (1 if self._rows_per_step else counts.n_layers)
        counts.reserve(counts.used + min(possible, episodes * counts.horizon))
        counts.version += 1
        high, low, paid = _run(
            rng.bit_generator.random_raw(4),
            episodes,
            table,
            self._outcomes,
            self._offsets,
            self._rows_per_step,
            counts.n_actions,
            self._top,
            counts.rows,
            counts.entries,
            counts.bases,
            counts.starts,
        )
        return (high << 32) + low, paid
