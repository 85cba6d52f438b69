"""The explore preset's actor: each episode is the explorer's or the task's, and neither repeats itself for ever."""

from collections import deque
from typing import Any, Protocol

import numpy as np

from sb3_lmc.dqn.actors import Actor, Memory, Situation
from sb3_lmc.dqn.explorer.marks import EPISODE_MEMORY
from sb3_lmc.dqn.learners import CompiledLearner, Learner
from sb3_lmc.dqn.settings import ExploreSettings
from sb3_lmc.exploration.observations import hashes

# How often an action may be tried from one observation before it is held against it. A door wants none, and a large
# empty room many: there the best path shows one view again and again.
SLACKS = (0, 16)
_WINDOW = 100
_PAIRS = 2**20  # (context, action) pairs share this many counts


class Guide(Protocol):
    """What the actor reads of `Explorer`."""

    settings: ExploreSettings
    aliased: bool

    def task_weight(self) -> float: ...

    def trials(self, observations: Any) -> tuple[int, Any]: ...

    def learner(self, compiled: bool) -> Learner: ...


class ExplorerActor(Actor):
    """The explorer maximises W / max|W| + `task_weight` Q / scale, and the other role Q.

    The explorer first takes any action that has hardly been tried in this context: W, a network, has no reason to
    think well of one.

    In both roles, an action's score loses `loop_breaker` (max score - min score) max(0, tries from here - slack).
    """

    def __init__(self, guide: Guide) -> None:
        self.guide, self.tried = guide, np.zeros(_PAIRS, np.uint8)
        # The latest returns: of the explorer, and of the other role under each slack.
        self.returns: dict[Any, deque[float]] = {key: deque(maxlen=_WINDOW) for key in ("explorer", *SLACKS)}

    def begin_episode(self, situation: Situation) -> Memory:
        role, slack = situation.rng.random(2).tolist()
        explores = role < self.guide.settings.explore_share
        return {"explores": explores, "slack": SLACKS[int(slack * len(SLACKS))], "tries": {}, "earned": 0.0}

    def scores(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        scores, guide = super().scores(situation, memories), self.guide
        if any(explores := [memory["explores"] for memory in memories]):
            ahead = guide.learner(isinstance(situation.learner, CompiledLearner)).values(situation.observations)[:, 0]
            legal = ahead if situation.masks is None else ahead * situation.masks
            ahead = ahead / (np.abs(legal).max(1, keepdims=True) + 1e-12)
            if weight := guide.task_weight():
                ahead += weight * (scores if guide.aliased else np.maximum(scores, 0))  # costs would hold it back
            scores = np.where(np.array(explores)[:, None], ahead, scores)
        return scores

    def _choose(
        self, situation: Situation, memories: list[Memory], scores: np.ndarray, slack: Any, epsilon: float
    ) -> np.ndarray:
        strength = self.guide.settings.loop_breaker
        if not self.exploit_remembers():
            return situation.with_epsilon(situation.best(scores), epsilon)
        counts = []
        for memory, key in zip(memories, hashes(situation.observations).tolist(), strict=True):
            if len(memory["tries"]) >= EPISODE_MEMORY:
                memory["tries"].clear()
            counts.append(memory["tries"].setdefault(key, [0] * situation.n_actions))
        legal = scores
        if situation.masks is not None:  # an illegal action's score stays out of the spread
            legal = np.where(situation.masks, scores, np.take_along_axis(scores, situation.best(scores)[:, None], 1))
        spread = np.maximum(legal.max(1, keepdims=True) - legal.min(1, keepdims=True), 1e-9)
        scores = scores - strength * spread * np.maximum(np.array(counts) - slack, 0)
        actions = situation.with_epsilon(situation.best(scores), epsilon)
        for tried, action in zip(counts, actions.tolist(), strict=True):
            tried[action] += 1
        return actions

    def explore(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        slack = np.array([[memory["slack"]] for memory in memories])
        scores = self.scores(situation, memories)
        wanted, contexts = self.guide.trials(situation.observations)
        if not wanted:
            return self._choose(situation, memories, scores, slack, situation.epsilon)
        pairs = np.add.outer((contexts % _PAIRS).view(np.int64), np.arange(situation.n_actions)) % _PAIRS
        owed = wanted - np.minimum(self.tried.take(pairs), wanted)
        if not owed.any():
            return self._choose(situation, memories, scores, slack, situation.epsilon)
        explores = np.array([[memory["explores"]] for memory in memories])
        scores = scores + owed * explores * (1 + np.ptp(scores, 1, keepdims=True))
        actions = self._choose(situation, memories, scores, slack, situation.epsilon)
        if situation.training:
            chosen = np.arange(len(actions)), actions
            self.tried[pairs[chosen]] += owed[chosen] > 0
        return actions

    def exploit_remembers(self) -> bool:
        return bool(self.guide.settings.loop_breaker and self.guide.aliased)

    def best_slack(self) -> int:
        """The slack that has lately earned more."""
        return max(SLACKS, key=lambda slack: np.mean(list(self.returns[slack])[-20:] or [-np.inf]))

    def exploit(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        return self._choose(situation, memories, situation.values().mean(1), self.best_slack(), 0.0)

    def observe(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        for memory, reward, done in zip(self.memories, rewards.tolist(), dones.tolist(), strict=False):
            if memory is not None:
                memory["earned"] += reward
                if done:
                    self.returns["explorer" if memory["explores"] else memory["slack"]].append(memory["earned"])

    def statistics(self) -> dict[str, float]:
        roles = {
            "explorer": self.returns["explorer"],
            "task": [r for slack in SLACKS for r in list(self.returns[slack])[-_WINDOW // 2 :]],
        }
        found = {f"rollout/ep_rew_mean_{role}": float(np.mean(returns)) for role, returns in roles.items() if returns}
        return found | {"rollout/explorer_share": self.guide.settings.explore_share}

    def state_dict(self) -> dict[str, Any]:
        used = np.flatnonzero(self.tried)
        return super().state_dict() | {"returns": self.returns, "tried": (used, self.tried[used])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "returns" in state:
            super().load_state_dict(state)
            # Without counts, the pairs were each tried once.
            used, counts = state["tried"] if isinstance(state["tried"], tuple) else (state["tried"], 1)
            self.returns, self.tried[used] = state["returns"], counts
