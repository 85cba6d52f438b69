"""The one training loop. An agent supplies data to it: its members, how they combine, loss weights and noise."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.batches import CURRENT, Batches, from_samples
from sb3_lmc.common.checks import DivergenceError, InputError, integer
from sb3_lmc.common.saving import PathOrFile
from sb3_lmc.dqn.checkpoint import CheckpointedDQN
from sb3_lmc.dqn.losses import Minibatch, best_values, taken_values, td_losses
from sb3_lmc.dqn.masks import current_masks, keep_final_masks, masks_of_next
from sb3_lmc.dqn.policies import member_values
from sb3_lmc.dqn.settings import SCHEDULED
from sb3_lmc.dqn.single_env import skip_copies
from sb3_lmc.dqn.update_rule import UpdateRule

# The most transitions, and the most observation entries, that are drawn at once.
_DRAWN_TRANSITIONS, _DRAWN_ENTRIES = 2**14, 2**23
_PROBE_SIZE = 32


@contextlib.contextmanager
def _global_seed(seed: int, numpy: bool) -> Iterator[None]:
    """Seed the global generators for code that uses them, such as dropout and HER, and then put them back."""
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state() if numpy else None
    torch.default_generator.manual_seed(seed)
    if numpy:
        np.random.seed([seed % 2**32, seed >> 32])
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        if numpy_state is not None:
            np.random.set_state(numpy_state)


class BaseDQN(CheckpointedDQN):
    """The base class of the five DQN agents. `DQNModel` documents the arguments that they share."""

    _refilled_at = 0
    _latest: Batches | None = None
    _probe: tuple[Any, np.ndarray] | None = None

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        wrapped = CheckpointedDQN._wrap_env(env, verbose, monitor_wrapper)
        if not isinstance(env, VecEnv):
            skip_copies(wrapped)
        return wrapped

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as SB3's DQN does. TensorBoard runs are named after the class by default."""
        steps, name = integer("total_timesteps", total_timesteps, at_least=0), tb_log_name or type(self).__name__
        return super().learn(steps, callback, log_interval, name, reset_num_timesteps, progress_bar)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        env, buffer = self.env, self.replay_buffer
        if env is None or buffer is None:
            raise InputError("This model has no env to learn in. Pass `env=` to `load`, or call `set_env`.")
        if self.use_action_masks and not env.has_attr("action_masks"):
            raise InputError("`use_action_masks` needs an env with an `action_masks()` method. Add it, or turn it off.")
        self._adopt_buffer()
        self._start_engine()
        if isinstance(buffer, EpisodeReplayBuffer):
            self.optimize_memory_usage = False  # SB3 would mark the last transition as terminal
            if reset_num_timesteps or self._last_obs is None:
                buffer.end_episodes()
        if reset_num_timesteps:
            self._refilled_at = 0
        elif buffer.size() == 0:
            # A loaded model has no replay, and would overfit its first few transitions.
            self._refilled_at = self.num_timesteps + self.learning_starts
        if reset_num_timesteps or buffer.size() == 0:
            self._stopped_rollout = None
        if self.use_action_masks:
            keep_final_masks(env)
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._last_masks = current_masks(env, self.n_actions) if self.use_action_masks else None
        if self.num_timesteps == 0:
            self.exploration_rate = self.exploration_schedule(1.0)
        return result

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        super().load_replay_buffer(path, truncate_last_traj)
        self._refilled_at, self._engine = 0, None

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> RolloutReturn:
        """SB3's, except that the step at which a callback stops training is stored too: the env has taken it."""
        rollout = super().collect_rollouts(env, callback, *args, **kwargs)
        if not rollout.continue_training:
            step = callback.locals
            self._update_info_buffer(step["infos"], step["dones"])
            names = ("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos")
            self._store_transition(*(step[name] for name in names))
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            self._episode_num += (ended := int(step["dones"].sum()))
            self._stopped_rollout = [rollout.episode_timesteps, rollout.n_episodes + ended]
        return rollout

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        self._last_episode_starts = dones
        buffer: Any = replay_buffer
        if self._last_masks is not None:
            assert self.env is not None
            masks, self._last_masks = self._last_masks, current_masks(self.env, self.n_actions)
            buffer = _WithMasks(replay_buffer, masks, masks_of_next(self.env, self._last_masks, dones, infos))
        if self._vec_normalize_env is None and True not in dones.tolist():
            # SB3 copies every observation, which it needs to do only to put a final one in its place.
            buffer.add(self._last_obs, new_obs, buffer_action, reward, dones, infos)
            self._last_original_obs, self._last_obs = self._last_obs, new_obs
        else:
            super()._store_transition(buffer, buffer_action, new_obs, reward, dones, infos)

    def _on_step(self) -> None:
        if self.target_update_gradient_steps == 0:
            super()._on_step()
        else:
            self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
            self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _scheduled(self, name: str) -> float:
        """A setting's value now. SB3 overshoots the last step of a run, where a schedule may leave its range."""
        value = getattr(self, name)
        return SCHEDULED[name](name, value(max(self._current_progress_remaining, 0))) if callable(value) else value

    def _own_targets(self) -> bool:
        return self.target_update_gradient_steps == 1 and self.tau == 1

    def _update_rule(self) -> UpdateRule:
        own_targets = self._own_targets()
        return UpdateRule(
            feel_good=0.0,
            huber=self.loss == "huber",
            double_q=bool(self.double_q),
            max_grad_norm=float(self.max_grad_norm),
            bounded=False,
            own_targets=own_targets,
            sync_period=0 if own_targets else self.target_update_gradient_steps,
            tau=float(self.tau),
            updates_done=self._n_updates,
        )

    def _configure_optimizer(self) -> None:
        """Write the agent's current settings into the optimizer, where saved ones would otherwise win."""
        rate = SCHEDULED["learning_rate"]("learning_rate", self.lr_schedule(max(self._current_progress_remaining, 0)))
        for group in self.policy.optimizer.param_groups:
            group["lr"] = rate

    def _return_steps(self) -> int:
        """The most rewards that the next batches' returns sum."""
        return self.n_steps

    def _prepare(self, batches: Batches) -> None:
        """Add what the agent supplies to freshly drawn batches."""

    def _after_updates(self, count: int) -> None:
        """Called when `count` more updates have been made."""

    def compute_loss(self, batch: Minibatch, rule: UpdateRule) -> tuple[Tensor, Tensor]:
        """The mean TD loss, and the mean best value of the first observations, which `rule.feel_good` rewards.

        A subclass that overrides this is trained by the torch engine.
        """
        values = taken_values(member_values(self.q_net, batch.observations, batch.noise), batch.actions)
        losses = td_losses(values, batch.targets, rule.huber)
        loss = (losses if batch.member_weights is None else losses * batch.member_weights).mean()
        if batch.first_observations is None:
            return loss, loss.new_zeros(())
        firsts = member_values(self.q_net, batch.first_observations, batch.noise)
        return loss, best_values(firsts, batch.first_masks).mean()

    def overrides_loss(self) -> bool:
        return type(self).compute_loss is not BaseDQN.compute_loss

    def _draw(self, wanted: int, batch_size: int, first: bool) -> Batches:
        buffer = self.replay_buffer
        assert buffer is not None
        if isinstance(buffer, EpisodeReplayBuffer):
            buffer.n_steps, buffer.gamma = self._return_steps(), self.gamma
        if type(buffer) is not EpisodeReplayBuffer:
            with _global_seed(int(self._generators["replay"].integers(2**62)), numpy=True):
                if isinstance(buffer, EpisodeReplayBuffer):
                    return buffer.draw(1, batch_size, self._vec_normalize_env, first)
                return from_samples(buffer.sample(batch_size, env=self._vec_normalize_env), self.gamma)
        if wanted > 1:
            limit = min(_DRAWN_TRANSITIONS, _DRAWN_ENTRIES // max(buffer.entries, 1))
            wanted = min(wanted, max(1, limit // batch_size))
        return buffer.draw(wanted, batch_size, self._vec_normalize_env, first)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take `gradient_steps` steps on the active engine."""
        if self.num_timesteps < self._refilled_at or gradient_steps <= 0:
            return
        engine = self._current_engine()
        self._configure_optimizer()
        remaining, mean_loss, feel_good = gradient_steps, 0.0, 0.0
        while remaining:
            rule = self._update_rule()
            self._latest = batches = self._draw(remaining, batch_size, first=rule.feel_good > 0)
            self._prepare(batches)
            if self.active_backend == "numba":
                loss, first_value = engine.update(batches, rule)
            else:
                with _global_seed(self._noise_seed + self._n_updates, numpy=False):
                    loss, first_value = engine.update(batches, rule)
            count = len(batches.actions)
            self._n_updates += count
            if not loss + abs(first_value) < math.inf:
                raise self._divergence()
            self._after_updates(count)
            remaining -= count
            mean_loss += loss * count / gradient_steps
            feel_good += rule.feel_good * first_value * count / gradient_steps
        if hasattr(self, "_logger"):
            self.logger.record("train/learning_rate", self.policy.optimizer.param_groups[0]["lr"])
            self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
            self.logger.record("train/loss", mean_loss)
            if rule.feel_good:
                self.logger.record("train/feel_good", feel_good)

    def _divergence(self) -> DivergenceError:
        return DivergenceError(
            f"Training diverged within {self._n_updates:,} updates: the loss is no longer finite. "
            f"{self._divergence_advice()} If that doesn't help, check the env for observations or rewards that are "
            "huge or NaN."
        )

    def _divergence_advice(self) -> str:
        rate = self.policy.optimizer.param_groups[0]["lr"]
        return f"Lower the step size (`learning_rate` is {rate:g}), or set `max_grad_norm`."

    def dump_logs(self) -> None:
        """Write the log, with how many greedy actions have changed since it was last written."""
        if self._engine is not None and self._latest is not None and self.logger.output_formats:
            engine = self._current_engine()
            if self._probe is not None:
                greedy = engine.values(self._probe[0]).mean(1).argmax(1)
                self.logger.record("train/greedy_change", float(np.mean(greedy != self._probe[1])))
            observations = self._latest.read(self._latest.rows[self._latest.observations[CURRENT, -1, :_PROBE_SIZE]])
            values = engine.values(observations)
            self._probe = (observations, values.mean(1).argmax(1))
            if values.shape[1] > 1:
                self.logger.record("train/member_spread", float(values.std(1).mean()))
        super().dump_logs()

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3. A target network that is copied after every step is given as the online one, which it equals."""
        parameters = super().get_parameters()
        if self._own_targets():
            parameters["policy"].update(self.q_net.state_dict(prefix="q_net_target."))
        return parameters

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """As in SB3, except that the agent's own settings win over those saved in the optimizer."""
        super().set_parameters(*args, **kwargs)
        self._configure_optimizer()
        if self._reseeded:
            self._restart_noise()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_latest", "_probe"]


class _WithMasks:
    """Stands in for the buffer in SB3's `_store_transition`, which knows nothing of masks."""

    def __init__(self, buffer: Any, masks: np.ndarray, next_masks: np.ndarray) -> None:
        self.buffer, self.masks = buffer, (masks, next_masks)

    def add(self, *transition: Any) -> None:
        self.buffer.add(*transition, *self.masks)
