"""Keeps a vector env's reset steps out of the replay buffer.

Under Gymnasium's NEXT_STEP autoreset, the step after an episode's end only resets that env, and is not a transition.
The buffer takes one transition from every env at a time, so the other envs' transitions have to wait.
"""

import collections
import copy
from typing import Any, NamedTuple

import numpy as np

from sb3_lmc.buffers.storing import of_env
from sb3_lmc.envs.vector import RESET_STEP


class _Transition(NamedTuple):
    """One env's part of the arguments of a buffer's `add`."""

    observation: Any
    next_observation: Any
    action: Any
    reward: float
    done: bool
    info: dict[str, Any]
    masks: tuple[np.ndarray, ...]


def _stacked(rows: Any) -> Any:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]} if type(rows[0]) is dict else np.stack(rows)


class WithoutResetSteps:
    """Stands in for the replay buffer. Each env's real transitions wait in a queue, until every queue has one.

    :param buffer: The real replay buffer.
    :param waiting: For each env, the transitions that are already waiting, as `state_dict` gives them.
    """

    def __init__(self, buffer: Any, waiting: list[list[tuple]]) -> None:
        self.buffer = buffer
        self.queues = [collections.deque(_Transition(*step) for step in steps) for steps in waiting]

    def state_dict(self) -> list[list[tuple]]:
        """Each env's waiting transitions, as plain tuples."""
        return [list(map(tuple, queue)) for queue in self.queues]

    def end_episodes(self) -> None:
        """The envs were reset. Mark the episodes in progress as truncated, so that no return runs past the reset."""
        for queue in self.queues:
            if queue and not (last := queue[-1]).done:
                queue[-1] = last._replace(done=True, info=last.info | {"TimeLimit.truncated": True})

    def add(self, obs: Any, next_obs: Any, actions: Any, rewards: Any, dones: Any, infos: Any, *masks: Any) -> None:
        obs, next_obs, actions = copy.deepcopy((obs, next_obs, actions))
        for env, (queue, info) in enumerate(zip(self.queues, infos, strict=True)):
            if info.get(RESET_STEP):
                self._even_out(queue)
            else:
                step = (of_env(obs, env), of_env(next_obs, env), actions[env], rewards[env], dones[env], info)
                queue.append(_Transition(*step, masks=tuple(one[env] for one in masks)))
        while all(self.queues):
            *arrays, infos, masks = zip(*(queue.popleft() for queue in self.queues), strict=True)
            # If masks were turned on or off while some of these waited, the step is stored without masks.
            self.buffer.add(*map(_stacked, arrays), list(infos), *map(np.stack, zip(*masks, strict=False)))

    def _even_out(self, queue: collections.deque[_Transition]) -> None:
        """Move one whole episode from the longest queue to this one.

        An env with long episodes has fewer reset steps, so without this its queue would grow for ever.
        """
        longest = max(self.queues, key=len)
        ends = [place + 1 for place, step in enumerate(longest) if step.done] if len(longest) > len(queue) + 1 else []
        if len(ends) > 1:
            longest.rotate(-ends[0])
            queue.extend([longest.popleft() for _ in range(ends[1] - ends[0])])
            longest.rotate(ends[0])
