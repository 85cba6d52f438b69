"""`BaseDQN` implements SB3's interface, such as `learn`, `predict` and `save`, and delegates the work to its parts."""

import contextlib
import dataclasses
import inspect
import io
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule, set_random_seed
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize
from torch import Tensor

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.buffers.batches import Batches
from sb3_lmc.buffers.files import write_replay
from sb3_lmc.common.checks import InputError, choice, integer, known_names
from sb3_lmc.dqn import export
from sb3_lmc.dqn.actors import Actor, SampleActor, State
from sb3_lmc.dqn.batch_source import BatchSource, kind_of, shared_settings
from sb3_lmc.dqn.configuration import (
    NESTED,
    PERIODS,
    Configuration,
    Values,
    checked,
    fields_of,
    refuse_nested,
    replaced,
)
from sb3_lmc.dqn.generators import Generators
from sb3_lmc.dqn.learners import Learner, TorchLearner, UpdateRule
from sb3_lmc.dqn.learners.cache import LearnerCache, Needs, check_training_memory, chooses_actions
from sb3_lmc.dqn.learners.torch.learner import move_target, running_statistics
from sb3_lmc.dqn.learners.torch.losses import Minibatch, td_loss
from sb3_lmc.dqn.masks import checked_masks, keep_final_masks
from sb3_lmc.dqn.optimizers import OptimizerLink, follow_network, structure_of, usable_parameters
from sb3_lmc.dqn.policies import OUR_VERSION_OF, POLICIES
from sb3_lmc.dqn.policy_factory import PolicyFactory, check_random_shift, set_precision
from sb3_lmc.dqn.presets import Task, resolve
from sb3_lmc.dqn.recipes import Recipe
from sb3_lmc.dqn.shell import checkpoints, env_checks
from sb3_lmc.dqn.shell.arguments import Arguments, describe, takes
from sb3_lmc.dqn.shell.migrations import migrate
from sb3_lmc.dqn.shell.planning import relabelled
from sb3_lmc.dqn.shell.player import Player
from sb3_lmc.dqn.shell.reset_steps import WithoutResetSteps
from sb3_lmc.dqn.shell.single_env import SingleEnv, copied, quickest_step
from sb3_lmc.dqn.trainer import PROBE_SIZE, Round, Trainer
from sb3_lmc.dqn.watchdog import WarnOnce, Watchdog
from sb3_lmc.envs.vector import as_vec_env, has_attr, try_seed
from sb3_lmc.networks.action_head import choice_values, narrowed
from sb3_lmc.networks.any_network import as_arrays, as_learned, head_of, member_values, trainable
from sb3_lmc.networks.edits import Watch, overridden
from sb3_lmc.networks.q_network import Head
from sb3_lmc.optim import Sampler
from sb3_lmc.optim.tensors import derive_key
from sb3_lmc.persistence.evaluations import resume_evaluations
from sb3_lmc.persistence.interrupts import listening, uninterrupted
from sb3_lmc.persistence.saving import (
    PathOrFile,
    checked_model,
    open_for_saving,
    saved_parameters,
    setting_names,
    stamp_of,
)

Presets = dict[str, dict[str, Any]]

_PASSED_TO_SB3 = (
    "replay_buffer_class",
    "replay_buffer_kwargs",
    "tensorboard_log",
    "policy_kwargs",
    "verbose",
    "device",
)
_OBJECTS = ("policy", "q_net", "q_net_target", "replay_buffer", "lr_schedule", "exploration_schedule")
_EPSILONS = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction", "exploration_steps")
# The methods that `_collect_quickly` doesn't call, and the keys of an info that SB3 logs.
_SKIPPED = ("_sample_action", "_store_transition", "_update_info_buffer", "_update_current_progress_remaining")
_OF_EPISODES = frozenset({"episode", "is_success"})
_PLANNING_PERIOD = 100
# The attributes that are not saved, because `load` rebuilds them.
_UNSAVED = (
    *("_settings", "_generators", "_factory", "_source", "_optimizer", "_cache", "_trainer", "_player", "_watchdog"),
    *("_watch", "_adopted", "_overridden", "_own_epsilon", "_warn", "_reseeded", "_device_is_automatic", "_torn"),
    *("_waiting_checkpoints", "_saved_structure", "_quick_step", "_is_watched"),
    *("batch_norm_stats", "batch_norm_stats_target"),
)


class BaseDQN(DQN):
    """The base class of the five DQN agents. A subclass gives `presets`, and overrides any of the hooks.

    Each setting is an attribute, as in SB3, and may be assigned to at any time.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = POLICIES
    presets: ClassVar[Presets]
    """Each preset by name. One that is a plain dict lists its changes to "default"."""
    recipe: ClassVar[Recipe] = Recipe()
    sampler_class: ClassVar[type[Sampler] | None] = None

    _settings: Configuration
    # Detects edits to the settings and `_OBJECTS` since `_adopt_edits` last ran. None forces it to run again.
    _watch: Watch | None = None
    # While `learn` runs, the paths that wait for the next rollout. Otherwise None.
    _waiting_checkpoints: list[PathOrFile] | None = None
    # The function with which `_collect_quickly` steps the env. None outside `learn`, or if SB3's rollout is needed.
    _quick_step: Callable[[np.ndarray], Any] | None = None
    # Whether a callback or an overridden method may have run, and edited the model, since the last rollout began.
    _is_watched = True
    # Whether an exception ended `learn`, perhaps between a step of the env and the storing of it.
    _torn = False
    # The timesteps and episodes of a rollout that a callback stopped, which the next `learn` completes.
    _stopped_rollout: list[int] | None = None
    # A loaded model has an empty replay buffer, and makes no updates until this step.
    _refilled_at = 0
    # What `export` must know of the env, which a loaded model may not have: whether its images are transposed on their
    # way to the agent, and the shape of its masks.
    _transposes_images = False
    _mask_shape: list[int] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__doc__ and cls.__module__.startswith("sb3_lmc."):
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\n{describe(vars(cls.__init__)['arguments'])}"

    @takes(Arguments)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(BaseDQN.__init__).bind(self, *args, **kwargs)
        bound.apply_defaults()
        given, fields = bound.arguments | bound.arguments["unknown"], fields_of(*self.recipe.kinds)
        refuse_nested(self.recipe.kinds, given)
        known_names(
            f"{type(self).__name__} setting", given["unknown"].keys() - fields.keys(), setting_names(type(self))
        )
        policy, env = given["policy"], given["env"]
        if isinstance(policy, str):
            known_names("policy", [policy], self.policy_aliases)
        # SB3 would refuse combinations of actions, so the env is attached afterwards.
        passed = {name: given[name] for name in _PASSED_TO_SB3}
        super().__init__(OUR_VERSION_OF.get(policy, policy), None, _init_setup_model=False, **passed)  # type: ignore[arg-type]
        vars(self).update({name: given.get(name) for name in fields})
        self.preset = choice("preset", given["preset"], self.presets)
        self._device_is_automatic, self._warn = given["device"] == "auto", WarnOnce()
        if env is not None:
            self.env = self._wrap_env(maybe_make_env(env, self.verbose), self.verbose)
            self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
            self.n_envs, self._vec_normalize_env = self.env.num_envs, unwrap_vec_normalize(self.env)
            if policy == "CnnPolicy" and isinstance(self.observation_space, spaces.Dict):
                raise InputError(f"You must use `MultiInputPolicy` with a Dict observation space, not {policy}.")
        if given["_init_setup_model"]:
            self._apply_preset()  # now, so that a subclass's `_setup_model` sees the values
            self._setup_model()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None, "_quick_step": None}

    # The hooks of a new agent

    def make_actor(self) -> Actor:
        """The part that turns Q-values into actions. The policy has been built by now."""
        return self.recipe.actor(self._settings, self._trainer.parts, self._draw_member_now)

    def _head(self) -> Head:
        """Describes the network after the features extractor: its ensemble members, dueling, priors and noise."""
        return self.recipe.head(self._settings)

    def _make_optimizer(self, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        """The agent's sampler on these parameters, or Adam if it has none."""
        return self._optimizer.make(parameters, self.lr_schedule(1), self._generators.noise_seed, self._settings)

    def _draw_member(self, rng: np.random.Generator) -> int | None:
        """The chain or head that acts in a new episode, or None to act on the maximum over all of them."""
        return None

    def _draw_member_now(self, rng: np.random.Generator) -> int | None:
        """Looks the hook up at each call, since a user may set another."""
        return self._draw_member(rng)

    def _prepare(self, batches: Batches) -> None:
        """Override this to edit newly sampled batches in place. It runs after the agent's own changes to them."""

    def compute_loss(self, batch: Minibatch, rule: UpdateRule) -> tuple[Tensor, Tensor]:
        """Return the mean TD loss, and the mean of max Q at the episodes' first observations.

        The total loss is the first minus `rule.feel_good` times the second.
        A subclass that overrides this is trained in torch.

        :param batch: The transitions and their targets, as tensors.
        :param rule: The loss's settings for this update.
        """
        return td_loss(self.q_net, batch, rule)

    # Settings

    @classmethod
    def preset_keys(cls) -> set[str]:
        """The settings that the agent's presets give a value to."""
        return {name for values in cls.presets.values() for name in values}

    def resolved_settings(self) -> dict[str, Any]:
        """The value of each setting, by name. As arguments, they make the same agent again."""
        if "_settings" not in vars(self):
            self._apply_preset()
        elif "_trainer" in vars(self):
            self._follow_edits()
        return self._settings.attributes()

    def _apply_preset(self) -> None:
        """Give each setting that is still None the preset's value."""
        fields, kind = fields_of(*self.recipe.kinds), self.replay_buffer_class or EpisodeReplayBuffer
        given = {name: value for name in fields if (value := getattr(self, name)) is not None}
        given |= shared_settings(kind, self.replay_buffer_kwargs, given)
        if (layers := self.policy_kwargs.get("net_arch")) is not None:
            layers = checked(fields["net_arch"], layers)
            if checked(fields["net_arch"], given.setdefault("net_arch", layers)) != layers:
                self._warn("The policy takes its layers from `policy_kwargs`, and ignores `net_arch`. Give only one.")
            given["net_arch"] = layers
        factory = PolicyFactory(self.policy_class, self.policy_kwargs, self.observation_space, self.action_space)
        task = Task(
            self.observation_space,
            self.action_space,
            self.n_envs,
            factory.extractor(),
            kind_of(kind),
            edits_batches=bool(overridden(self, "_prepare")),
        )
        values = resolve(self.presets, self.preset, task)
        vars(self).update(
            {name: values[name] for name in values.keys() - fields.keys() if vars(self).get(name) is None}
        )
        self._hold(self._checked(values, given))
        self._warn_of(given, values)

    def _checked(self, values: Mapping[str, Any], given: Values) -> Configuration:
        """These values, with the `given` ones in their place."""
        values = replaced(values, given)
        if values.get("use_action_masks") is None and self.env is not None:
            values["use_action_masks"] = has_attr(self.env, "action_masks")
        settings = Configuration(self.recipe.kinds, values)
        self.recipe.check(settings)
        return settings

    def _hold(self, settings: Configuration) -> None:
        for name, value in settings.attributes().items():
            if name in NESTED and "_settings" in vars(self) and type(held := vars(self).get(name)) is dict:
                held.clear()  # A user may keep the dict, and edit it again.
                held |= value
            else:
                vars(self)[name] = value
        self._settings, self._stats_window_size = settings, settings.common.stats_window_size

    def _warn_of(self, given: Values, earlier: Mapping[str, Any]) -> None:
        for message in self.recipe.warnings(self._settings, self.policy_kwargs, given, earlier):
            self._warn(message)

    def _shape(self) -> dict[str, Any]:
        """All that the network is built from."""
        layers = self.policy_kwargs.get("net_arch")
        layers = self._settings.common.net_arch if layers is None else list(layers)
        head, numbering = self._head(), self._numbering()
        if numbering.groups or isinstance(self.action_space, spaces.Box):
            head = dataclasses.replace(head, levels=numbering.sizes, factored=bool(numbering.groups))
        return {**vars(head), "net_arch": layers, "preset": self.preset}

    def _numbering(self) -> ActionNumbers:
        settings = self._settings.common
        if settings.action_bins is not None and not isinstance(self.action_space, spaces.Box):
            raise InputError(f"`action_bins` cuts a Box into levels, and these are {self.action_space}. Leave it out.")
        return ActionNumbers(self.action_space, settings.action_bins, settings.action_heads)

    # Building

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = env_checks.without_text(as_vec_env(env, monitor_wrapper))
        env_checks.check_spaces(env)
        wrapped = DQN._wrap_env(env, verbose, monitor_wrapper)
        if isinstance(env, VecEnv):
            return wrapped
        return DQN._wrap_env(SingleEnv([lambda: wrapped.unwrapped.envs[0]]))  # type: ignore[attr-defined]

    def _setup_model(self) -> None:
        attributes = vars(self)
        if loading := "sb3_lmc_stamp" in attributes and "policy" not in attributes:
            migrate(attributes)
            given, saved = attributes.pop("_given", {}), dict(attributes)
            self._hold(self._checked(saved, given))
            self._warn_of(given, saved)
        elif "_settings" in attributes:  # A subclass may have assigned to some since.
            self._hold(self._checked(self._settings.values, self._settings.assigned(attributes)))
        else:
            self._apply_preset()
        settings = self._settings.common
        attributes.pop("_trainer", None)
        self._convert_train_freq()
        self._setup_lr_schedule()
        self._set_epsilon()
        if self.env is not None:
            self._transposes_images = export.transposes_images(self.env)
        self.set_random_seed(self.seed)
        self._generators, states = Generators(self.seed), attributes.pop("generator_states", None)
        self._reseeded = states is None or states["seed"] != self.seed
        if not self._reseeded:
            self._generators.load_state_dict(states)
        numbering = self._numbering()
        self._source = BatchSource(
            self.observation_space, self.action_space, numbering, self.n_envs, self.replay_buffer_kwargs
        )
        self.n_actions = self._source.n_actions
        if self.replay_buffer is None:
            kind = self.replay_buffer_class or EpisodeReplayBuffer
            self.replay_buffer = self._source.make(kind, settings, self.env, self.device)
        self._build_policy(loading)
        self._trainer, self._watchdog = Trainer(self._source, self._cache, self._n_updates), Watchdog()
        self._build_parts()
        self._player = Player(self.make_actor(), self.action_space, numbering)
        for part in () if loading else self._trainer.parts.values():
            part.watch(self.q_net)
        self._adopted = {name: attributes[name] for name in _OBJECTS}
        self._adopt_edits()
        self._cache.check()
        if (states := attributes.pop("part_states", None)) is not None:
            self._player.actor.load_state_dict(states.actor)
            self._trainer.load_state_dict(states.stages)
            # The rest waits for `set_parameters`: a subclass's `_setup_model` may yet change the policy.
            self._saved_structure = {"optimizer": states.optimizer, "layers": states.layers}
        if self.n_envs > (settings.target_update_interval or math.inf):
            self._warn(
                "The number of environments used is greater than the target network update interval "
                f"({self.n_envs} > {settings.target_update_interval}), so the target moves at each step of the envs."
            )

    def _build_policy(self, loading: bool) -> None:
        """Build the policy with its optimizer, on the device that suits its learner."""
        self._factory = PolicyFactory(self.policy_class, self.policy_kwargs, self.observation_space, self.action_space)
        self._factory.verbose = self.verbose >= 1
        if loading:
            self._factory.check_unchanged(self._built_with, self._shape(), "`load`")
        else:
            self._built_with: dict[str, Any] = self._shape()
        head = Head(**{name: value for name, value in self._built_with.items() if name in vars(Head())})
        self.policy = policy = self._factory.build(head, self._built_with["net_arch"], self.lr_schedule)
        self._create_aliases()
        self._optimizer = OptimizerLink(self.sampler_class, self._settings, self.policy_kwargs, self._warn)
        self._optimizer.install(policy, self._make_optimizer)
        self._cache = LearnerCache()
        self._cache.expect(policy, self._needs())
        if self._device_is_automatic and self._cache.obstacle() is None:
            self.device = torch.device("cpu")  # where the compiled learner is faster than a GPU
        policy.to(self.device).set_training_mode(False)

    def _build_parts(self) -> None:
        has_own_loss = overridden(self, "compute_loss")
        foreign = "the agent overrides `compute_loss`" if has_own_loss else self._foreign(subclass_will_do=True)
        seed = self._generators.noise_seed
        parts = self.recipe.parts(self._settings, seed, self._factory, self._trainer.parts, foreign)
        self._trainer.configure(self._settings, self._generators, parts)

    def _set_epsilon(self) -> None:
        settings = self._settings.common
        steps = settings.exploration_steps
        fraction = steps / max(self._total_timesteps, 1) if steps else settings.exploration_fraction
        # The fraction is a divisor. At 0, ε has its final value from the first step on.
        schedule = LinearSchedule(settings.exploration_initial_eps, settings.exploration_final_eps, fraction or 1e-12)
        self.exploration_schedule = self._own_epsilon = schedule

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the env and the global generators as SB3 does, and all that the agent draws from.

        :param seed: With None, nothing changes.
        """
        if seed is None:
            return
        set_random_seed(seed, using_cuda=self.device.type == "cuda")
        self.action_space.seed(seed)
        if self.env is not None and not try_seed(self.env, seed):
            self._warn("The vector env has no `seed` method that works, so `seed` fixes only the agent.")
        if "_trainer" in vars(self):
            self.seed = checked(fields_of(*self.recipe.kinds)["seed"], seed)
            self._generators, self._watch = Generators(self.seed), None
            self._optimizer.restart_noise(self.policy.optimizer, self._generators.noise_seed)
            self._build_parts()

    # Following the user's edits

    def _follow_edits(self) -> None:
        """Act on whatever has been assigned to or replaced: a setting, a network, the buffer or a method."""
        if self._watch is None or self._watch.changed():
            self._adopt_edits()

    @uninterrupted
    def _adopt_edits(self, afresh: bool = False) -> None:
        """Bring the parts up to date. With `afresh`, take the buffer for a new one: another model may have used it."""
        self._watch, attributes = None, vars(self)
        for name in ("q_net", "q_net_target"):  # The model and its policy each name these. The edited name wins.
            if attributes[name] is not self._adopted[name]:
                setattr(self.policy, name, attributes[name])
        self._create_aliases()
        self._adopted |= {name: attributes[name] for name in ("q_net", "q_net_target")}
        self._factory.adopt(self.policy)
        self._adopt_settings()
        settings, buffer, optimizer = self._settings, attributes.get("replay_buffer"), self.policy.optimizer
        if buffer is not None:
            self._source.check(buffer, settings.common, self.recipe.needs_own_replay(settings))
            parts, buffer.device = self._trainer.parts.values(), self.device
            if afresh or buffer is not self._source.buffer or self._generators.replay is not self._source.rng:
                self._source.take_over(buffer, self._generators.replay)
                for part in parts:
                    part.use_buffer(buffer)
            self._source.configure(settings.common, self.env)
        self._optimizer.write(optimizer, settings, self._current_progress_remaining)
        self._optimizer.set_rate(optimizer, self.lr_schedule(max(self._current_progress_remaining, 0)))
        check_random_shift(self.policy, settings.common.random_shift)
        set_precision(self.policy, settings.common.precision, self.device)
        self._player.configure(self._generators)
        self._inform_policy()
        self._cache.expect(self.policy, self._needs())
        self._overridden = {name for name in ("predict", "train", "_update_learning_rate") if overridden(self, name)}
        self._adopted = {name: attributes.get(name) for name in _OBJECTS}
        fixed = [name for name in self._optimizer.names if not callable(settings.values[name])]
        entries = [(attributes, [*settings.values, *_OBJECTS, "preset"]), (self._optimizer.group(optimizer), fixed)]
        dicts = [attributes[name] for name, value in settings.values.items() if type(value) is dict]
        entries += [] if buffer is None else [(vars(buffer), ["selector"])]
        self._watch = Watch(self.policy._modules, self.action_space, *dicts, entries=entries)

    def _inform_policy(self) -> None:
        """Tell `policy` what the agent plays with, so that it never plays without that in silence."""
        policy = self.policy._modules.get("_orig_mod") or self.policy  # inside `torch.compile`
        has_memory = bool(self._settings.values.get("memory")) and self._player.actor.exploit_remembers()
        vars(policy).update(use_action_masks=bool(self._settings.common.use_action_masks), has_memory=has_memory)

    def _adopt_settings(self) -> None:
        """Act on each setting that has been assigned to, on the model or in its sampler's param group."""
        earlier, attributes = self._settings, vars(self)
        for name in earlier.flat.keys() - earlier.values.keys() & attributes.keys():
            del attributes[name]
            refuse_nested(earlier.kinds, [name])
        if self.preset != self._built_with["preset"]:
            self.preset = self._built_with["preset"]
            raise InputError("A built model can't take another `preset`. Assign to its settings, or train a new model.")
        if not (assigned := earlier.assigned(attributes) | self._optimizer.edits(self.policy.optimizer)):
            return
        try:
            self._accept(assigned)
        except InputError:
            for name, value in assigned.items():  # Only what is wrong is undone.
                with contextlib.suppress(InputError):
                    self._accept({name: value})
            raise
        finally:
            self._act_on_changes(earlier)

    def _accept(self, assigned: Values) -> None:
        """Take these settings, or keep those that were last accepted."""
        earlier = self._settings
        try:
            for name, field in fields_of(*earlier.kinds).items():
                if name in assigned and assigned[name] is None and field.default is not None:
                    raise InputError(f"`{name}` can't be set to None. Give it a value.")
            self._hold(settings := self._checked(earlier.values, assigned))
            self._factory.check_unchanged(self._built_with, self._shape(), "a built model")
            check_random_shift(self.policy, settings.common.random_shift)
            if self.replay_buffer is not None:
                self._source.check(self.replay_buffer, settings.common, self.recipe.needs_own_replay(settings))
        except InputError:
            self._hold(earlier)
            raise

    def _act_on_changes(self, earlier: Configuration) -> None:
        settings, buffer = self._settings, self.replay_buffer
        changed = {name: value for name, value in settings.flat.items() if value != earlier.flat[name]}
        self._warn_of({name: value for name, value in changed.items() if type(value) is not dict}, earlier.values)
        if "buffer_size" in changed and buffer and buffer.buffer_size != max(self.buffer_size // self.n_envs, 1):
            self._warn("A replay buffer keeps its size, and ignores the new `buffer_size`. Give it to `load` instead.")
        # A schedule that the user has replaced at the same time wins.
        if "learning_rate" in changed and self.lr_schedule is self._adopted["lr_schedule"]:
            self._setup_lr_schedule()
        if changed.keys() & _EPSILONS and self.exploration_schedule is self._adopted["exploration_schedule"]:
            self._set_epsilon()
        if "seed" in changed and self.seed != self._generators.seed:
            self.set_random_seed(self.seed)
        if "use_action_masks" in changed and self._last_obs is not None:
            self._player.read_masks(self.env, bool(self._settings.common.use_action_masks))
        had_no_target, had = self._trainer.has_no_target, set(self._trainer.parts)
        self._build_parts()
        if had_no_target and not self._trainer.has_no_target:
            move_target(self.q_net, self.q_net_target, 1.0)
        if "resample" in changed or (had ^ self._trainer.parts.keys()) & {"explorer", "posterior"}:
            self._player.actor = self.make_actor()
        self._optimizer.write(self.policy.optimizer, settings, self._current_progress_remaining)

    # Choosing the learner

    @property
    def active_backend(self) -> str:
        """The learner that trains this model as it now is: "numba" or "torch"."""
        self._follow_edits()
        follow_network(self.policy, self.policy.optimizer is self._optimizer.own)
        return "torch" if self._cache.obstacle() else "numba"

    def _foreign(self, subclass_will_do: bool = False) -> str | None:
        """A phrase that names the user's own optimizer or replay buffer, or None if the agent has neither."""
        if self._optimizer.is_named:
            return f"the optimizer, {type(self.policy.optimizer).__name__}, is not the agent's own"
        buffer = vars(self).get("replay_buffer")
        if type(buffer) is EpisodeReplayBuffer or (subclass_will_do and kind_of(buffer) == "own"):
            return None
        return f"the replay buffer, {type(buffer).__name__}, is not the agent's own"

    def _needs(self) -> Needs:
        settings, loss = self._settings.common, self.compute_loss if overridden(self, "compute_loss") else None
        return Needs(settings.backend, settings.batch_size, loss, self._foreign())

    @uninterrupted
    def _choose_learner(self) -> None:
        self._adopt_edits()
        policy, actor, head = self.policy, self._player.actor, head_of(self.q_net)
        follow_network(policy, policy.optimizer is self._optimizer.own)
        self._cache.choose(self.verbose >= 1)
        if self._trainer.posterior is not None and policy.optimizer is not self._optimizer.own:
            self._warn("The deep preset has a sampler of its own, and ignores the optimizer that you gave the policy.")
        samples = head.members > 1 or head.sigma is not None or self._settings.common.resample == "episode"
        if (method := chooses_actions(policy)) and (samples or overridden(self, "make_actor")):
            self._warn(
                f"The policy overrides `{method}`, so it chooses the actions, and the agent's own way to explore is "
                "not used. Override `make_actor` on the agent instead."
            )
        self.batch_norm_stats = running_statistics(self.q_net)
        self.batch_norm_stats_target = running_statistics(self.q_net_target)
        if isinstance(actor, SampleActor):
            actor.forget_weights(sum(weight.numel() for weight in trainable(self.q_net).values()))

    def _acting_learner(self) -> Learner:
        self._follow_edits()
        if not self._cache.can_act():
            self._choose_learner()
        return self._cache.learner

    # Learning

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as SB3's DQN does. TensorBoard runs are named after the class by default.

        After Ctrl-C or an error the model can be saved and trained on. The next call starts new episodes.

        :param total_timesteps: The steps to take, over all envs.
        :param callback: Called at each step, as in SB3.
        :param log_interval: The episodes between logs.
        :param tb_log_name: The name of the TensorBoard run.
        :param reset_num_timesteps: Whether to count steps from 0, and so start the schedules and episodes afresh.
        :param progress_bar: Whether to show one.
        """
        steps, name = integer("total_timesteps", total_timesteps, at_least=0), tb_log_name or type(self).__name__
        try:
            self._waiting_checkpoints = []
            listening(super().learn, steps, callback, log_interval, name, reset_num_timesteps, progress_bar)
            if not self.remaining_timesteps and self._stopped_rollout is None:
                self._trainer.pause(self.q_net, averaged=True)  # A run may end without a call of `train`.
            waiting, self._waiting_checkpoints = self._waiting_checkpoints, None
        except BaseException:
            self._waiting_checkpoints, self._torn, self._last_obs = None, True, None
            raise
        finally:
            self._quick_step, self._is_watched = None, True
            self._trainer.pause(self.q_net)
            self._inform_policy()
        for path in waiting:
            self.write_checkpoint(path)
        self._check_progress(has_ended=True)
        return self

    @property
    def remaining_timesteps(self) -> int:
        """The steps that the last `learn` call had left. Training for exactly this many keeps schedules unchanged."""
        return max(self._total_timesteps - self.num_timesteps, 0)

    @uninterrupted
    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        env, buffer, resets = self.env, self.replay_buffer, reset_num_timesteps or self._last_obs is None
        if env is None or buffer is None:
            raise InputError("This model has no env to learn in. Pass `env=` to `load`, or call `set_env`.")
        if (held := getattr(buffer, "n_envs", self.n_envs)) != self.n_envs:
            raise InputError(f"The replay buffer holds {held} envs, and `learn` has {self.n_envs}. They must match.")
        if isinstance(buffer, EpisodeReplayBuffer):
            self.optimize_memory_usage = False  # SB3 would mark the last transition as terminal
        self._adopt_edits(afresh=True)
        settings = self._settings.common
        env_checks.check_scaling(self._vec_normalize_env, settings, "explorer" in self._trainer.parts)
        copies = 1 + 3 * (not self.policy.optimizer.state)
        copies += self.n_envs * (settings.resample == "episode")
        check_training_memory(self.q_net, settings.batch_size, self._source.entries, copies)
        self._choose_learner()
        if resets:
            self._source.end_episodes()
        if reset_num_timesteps or buffer.size() == 0:
            # A loaded model has no replay, and would overfit its first few transitions.
            self._refilled_at = 0 if reset_num_timesteps else self.num_timesteps + settings.learning_starts
            self._stopped_rollout = None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if resets or self._player.queues is None:
            self._player.begin_episodes(env, buffer)
        if resets:
            self._last_obs = copied(self._last_obs)
            env_checks.check_normaliser(env, self._vec_normalize_env, self._last_obs)
        self._player.read_masks(self.env, bool(self._settings.common.use_action_masks))
        self._transposes_images = export.transposes_images(env)
        if self._player.masks is not None and self._player.numbering.table is not None:
            self._mask_shape = list(np.shape(env.env_method("action_masks", indices=0)[0]))
        if settings.exploration_steps and self.exploration_schedule is self._own_epsilon:
            self._set_epsilon()  # SB3 asks the schedule by the share of the run that is left.
        self._needs_vec_normalize = bool(self._vec_normalize_env and self._vec_normalize_env.norm_obs)
        self._torn, self._player.step, self._player.memories = False, self.num_timesteps, None
        if self.num_timesteps == 0:
            self.exploration_rate = self.exploration_schedule(1.0)
        if self.num_timesteps:
            resume_evaluations(result[1], self.num_timesteps)
        self._quick_step = None if self._needs_sb3s_loop(env) else quickest_step(env)
        return result

    def _needs_sb3s_loop(self, env: VecEnv) -> bool:
        """Whether SB3's rollout is needed, because `_collect_quickly` would skip an override or a feature in use."""
        methods = [name for name in vars(self) if inspect.isfunction(getattr(type(self), name, None))]
        return bool(
            not type(self).__module__.startswith("sb3_lmc.")
            or overridden(self, *methods, *_SKIPPED)
            or overridden(DQN, "collect_rollouts", *_SKIPPED)
            or overridden(self.policy, "set_training_mode")
            or self.action_noise is not None
            or self.use_sde
            or isinstance(env.unwrapped, SubprocVecEnv)
        )

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, train_freq: TrainFreq, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        """As in SB3. But if a callback stops it, the last step is still stored, and the next call ends the rollout.

        :param env: The envs to step.
        :param callback: Called at each step.
        :param train_freq: How many steps or episodes to collect.
        """
        self._trainer.resume(self.q_net)
        if "train" in self._overridden:
            self._follow_own_train()
        while self._waiting_checkpoints:
            self.write_checkpoint(self._waiting_checkpoints.pop(0))
        counts_steps, stopped = train_freq.unit is TrainFrequencyUnit.STEP, self._stopped_rollout
        self._is_watched = self._quick_step is None or type(callback) is not ConvertCallback or bool(callback.callback)
        is_own = env is self.env and kwargs.get("replay_buffer") is self.replay_buffer
        if is_own and not self._is_watched and stopped is None and (counts_steps or self.n_envs == 1):
            return self._collect_quickly(self._quick_step, train_freq, kwargs.get("log_interval"))
        collect = super().collect_rollouts
        if isinstance(env.unwrapped, SubprocVecEnv):  # an unread answer would put a worker a step ahead for good
            collect = uninterrupted(collect)
        steps, episodes = stopped or (0, 0)  # Updates then fall on the same steps as in a run that never stopped.
        left, rest = (
            train_freq.frequency - (steps // env.num_envs if counts_steps else episodes),
            RolloutReturn(0, 0, True),
        )
        if left > 0:
            rest = collect(env, callback, TrainFreq(left, train_freq.unit), *args, **kwargs)
        steps, episodes, self._stopped_rollout = steps + rest.episode_timesteps, episodes + rest.n_episodes, None
        if not rest.continue_training:  # The env has taken the step, and SB3 has dropped it.
            step = callback.locals
            self._update_info_buffer(step["infos"], step["dones"])
            names = ("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos")
            self._store_transition(*(step[name] for name in names))
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            self._episode_num += (ended := int(step["dones"].sum()))
            self._stopped_rollout = [steps, episodes + ended]
        return RolloutReturn(steps, episodes, rest.continue_training)

    def _collect_quickly(self, step_env: Any, train_freq: TrainFreq, log_interval: int | None) -> RolloutReturn:
        """A faster rollout for runs with no callback. It skips the callback's `locals`, and the `_SKIPPED` hooks."""
        if not self._cache.can_train((self._episode_num, self.num_timesteps // self.n_envs)):
            self._choose_learner()
        if not self._cache.compiled:  # The compiled learner leaves the mode alone.
            self.policy.set_training_mode(False)
        counts_steps, steps, episodes = train_freq.unit is TrainFrequencyUnit.STEP, 0, 0
        n_envs, buffer, numbering, learner = (
            self.n_envs,
            self.replay_buffer,
            self._player.numbering,
            self._cache.learner,
        )
        while (steps if counts_steps else episodes) < train_freq.frequency:
            numbers = self._act(learner, self.learning_starts)
            new_obs, rewards, dones, infos = step_env(numbering.actions(numbers))
            self.num_timesteps += n_envs
            steps += 1
            if not _OF_EPISODES.isdisjoint(itertools.chain(*infos)):
                self._update_info_buffer(infos, dones)
            ended = self._store(buffer, numbers, new_obs, rewards, dones, infos, through_sb3=False)
            self._current_progress_remaining = 1.0 - self.num_timesteps / self._total_timesteps
            self._on_step()
            for _ in range(ended):
                episodes += 1
                self._episode_num += 1
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
        return RolloutReturn(steps * n_envs, episodes, True)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the envs, and their numbers for the buffer."""
        self._trainer.resume(self.q_net)  # for a subclass with a `collect_rollouts` of its own
        numbers = self._act(self._acting_learner(), learning_starts)
        return self._player.numbering.actions(numbers), numbers

    def _act(self, learner: Learner, learning_starts: int) -> np.ndarray:
        step, warms_up = self.num_timesteps, self._settings.common.random_warmup
        epsilon = None if step < learning_starts and warms_up else self.exploration_rate
        predict = self.predict if self._cache.policy_acts or "predict" in self._overridden else None
        return self._player.act(self._last_obs, self._last_episode_starts, step, learner, epsilon, predict)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        self._store(replay_buffer, buffer_action, new_obs, reward, dones, infos, through_sb3=True)

    def _store(
        self, buffer: Any, actions: Any, new_obs: Any, rewards: Any, dones: np.ndarray, infos: Any, through_sb3: bool
    ) -> int:
        """Store one step of each env, and return how many episodes it ended.

        :param through_sb3: Whether a step that ends an episode goes to the next class's `_store_transition`.
        """
        self._last_episode_starts, normaliser = dones, self._vec_normalize_env
        earned = rewards if normaliser is None else normaliser.get_original_reward()
        buffer = self._player.observe(self.num_timesteps, earned, dones, infos, self.env, buffer)
        ended = len(dones) - dones.tolist().count(False)
        is_plain = normaliser is None and isinstance(self.replay_buffer, EpisodeReplayBuffer)
        if not is_plain or (ended and (through_sb3 or type(new_obs) is not np.ndarray)):
            self._store_as_sb3(buffer, actions, copied(new_obs), rewards, dones, infos)
            return ended
        # SB3 copies every observation, which it needs to do only to put a final one in its place.
        next_obs = new_obs.copy() if ended else new_obs
        for env in dones.nonzero()[0].tolist() if ended else ():
            if (final := infos[env].get("terminal_observation")) is not None:
                next_obs[env] = final
        buffer.add(self._last_obs, next_obs, actions, rewards, dones, infos)
        self._last_original_obs, self._last_obs = self._last_obs, copied(new_obs)
        return ended

    @uninterrupted
    def _store_as_sb3(self, buffer: Any, actions: Any, new_obs: Any, rewards: Any, dones: Any, infos: Any) -> None:
        normaliser = self._vec_normalize_env
        if normaliser is None or normaliser.norm_obs or normaliser is self.env:
            return super()._store_transition(buffer, actions, new_obs, rewards, dones, infos)
        # Only rewards are normalised. SB3 would store observations from inside the wrappers that stack or turn them.
        try:
            self._vec_normalize_env = None
            super()._store_transition(buffer, actions, new_obs, normaliser.get_original_reward(), dones, infos)
        finally:
            self._vec_normalize_env = normaliser

    def _on_step(self) -> None:
        if self._settings.common.target_update_interval and self.target_update_interval:
            super()._on_step()
        else:
            self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
            self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make `gradient_steps` updates, each on `batch_size` transitions."""
        if self.num_timesteps >= self._refilled_at and gradient_steps > 0:
            self._update(gradient_steps, batch_size)
        if self.num_timesteps >= self._total_timesteps and self._waiting_checkpoints is not None:
            self._trainer.pause(self.q_net, averaged=True)  # here, so that callbacks see the mean when training ends

    def _update(self, count: int, batch_size: int) -> None:
        self._follow_edits()
        if not self._cache.can_train(
            None if self._is_watched else (self._episode_num, self.num_timesteps // self.n_envs)
        ):
            self._choose_learner()
        trainer, optimizer, remaining = self._trainer, self.policy.optimizer, self._current_progress_remaining
        self._follow_temperature()
        if "_update_learning_rate" in self._overridden:
            self._update_learning_rate(optimizer)
        else:
            rate, warmup = self.lr_schedule(max(remaining, 0)), self._settings.common.warmup_updates
            self._optimizer.set_rate(
                optimizer, rate * (self._n_updates + 1) / warmup if self._n_updates < warmup else rate
            )
        round_ = Round(
            self._vec_normalize_env,
            batch_size,
            remaining,
            self._prepare,
            self._is_watched,
            self._waiting_checkpoints is not None,
        )
        try:
            trainer.updates = self._n_updates
            trainer.train(count, round_, vars(self).get("_logger"))
        finally:
            self._n_updates = trainer.updates
        self._check_progress()

    def _follow_temperature(self) -> None:
        """Give the sampler a scheduled `inverse_temperature`, unless the user has put a value in its param group."""
        if callable(self._settings.values.get("inverse_temperature")):
            if self._optimizer.edits(self.policy.optimizer):  # `_watch` leaves out a value that changes by itself.
                self._adopt_edits()
            self._optimizer.write(self.policy.optimizer, self._settings, self._current_progress_remaining)

    def _follow_own_train(self) -> None:
        """If a subclass's `train` has updated the weights without ours, say what it leaves out, and move the target."""
        count, self._trainer.updates = self._n_updates - self._trainer.updates, self._n_updates
        if not count and self._trainer.latest is None and any(w.grad is not None for w in self.q_net.parameters()):
            count = max(self.gradient_steps, 1)
        if count > 0:
            self._follow_edits()
            self._follow_temperature()
            if left_out := self._trainer.follow_others(count, self.q_net, self.q_net_target):
                self._warn(
                    f"{type(self).__name__} overrides `train`, and so leaves out {', '.join(left_out)}. "
                    "Turn those off, or override `compute_loss` instead."
                )

    def _check_progress(self, has_ended: bool = False) -> None:
        """Warn if the agent is stuck. `has_ended` says that `learn` is about to return."""
        watchdog, latest, episodes = self._watchdog, self._trainer.latest, self.ep_info_buffer or ()
        if self._episode_num >= watchdog.next_episode:
            watchdog.note_episodes(self._episode_num, episodes)
        if latest is not None and watchdog.is_due(self.num_timesteps - self.learning_starts, has_ended):
            observations = latest.read(latest.rows[:PROBE_SIZE])
            values = self._acting_learner().values(observations)
            searches = self.recipe.seeks_rare_rewards(self._settings)
            watchdog.check(self._source.buffer, episodes, observations, values, searches)
        if has_ended and (advice := self._player.actor.advice()):
            watchdog.say("advice", advice)

    def dump_logs(self) -> None:
        """Write the log, including the statistics that show whether the agent is exploring."""
        logger, optimizer = self.logger, self.policy.optimizer
        if isinstance(optimizer, Sampler) and (ratio := optimizer.noise_to_drift()) >= 0:
            logger.record("train/noise_to_drift", ratio)
        if logger.output_formats:
            found = self._player.actor.statistics() | self._trainer.statistics(self._acting_learner)
            for name, value in found.items():
                logger.record(name, value)
        if logger.output_formats or type(logger) is not Logger:
            super().dump_logs()
        else:  # Nothing would read the averages.
            logger.dump(self.num_timesteps)

    # Predicting

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State]:
        """The action for an observation, or the actions for a batch.

        :param observation: One observation, or a batch.
        :param state: What the last call returned. It holds what lasts for an episode, such as Bootstrapped DQN's head.
        :param episode_start: For each observation, whether it begins an episode, so that its `state` is drawn afresh.
            With `memory=True`, a deterministic call needs this or `state`.
        :param deterministic: Be greedy on `q_values`. Otherwise explore as in training, with the newest weights.
        :param action_masks: The legal actions. A model that was trained with masks needs them.
        """
        self._follow_edits()
        if self._settings.common.use_action_masks and action_masks is None:
            raise InputError(
                "This model was trained with action masks. Pass `action_masks=` to `predict`, and evaluate it with "
                "`evaluate_policy` or `MaskableEvalCallback` from `sb3_contrib.common.maskable`."
            )
        return self._player.predict(
            self._cache, self.exploration_rate, observation, state, episode_start, deterministic, action_masks
        )

    def member_q_values(self, observation: Any, action_masks: np.ndarray | None = None) -> np.ndarray:
        """Each chain's or head's Q-values, as (members, batch, actions). Their spread is the agent's uncertainty.

        :param observation: One observation, or a batch.
        :param action_masks: The legal actions. With `advantage_learning`, the values depend on which are legal.
        """
        self._follow_edits()
        if (posterior := self._trainer.posterior) is not None and posterior.counts.states:
            return posterior.q(self._batch_of(observation), TorchLearner(self.policy)).swapaxes(0, 1).astype(np.float32)
        return self._network_values(observation, action_masks)

    def q_draws(self, observation: Any, n_draws: int = 100) -> np.ndarray:
        """Samples of Q from the deep preset's posterior, as (draws, batch, actions). The agent is not changed.

        The differences between actions have nearly the exact posterior's spread. Q itself has too little spread if
        the problem has cycles and `gamma` is near 1.

        :param observation: One observation, or a batch.
        :param n_draws: How many to make.
        """
        self._follow_edits()
        if (posterior := self._trainer.posterior) is None:
            raise InputError('Only `preset="deep"` samples a posterior. For an ensemble, use `member_q_values`.')
        count, rate = integer("n_draws", n_draws, at_least=1), self.lr_schedule(1.0)
        return posterior.draws(self._batch_of(observation), TorchLearner(self.policy), count, rate)

    def _batch_of(self, observation: Any) -> Any:
        return as_arrays(self.policy.obs_to_tensor(observation)[0])

    def _network_values(self, observation: Any, action_masks: np.ndarray | None) -> np.ndarray:
        self.policy.set_training_mode(False)
        with torch.no_grad(), as_learned(self.q_net):
            values = member_values(self.q_net, self.policy.obs_to_tensor(observation)[0]).cpu()
        masks = None
        if action_masks is not None:
            masks = torch.as_tensor(checked_masks(action_masks, values.shape[1], self._player.numbering))
        groups = self._player.numbering.groups
        values = narrowed(values, getattr(self.q_net, "advantage", 0.0), masks, groups)
        return choice_values(values, masks, groups).numpy()

    def q_values(self, observation: Any, action_masks: np.ndarray | None = None) -> np.ndarray:
        """The deployed policy's values, as (batch, actions), in the env's units. One observation is a batch of one.

        They are the mean over the chains or heads, or the deep preset's noise-free Q.
        With factored heads, the last axis lists each dimension's choices in turn. A choice's value is that of the
        best action that includes it.

        :param observation: One observation, or a batch.
        :param action_masks: The legal actions. With `advantage_learning`, the values depend on which are legal.
        """
        self._follow_edits()
        return self._network_values(observation, action_masks).mean(0)

    def export(
        self,
        path: str | os.PathLike[str],
        vec_normalize: VecNormalize | str | os.PathLike[str] | None = None,
        memory_size: int | None = None,
    ) -> None:
        """Write one file that acts as `predict(deterministic=True)` does, and runs without sb3_lmc or SB3.

        The file is checked against `predict` first. If anything fails, an earlier file at `path` is kept.

        :param path: Ends in ".onnx" for ONNX, ".pt2" for `torch.export`, or ".pt" for TorchScript.
        :param vec_normalize: The `VecNormalize` of training, or the file that it saved, which is unpickled. By default
            it is the env's.
        :param memory_size: With `memory=True`, how many different states of an episode the file can remember. The
            default is 4096.
        """
        self._follow_edits()
        normaliser = self._vec_normalize_env if vec_normalize is None else vec_normalize
        masks = self._mask_shape or [self.n_actions] if self._settings.common.use_action_masks else None
        source = export.Source(
            self.policy,
            self._player.actor,
            self.predict,
            self._player.numbering,
            self.replay_buffer,
            export.statistics_of(normaliser, self.observation_space, vars(self).get("_needs_vec_normalize")),
            self._transposes_images if self.env is None else export.transposes_images(self.env),
            masks,
        )
        export.write(source, path, memory_size)

    def plan(self, reward_fn: Callable[[Any, Any, Any], float], gradient_steps: int = 20_000) -> Self:
        """A new agent for another reward, trained on this model's replay alone. It takes no step in the env.

        :param reward_fn: The reward of one transition, from its observation, its action and its next observation.
        :param gradient_steps: The updates that the new agent makes.
        """
        gradient_steps = integer("gradient_steps", gradient_steps, at_least=1)
        if self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs:
            raise InputError("`plan` learns from raw observations. Train without `VecNormalize`'s `norm_obs`.")
        buffer, packed = relabelled(self.replay_buffer, self._player.numbering, reward_fn), io.BytesIO()
        self.save(packed)
        agent = type(self).load(packed, device=self.device)
        agent.replay_buffer, agent._n_updates, agent._refilled_at, agent._current_progress_remaining = buffer, 0, 0, 1.0
        period = agent._settings.common.target_update_gradient_steps or _PLANNING_PERIOD
        agent._hold(
            agent._checked(agent._settings.values, {"target_update_gradient_steps": period} | self.recipe.offline)
        )
        agent._setup_model()  # fresh weights
        agent.train(gradient_steps, agent.batch_size)
        return agent

    # Saving and loading

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_UNSAVED]

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model with its parts' states. If that fails, an earlier file at `path` is kept.

        :param path: A path, which gets the suffix ".zip" if it has none, or an open file.
        :param exclude: Attributes to leave out.
        :param include: Attributes to save that SB3 leaves out by default.
        """
        self._follow_edits()
        self.sb3_lmc_stamp, self.generator_states = stamp_of(self), self._generators.state_dict()
        # SB3 pickles a namespace, where a dict might go through JSON and lose its tuples and whole-number keys.
        states = {"actor": self._player.actor.state_dict(), "stages": self._trainer.state_dict()}
        self.part_states = SimpleNamespace(**states, **structure_of(self.policy))
        try:
            with open_for_saving(path, ".zip") as file:
                super().save(file, exclude, include)
        finally:
            del self.part_states, self.generator_states

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a model as SB3 does. This unpickles, so load only files that you trust.

        :param path: What `save` wrote.
        :param env: The env to train in. A model that only predicts needs none.
        :param device: Where the networks go.
        :param custom_objects: Values to use in place of saved attributes, which are then not unpickled.
        :param print_system_info: Whether to print the versions that saved the model, and the present ones.
        :param force_reset: Whether the next `learn` resets the env.
        :param kwargs: Settings that replace the saved ones.
        """
        custom, fields = dict(custom_objects or {}), fields_of(*cls.recipe.kinds)
        refuse_nested(cls.recipe.kinds, [*kwargs, *custom])
        source = checked_model(cls, path, kwargs.keys() - fields.keys())
        # None keeps the saved value, except where it has a meaning of its own.
        keeps = {*fields, *cls.preset_keys()} - {"seed", "use_action_masks"}
        kwargs = {name: value for name, value in kwargs.items() if value is not None or name not in keeps}
        given = {name: value for name, value in (custom | kwargs).items() if name in fields}
        for name in itertools.chain(*PERIODS, NESTED):  # `_setup_model` merges these with the saved ones.
            custom.pop(name, None), kwargs.pop(name, None)
        model = super().load(source, env, device, custom, print_system_info, force_reset, _given=given, **kwargs)
        model._trainer.pause(model.q_net)
        return model

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3. If targets come from the current weights, the online network is also returned as the target."""
        self._follow_edits()
        parameters = super().get_parameters()
        if self._trainer.has_no_target:
            parameters["policy"].update(self.q_net.state_dict(prefix="q_net_target."))
        return parameters

    @uninterrupted
    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """As in SB3, whose DQN's weights it takes too. The agent's own settings win over those in the optimizer.

        :param load_path_or_dict: A saved model, or what `get_parameters` gave.
        :param exact_match: Whether to refuse parameters that leave out any of the model's.
        :param device: Where a file's tensors are loaded.
        """
        given = (
            load_path_or_dict if isinstance(load_path_or_dict, dict) else saved_parameters(load_path_or_dict, device)
        )
        self._follow_edits()
        structure = vars(self).pop("_saved_structure", None)
        super().set_parameters(
            usable_parameters(self.policy, given, exact_match, structure, self.gamma), exact_match, device
        )
        self._optimizer.write(self.policy.optimizer, self._settings, self._current_progress_remaining)
        if self._reseeded:
            self._optimizer.restart_noise(self.policy.optimizer, self._generators.noise_seed)
        self._cache.clear()  # Loading a state replaces the optimizer's tensors, and an env may do that in mid-run.
        self._adopt_edits()

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Save the replay buffer, with a checksum. If that fails, an earlier file at `path` is kept.

        :param path: A path or an open file.
        """
        with open_for_saving(path, ".pkl") as file:
            write_replay(file, self.replay_buffer)  # type: ignore[arg-type]

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Load a replay buffer of ours or of SB3's. This unpickles, so load only files that you trust.

        :param path: What `save_replay_buffer` wrote.
        :param truncate_last_traj: Whether a `HerReplayBuffer` ends the episodes that were in progress.
        """
        self._follow_edits()
        buffer = self._source.load(path, self._settings.common, self.recipe.needs_own_replay(self._settings), self.env)
        if isinstance(buffer, HerReplayBuffer) and truncate_last_traj:
            buffer.truncate_last_trajectory()
        self.replay_buffer, self._refilled_at = buffer, 0
        self._adopt_edits()

    def save_checkpoint(self, path: PathOrFile) -> None:
        """Save the model, its replay and its env in one file. If that fails, an earlier file at `path` is kept.

        Called during `learn`, as by a callback or a signal handler, it writes when the next rollout begins or `learn`
        returns: until then the env may be a step ahead of the replay buffer.

        :param path: Gets the suffix ".ckpt" if it has none.
        """
        if self._waiting_checkpoints is not None:
            self._waiting_checkpoints.append(path)
        else:
            self.write_checkpoint(path)

    def write_checkpoint(self, path: PathOrFile) -> None:
        """Write a checkpoint at once. During `learn`, call this only as a rollout begins or as training ends.

        :param path: Gets the suffix ".ckpt" if it has none.
        """
        if self.env is None:
            raise InputError("A checkpoint holds the env, and this model has none. Call `set_env`, or use `save`.")
        self.save(packed := io.BytesIO())
        if self._settings.common.use_action_masks:
            keep_final_masks(self.env)
        header = {"num_timesteps": self.num_timesteps, "total_timesteps": self._total_timesteps}
        header |= {"classes": self.sb3_lmc_stamp["classes"]}
        waiting = None if self._player.queues is None else self._player.queues.state_dict()
        checkpoints.write(path, header, packed, self.replay_buffer, waiting, self.policy, self.env, self._torn)

    @classmethod
    def load_checkpoint(
        cls, path: PathOrFile, env: GymEnv | None = None, device: torch.device | str = "auto", **settings: Any
    ) -> Self:
        """Load a checkpoint. Go on with `model.learn(model.remaining_timesteps, reset_num_timesteps=False)`.

        This unpickles, so load only files that you trust.

        :param path: What `save_checkpoint` wrote.
        :param env: An env built like the saved one, to be put into the saved state. It keeps its own monitor files and
            worker processes. By default the saved env is rebuilt, in this process and without monitor files.
        :param device: Where the networks go.
        :param settings: Settings that replace the saved ones, as for `load`.
        """
        if "buffer_size" in settings:
            raise InputError("A checkpoint's replay buffer keeps its size. Leave `buffer_size` out.")
        checkpoint = checkpoints.Checkpoint(path, cls)
        env = checkpoint.rebuilt_env() if env is None else env
        model = cls.load(checkpoint.model, env, device, force_reset=False, **settings)
        assert model.env is not None
        model.replay_buffer = checkpoint.replay(model.env)
        if checkpoint.waiting is not None:
            model._player.queues = WithoutResetSteps(model.replay_buffer, checkpoint.waiting)
        model._adopt_edits()
        if model._settings.common.use_action_masks:
            keep_final_masks(model.env)
        if not checkpoint.restore(model.env, model.policy):
            model._last_obs = None
            # With the run's own seed the env would repeat the run's first episodes.
            try_seed(model.env, derive_key(model._generators.noise_seed, model.num_timesteps) % 2**31)
        return model
