"""Turning the steps of some envs into episodes of a known horizon."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from sb3_lmc.envs.vector import RESET_STEP
from sb3_lmc.episodic.stepping import Stepper, Transition


@dataclasses.dataclass(slots=True)
class Episode:
    """A trajectory from step 0, with one more state than it has actions and rewards.

    States are numbers, or float64 arrays if observations are continuous. Actions count from 0. Before the
    horizon an episode may be `terminated`, `truncated` by the env, or neither, if a reset abandoned it.
    """

    slot: int
    states: list[Any]
    actions: list[int] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    terminated: bool = False
    truncated: bool = False
    # For the agent's own use, such as the policy that it holds for this episode.
    memo: Any = None


@dataclasses.dataclass
class Collector:
    """Keeps the `running` episode of each env, in place.

    :param read: Gives the state of an observation.
    :param take: Is given each episode that has ended, or that a reset abandoned after one step or more.
    """

    stepper: Stepper
    running: list[Episode]
    horizon: int
    read: Callable[[Any], Any]
    take: Callable[[Episode], None]

    def begin(self, observations: Any) -> None:
        """Begin an episode in every env, from the batch that a reset returned."""
        self.stepper.show(observations)
        self.running[:] = [Episode(slot, [self.read(one)]) for slot, one in enumerate(self.stepper.observations)]

    def record(self, actions: list[int], transitions: list[Transition]) -> list[Episode]:
        """Add a step to each episode, and return those that it ends."""
        ended = []
        for episode in self.running:
            reached, reward, episode.terminated, episode.truncated, info = transitions[episode.slot]
            if RESET_STEP in info:
                episode.states[0] = self.read(reached)
                continue
            episode.states.append(self.read(reached))
            episode.actions.append(actions[episode.slot])
            episode.rewards.append(reward)
            if episode.terminated or episode.truncated or len(episode.actions) == self.horizon:
                ended.append(episode)
        return ended

    def turn_over(self, ended: list[Episode]) -> None:
        """Hand over the episodes that ended, and begin new ones."""
        fresh = [episode.slot for episode in ended]
        self.hand_over(fresh)
        if overlong := [episode.slot for episode in ended if not (episode.terminated or episode.truncated)]:
            restarted = self.stepper.restart(overlong)
            self.hand_over(restarted)
            fresh += restarted
        for slot in set(fresh):
            self.running[slot].states.append(self.read(self.stepper.observations[slot]))

    def hand_over(self, slots: Iterable[int]) -> None:
        """Give up the episodes in these envs, whether or not they have ended."""
        for slot in slots:
            # Taken out first, so that an episode that the agent refuses is not offered again.
            episode, self.running[slot] = self.running[slot], Episode(slot, [])
            if episode.actions:
                self.take(episode)
