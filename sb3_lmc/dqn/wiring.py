"""Keeps the parts of an agent connected to its model, whatever the user replaces, hooks or assigns to."""

import contextlib
import inspect
import operator
import warnings
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule, get_parameters_by_name

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.common.checks import InputError
from sb3_lmc.dqn import assembly, replays, unwatched
from sb3_lmc.dqn.acting import bypassed_actor, own_sampling, policy_chooses
from sb3_lmc.dqn.actors import SampleActor
from sb3_lmc.dqn.averaging import WeightAverage
from sb3_lmc.dqn.collecting import read_masks
from sb3_lmc.dqn.learners import Learner
from sb3_lmc.dqn.learners.binding import Binding, check_training_memory
from sb3_lmc.dqn.learners.changes import overridden
from sb3_lmc.dqn.learners.choice import obstacle
from sb3_lmc.dqn.learners.reference import move_target
from sb3_lmc.dqn.optimizers import SamplerLink, follow_network
from sb3_lmc.dqn.policies import trainable
from sb3_lmc.dqn.rescaling import Rescaling, edges_of
from sb3_lmc.dqn.settings import SCHEDULED, ChainSettings, ExploreSettings, fields_of
from sb3_lmc.dqn.stages import LayerNoise, Stage
from sb3_lmc.optim.tensors import derive_key
from sb3_lmc.persistence.interrupts import uninterrupted

_EPSILONS = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction", "exploration_steps")
_LARGEST_ADAM_STEP = 0.005
_LOOK_STEPS, _NOW = 128, (0, 0)


class Wiring:
    """A model's learner, stages, buffer and optimizer, each brought up to date when it is asked for.

    :param model: The shell.
    :param own_optimizer: Whether the agent chose the policy's optimizer, and so may give it new weights.
    """

    def __init__(self, model: Any, own_optimizer: bool) -> None:
        self.model = model
        self.binding: Binding | None = None
        self.own_optimizer = model.policy.optimizer if own_optimizer else None
        self.aliases = (model.policy, model.q_net, model.q_net_target)
        self.names = list(fields_of(model.recipe.kinds))
        self.read_settings = operator.itemgetter(*self.names)
        self.values = self.read_settings(vars(model))
        self.link = SamplerLink(names) if (names := list(assembly.sampler_settings(model))) else None
        self.stages: dict[str, Stage] = {}
        self.steady: Learner | None = None
        self.may_change, self.has_own_methods, self.step_env = True, True, None
        self.next_look = _NOW
        self.said: set[str] = set()
        self.has_named_step = False
        self.lr_schedule = model.lr_schedule
        self._set_epsilon()
        if model._device_is_automatic and self.obstacle() is None:
            model.device = torch.device("cpu")  # where the compiled learner is faster than a GPU
        model.policy.to(model.device)
        model.policy.set_training_mode(False)
        if model._explorer is not None and model._explorer.policy is not None:
            model._explorer.policy.to(model.device).set_training_mode(False)
        self._note_statistics()
        self._build_stages()
        self.adopt_buffer()
        self.configure_optimizer()
        self._required_obstacle()
        if isinstance(rescaling := self.stages.get("rescaling"), Rescaling) and (edges := edges_of(model.policy)):
            rescaling.drawn = edges[0].fingerprint()
        self._check_step_size()
        if model.target_update_gradient_steps == 0 and model.n_envs > model.target_update_interval:
            self.say(
                "The number of environments used is greater than the target network update interval "
                f"({model.n_envs} > {model.target_update_interval}), so the target moves at each step of the envs."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"binding": None, "steady": None, "sample": None, "step_env": None}

    def state_dict(self) -> dict[str, Any]:
        return {name: stage.state_dict() for name, stage in self.stages.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("average", {}).get("sampled"):  # Q holds a mean, even if `average_over` is now 0.
            self.stages.setdefault("average", WeightAverage(0))
        for name in state.keys() & self.stages.keys():
            self.stages[name].load_state_dict(state[name])

    def say(self, message: str | None) -> None:
        """Warn with `message`, unless it is None or was said before."""
        if message and message not in self.said:
            self.said.add(message)
            warnings.warn(message, stacklevel=3)

    def follow_aliases(self) -> None:
        """The model and its policy each name the networks. Whichever name was given another network wins."""
        model, (policy, *networks) = self.model, self.aliases
        own = model.policy._modules if model.policy is policy else {}
        same = model.q_net is networks[0] is own.get("q_net")
        if same and model.q_net_target is networks[1] is own.get("q_net_target"):
            return
        for name, earlier in zip(("q_net", "q_net_target"), networks, strict=True):
            if getattr(model, name) is not earlier:
                setattr(model.policy, name, getattr(model, name))
        model._create_aliases()
        self.aliases = (model.policy, model.q_net, model.q_net_target)

    def _note_statistics(self) -> None:
        self.model.batch_norm_stats = get_parameters_by_name(self.model.q_net, ["running_"])
        self.model.batch_norm_stats_target = get_parameters_by_name(self.model.q_net_target, ["running_"])

    def _set_epsilon(self) -> None:
        first, last, fraction, steps = operator.attrgetter(*_EPSILONS)(self.model)
        if steps:
            fraction = steps / max(self.model._total_timesteps, 1)
        # The fraction is a divisor. At 0, ε has its final value from the first step on.
        self.own_epsilon = LinearSchedule(first, last, fraction or 1e-12)
        self.model.exploration_schedule = self.exploration_schedule = self.own_epsilon

    def follow_run_length(self) -> None:
        """SB3 asks ε's schedule by the share of the run that is left, so one in steps depends on the run's length."""
        if self.model.exploration_steps and self.model.exploration_schedule is self.own_epsilon:
            self._set_epsilon()

    def _sampler(self) -> Any:
        """The optimizer, if it is the sampler that the agent's settings are for."""
        model = self.model
        own = type(model.policy.optimizer) is model.sampler_class and "optimizer_class" not in model.policy_kwargs
        return model.policy.optimizer if own else None

    def follow_settings(self) -> None:
        """Act on each setting that has been assigned to, on the model or in its sampler's param group."""
        if self.link is not None and (sampler := self._sampler()) is not None:
            vars(self.model).update(self.link.edits(sampler.param_groups[0]))
        if any(map(operator.is_not, self.read_settings(vars(self.model)), self.values)):
            self._reconfigure()
        self.lr_schedule, self.exploration_schedule = self.model.lr_schedule, self.model.exploration_schedule

    def _accept(self, values: dict[str, Any]) -> None:
        """Give the model these settings, or leave it with those that it last accepted."""
        model, settings = self.model, self.model._settings
        vars(model).update(values)
        try:
            assembly.check_settings(model)
            assembly.check_shape(model, model._built_with, "a built model")
            assembly.check_explorer(model, settings.flat)
            if model.replay_buffer is not None:
                self.check_buffer(model.replay_buffer)
        except InputError:
            vars(model).update(settings.flat, _settings=settings)
            raise

    @uninterrupted
    def _reconfigure(self) -> None:
        model, earlier, had_no_target = self.model, self.model._settings.flat, self.has_no_target()
        assigned = {name: vars(model)[name] for name in self.names if vars(model)[name] is not earlier[name]}
        try:
            self._accept(model.recipe.implied_by(assigned, earlier) | assigned)
        except InputError:
            for name, value in assigned.items():  # Only what is wrong is undone.
                with contextlib.suppress(InputError):
                    self._accept({name: value})
            raise
        finally:
            self._act_on_changes(earlier, had_no_target)

    def _act_on_changes(self, earlier: dict[str, Any], had_no_target: bool) -> None:
        model = self.model
        changed = {name: value for name, value in model._settings.flat.items() if value != earlier[name]}
        self.values = self.read_settings(vars(model))
        assembly.warn_of_unused(model, changed)
        if (
            "buffer_size" in changed
            and model.replay_buffer
            and model.replay_buffer.buffer_size != max(model.buffer_size // model.n_envs, 1)
        ):
            self.say("A replay buffer keeps its size, and ignores the new `buffer_size`. Give it to `load` instead.")
        # A schedule that the user has replaced at the same time wins.
        if "learning_rate" in changed and model.lr_schedule is self.lr_schedule:
            model._setup_lr_schedule()
        if changed.keys() & _EPSILONS and model.exploration_schedule is self.exploration_schedule:
            self._set_epsilon()
        if "resample" in changed:
            model._actor = model.make_actor()
        if "seed" in changed and model.seed != model._generators.seed:
            model.set_random_seed(model.seed)
        if "use_action_masks" in changed and model._last_obs is not None:
            read_masks(model)
        if had_no_target and not self.has_no_target():
            move_target(model.q_net, model.q_net_target, 1.0)
        if changed.keys() & {"bounded_step", "backend", "batch_size", "rescale", "bias_factor"}:
            self.binding = None
        self._build_stages()
        self.adopt_buffer()
        self.configure_optimizer()
        if "learning_rate" in changed:
            self._check_step_size()

    def _build_stages(self) -> None:
        model = self.model
        state = {name: stage.state_dict() for name, stage in self.stages.items() if stage is not model._explorer}
        self.stages = model.recipe.stages(model._settings, model._generators.noise_seed)
        if size := getattr(getattr(model.q_net, "q_net", None), "noise_size", 0):
            self.stages["noise"] = LayerNoise(size)
        self.load_state_dict(state)
        if model._explorer is not None:
            self.stages["explorer"], model._explorer.settings = model._explorer, model._settings[ExploreSettings]
        self.chains = model._settings[ChainSettings]

    def reseed(self) -> None:
        """Give the parts the model's new generators."""
        self._build_stages()
        self.adopt_buffer()
        self.configure_optimizer(restart_noise=True)

    def check_buffer(self, buffer: Any, source: Any = None) -> None:
        replays.check_buffer(self.model, buffer, self.model.recipe.needs_slots(self.model._settings), source)

    def adopt_buffer(self) -> None:
        """Check the model's buffer, and give it the model's settings."""
        model, buffer = self.model, self.model.replay_buffer
        if buffer is None:
            return
        self.check_buffer(buffer)
        indexed = self.chains.pair_statistics or (model._explorer is not None and model._explorer.is_tabular())
        replays.adopt_buffer(model, buffer, model._generators.replay, indexed)
        self.buffer, self.buffer_attributes, self.draws_slots = buffer, len(vars(buffer)), replays.draws_slots(buffer)
        self.selector = getattr(buffer, "selector", None)
        for stage in self.stages.values():
            stage.align(buffer)
        self.entries = spaces.flatdim(model.observation_space)

    def configure_optimizer(self, restart_noise: bool = False) -> None:
        """Write the agent's settings into the optimizer, where saved ones would otherwise win."""
        self.next_look = _NOW  # Loading a state replaces the optimizer's tensors, and an env may do that in mid-run.
        self.configure_sampler(restart_noise)
        self.set_learning_rate()

    def configure_sampler(self, restart_noise: bool = False) -> None:
        model, sampler = self.model, self._sampler()
        if self.link is not None and sampler is not None:
            self.link.write(sampler, assembly.sampler_settings(model))
            if restart_noise:
                sampler.param_groups[0]["noise_key"] = derive_key(model._generators.noise_seed)

    def set_learning_rate(self) -> None:
        model, optimizer = self.model, self.model.policy.optimizer
        rate = SCHEDULED["learning_rate"]("learning_rate", model.lr_schedule(max(model._current_progress_remaining, 0)))
        for group in optimizer.param_groups:
            group["lr"] = rate
        if rate * group.get("friction", 0) >= 2 and not self.chains.bounded_step:
            self.say(
                "`learning_rate` times `friction` is 2 or more, so the momentum grows at each step and training will "
                "diverge. Lower one of them until their product is below 1."
            )

    def _check_step_size(self) -> None:
        """LMC's `learning_rate` is not on Adam's scale, as one that is brought from DQN is."""
        sampler = self._sampler()
        if self.model.preset != "default" or sampler is None or self.chains.bounded_step:
            return
        group = sampler.param_groups[0]
        factor = group.get("bias_factor", 0) / (group.get("friction") or 1)
        if factor > 1 and group["lr"] * factor > _LARGEST_ADAM_STEP and not self.has_named_step:
            self.has_named_step = True  # A callback may assign another rate at every step.
            self.say(
                f"This sampler steps as Adam would at {factor:g} times `learning_rate`, which makes "
                f"{group['lr'] * factor:g}: often too large to learn. For DQN's rate of {group['lr']:g}, use "
                f"`learning_rate={group['lr'] / factor:.2g}`."
            )

    def obstacle(self) -> str | None:
        """Why the compiled learner doesn't train this model, or None if it does."""
        model, buffer = self.model, self.model.replay_buffer
        self.follow_aliases()
        if model.backend == "torch":
            return "it was asked for"
        if model.overrides_loss():
            return f"{type(model).__name__} overrides `compute_loss`"
        follow_network(model.policy, model.policy.optimizer is self.own_optimizer)
        if reason := obstacle(model.policy, model.batch_size if model.backend == "auto" else None):
            return reason
        if "optimizer_class" in model.policy_kwargs:
            return f"the optimizer, {type(model.policy.optimizer).__name__}, is not the agent's own"
        if type(buffer) is not EpisodeReplayBuffer:
            return f"the replay buffer, {type(buffer).__name__}, is not the agent's own"
        return None

    def _required_obstacle(self) -> str | None:
        reason = self.obstacle()
        if reason is not None and self.model.backend == "numba":
            raise InputError(f'The compiled learner does not apply, because {reason}. Use `backend="auto"` or "torch".')
        return reason

    @uninterrupted
    def _bind(self) -> Binding:
        model, earlier, reason = self.model, self.binding, self._required_obstacle()
        assembly.check_head(model)
        policy, bounded = model.policy, self.chains.bounded_step
        if reason is not None:
            follow_network(policy, policy.optimizer is self.own_optimizer)
        if model.verbose >= 1 and (earlier is None or earlier.compiled != (reason is None)):
            print("Using the compiled learner" if reason is None else f"Using the torch learner, because {reason}")
        if bounded and policy.optimizer is not self.own_optimizer:
            self.say("The bounded step ignores the optimizer that you gave the policy. Set `bounded_step=False`.")
        self.say(bypassed_actor(model))
        self._note_statistics()
        if isinstance(model._actor, SampleActor):
            model._actor.forget_weights(sum(weight.numel() for weight in trainable(model.q_net).values()))
        self.acts_by_predict = bool(
            overridden(model, "predict") or overridden(policy, "obs_to_tensor") or policy_chooses(policy)
        )
        self.sets_own_rate, self.has_own_train = (
            bool(overridden(model, name)) for name in ("_update_learning_rate", "train")
        )
        self.steady, self.attributes, self.next_look = None, len(vars(model)), _NOW
        self.binding = Binding(policy, reason is None, bounded, lambda *given: model.compute_loss(*given))
        preconditions = self._sampler() is not None and policy.optimizer.param_groups[0].get("bias_factor")
        rescales = "rescaling" in self.stages and preconditions and not model.overrides_loss()
        self.binding.edges = edges_of(policy) if rescales else None
        return self.binding

    def start(self) -> None:
        """Catch up with all changes as `learn` begins, and check that training fits in memory."""
        model = self.model
        self.follow_aliases()
        self.follow_settings()
        self.adopt_buffer()
        copies = 1 + (not self.chains.bounded_step and not model.policy.optimizer.state) * 3
        copies += model.n_envs * (model.resample == "episode")
        check_training_memory(model.q_net, model.batch_size, self.entries, copies)
        self._bind()
        self.may_change = True
        self.has_own_methods = self._is_patched() or not type(model).__module__.startswith("sb3_lmc.")
        self.step_env = None if self.has_own_methods else unwatched.stepper(model)

    def _is_patched(self) -> bool:
        """Whether a method has been set on the model itself."""
        return any(inspect.isfunction(getattr(type(self.model), name, None)) for name in vars(self.model))

    def bound_learner(self) -> Learner | None:
        """The learner, if one is bound to the Q network as it now is."""
        model, binding = self.model, self.binding
        fits = binding is not None and model.q_net is binding.network and binding.can_act(model.policy)
        return binding.learner if binding is not None and fits else None

    def acting_learner(self) -> Learner:
        return self.bound_learner() or self._bind().learner

    def begin_rollout(self, has_callback: bool) -> Any:
        """Return the function that steps the env for `unwatched.collect`, or None if the rollout must be SB3's.

        Only a callback or a method of the user's is handed the model during `learn`. Without them, look for changes
        once a rollout or, with the compiled learner, once an episode has ended and each env has taken `_LOOK_STEPS`:
        a look costs as much as a light step.

        :param has_callback: Whether the rollout has one.
        """
        self.may_change = has_callback or self.has_own_methods
        if self.may_change or not self._is_settled():
            self.steady = None
        return None if self.may_change or self.model._waiting_checkpoints is None else self.step_env

    def _is_settled(self) -> bool:
        model, (episode, step) = self.model, self.next_look
        return model._waiting_checkpoints is not None and (model._episode_num < episode or model.num_timesteps < step)

    def stepping_learner(self) -> Learner:
        """`acting_learner` for a step of training, with no look for changes that `begin_rollout` has ruled out."""
        if self.steady is None or self.may_change or self.binding is None:
            self.steady, self.sample = self.acting_learner(), own_sampling(self.model)
        return self.steady

    def training_binding(self) -> Binding:
        """The binding for an update, made afresh if anything that it assumed has changed."""
        model, binding = self.model, self.binding
        self.follow_settings()
        known = vars(self.buffer)
        if model.replay_buffer is not self.buffer or (len(known), known.get("selector")) != (
            self.buffer_attributes,
            self.selector,
        ):
            self.adopt_buffer()
            return self._bind()
        if binding is None or binding is not self.binding:
            return self._bind()
        if self.may_change or not self._is_settled():
            if not binding.can_train(model.policy):
                return self._bind()
            self.next_look = (
                (model._episode_num + 1, model.num_timesteps + _LOOK_STEPS * model.n_envs) if binding.compiled else _NOW
            )
        named = model.q_net is binding.network and model.q_net_target is binding.target
        if len(vars(model)) > self.attributes and not self._is_patched():
            self.attributes = len(vars(model))
        return binding if named and len(vars(model)) == self.attributes else self._bind()

    def has_no_target(self) -> bool:
        """Whether targets come from the current weights."""
        settings = self.model._settings.flat
        return settings["target_update_gradient_steps"] == 1 and settings["tau"] == 1
