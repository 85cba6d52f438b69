"""Counts what replay holds, trains W on the bonus of the moment, and gives Q a little of the episodic part."""

import copy
import math
import warnings
from typing import Any

import numpy as np
import torch

from sb3_lmc.buffers.batches import CURRENT, NEXT, Batches
from sb3_lmc.common.checks import DivergenceError, InputError
from sb3_lmc.dqn.explore.settings import HEURISTICS, ExploreSettings
from sb3_lmc.dqn.generators import global_seed
from sb3_lmc.dqn.learners import CompiledLearner, Learner, TorchLearner
from sb3_lmc.dqn.learners.compiled.support import obstacle
from sb3_lmc.dqn.learners.protocol import UpdateRule
from sb3_lmc.dqn.parts import Context, UpdateHook
from sb3_lmc.dqn.scaling import Follower, in_pieces, observations_at, sample_slots
from sb3_lmc.exploration import MEASURES, Novelty
from sb3_lmc.exploration.episodic_bonus import IDLE, Marks, within_reach
from sb3_lmc.exploration.observations import are_discrete, as_rows, hashes, recur

# News moves one step back for each copy of W's target. A table can take far more copies than other inputs.
_TARGET_PERIOD, _TABULAR_PERIOD = 100, 10
# The running means' rates for each update: of the bonus and of Q's scale, and of the marks.
_SLOW, _FAST = 0.001, 0.01
_SMALLEST_SCALE = 1e-3
_FOR_CODES = ("loop_breaker", "novelty_weight", "idle_cost", "discovery_bonus", "first_tries", "step_back")


def _measure(given: str | Novelty, seed: int) -> Novelty:
    return MEASURES[given](seed) if isinstance(given, str) else given


def _mean(values: np.ndarray) -> float:
    """`mean` costs several times this on a small array."""
    return float(np.add.reduce(values, None) / values.size)


class Explorer(Follower, UpdateHook):
    """W is the discounted sum of the bonus b (1 - γ) / mean(b), and so stays near 1. It never sees a reward.

    :param policy: W's networks and optimizer, or None if no episode is the explorer's.
    :ivar discrete: Whether observations recur exactly, so that the marks mean something.
    :ivar aliased: Whether they are also more than an index, and so may hide where the agent is.
    :ivar ever_new: Whether they are aliased, and yet a sample of the replay has fewer than two of each on average.
    :ivar task_scale: The size of Q's targets.
    """

    def __init__(self, settings: ExploreSettings, policy: Any, n_actions: int, seed: int) -> None:
        super().__init__()
        self.settings, self.policy, self.marks = settings, policy, Marks(n_actions)
        self.novelty = _measure(settings.novelty, seed)
        self.discrete = self.aliased = self.ever_new = self.has_gained = False
        self.updates, self.first_reward_step = 0, -1
        self.task_scale, self.mean_bonus, self.mean_future, self.mean_mark, self.mean_square = 1.0, 0.0, 0.0, 0.0, 0.0
        self.bound: tuple[bool, Learner] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"bound": None}

    def configure(self, settings: ExploreSettings, seed: int) -> None:
        """Go on with these settings. Another novelty measure counts the replay for itself."""
        if settings.novelty != self.settings.novelty:
            self.novelty = _measure(settings.novelty, seed)
            self.cursor = self.total = self.next_measure = 0
        self.settings = settings

    def networks(self) -> tuple[Any, ...]:
        return () if self.policy is None else (self.policy.q_net, self.policy.q_net_target)

    def needs_pairs(self) -> bool:
        return self.is_tabular()

    def is_tabular(self) -> bool:
        """Whether an observation is an index, in any form. W then draws evenly over (observation, action) pairs."""
        return self.discrete and not self.aliased

    def trials(self, observations: Any) -> tuple[int, Any]:
        """How often the explorer tries each action in a context before it trusts W, and each row's context."""
        wanted = self.settings.first_tries
        if wanted and self.is_tabular():
            return 1, hashes(observations)
        return (wanted, self.marks.contexts(observations)) if wanted and len(self.marks.reach) else (0, None)

    def task_weight(self) -> float:
        """The factor of Q in the explorer's score. A Q that knows only costs, and no novelty, would hold it back."""
        return self.settings.task_weight / self.task_scale if self.has_gained or self.aliased else 0.0

    def learner(self, compiled: bool) -> Learner:
        """W's learner, which is compiled when Q's is."""
        if self.bound is None or self.bound[0] != compiled:
            fast = compiled and obstacle(self.policy, None) is None
            self.bound = (compiled, CompiledLearner(self.policy) if fast else TorchLearner(self.policy))
        return self.bound[1]

    def take_in(self, slots: np.ndarray, measure: bool, context: Context) -> None:
        buffer, counted = context.buffer, False
        if buffer.marks is None:
            buffer.marks = np.ones(buffer.rewards.shape, np.float32)
        if measure:
            sampled = sample_slots(buffer)
            sample = observations_at(buffer, sampled, NEXT)
            self.discrete = are_discrete(sample)
            self.aliased = self.discrete and bool(np.count_nonzero(as_rows(sample), 1).max() > 1)
            self.ever_new = self.aliased and not recur(sample)
            if self.aliased:
                now = observations_at(buffer, sampled, CURRENT)
                self.marks.reach = within_reach(now, sample, buffer.actions.take(sampled))
            elif self.next_measure == 0:
                self._warn_of_unused()
            if counted := self.novelty.calibrate(sample):
                for piece in in_pieces(buffer, np.arange(buffer.size() * buffer.n_envs)):
                    self._count(buffer, observations_at(buffer, piece, NEXT), piece[self._starts(buffer, piece)])
        for piece in in_pieces(buffer, slots):
            following = observations_at(buffer, piece, NEXT)
            starts = self._starts(buffer, piece)
            if not counted:
                self._count(buffer, following, piece[starts])
            if self.aliased:
                envs = (piece % buffer.n_envs).tolist()
                now, actions = observations_at(buffer, piece, CURRENT), buffer.actions.take(piece).tolist()
                marks = self.marks.mark(envs, starts.tolist(), now, following, actions, self.settings.discovery_bonus)
                buffer.marks.put(piece, marks)
            else:
                buffer.marks.put(piece, 1)
        if self.first_reward_step < 0 and len(paid := np.flatnonzero(buffer.rewards.take(slots) > 0)):
            self.first_reward_step = self.total - len(slots) + int(paid[0]) + 1

    def _warn_of_unused(self) -> None:
        """Only the data show that an aid has no effect. Name those that are neither off nor as the preset has them."""
        usual = vars(ExploreSettings()) | HEURISTICS
        names = [name for name in _FOR_CODES if not (name == "first_tries" and self.discrete)]
        if unused := [f"`{name}`" for name in names if getattr(self.settings, name) not in (0, usual[name])]:
            warnings.warn(
                f"The observations so far are not vectors or grids of codes, so the agent ignores {', '.join(unused)}. "
                "Leave that out.",
                stacklevel=1,
            )

    @staticmethod
    def _starts(buffer: Any, slots: np.ndarray) -> np.ndarray:
        """Whether each transition is the first that is stored of its episode."""
        return buffer.ends.take((slots - buffer.n_envs) % (buffer.size() * buffer.n_envs))

    def _count(self, buffer: Any, following: Any, firsts: np.ndarray) -> None:
        """Count these next observations, and the first ones of the episodes that begin at the slots `firsts`."""
        self.novelty.observe(following)
        if len(firsts):
            self.novelty.observe(observations_at(buffer, firsts, CURRENT))

    def transform(self, batches: Batches, context: Context) -> None:
        super().transform(batches, context)
        batches.futures = np.zeros(batches.actions.shape, np.float32)
        self.has_gained = self.has_gained or bool(batches.returns.max() > _SMALLEST_SCALE)
        buffer = context.buffer
        if self.settings.idle_cost and self.aliased:
            # Only the first step pays, so that a return is not blamed for what exploring did after it.
            batches.returns = batches.returns - self.settings.idle_cost * np.float32(
                buffer.marks.take(batches.slots) == IDLE
            )
        if not (self.settings.novelty_weight and self.aliased):
            return
        trail, weights = buffer.trail(batches.slots, buffer.n_steps, buffer.gamma)
        marks = np.sqrt(np.maximum(buffer.marks.take(trail), 0))  # or discoveries would drown the plain new views
        rate = min(_FAST * len(batches.actions), 1) if self.mean_square else 1
        self.mean_mark += rate * (_mean(marks[0]) - self.mean_mark)
        self.mean_square += rate * (_mean(np.square(marks[0])) - self.mean_square)
        deviation = math.sqrt(max(self.mean_square - self.mean_mark**2, 1e-4))
        weights *= buffer.dones.take(trail) <= buffer.timeouts.take(trail)
        gains = ((marks - self.mean_mark) * weights).sum(0)
        batches.returns = batches.returns + self.settings.novelty_weight / deviation * gains

    def after_update(self, batches: Batches, context: Context) -> None:
        assert batches.futures is not None
        for largest in np.abs(batches.returns + batches.discounts * batches.futures).max(1).tolist():
            self.task_scale = max(self.task_scale + _SLOW * (largest - self.task_scale), _SMALLEST_SCALE)
        if self.policy is not None and self.settings.explore_share > 0:
            self._update(len(batches.actions), batches.actions.shape[1], context)

    def bonus_batch(self, slots: np.ndarray, buffer: Any) -> Batches:
        """W's batches at (G, B) slots."""
        settings, gamma = self.settings, self.settings.explorer_gamma
        # Where views are aliased, a flatter bonus and longer returns find more. Elsewhere they lose deep rewards.
        power, steps = (
            settings.bonus_power or (0.5 if self.aliased else 1),
            settings.explorer_steps or (5 if self.aliased else 1),
        )
        trail, weights = buffer.trail(slots, steps, gamma)
        bonuses = (
            np.maximum(buffer.marks.take(trail), 0) * (weights > 0)
            if self.aliased
            else (weights > 0).astype(np.float32)
        )
        if len(wanted := bonuses.ravel().nonzero()[0]):
            found = np.asarray(self.novelty.bonus(observations_at(buffer, trail.take(wanted), NEXT)))
            if found.shape != wanted.shape or not 0 <= found.min() <= found.max() < math.inf:
                raise InputError(
                    f"{type(self.novelty).__name__}.bonus must give one finite number, 0 or more, for each row."
                )
            bonuses.put(wanted, bonuses.take(wanted) * found**power)
        rate = min(len(slots) * max(_SLOW, 1 / (self.updates + len(slots))), 1)
        self.mean_bonus += rate * (_mean(bonuses[0]) - self.mean_bonus)
        batches = buffer.gather(slots, None, n_steps=steps, gamma=gamma)
        batches.returns = (bonuses * weights).sum(0) * ((1 - gamma) / (self.mean_bonus or 1))
        # At a termination W goes on as from a typical state, so that ending an episode is neither feared nor sought.
        # Real-valued bonuses are so uneven that most states are far below the mean, and would seek it. There it is 0.
        if self.mean_future and np.count_nonzero(batches.discounts) < slots.size:
            batches.returns += (batches.discounts == 0) * gamma ** (weights > 0).sum(0) * self.mean_future
        batches.futures = np.zeros(slots.shape, np.float32)
        return batches

    def _update(self, count: int, batch_size: int, context: Context) -> None:
        buffer, learner = context.buffer, self.learner(isinstance(context.learner, CompiledLearner))
        if self.is_tabular():
            # The edge of what is known is a few transitions among all, which a uniform draw would seldom reach.
            if buffer.pairs is None:
                buffer.index_pairs(buffer.even, True)
            slots = buffer.pairs.draw(context.rng, count * batch_size)
        else:
            slots = context.rng.integers(buffer.size() * buffer.n_envs, size=count * batch_size)
        batches = self.bonus_batch(slots.reshape(count, batch_size), buffer)
        period = _TABULAR_PERIOD if self.is_tabular() else _TARGET_PERIOD
        rule = UpdateRule(double_q=True, sync_period=period, updates_done=self.updates)
        self.policy.optimizer.param_groups[0]["lr"] = self.settings.explorer_learning_rate
        if isinstance(learner, CompiledLearner):
            loss = learner.update(batches, rule)[0]
        else:
            with global_seed(self.updates, numpy=False):
                loss = learner.update(batches, rule)[0]
        if not loss < math.inf:
            raise DivergenceError(
                "The explorer's loss is no longer finite. Lower `explorer_learning_rate` in `explorer_kwargs`."
            )
        assert batches.futures is not None
        self.updates, self.mean_future = self.updates + count, _mean(batches.futures) * self.discrete

    def statistics(self) -> dict[str, float]:
        found = {
            "explore/distinct_states": self.novelty.distinct(),
            "explore/first_reward_step": self.first_reward_step,
        }
        return {name: round(value) for name, value in found.items() if value is not None and value >= 0}

    def state_dict(self) -> dict[str, Any]:
        keys = ("discrete", "aliased", "ever_new", "has_gained", "updates", "first_reward_step", "task_scale")
        keys += ("mean_bonus", "mean_future", "mean_mark", "mean_square")  # type: ignore[assignment]
        state = super().state_dict() | {key: getattr(self, key) for key in keys}
        state |= {"marks": self.marks.state_dict(), "novelty": self.novelty.state_dict()}
        state["measure"] = type(self.novelty).__name__
        return state | {"networks": self.policy and _as_arrays(TorchLearner(self.policy).state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        marks, novelty, networks = (state.pop(name) for name in ("marks", "novelty", "networks"))
        self.marks.load_state_dict(marks)
        if state.pop("measure") == type(self.novelty).__name__:
            self.novelty.load_state_dict(novelty)
        else:  # `load` was given another measure, which must count the replay for itself
            state.update(cursor=0, total=0, next_measure=0)
        if networks and self.policy:
            TorchLearner(self.policy).load_state_dict(_as_tensors(networks))
            self.bound = None
        vars(self).update(state)


def _as_arrays(state: Any) -> Any:
    """Tensors pickle with their device, and with all the memory that they are a view of."""
    if isinstance(state, dict):
        return {key: _as_arrays(part) for key, part in state.items()}
    return state.detach().cpu().numpy() if torch.is_tensor(state) else copy.copy(state)


def _as_tensors(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_tensors(part) for key, part in state.items()}
    return torch.tensor(state) if isinstance(state, np.ndarray) else state
