"""The episodic bonus: whether a step showed its episode something new, and by how rare a means."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from sb3_lmc.buffers.selectors import LONGEST_EPISODE
from sb3_lmc.exploration.observations import KINDS, as_rows, hashes, kinds_in

# The bonus of a rare action that changed nothing.
IDLE = -1.0
_RARE, _LARGEST_SURPRISE = 2, 10


def within_reach(now: Any, then: Any, actions: np.ndarray) -> np.ndarray:
    """The few coordinates that some rare action nearly always changes, when it changes anything.

    In a view from the agent, they show what it faces and what it holds.

    :param actions: (steps, dimensions), numbered so that no two dimensions share a number.
    """
    changed = as_rows(now) != as_rows(then)
    worked, reached = changed.any(1), np.zeros(changed.shape[1], bool)
    for action in np.unique(actions):
        taken = (actions == action).any(1)
        if 4 <= (times := worked & taken).sum() <= worked.mean() / _RARE * taken.sum():
            usual = changed[times].mean(0) >= 0.8
            reached |= usual & (usual.sum() <= max(4, len(usual) / 20))
    return np.flatnonzero(reached)


class EpisodicBonus:
    """A step's bonus is 0 if its episode had already seen the next observation, and else `rarity + bonus * surprise`.

    `rarity` is the share of all steps that change the observation, over that share for the action: opening a door is
    worth more than turning round. It is at most 1 if this action has already led the episode to the same kinds of
    object, so carrying a ball about earns little.

    `surprise` is 0 unless the step shows a kind of object that is new to its episode, such as an open red door. Then it
    is 1/√(the share of episodes that have shown the rarest such kind), and at most 10. A new context adds half as much.

    :ivar reach: The coordinates whose values are an observation's context. See `within_reach`.
    """

    def __init__(self, n_actions: int) -> None:
        # For each env: the observations, kinds, contexts, sets of kinds and (action, set of kinds) of its episode.
        self.seen: dict[int, set[Any]] = {}
        self.lengths: dict[int, int] = {}
        self.steps, self.changes = [1] * n_actions, [1] * n_actions
        self.episodes, self.reach = 0, np.zeros(0, int)
        self.episodes_with: dict[int, int] = {}

    def contexts(self, observations: Any) -> np.ndarray:
        """A hash of each observation's context."""
        return hashes(as_rows(observations).take(self.reach, 1))

    def _surprise(self, seen: set[Any], kinds: Iterable[int]) -> float:
        new = set(kinds) - seen
        seen |= new
        for kind in new:
            self.episodes_with[kind] = self.episodes_with.get(kind, 0) + 1
        rarest = min(map(self.episodes_with.__getitem__, new), default=math.inf)
        return min(math.sqrt(self.episodes / rarest), _LARGEST_SURPRISE)

    def bonuses(
        self, envs: list[int], starts: list[bool], now: Any, then: Any, actions: list[tuple[int, ...]], bonus: float
    ) -> np.ndarray:
        """The bonuses of steps in order, from batches of their observations. `starts` flags an episode's first.

        :param actions: Each step's choices, as for `within_reach`. An action is as rare as the rarest of them.
        """
        bonuses, steps, changes = [], self.steps, self.changes
        all_steps, all_changes = sum(steps), sum(changes)
        kinds, earlier = kinds_in(then), None
        contexts = self.contexts(then).tolist() if len(self.reach) else None
        rows = zip(envs, starts, hashes(now).tolist(), hashes(then).tolist(), actions, strict=True)
        for row, (env, start, current, following, action) in enumerate(rows):
            if start or self.lengths.get(env, LONGEST_EPISODE) >= LONGEST_EPISODE:
                self.seen[env], self.lengths[env], self.episodes = {current}, 0, self.episodes + 1
                earlier = kinds_in(now) if earlier is None else earlier
                self._surprise(self.seen[env], earlier[row].tolist())
            self.lengths[env] += 1
            seen, changed = self.seen[env], current != following
            all_steps, all_changes, rarity = all_steps + len(action), all_changes + changed * len(action), 0.0
            for choice in action:
                steps[choice] += 1
                changes[choice] += changed
                rarity = max(rarity, all_changes * steps[choice] / (all_steps * changes[choice]))
            found = IDLE if not changed and rarity >= _RARE else 0.0
            if following not in seen:
                together = hash(shown := frozenset(kinds[row].tolist()))
                found = min(rarity, 1) if (*action, together) in seen else rarity
                if together not in seen:
                    found += bonus * self._surprise(seen, shown)
                if contexts and (context := contexts[row] % KINDS + KINDS) not in seen:
                    found += bonus / 2 * self._surprise(seen, [context])
                seen.update((following, together, (*action, together)))
            bonuses.append(found)
        return np.array(bonuses, np.float32)

    def state_dict(self) -> dict[str, Any]:
        keys = ("seen", "lengths", "steps", "changes", "episodes", "reach", "episodes_with")
        return {key: getattr(self, key) for key in keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
