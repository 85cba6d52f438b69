"""The explore preset's actor: an episode explores or follows Q, and a loop breaker keeps both from going in circles."""

import math
import warnings
from collections import deque
from typing import Any

import numpy as np

from sb3_lmc.buffers.selectors import LONGEST_EPISODE
from sb3_lmc.dqn.actors import Actor, Memory, Situation
from sb3_lmc.dqn.explore.intrinsic_value import Explorer
from sb3_lmc.dqn.learners import CompiledLearner
from sb3_lmc.exploration.observations import hashes

# How often an episode may repeat an action in one state before the loop breaker holds that against it. A door wants
# none, and a large empty room many: there the best path shows one view again and again. With no limit, an episode of
# the task has no ε either, and so plays the policy without memory.
REPEATS = (0, 16)
NO_LIMIT = 2**62
_FEWEST_EPISODES = 10  # Fewer of the explorer's episodes count as this many, so that a lucky start shows nothing.
_WINDOW = 100
# The deployed policy may be stuck until the time limit, so its episodes get only this share of the task's steps.
_DEPLOYED_SHARE, _DEPLOYED_WINDOW = 0.08, 20
_FEWEST_TO_COMPARE = 4
_PAIRS = 2**20  # (context, action) pairs share this many counts. It is a power of two.
MEMORY_SIZE = 4096  # An episode forgets its tries after this many different states, in `predict` and in an export.


def _with_epsilon(situation: Situation, actions: np.ndarray, repeats: list[int], epsilon: float) -> np.ndarray:
    if NO_LIMIT not in repeats:
        return situation.with_epsilon(actions, epsilon)
    return np.where(np.equal(repeats, NO_LIMIT), actions.T, situation.with_epsilon(actions.copy(), epsilon).T).T


def _break_loop(scores: list[float], legal: list[int], tried: list[int], repeats: int, weight: float) -> int:
    """The best of one dimension's legal choices, once its tries are held against each."""
    values = [scores[choice] for choice in legal]
    # On this scale the best is exactly 1, so that rounding doesn't decide a tie, here or in an export.
    low, spread = min(values), max(values) - min(values) or 1
    left = [(scores[choice] - low) / spread - weight * max(tried[choice] - repeats, 0) for choice in legal]
    return legal[left.index(max(left))]


def _mean_and_error(returns: list[float]) -> tuple[float, float]:
    mean = sum(returns) / len(returns)
    return mean, sum((earned - mean) ** 2 for earned in returns) ** 0.5 / len(returns)


class ExplorerActor(Actor):
    """A task episode maximises Q. An exploring episode maximises W / max|W| + `task_weight` Q / (the size of Q).

    W is the intrinsic value network. An exploring episode first takes any action that has hardly been tried in this
    context, since a network has no reason to rate one highly. docs/explorer.md has the equations.

    In both kinds of episode the loop breaker lowers an action's score by `loop_breaker` times the range of the scores,
    for each time beyond the allowed repeats that the episode has taken it in this state. Factored heads get both rules
    in each dimension.

    :ivar returns: The latest returns of exploring episodes, and of task episodes under each number of allowed repeats.
    :ivar paid: For each of the latest exploring episodes, whether it earned a reward before its last step.
    :ivar owed: How many steps the deployed policy is short of its share of the task episodes' steps.
    """

    def __init__(self, explorer: Explorer) -> None:
        self.explorer, self.tried = explorer, np.zeros(_PAIRS, np.uint8)
        self.returns: dict[Any, deque[float]] = {key: deque(maxlen=_WINDOW) for key in ("explorer", *REPEATS, NO_LIMIT)}
        self.paid: deque[bool] = deque(maxlen=_WINDOW)
        self.owed = 0.0

    def _density(self) -> float:
        """From 0 to 1: how far rewards are frequent and states seldom recur, so that counts have little to add."""
        paid = sum(self.paid) / max(len(self.paid), _FEWEST_EPISODES)
        return min(2 * paid, 1) * self.explorer.counter.unrepeated * self.explorer.counter.categorical

    def share(self) -> float:
        """The probability that a new episode is an exploring one."""
        settings = self.explorer.settings
        given_up = settings.step_back * settings.explore_share * self._density()
        return (settings.explore_share - given_up) / (1 - given_up)

    def begin_episode(self, situation: Situation) -> Memory:
        role, draw = situation.rng.random(2).tolist()
        explores = role < self.share()
        choices: tuple[int, ...] = REPEATS
        if situation.training and not explores:
            is_best = self._weight() and self.best_repeats() == NO_LIMIT
            choices = (NO_LIMIT,) if self.owed > 0 else (*REPEATS, NO_LIMIT) if is_best else REPEATS
        return {
            "explores": explores,
            "slack": choices[int(draw * len(choices))],
            "tries": {},
            "earned": 0.0,
            "steps": 0,
            "paid": False,
        }

    def scores(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        scores, explorer = super().scores(situation, memories), self.explorer
        if any(explores := [memory["explores"] for memory in memories]):
            ahead = explorer.learner(isinstance(situation.learner, CompiledLearner)).values(situation.observations)[
                :, 0
            ]
            legal = ahead if situation.masks is None else ahead * situation.masks
            ahead = ahead / (np.abs(legal).max(1, keepdims=True) + 1e-12)
            if explorer.settings.task_weight:
                ahead += explorer.task_scores(scores)
            scores = np.where(np.array(explores)[:, None], ahead, explorer.scale.outputs(scores))
        return scores

    def _weight(self) -> float:
        return self.explorer.settings.loop_breaker * self.explorer.counter.categorical

    def _choose(
        self,
        situation: Situation,
        states: Any,
        memories: list[Memory],
        scores: np.ndarray,
        repeats: list[int],
        epsilon: float,
    ) -> np.ndarray:
        actions, counts = situation.best(scores), []
        if not self._weight():
            return _with_epsilon(situation, actions, repeats, epsilon)
        numbering, weight = self.explorer.counter.numbering, self._weight()
        sizes = situation.groups or (situation.n_actions,)
        rows = zip(memories, hashes(states).tolist(), numbering.outputs(actions).tolist(), repeats, strict=True)
        for row, (memory, key, bests, allowed) in enumerate(rows):
            if len(tries := memory["tries"]) >= MEMORY_SIZE:
                tries.clear()
            counts.append(tried := tries.setdefault(key, [0] * situation.n_actions))
            for dimension, best in enumerate(bests):
                if tried[best] > allowed:  # Otherwise it loses nothing, and stays the best.
                    own = range(start := sum(sizes[:dimension]), start + sizes[dimension])
                    legal = [one for one in own if situation.masks is None or situation.masks[row, one]]
                    chosen = _break_loop(scores[row].tolist(), legal, tried, allowed, weight)
                    actions[(row, dimension) if situation.groups else row] = chosen - start
        actions = _with_epsilon(situation, actions, repeats, epsilon)
        for tried, taken in zip(counts, numbering.outputs(actions).tolist(), strict=True):
            for choice in taken:
                tried[choice] += 1
        return actions

    def _trials(self, states: Any) -> tuple[int, Any]:
        """How often the explorer tries each action in a context before it trusts W, and each row's context."""
        counter, wanted = self.explorer.counter, self.explorer.settings.first_tries
        if wanted and counter.tabular > 0.5:
            return 1, hashes(states)
        return (wanted, counter.episodic.contexts(states)) if wanted and len(counter.episodic.reach) else (0, None)

    def explore(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        counter, scores = self.explorer.counter, self.scores(situation, memories)
        repeats = [memory["slack"] for memory in memories]
        if not (counter.categorical or counter.tabular):
            return _with_epsilon(situation, situation.best(scores), repeats, situation.epsilon)
        states = counter.states(situation.observations)
        wanted, contexts = self._trials(states)
        if not wanted:
            return self._choose(situation, states, memories, scores, repeats, situation.epsilon)
        pairs = (contexts.view(np.int64)[:, None] + np.arange(situation.n_actions)) & (_PAIRS - 1)
        owed = wanted - np.minimum(self.tried.take(pairs), wanted)
        if not np.count_nonzero(owed):
            return self._choose(situation, states, memories, scores, repeats, situation.epsilon)
        explores = np.array([[memory["explores"]] for memory in memories])
        scores = scores + owed * explores * (1 + np.ptp(scores, 1, keepdims=True))
        actions = self._choose(situation, states, memories, scores, repeats, situation.epsilon)
        if situation.training:
            chosen = np.arange(len(actions))[:, None], counter.numbering.outputs(actions)
            self.tried[pairs[chosen]] += owed[chosen] > 0
        return actions

    def exploit_remembers(self) -> bool:
        return self.explorer.settings.memory and self._weight() > 0

    def _latest(self, repeats: int) -> list[float]:
        return list(self.returns[repeats])[-(_DEPLOYED_WINDOW if repeats == NO_LIMIT else _WINDOW // 2) :]

    def best_repeats(self) -> int:
        """The allowed repeats with the best recent mean return. To beat 0 takes a lead of one standard error."""

        def worth(repeats: int) -> float:
            mean, error = _mean_and_error(latest) if (latest := self._latest(repeats)) else (-np.inf, 0.0)
            return mean - (repeats > 0) * error

        return max((*REPEATS, NO_LIMIT), key=worth)

    def exploit(self, situation: Situation, memories: list[Memory]) -> np.ndarray:
        if not self.exploit_remembers():
            if self.explorer.settings.memory:
                warnings.warn(
                    "`memory=True` has no effect: the loop breaker acts only on categorical states, once training has "
                    "measured them under the present `state_key`. Leave it out, or train on.",
                    stacklevel=1,
                )
            return super().exploit(situation, memories)
        states, repeats = self.explorer.counter.states(situation.observations), [self.best_repeats()] * len(memories)
        return self._choose(situation, states, memories, situation.values().mean(1), repeats, 0.0)

    def observe(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        steps = zip(self.memories, rewards.tolist(), dones.tolist(), strict=False)
        for env, (memory, reward, done) in enumerate(steps):
            if memory is None:
                continue
            memory["earned"] += reward
            memory["steps"] += 1
            if not memory["explores"]:
                self.owed = max(self.owed + _DEPLOYED_SHARE - (memory["slack"] == NO_LIMIT), -LONGEST_EPISODE)
            if reward > 0 and not done:
                memory["paid"] = True
            if done or memory["steps"] >= LONGEST_EPISODE:
                self.returns["explorer" if memory["explores"] else memory["slack"]].append(memory["earned"])
                self.paid.extend([memory["paid"]] * memory["explores"])
                if not done:
                    self.memories[env] = None  # The next step draws a role again.

    def statistics(self) -> dict[str, float]:
        # SB3 sorts its log by name, so the deployed policy's return comes first.
        groups = {
            "deployed/ep_rew_mean": self._latest(self.best_repeats() if self.exploit_remembers() else NO_LIMIT),
            "rollout/ep_rew_mean_explorer": list(self.returns["explorer"]),
            "rollout/ep_rew_mean_task": [earned for key in (*REPEATS, NO_LIMIT) for earned in self._latest(key)],
        }
        found = {name: float(np.mean(returns)) for name, returns in groups.items() if returns}
        return found | {"rollout/explorer_share": self.share()}

    def advice(self) -> str | None:
        """A message if `memory=True` would earn more, by two standard errors and a fifth of the returns' range."""
        own, others = self._latest(NO_LIMIT), self._latest(self.best_repeats())[-_DEPLOYED_WINDOW:]
        if self.explorer.settings.memory or not self._weight() or min(len(own), len(others)) < _FEWEST_TO_COMPARE:
            return None
        (without, one), (with_memory, other) = _mean_and_error(own), _mean_and_error(others)
        if with_memory - without <= max(2 * math.hypot(one, other), np.ptp(own + others) / 5):
            return None
        return (
            f"In its latest training episodes the policy earned {without:.3g}, and {with_memory:.3g} with the loop "
            "breaker's memory. The final, averaged weights often do better, so evaluate them. If the gap remains, "
            "train for longer, or deploy the model with `memory=True`, which `load` takes too."
        )

    def state_dict(self) -> dict[str, Any]:
        used = np.flatnonzero(self.tried)
        return super().state_dict() | {
            "returns": self.returns,
            "paid": self.paid,
            "owed": self.owed,
            "tried": (used, self.tried[used]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "returns" in state:
            super().load_state_dict(state)
            used, counts = state["tried"]
            self.returns, self.paid, self.tried[used] = state["returns"], state["paid"], counts
            self.owed = state["owed"]
