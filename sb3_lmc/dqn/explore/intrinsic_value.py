"""Trains the intrinsic value network on the bonus, and adds the explorer's heuristics to Q's batches."""

import io
import math
from typing import Any

import numpy as np
import torch

from sb3_lmc.buffers.batches import Batches
from sb3_lmc.buffers.selectors import BestEpisodesSelector
from sb3_lmc.common.checks import DivergenceError
from sb3_lmc.dqn.explore.counting import Counter
from sb3_lmc.dqn.explore.settings import ExploreSettings
from sb3_lmc.dqn.generators import global_seed
from sb3_lmc.dqn.learners import CompiledLearner, Learner, TorchLearner, UpdateRule
from sb3_lmc.dqn.learners.compiled.support import obstacle
from sb3_lmc.dqn.parts import BatchTransform, Context, UpdateHook
from sb3_lmc.exploration.episodic_bonus import IDLE
from sb3_lmc.networks.any_network import scale_of
from sb3_lmc.networks.value_scale import ValueScale

# News moves one step back for each copy of W's target. A table can take far more copies than other inputs.
_TARGET_PERIOD, _TABULAR_PERIOD = 100, 10
# The running means' rates for each update: of the bonus and of Q's size, and of the episodic bonus.
_SLOW, _FAST = 0.001, 0.01
_SMALLEST_SIZE = 1e-3
_MEANS = ("task_scale", "mean_bonus", "mean_future", "mean_mark", "mean_square")


def _mean(values: np.ndarray) -> float:
    """`mean` costs several times this on a small array."""
    return float(np.add.reduce(values, None) / values.size)


class Explorer(BatchTransform, UpdateHook):
    """The intrinsic value W is the discounted sum of the bonus b (1 - γ) / mean(b), and so stays near 1.

    This is the intrinsic value network, and it never sees a reward. Replay keeps each step's episodic bonus in
    `marks`. The episodic heuristics act in proportion to the state key's `categorical`.

    :param counter: Keeps the state key, the counts and each transition's episodic bonus.
    :param policy: W's networks and optimizer, or None if no episode is the explorer's.
    :ivar scale: Q's value scale.
    :ivar task_scale: The size of Q's targets, in that scale's units.
    """

    def __init__(self, settings: ExploreSettings, counter: Counter, policy: Any = None) -> None:
        self.settings, self.counter, self.policy = settings, counter, policy
        self.scale, self.has_gained, self.updates = ValueScale(), False, 0
        self.task_scale, self.mean_bonus, self.mean_future, self.mean_mark, self.mean_square = 1.0, 0.0, 0.0, 0.0, 0.0
        self.bound: tuple[bool, Learner] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"bound": None}

    def networks(self) -> tuple[Any, ...]:
        return () if self.policy is None else (self.policy.q_net, self.policy.q_net_target)

    def task_scores(self, values: np.ndarray) -> np.ndarray:
        """Q's part in the explorer's score. Costs would hold it back, unless Q knows of novelty too."""
        weight, outputs = self.counter.categorical, self.scale.outputs(values)
        factor = self.settings.task_weight / self.task_scale * (1.0 if self.has_gained else weight)
        return factor * np.maximum(outputs, weight * outputs)

    def learner(self, compiled: bool) -> Learner:
        """W's learner, which is compiled when Q's is."""
        if self.bound is None or self.bound[0] != compiled:
            fast = compiled and obstacle(self.policy, None) is None
            self.bound = (compiled, CompiledLearner(self.policy) if fast else TorchLearner(self.policy))
        return self.bound[1]

    def transform(self, batches: Batches, context: Context) -> None:
        self.counter.catch_up(batches, context)
        buffer, settings, scale = context.buffer, self.settings, scale_of(context.network)
        if self.scale.is_settled and self.has_gained:
            self.task_scale *= min(self.scale.unit / scale.unit, 1)
        self.scale, batches.futures = scale, np.zeros(batches.shape, np.float32)
        self.has_gained = self.has_gained or bool(
            scale.returns(batches.returns, batches.discounts).max() > _SMALLEST_SIZE
        )
        if not (unit := scale.unit * self.counter.categorical):
            return
        if settings.idle_cost:  # Only the first step pays: a return is not blamed for what exploring did after it.
            is_idle = buffer.marks.take(batches.slots) == IDLE
            batches.returns = batches.returns - settings.idle_cost * unit * np.float32(is_idle)
        if settings.imitation_margin and isinstance(buffer.selector, BestEpisodesSelector):
            assert batches.slots is not None
            shares = buffer.selector.quality(batches.slots) * ~self.counter.detours.flags.take(batches.slots)
            batches.margins = settings.imitation_margin * unit * shares
        if settings.novelty_weight:
            trail, weights = buffer.trail(batches.slots, buffer.n_steps, buffer.gamma)
            roots = np.sqrt(np.maximum(buffer.marks.take(trail), 0))  # or discoveries would drown the plain new states
            rate = min(_FAST * len(batches.actions), 1) if self.mean_square else 1
            self.mean_mark += rate * (_mean(roots[0]) - self.mean_mark)
            self.mean_square += rate * (_mean(np.square(roots[0])) - self.mean_square)
            deviation = math.sqrt(max(self.mean_square - self.mean_mark**2, 1e-4))
            weights *= buffer.dones.take(trail) <= buffer.timeouts.take(trail)
            gains = ((roots - self.mean_mark) * weights).sum(0)
            batches.returns = batches.returns + settings.novelty_weight * unit / deviation * gains

    def after_update(self, batches: Batches, context: Context) -> None:
        assert batches.futures is not None
        for largest in (
            np.abs(self.scale.outputs(batches.returns + batches.discounts * batches.futures)).max(1).tolist()
        ):
            self.task_scale = max(self.task_scale + _SLOW * (largest - self.task_scale), _SMALLEST_SIZE)

    def bonus_batch(self, slots: np.ndarray, buffer: Any) -> Batches:
        """W's batches at (G, B) slots."""
        settings, gamma, weight = self.settings, self.settings.explorer_gamma, self.counter.categorical
        # Where views hide the state, a flatter bonus and longer returns find more. Elsewhere they lose deep rewards.
        power, steps = settings.bonus_power or 1 - weight / 2, settings.explorer_steps or round(1 + 4 * weight)
        trail, weights = buffer.trail(slots, steps, gamma)
        # Rounding keeps the bonus at 0 where it nearly is, so that those counts need not be looked up.
        bonuses = (weight * np.maximum(buffer.marks.take(trail), 0) + round(1 - weight, 1)) * (weights > 0)
        if len(wanted := bonuses.ravel().nonzero()[0]):
            bonuses.put(wanted, bonuses.take(wanted) * self.counter.novelty_at(buffer, trail.take(wanted)) ** power)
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

    @property
    def works_beside(self) -> bool:  # type: ignore[override]
        return self.policy is not None and self.settings.explore_share > 0

    def beside_update(self, batches: Batches, context: Context) -> None:
        """As many updates of W as Q gets."""
        count, batch_size = batches.shape
        buffer, learner = context.buffer, self.learner(isinstance(context.learner, CompiledLearner))
        slots = self.counter.draw(context.rng, buffer.size() * buffer.n_envs, (count, batch_size))
        batches = self.bonus_batch(slots, buffer)
        period = round(_TARGET_PERIOD * (_TABULAR_PERIOD / _TARGET_PERIOD) ** self.counter.tabular)
        rule = UpdateRule(double_q=True, sync_period=period, updates_done=self.updates)
        self.policy.optimizer.param_groups[0]["lr"] = self.settings.explorer_learning_rate
        if isinstance(learner, CompiledLearner):
            loss = learner.update(batches, rule)[0]
        else:
            with global_seed(self.updates, numpy=False):
                loss = learner.update(batches, rule)[0]
        if not loss < math.inf:
            raise DivergenceError("The explorer's loss is no longer finite. Lower its `explorer_learning_rate`.")
        assert batches.futures is not None
        self.updates += count
        self.mean_future = _mean(batches.futures) * (self.counter.categorical + self.counter.tabular)

    def statistics(self) -> dict[str, float]:
        return self.counter.statistics()

    def state_dict(self) -> dict[str, Any]:
        state = {key: getattr(self, key) for key in ("has_gained", "updates", *_MEANS)}
        packed = io.BytesIO()  # Pickle would store each tensor with its device.
        torch.save(self.policy and TorchLearner(self.policy).state_dict(), packed)
        return state | {"scale": tuple(self.scale), "counter": self.counter.state_dict(), "networks": packed.getvalue()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {key: state[key] for key in ("has_gained", "updates", *_MEANS)}, scale=ValueScale(*state["scale"])
        )
        self.counter.load_state_dict(state["counter"])
        if self.policy and (networks := torch.load(io.BytesIO(state["networks"]), "cpu")):
            TorchLearner(self.policy).load_state_dict(networks)
            self.bound = None
