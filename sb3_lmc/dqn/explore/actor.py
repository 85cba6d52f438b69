"""The explore preset's actor: each episode is the explorer's or the task's, and neither repeats itself for ever."""

import math
from collections import deque
from typing import Any, Protocol

import numpy as np

from sb3_lmc.buffers.selectors import LONGEST_EPISODE
from sb3_lmc.dqn.actors import Actor, Memory, Situation
from sb3_lmc.dqn.explore.settings import ExploreSettings
from sb3_lmc.dqn.learners import CompiledLearner, Learner
from sb3_lmc.exploration.observations import hashes

# How often an action may be tried from one observation before it is held against it. A door wants none, and a large
# empty room many: there the best path shows one view again and again.
SLACKS = (0, 16)
# Where steps pay on the way, the best policy may itself be a loop. There half of the episodes with slack have no limit.
NO_LIMIT = 2**62
# In a game, a board stands still for a few steps whatever is done, so a try without effect is not yet a loop.
GAME_SLACK = 3
_ALL_SLACKS = (*SLACKS, GAME_SLACK, NO_LIMIT)
_FEWEST_GAMES = 10  # Fewer of the explorer's episodes count as this many, so that a lucky start shows nothing.
_WINDOW = 100
_PAIRS = 2**20  # (context, action) pairs share this many counts. It is a power of two.
_MOST_VIEWS = 2**16  # An endless episode of `predict` forgets its tries after this many different observations.


class Guide(Protocol):
    """What the actor reads of `Explorer`."""

    settings: ExploreSettings
    aliased: bool
    ever_new: bool

    def task_weight(self) -> float: ...

    def trials(self, observations: Any) -> tuple[int, Any]: ...

    def learner(self, compiled: bool) -> Learner: ...


class ExplorerActor(Actor):
    """The explorer maximises W / max|W| + `task_weight` Q / scale, and the other role Q.

    The explorer first takes any action that has hardly been tried in this context: W, a network, has no reason to
    think well of one.

    In both roles, an action's score loses `loop_breaker` (max score - min score) max(0, tries from here - slack).

    :ivar pays_midway: Whether steps that don't end their episode have paid anything but one constant cost.
    """

    def __init__(self, guide: Guide) -> None:
        self.guide, self.tried = guide, np.zeros(_PAIRS, np.uint8)
        # The latest returns: of the explorer, and of the other role under each slack.
        self.returns: dict[Any, deque[float]] = {key: deque(maxlen=_WINDOW) for key in ("explorer", *_ALL_SLACKS)}
        self.pays_midway = False
        self.step_reward: float | None = None

    def steps_back(self) -> bool:
        """Whether this is a game whose boards seldom recur, and in which most of the explorer's own episodes score.

        Counts can't tell such boards apart and rewards are not rare, so Q learns more from episodes of its own.
        """
        settings, returns = self.guide.settings, self.returns["explorer"]
        may = settings.step_back > 0 and 0 < settings.explore_share < 1 and self.guide.ever_new and self.pays_midway
        return may and 2 * sum(earned > 0 for earned in returns) > max(len(returns), _FEWEST_GAMES)

    def share(self) -> float:
        """The chance that an episode is the explorer's."""
        settings = self.guide.settings
        given_up = settings.step_back * settings.explore_share * self.steps_back()
        return (settings.explore_share - given_up) / (1 - given_up)

    def begin_episode(self, situation: Situation) -> Memory:
        role, draw = situation.rng.random(2).tolist()
        is_reward_free = self.guide.settings.explore_share == 1 and not self.guide.settings.task_weight
        slack = SLACKS[int(draw * len(SLACKS))]
        if self.steps_back():
            slack = GAME_SLACK
        elif self.pays_midway and draw >= 0.75 and not is_reward_free:
            slack = NO_LIMIT
        return {"explores": role < self.share(), "slack": slack, "tries": {}, "earned": 0.0, "steps": 0}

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

    def _break_loop(self, scores: list[float], mask: np.ndarray | None, tried: list[int], slack: int) -> int:
        """One row's best legal action, once its tries are held against each."""
        legal = list(range(len(scores))) if mask is None else np.flatnonzero(mask).tolist()
        values = [scores[action] for action in legal]
        cost = float(self.guide.settings.loop_breaker * np.float32(max(max(values) - min(values), 1e-9)))
        left = [scores[action] - cost * max(tried[action] - slack, 0) for action in legal]
        return legal[left.index(max(left))]

    def _choose(
        self, situation: Situation, memories: list[Memory], scores: np.ndarray, slacks: list[int], epsilon: float
    ) -> np.ndarray:
        actions, counts = situation.best(scores), []
        if not self.exploit_remembers():
            return situation.with_epsilon(actions, epsilon)
        rows = zip(memories, hashes(situation.observations).tolist(), actions.tolist(), slacks, strict=True)
        for row, (memory, key, best, slack) in enumerate(rows):
            if len(tries := memory["tries"]) >= _MOST_VIEWS:
                tries.clear()
            counts.append(tried := tries.setdefault(key, [0] * situation.n_actions))
            if tried[best] > slack:  # Otherwise it loses nothing, and stays the best.
                mask = None if situation.masks is None else situation.masks[row]
                actions[row] = self._break_loop(scores[row].tolist(), mask, tried, slack)
        actions = situation.with_epsilon(actions, epsilon)
        for tried, action in zip(counts, actions.tolist(), strict=True):
            tried[action] += 1
        return actions

    def explore(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        slacks = [memory["slack"] for memory in memories]
        scores = self.scores(situation, memories)
        wanted, contexts = self.guide.trials(situation.observations)
        if not wanted:
            return self._choose(situation, memories, scores, slacks, situation.epsilon)
        pairs = (contexts.view(np.int64)[:, None] + np.arange(situation.n_actions)) & (_PAIRS - 1)
        owed = wanted - np.minimum(self.tried.take(pairs), wanted)
        if not np.count_nonzero(owed):
            return self._choose(situation, memories, scores, slacks, situation.epsilon)
        explores = np.array([[memory["explores"]] for memory in memories])
        scores = scores + owed * explores * (1 + np.ptp(scores, 1, keepdims=True))
        actions = self._choose(situation, memories, scores, slacks, situation.epsilon)
        if situation.training:
            chosen = np.arange(len(actions)), actions
            self.tried[pairs[chosen]] += owed[chosen] > 0
        return actions

    def exploit_remembers(self) -> bool:
        return bool(self.guide.settings.loop_breaker and self.guide.aliased)

    def best_slack(self) -> int:
        """The slack that has lately earned most. In doubt it is none: without ε, a loop costs more than in training."""
        if self.steps_back():
            return GAME_SLACK
        if self.pays_midway and not self.returns[NO_LIMIT]:
            return NO_LIMIT

        def worth(slack: int) -> float:
            if not (latest := list(self.returns[slack])[-_WINDOW // 2 :]):
                return -math.inf
            mean = sum(latest) / len(latest)
            return mean - (slack > 0) * math.dist(latest, [mean] * len(latest)) / len(latest)  # a standard error

        return max((*SLACKS, NO_LIMIT), key=worth)

    def exploit(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        return self._choose(situation, memories, situation.values().mean(1), [self.best_slack()] * len(memories), 0.0)

    def observe(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        steps = zip(self.memories, rewards.tolist(), dones.tolist(), strict=False)
        for env, (memory, reward, done) in enumerate(steps):
            if memory is None:
                continue
            memory["earned"] += reward
            memory["steps"] = memory.get("steps", 0) + 1
            if reward != self.step_reward and not done:
                self.pays_midway |= reward > 0 or self.step_reward is not None
                self.step_reward = reward
            if done or memory["steps"] >= LONGEST_EPISODE:
                self.returns["explorer" if memory["explores"] else memory["slack"]].append(memory["earned"])
                if not done:
                    self.memories[env] = None  # The next step draws a role and a slack again.

    def statistics(self) -> dict[str, float]:
        # The task is judged by the slack that `predict` would use: another may ruin a good policy.
        slacks = [self.best_slack()] if self.exploit_remembers() else _ALL_SLACKS
        roles = {
            "explorer": self.returns["explorer"],
            "task": [r for slack in slacks for r in list(self.returns[slack])[-_WINDOW // 2 :]],
        }
        found = {f"rollout/ep_rew_mean_{role}": float(np.mean(returns)) for role, returns in roles.items() if returns}
        return found | {"rollout/explorer_share": self.share()}

    def state_dict(self) -> dict[str, Any]:
        used = np.flatnonzero(self.tried)
        own = {"returns": self.returns, "tried": (used, self.tried[used])}
        return super().state_dict() | own | {"midway": (self.pays_midway, self.step_reward)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "returns" in state:
            super().load_state_dict(state)
            # Without counts, the pairs were each tried once.
            used, counts = state["tried"] if isinstance(state["tried"], tuple) else (state["tried"], 1)
            self.returns, self.tried[used] = self.returns | state["returns"], counts
            self.pays_midway, self.step_reward = state.get("midway", (False, None))
