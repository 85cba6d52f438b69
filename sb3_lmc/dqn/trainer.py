"""Makes updates: replay draws batches, the stages add to them, and the learner takes them."""

import math
from typing import Any, cast

import numpy as np

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.batches import CURRENT, Batches, from_samples
from sb3_lmc.common.checks import DivergenceError
from sb3_lmc.dqn import assembly
from sb3_lmc.dqn.averaging import WeightAverage
from sb3_lmc.dqn.generators import global_seed
from sb3_lmc.dqn.learners.binding import Binding
from sb3_lmc.dqn.learners.reference import move_target
from sb3_lmc.dqn.policies import head_of
from sb3_lmc.dqn.stages import Supplies
from sb3_lmc.dqn.update_rule import UpdateRule
from sb3_lmc.dqn.watchdog import Watchdog
from sb3_lmc.dqn.wiring import Wiring
from sb3_lmc.optim import Sampler
from sb3_lmc.persistence.interrupts import uninterrupted

# The most transitions, and the most entries of their observations or values, that are drawn at once.
_DRAWN_TRANSITIONS, _DRAWN_ENTRIES = 2**14, 2**23
_PROBE_SIZE = 32
# What a user's own `train` leaves out, if it is on.
_OF_OUR_TRAINING = (
    "feel_good",
    "double_q",
    "prioritized_replay",
    "use_action_masks",
    "bounded_step",
    "pair_statistics",
    "explore_share",
    "advantage_learning",
    "normalize_rewards",
    "average_over",
)


class Trainer:
    """The shell's `train`, and what it logs.

    :param model: The shell.
    :param wiring: Its wiring.
    """

    def __init__(self, model: Any, wiring: Wiring) -> None:
        self.model, self.wiring = model, wiring
        self.latest: Batches | None = None
        self.probe: tuple[Any, np.ndarray] | None = None
        # The model's count of updates as it was last seen, and how many a subclass's own `train` has made.
        self.counted, self.others = model._n_updates, 0
        self.watchdog = Watchdog()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": None}

    def _rule(self) -> UpdateRule:
        model, feel_good, own_targets = self.model, self.wiring.chains.feel_good, self.wiring.has_no_target()
        feel_good = assembly.scheduled(model, "feel_good") if callable(feel_good) else feel_good
        period = 0 if own_targets else model.target_update_gradient_steps
        loss = (feel_good, model.loss == "huber", model.double_q, model.max_grad_norm, self.wiring.chains.bounded_step)
        return UpdateRule(*loss, own_targets, period, model.tau, model._n_updates, model.advantage_learning)

    def _supplies(self) -> Supplies:
        model, binding = self.model, self.wiring.binding
        networks, compiled = (model.q_net, model.q_net_target), binding is not None and binding.compiled
        if (ahead := model._explorer and model._explorer.policy) is not None:
            networks += (ahead.q_net, ahead.q_net_target)  # type: ignore[assignment]
        return Supplies(
            self.wiring.buffer,
            model._vec_normalize_env,
            model.q_net,
            model._generators.noise,
            networks,
            compiled,
            binding and binding.learner,
        )

    def prepare(self, batches: Batches) -> None:
        if stages := self.wiring.stages:
            supplies = self._supplies()
            for stage in stages.values():
                stage.prepare(batches, supplies)

    def _draw(self, wanted: int, batch_size: int, first: bool) -> Batches:
        model, buffer, normaliser = self.model, self.wiring.buffer, self.model._vec_normalize_env
        if isinstance(buffer, EpisodeReplayBuffer):
            buffer.n_steps, buffer.gamma = model.n_steps, model.gamma  # another model may share the buffer
            for stage in self.wiring.stages.values():
                buffer.n_steps = stage.return_steps(buffer.n_steps, buffer)
            if buffer.selector.wants_errors:  # Each update changes the chances of the next.
                wanted = 1
                vars(buffer.selector)["importance_exponent"] = assembly.scheduled(model, "importance_exponent")
        if type(buffer) is not EpisodeReplayBuffer or not self.wiring.draws_slots:
            with global_seed(int(model._generators.replay.integers(2**62)), numpy=True):
                if self.wiring.draws_slots:
                    return buffer.draw(1, batch_size, normaliser, first)
                return from_samples(buffer.sample(batch_size, env=normaliser), model.gamma)
        if wanted > 1:
            entries = max(self.wiring.entries, head_of(model.q_net).members * model.n_actions // 2, 1)
            wanted = min(wanted, max(1, min(_DRAWN_TRANSITIONS, _DRAWN_ENTRIES // entries) // batch_size))
        return buffer.draw(wanted, batch_size, normaliser, first)

    def _learn(self, binding: Binding, batches: Batches, rule: UpdateRule) -> tuple[float, float]:
        if binding.edges is None or not binding.optimizer.param_groups[0]["lr"]:
            return binding.learner.update(batches, rule)
        rescaling: Any = self.wiring.stages["rescaling"]
        return rescaling.around(binding.learner.update, batches, rule, binding.edges)

    @uninterrupted
    def _update(self, binding: Binding, wanted: int, batch_size: int) -> tuple[int, float, float]:
        """Make up to `wanted` updates. Return how many, their mean loss, and their mean Feel-Good term."""
        model, rule, stages = self.model, self._rule(), self.wiring.stages.values()
        supplies: Any = self._supplies() if stages else None
        for stage in stages:
            stage.before_draw(supplies)
        self.latest = batches = self._draw(wanted, batch_size, first=rule.feel_good > 0)
        if rule.advantage and batches.masks is not None:
            batches.current_masks = self.wiring.buffer.current_masks(batches.slots)
        model._prepare(batches)
        if batches.weights is not None:
            weights, earlier = batches.weights[..., None], batches.member_weights
            batches.member_weights = weights if earlier is None else weights * earlier
        if reports := self.wiring.draws_slots and self.wiring.buffer.selector.wants_errors:
            batches.errors = np.zeros(batches.actions.shape, np.float32)
        if binding.compiled:
            loss, first_value = self._learn(binding, batches, rule)
        else:
            with global_seed(model._generators.noise_seed + model._n_updates, numpy=False):
                loss, first_value = self._learn(binding, batches, rule)
        model._n_updates += len(batches.actions)
        self.counted += len(batches.actions)
        if not loss + abs(first_value) < math.inf:
            raise self._divergence()
        if reports:
            self.wiring.buffer.selector.report(batches.slots, batches.errors)
        for stage in stages:
            stage.finish(batches, supplies)
        return len(batches.actions), loss, rule.feel_good * first_value

    def train(self, gradient_steps: int, batch_size: int) -> None:
        model, binding = self.model, self.wiring.training_binding()
        if (average := self._average()) is not None:
            average.resume(model.q_net)
            average.notice_changes(model.q_net)
        if callable(model._settings.flat.get("inverse_temperature")):
            self.wiring.configure_sampler()
        if self.wiring.sets_own_rate:
            model._update_learning_rate(binding.optimizer)
        else:
            self.wiring.set_learning_rate()
        remaining, mean_loss, feel_good = gradient_steps, 0.0, 0.0
        while remaining:
            count, loss, term = self._update(binding, remaining, batch_size)
            remaining -= count
            mean_loss += loss * count / gradient_steps
            feel_good += term * count / gradient_steps
        if average is not None and (self.wiring.may_change or model._waiting_checkpoints is None):
            average.watch(model.q_net)
        self.check_progress()
        if (logger := vars(model).get("_logger")) is not None:
            if not self.wiring.chains.bounded_step:
                logger.record("train/learning_rate", binding.optimizer.param_groups[0]["lr"])
            logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
            logger.record("train/loss", mean_loss)
            if self.wiring.chains.feel_good:
                logger.record("train/feel_good", feel_good)

    def _average(self) -> WeightAverage | None:
        return cast("WeightAverage | None", self.wiring.stages.get("average"))

    def pause(self, averaged: bool = False) -> None:
        """The user gets the model. With `averaged`, `learn` has made its last update."""
        if (average := self._average()) is not None:
            average.pause(self.model.q_net, averaged)

    def resume(self) -> None:
        if (average := self._average()) is not None:
            average.resume(self.model.q_net)

    def check_progress(self, has_ended: bool = False) -> None:
        """Warn if the agent is stuck. `has_ended` says that `learn` is about to return."""
        model, latest = self.model, self.latest
        if model._episode_num >= self.watchdog.next_episode:
            self.watchdog.note_episodes(model._episode_num, model.ep_info_buffer or ())
        if latest is not None and self.watchdog.is_due(model.num_timesteps - model.learning_starts, has_ended):
            observations = latest.read(latest.rows[:_PROBE_SIZE])
            values = self.wiring.acting_learner().values(observations)
            searches = model._explorer is not None or model.preset == "deep"
            self.watchdog.check(self.wiring.buffer, model.ep_info_buffer or (), observations, values, searches)

    def _divergence(self) -> DivergenceError:
        group = self.model.policy.optimizer.param_groups[0]
        unstable = group["lr"] * group.get("friction", 0) >= 2
        advice = f"(`learning_rate` is {group['lr']:g}), or {'`friction`' if unstable else 'set `max_grad_norm`'}"
        if self.wiring.chains.bounded_step:
            advice = f"(`step_fraction` is {self.wiring.chains.step_fraction:g}), or set `bounded_step=False`"
        return DivergenceError(
            f"Training diverged within {self.model._n_updates:,} updates: the loss is no longer finite. Lower the step "
            f"size {advice}. If that doesn't help, check the env for observations or rewards that are huge or NaN."
        )

    def log(self) -> None:
        """Record the sampler's noise against its drift, the members' spread, and how many greedy actions changed."""
        logger, optimizer, latest = self.model.logger, self.model.policy.optimizer, self.latest
        if isinstance(optimizer, Sampler) and (ratio := optimizer.noise_to_drift()) >= 0:
            logger.record("train/noise_to_drift", ratio)
        if not logger.output_formats:
            return
        for part in (self.model._actor, *self.wiring.stages.values()):
            for name, value in part.statistics().items():
                logger.record(name, value)
        if latest is None:
            return
        learner = self.wiring.acting_learner()
        if self.probe is not None:
            greedy = learner.values(self.probe[0]).mean(1).argmax(1)
            logger.record("train/greedy_change", float(np.mean(greedy != self.probe[1])))
        observations = latest.read(latest.rows[latest.observations[CURRENT, -1, :_PROBE_SIZE]])
        values = learner.values(observations)
        self.probe = (observations, values.mean(1).argmax(1))
        if values.shape[1] > 1:
            logger.record("train/member_spread", float(values.std(1).mean()))

    def follow_other_training(self) -> None:
        """If a subclass's `train` has updated the weights without ours, say what it leaves out, and move the target."""
        model = self.model
        if self.wiring.binding is None or not self.wiring.has_own_train:
            return
        updates = model._n_updates - self.counted
        if not updates and self.latest is None and any(weight.grad is not None for weight in model.q_net.parameters()):
            updates = max(model.gradient_steps, 1)
        if updates <= 0:
            return
        period, self.counted, self.others = model.target_update_gradient_steps, model._n_updates, self.others + updates
        if period and self.others // period > (self.others - updates) // period:
            move_target(model.q_net, model.q_net_target, model.tau)
        self.wiring.follow_settings()
        self.wiring.configure_sampler()
        left_out = [f"`{name}`" for name in _OF_OUR_TRAINING if getattr(model, name, False)]
        left_out += ["the measures of `input_code`"] * ("inputs" in self.wiring.stages)
        left_out += ["`precision`"] * (model.precision != "float32")
        left_out += ["the members' separate targets"] * (head_of(model.q_net).members > 1)
        left_out += ["the layers' noise"] * ("noise" in self.wiring.stages)
        left_out += [f"`n_steps={model.n_steps}`, unless it uses a sample's `discounts`"] * (model.n_steps > 1)
        if left_out:
            self.wiring.say(
                f"{type(model).__name__} overrides `train`, and so leaves out {', '.join(left_out)}. "
                "Turn those off, or override `compute_loss` instead."
            )
