"""Keeps a vector env's reset steps out of replay, which takes one transition from every env at a time."""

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
    """Stands in for the buffer. Each env's real transitions wait in a queue, until every queue has one.

    :ivar buffer: The real one.
    """

    buffer: Any

    def __init__(self, n_envs: int) -> None:
        self.queues = [collections.deque[_Transition]() for _ in range(n_envs)]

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
            self.buffer.add(*map(_stacked, arrays), list(infos), *map(np.stack, zip(*masks, strict=True)))

    def _even_out(self, queue: collections.deque[_Transition]) -> None:
        """Envs with long episodes reset less, and would fall ever further behind. So one lends a whole episode."""
        longest = max(self.queues, key=len)
        ends = [place + 1 for place, step in enumerate(longest) if step.done] if len(longest) > len(queue) + 1 else []
        if len(ends) > 1:
            longest.rotate(-ends[0])
            queue.extend([longest.popleft() for _ in range(ends[1] - ends[0])])
            longest.rotate(ends[0])
