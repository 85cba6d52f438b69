"""Gathering stepped transitions into counts."""

import dataclasses
from typing import Any

import numpy as np

from sb3_lmc.episodic.collector import Episode
from sb3_lmc.tabular.assumptions import Assumptions
from sb3_lmc.tabular.counts import Counts


@dataclasses.dataclass(slots=True)
class Batch:
    """Episodes to play with one (H,S) table, and the counts that they go into."""

    table: np.ndarray
    counts: Counts
    remaining: int


class Recorder:
    """Queues transitions, since counting many at once costs no more than counting one episode.

    An episode's `memo` is [its batch, the number of its steps that have been queued].
    """

    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions = assumptions
        self._queues: dict[Counts, tuple[list, list, list, list, list, list]] = {}
        self.waiting = 0

    def take(self, episode: Episode) -> None:
        """Queue the steps of an episode, ended or not, that are new."""
        if episode.memo is None or episode.memo[1] == len(episode.rewards):
            return
        (batch, first), last = episode.memo, len(episode.rewards)
        episode.memo[1] = last
        if (queue := self._queues.get(batch.counts)) is None:
            queue = self._queues[batch.counts] = ([], [], [], [], [], [])
        steps, states, actions, reached, rewards, endings = queue
        steps += range(first, last)
        states += episode.states[first:last]
        actions += episode.actions[first:last]
        reached += episode.states[first + 1 : last + 1]
        rewards += [0.0] * (last - first) if self._assumptions.reward_free else episode.rewards[first:last]
        # In an env that never ends early, `terminated` on the last step is only the time limit.
        if episode.terminated and (self._assumptions.terminates or last < self._assumptions.horizon):
            endings.append(len(steps) - 1)
        self.waiting += last - first

    def flush(self, rng: np.random.Generator) -> None:
        """Count all that is queued."""
        queues, self._queues, self.waiting = self._queues, {}, 0
        for counts, queue in queues.items():
            steps, states, actions, reached, rewards = (np.array(column) for column in queue[:5])
            terminated = np.zeros(len(steps), bool)
            terminated[queue[5]] = True
            rewards, chance = self._assumptions.shown(rewards)
            if self._assumptions.reward_noise:
                rewards[rng.random(len(rewards)) < chance] = self._assumptions.reward_range[1]
            rows = counts.bases[steps] + states * counts.n_actions + actions
            counts.add(rows, reached, terminated, rewards, np.ones(len(rows), np.int64))
            np.add.at(counts.starts, states[steps == 0], 1)


def with_rounded_rewards(state: dict[str, Any], assumptions: Assumptions, rng: np.random.Generator) -> dict[str, Any]:
    """An agent's saved state, with the counts as they would be had `reward_noise` been on."""
    rewards, chance = assumptions.shown(state["counts.reward"])
    lifted = rng.binomial(state["counts.count"], chance)
    return {
        **state,
        **{f"counts.{name}": np.tile(state[f"counts.{name}"], 2) for name in ("row", "state", "terminated")},
        "counts.reward": np.append(rewards, np.full(len(rewards), assumptions.reward_range[1])),
        "counts.count": np.append(state["counts.count"] - lifted, lifted),
    }
