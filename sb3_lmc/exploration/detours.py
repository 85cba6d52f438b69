"""Finds the steps of an episode that led nowhere, so that the rest can be imitated."""

from typing import Any

import numpy as np

# A state that comes back later than this may only look the same, as two corners of a maze do.
_SPAN = 8
_MOST_WAITING = 256


class Detours:
    """A step is a detour if its episode soon comes back to the same state, and there takes another action.

    So is each step that the episode repeated on its way to that one.

    :ivar flags: For each slot of replay, whether its step is known to be one.
    """

    def __init__(self, capacity: int = 0) -> None:
        self.flags = np.zeros(capacity, bool)
        # For each env's latest steps: the state, the action, and the slots that took it there with no other between.
        self.recent: dict[int, list[tuple[int, int, tuple[int, ...]]]] = {}

    def take_in(
        self, slots: list[int], envs: list[int], starts: list[bool], states: list[int], actions: list[int]
    ) -> None:
        """Take in some steps, in order. `starts` marks an episode's first, and `states` are hashes."""
        found: list[int] = []
        for slot, env, start, state, action in zip(slots, envs, starts, states, actions, strict=True):
            recent = self.recent[env] = [] if start else self.recent.get(env, [])[-_SPAN:]
            waiting: tuple[int, ...] = ()
            for earlier_state, earlier_action, earlier_slots in reversed(recent):
                if earlier_state == state:
                    if earlier_action == action:
                        waiting = earlier_slots[-_MOST_WAITING:]
                    else:
                        found += earlier_slots
                    break
            recent.append((state, action, (*waiting, slot)))
        self.flags[slots] = False
        self.flags[found] = True

    def state_dict(self) -> dict[str, Any]:
        return {"capacity": len(self.flags), "flags": np.packbits(self.flags), "recent": self.recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.flags, self.recent = np.unpackbits(state["flags"], count=state["capacity"]).view(bool), state["recent"]
