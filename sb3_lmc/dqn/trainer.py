"""One update, from top to bottom: replay draws batches, transforms add to them, the learner steps, and hooks follow."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.batches import CURRENT, Batches
from sb3_lmc.common.checks import DivergenceError
from sb3_lmc.dqn.averaging import WeightAverage
from sb3_lmc.dqn.batch_source import BatchSource
from sb3_lmc.dqn.configuration import Configuration
from sb3_lmc.dqn.deep.posterior import Posterior
from sb3_lmc.dqn.generators import Generators, global_seed
from sb3_lmc.dqn.learners import Learner, UpdateRule
from sb3_lmc.dqn.learners.cache import LearnerCache
from sb3_lmc.dqn.learners.torch.learner import move_target
from sb3_lmc.dqn.optimizers import is_unstable
from sb3_lmc.dqn.parts import BatchTransform, Context, Part, UpdateHook
from sb3_lmc.networks.any_network import head_of
from sb3_lmc.persistence.interrupts import uninterrupted

PROBE_SIZE = 32
# What a user's own `train` leaves out, if it is on.
_OF_OUR_UPDATE = (
    *("feel_good", "double_q", "prioritized_replay", "use_action_masks", "counted"),
    *("explore_share", "advantage_learning", "normalize_rewards", "average_over", "random_shift"),
)


class Round(NamedTuple):
    """What the updates of one `train` call are made with."""

    normaliser: VecNormalize | None
    batch_size: int
    remaining: float
    """The share of the run that is left, which schedules read."""
    prepare: Callable[[Batches], None]
    """A subclass's hook, which sees the batches after our own transforms."""
    is_watched: bool
    """Whether code of the user's may change the weights before the next round."""
    is_in_learn: bool


class Trainer:
    """Makes an agent's updates, and owns its batch transforms and hooks.

    :param source: Where the batches come from.
    :param cache: Holds the learner, which must fit its policy whenever `train` is called.
    :param updates: How many have been made.
    :ivar latest: The batches of the last.
    """

    settings: Configuration
    generators: Generators

    def __init__(self, source: BatchSource, cache: LearnerCache, updates: int) -> None:
        self.source, self.cache, self.updates, self.others = source, cache, updates, 0
        self.parts: dict[str, Part] = {}
        self.latest: Batches | None = None
        self.probe: tuple[Any, np.ndarray] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": None}

    def train(self, count: int, round_: Round, logger: Logger | None) -> None:
        """Make `count` updates, and log their mean loss."""
        policy, left, mean_loss, mean_term = self.cache.policy, count, 0.0, 0.0
        self._tell_advantage()
        if self.average is not None:
            self.average.resume(policy.q_net)
            self.average.notice_changes(policy.q_net)
        if self.posterior is not None:
            left, mean_loss = 0, self._sample_posterior(self.posterior, count, round_)
        while left:
            made, loss, term = self._update(left, round_)
            left, mean_loss, mean_term = left - made, mean_loss + loss * made / count, mean_term + term * made / count
        if self.average is not None and round_.is_watched:
            self.average.watch(policy.q_net)
        if logger is not None:
            logger.record("train/learning_rate", policy.optimizer.param_groups[0]["lr"])
            logger.record("train/n_updates", self.updates, exclude="tensorboard")
            logger.record("train/loss", mean_loss)
            if self.settings.values.get("feel_good") and self.posterior is None:
                logger.record("train/feel_good", mean_term)

    @uninterrupted
    def _sample_posterior(self, posterior: Posterior, count: int, round_: Round) -> float:
        """The deep preset's updates, which draw no batches. Return their loss."""
        policy, context = self.cache.policy, self._context(round_.normaliser)
        posterior.train(
            count, policy.optimizer.param_groups[0]["lr"], round_.remaining, context, round_.prepare, round_.is_in_learn
        )
        self.updates += count
        if not posterior.loss < math.inf:
            raise self._divergence(self.cache)
        if round_.is_watched:
            posterior.write(policy.q_net)
        return posterior.loss

    @uninterrupted
    def _update(self, wanted: int, round_: Round) -> tuple[int, float, float]:
        """Make as many of the `wanted` updates as one draw serves. Return how many, their loss and Feel-Good term."""
        settings, source, buffer, cache = self.settings.common, self.source, self.source.buffer, self.cache
        rule = self._rule(round_.remaining)

        if (group := cache.policy.optimizer.param_groups[0]).get("lr_scale") == "curvature":
            group["data_size"] = max(buffer.size() * buffer.n_envs, 1)

        # Draw n-step transitions.
        if isinstance(buffer, EpisodeReplayBuffer):
            buffer.n_steps, buffer.gamma = settings.n_steps, settings.gamma  # Another model may share the buffer.
        if wants_errors := source.draws_slots and buffer.selector.wants_errors:
            buffer.selector.importance_exponent = self.settings.at("importance_exponent", round_.remaining)
        self.latest = batches = source.draw(
            wanted, round_.batch_size, settings.gamma, round_.normaliser, rule.feel_good > 0, cache.members
        )
        if wants_errors:
            batches.errors = np.zeros(batches.shape, np.float32)

        # Add the agent's own data: head masks, layer noise, bonuses, and whatever a subclass supplies.
        context: Any = self._context(round_.normaliser) if self.transforms or self.hooks else None
        for transform in self.transforms:
            transform.transform(batches, context)
        if batches.masks is not None and (rule.advantage or batches.margins is not None):
            batches.current_masks = buffer.current_masks(batches.slots)
        round_.prepare(batches)
        if batches.weights is not None:
            weights = batches.weights[..., None]
            batches.member_weights = weights if batches.member_weights is None else weights * batches.member_weights

        # For each batch: the TD targets, the loss, the optimizer's step, and the target network's move when it is due.
        loss, first_value = self._learn(batches, rule, context)
        self.updates += len(batches.actions)
        if not loss + abs(first_value) < math.inf:
            raise self._divergence(cache)

        # Then the priorities, and the hooks, such as the running mean of the weights.
        if wants_errors:
            buffer.selector.report(batches.slots, batches.errors)
        for hook in self.hooks:
            hook.after_update(batches, context)
        return len(batches.actions), loss, rule.feel_good * first_value

    def _learn(self, batches: Batches, rule: UpdateRule, context: Any) -> tuple[float, float]:
        """Q's updates, and the hooks' work that doesn't depend on them: on two threads, if torch is allowed two."""
        learner, others = self.cache.learner, [hook for hook in self.hooks if hook.works_beside]
        if others and self.cache.compiled and self.updates and torch.get_num_threads() > 1:
            with ThreadPoolExecutor(1) as pool:  # The compiled update releases the GIL.
                future = pool.submit(learner.update, batches, rule)
                for hook in others:
                    hook.beside_update(batches, context)
                return future.result()
        if self.cache.compiled:
            result = learner.update(batches, rule)
        else:  # Dropout and its like draw from torch's global generator.
            with global_seed(self.generators.noise_seed + self.updates, numpy=False):
                result = learner.update(batches, rule)
        for hook in others:
            hook.beside_update(batches, context)
        return result

    def _tell_advantage(self) -> None:
        """Let the networks know by how much their gaps are widened."""
        policy: Any = self.cache.policy
        advantage = self.settings.common.advantage_learning
        if getattr(policy.q_net, "advantage", advantage) != advantage:
            policy.q_net.advantage = policy.q_net_target.advantage = advantage

    def _rule(self, remaining: float) -> UpdateRule:
        settings = self.settings.common
        return UpdateRule(
            feel_good=self.settings.at("feel_good", remaining) or 0.0,
            huber=settings.loss == "huber",
            double_q=settings.double_q,
            max_grad_norm=settings.max_grad_norm,
            own_targets=self.has_no_target,
            sync_period=0 if self.has_no_target else settings.target_update_gradient_steps or 0,
            tau=settings.tau,
            updates_done=self.updates,
            advantage=settings.advantage_learning,
            random_shift=settings.random_shift,
        )

    def _context(self, normaliser: VecNormalize | None) -> Context:
        policy = self.cache.policy
        networks = (policy.q_net, policy.q_net_target, *self.networks)
        return Context(
            self.source.buffer, normaliser, networks[0], self.generators.noise, self.cache.learner, networks, []
        )

    def _divergence(self, cache: LearnerCache) -> DivergenceError:
        group = cache.policy.optimizer.param_groups[0]
        advice = (
            f"(`learning_rate` is {group['lr']:g}), or {'`friction`' if is_unstable(group) else 'set `max_grad_norm`'}"
        )
        advice = advice if self.posterior is None else f"(`learning_rate` is {group['lr']:g}, and 1 at most is stable)"
        return DivergenceError(
            f"Training diverged within {self.updates:,} updates: the loss is no longer finite. Lower the step "
            f"size {advice}. If that doesn't help, check the env for observations or rewards that are huge or NaN."
        )

    def configure(self, settings: Configuration, generators: Generators, parts: dict[str, Part]) -> None:
        """Go on with these settings and parts. A part takes over the state of the one whose name it has."""
        state = {name: part.state_dict() for name, part in self.parts.items() if parts.get(name) is not part}
        self.settings, self.generators, self.parts = settings, generators, parts
        self.has_no_target = settings.common.target_update_gradient_steps == 1 and settings.common.tau == 1
        self.load_state_dict(state)
        self._tell_advantage()

    def state_dict(self) -> dict[str, Any]:
        """Each part's state, by its name."""
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Give each part its state, if there is one."""
        if state.get("average", {}).get("sampled"):  # Q holds a mean, even if `average_over` is now 0.
            self.parts.setdefault("average", WeightAverage(0))
        for name in state.keys() & self.parts.keys():
            self.parts[name].load_state_dict(state[name])
        parts = self.parts.values()
        self.transforms = [part for part in parts if isinstance(part, BatchTransform)]
        self.hooks = [part for part in parts if isinstance(part, UpdateHook)]
        self.networks = [network for part in parts for network in part.networks()]
        self.posterior = next((part for part in parts if isinstance(part, Posterior)), None)
        self.average = next((part for part in parts if isinstance(part, WeightAverage)), None)

    def pause(self, network: nn.Module, averaged: bool = False) -> None:
        """The user gets the Q network. With `averaged`, `learn` has made its last update."""
        if self.average is not None:
            self.average.pause(network, averaged)
        if self.posterior is not None:
            self.posterior.write(network)

    def resume(self, network: nn.Module) -> None:
        """Training goes on, from the newest weights and not from their mean."""
        if self.average is not None:
            self.average.resume(network)

    def statistics(self, learner: Callable[[], Learner]) -> dict[str, float]:
        """For the log: the parts' figures, the members' spread, and how many greedy actions have changed."""
        found = {name: value for part in self.parts.values() for name, value in part.statistics().items()}
        if (latest := self.latest) is None:
            return found
        if self.probe is not None:
            greedy = learner().values(self.probe[0]).mean(1).argmax(1)
            found["train/greedy_change"] = float(np.mean(greedy != self.probe[1]))
        observations = latest.read(latest.rows[latest.observations[CURRENT, -1, :PROBE_SIZE]])
        values = learner().values(observations)
        self.probe = (observations, values.mean(1).argmax(1))
        return found | ({"train/member_spread": float(values.std(1).mean())} if values.shape[1] > 1 else {})

    def follow_others(self, count: int, network: nn.Module, target: nn.Module) -> list[str]:
        """A user's own `train` has made `count` updates. Move the target if that is due, and say what they left out."""
        settings, period = self.settings.common, self.settings.common.target_update_gradient_steps
        self.others += count
        if period and self.others // period > (self.others - count) // period:
            move_target(network, target, settings.tau)
        left_out = [f"`{name}`" for name in _OF_OUR_UPDATE if self.settings.flat.get(name)]
        left_out += ["the scaling of inputs and values"] * ("survey" in self.parts)
        left_out += ["`precision`"] * (settings.precision != "float32")
        left_out += ["the members' separate targets"] * (head_of(network).members > 1)
        left_out += ["the layers' noise"] * ("noise" in self.parts)
        return left_out + [f"`n_steps={settings.n_steps}`, unless it uses a sample's `discounts`"] * (
            settings.n_steps > 1
        )
