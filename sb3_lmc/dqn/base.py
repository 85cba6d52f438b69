"""The shell: SB3's protocol of `learn`, `predict`, `save` and hooks, around the parts that do the work."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Never, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, Schedule, TrainFreq
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, unwrap_vec_normalize
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor

from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.buffers.batches import Batches
from sb3_lmc.common.checks import DivergenceError, InputError, choice, integer, known_names
from sb3_lmc.dqn import acting, assembly, checkpoint, collecting, planning, replays, restoring, unwatched
from sb3_lmc.dqn.actors import Actor, SampleActor, State
from sb3_lmc.dqn.explorer import Explorer, ExplorerActor
from sb3_lmc.dqn.generators import Generators
from sb3_lmc.dqn.losses import Minibatch, td_loss
from sb3_lmc.dqn.migrations import migrate
from sb3_lmc.dqn.policies import OUR_VERSION_OF, POLICIES, Head, member_values
from sb3_lmc.dqn.presets import Settings
from sb3_lmc.dqn.recipes import Recipe
from sb3_lmc.dqn.settings import CHECKS, Configuration, describe_settings, fields_of
from sb3_lmc.dqn.single_env import SingleEnv
from sb3_lmc.dqn.spaces import check_spaces, without_text
from sb3_lmc.dqn.trainer import Trainer
from sb3_lmc.dqn.update_rule import UpdateRule
from sb3_lmc.dqn.wiring import Wiring
from sb3_lmc.optim import Sampler
from sb3_lmc.persistence.evaluations import resume_evaluations
from sb3_lmc.persistence.interrupts import listening, uninterrupted
from sb3_lmc.persistence.saving import PathOrFile, checked_model, open_for_saving, read_member, setting_names

__all__ = ["BaseDQN", "DivergenceError"]


def _draw_member(model: "BaseDQN", rng: np.random.Generator) -> int | None:
    """Looks the hook up at each call, since a user may set another."""
    return model._draw_member(rng)


class BaseDQN(DQN):
    """The base class of the five DQN agents. A subclass gives `presets`, and overrides any of the hooks."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = POLICIES
    presets: ClassVar[dict[str, Settings]]
    """Each preset's values. Those of "default" fill in what the others leave out, or a Langevin agent's "classic"."""
    recipe: ClassVar[Recipe] = Recipe()
    sampler_class: ClassVar[type[Sampler] | None] = None

    # Each setting is an attribute, as in SB3, and may be changed between updates.
    target_update_gradient_steps: int
    exploration_steps: int
    random_warmup: bool
    net_arch: list[int] | None
    double_q: bool
    dueling: bool
    loss: str
    even_replay: bool
    prioritized_replay: bool
    priority_exponent: float
    importance_exponent: float | Schedule
    layer_norm: bool
    input_code: str
    normalize_rewards: bool
    best_share: float
    advantage_learning: float
    resample: str
    use_action_masks: bool | None
    backend: str
    precision: str
    stats_window_size: int
    pair_statistics = False  # only the Langevin agents take it

    _settings: Configuration
    _generators: Generators
    _actor: Actor
    _explorer: Explorer | None
    _wiring: Wiring
    _trainer: Trainer
    _own_settings: tuple[str, ...] = ()
    # While `learn` runs, the paths that wait for the next rollout. Otherwise None.
    _waiting_checkpoints: list[PathOrFile] | None = None
    # Whether an exception ended `learn`, perhaps between a step of the env and the storing of it.
    _torn = False
    # The timesteps and episodes of a rollout that a callback stopped, which the next `learn` completes.
    _stopped_rollout: list[int] | None = None
    # The step until which a loaded model only collects, and the step that was last stored.
    _refilled_at = _stored_at = 0
    _last_masks: np.ndarray | None = None
    # While an overridden `predict` chooses a training step's actions, the memories of its episodes.
    _acting_memories: list[Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__doc__ and cls.__module__.startswith("sb3_lmc."):
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\n{describe_settings(cls.recipe.kinds)}"

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float | None = None,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        preset: str = "default",
        target_update_gradient_steps: int | None = None,
        exploration_steps: int | None = None,
        random_warmup: bool | None = None,
        net_arch: list[int] | None = None,
        double_q: bool | None = None,
        dueling: bool | None = None,
        layer_norm: bool | None = None,
        input_code: str | None = None,
        loss: str | None = None,
        advantage_learning: float | None = None,
        normalize_rewards: bool | None = None,
        best_share: float | None = None,
        even_replay: bool | None = None,
        prioritized_replay: bool = False,
        priority_exponent: float | None = None,
        importance_exponent: float | Schedule | None = None,
        resample: str = "step",
        use_action_masks: bool | None = None,
        backend: str = "auto",
        precision: str = "float32",
        **unknown: Never,
    ) -> None:
        given, fields = assembly.arguments(dict(locals())), fields_of(self.recipe.kinds)
        known_names(f"{type(self).__name__} setting", unknown.keys() - fields.keys(), setting_names(type(self)))
        if isinstance(policy, str):
            known_names("policy", [policy], self.policy_aliases)
        passed = (
            "replay_buffer_class",
            "replay_buffer_kwargs",
            "tensorboard_log",
            "policy_kwargs",
            "verbose",
            "device",
        )
        # SB3 would refuse combinations of actions, so the env is attached afterwards.
        kind: Any = OUR_VERSION_OF.get(policy, policy)  # type: ignore[arg-type]
        super().__init__(kind, None, _init_setup_model=False, **{name: given[name] for name in passed})  # type: ignore[arg-type]
        self._take_settings(given)
        self.preset = choice("preset", preset, self.presets)
        self._device_is_automatic = device == "auto"
        if env is not None:
            self.env = self._wrap_env(maybe_make_env(env, verbose), verbose)
            self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
            self.n_envs, self._vec_normalize_env = self.env.num_envs, unwrap_vec_normalize(self.env)
            if policy == "CnnPolicy" and isinstance(self.observation_space, spaces.Dict):
                raise InputError(f"You must use `MultiInputPolicy` with a Dict observation space, not {policy}.")
        if _init_setup_model:
            self._given = assembly.apply_preset(self)  # now, so that a subclass's `_setup_model` sees the values
            self._setup_model()

    # The hooks of a new agent

    def make_actor(self) -> Actor:
        """The part that turns Q-values into actions. The policy has been built by now."""
        if self._explorer is not None:
            return ExplorerActor(self._explorer)
        noise_size = getattr(getattr(self.q_net, "q_net", None), "noise_size", 0)
        return SampleActor(functools.partial(_draw_member, self), noise_size, self.resample == "episode")

    def _head(self) -> Head:
        """What this agent puts after the features extractor."""
        return self.recipe.head(self._settings)

    def _make_optimizer(self, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        return assembly.make_optimizer(self, parameters)

    def _draw_member(self, rng: np.random.Generator) -> int | None:
        """The member that acts in a new episode, or None to act on the maximum over members."""
        return None

    def _prepare(self, batches: Batches) -> None:
        """Add what the agent supplies to freshly drawn batches."""
        self._trainer.prepare(batches)

    def compute_loss(self, batch: Minibatch, rule: UpdateRule) -> tuple[Tensor, Tensor]:
        """The mean TD loss, and the mean best value of the first observations, which `rule.feel_good` rewards.

        A subclass that overrides this is trained in torch.

        :param batch: The transitions and their targets, as tensors.
        :param rule: The loss's settings for this update.
        """
        return td_loss(self.q_net, batch, rule)

    def overrides_loss(self) -> bool:
        """Whether `compute_loss` is the user's, so that torch must train the model."""
        return getattr(self.compute_loss, "__func__", None) is not BaseDQN.compute_loss

    # Settings and parts

    def _take_settings(self, arguments: dict[str, Any]) -> None:
        """Keep the settings among a constructor's `locals()` as attributes, which `_setup_model` will check."""
        fields = fields_of(self.recipe.kinds)
        own = tuple(name for name in arguments if name in CHECKS and name not in fields)
        self._own_settings += own
        vars(self).update({name: arguments[name] for name in (*fields, *own) if name in arguments})

    @classmethod
    def preset_keys(cls, preset: str) -> set[str]:
        """The settings that a preset gives a value to.

        :param preset: One of `presets`.
        """
        return {*cls.presets["default"], *cls.presets[choice("preset", preset, cls.presets)]}

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = without_text(env)
        check_spaces("A DQN agent", env)
        wrapped = DQN._wrap_env(env, verbose, monitor_wrapper)
        if isinstance(env, VecEnv):
            return wrapped
        return DQN._wrap_env(SingleEnv([lambda: wrapped.unwrapped.envs[0]]))  # type: ignore[attr-defined]

    def _setup_model(self) -> None:
        loading = "sb3_lmc_stamp" in vars(self) and "policy" not in vars(self)
        if loading:
            migrate(vars(self))
        elif not {"_settings", "_given"} & vars(self).keys():
            self._given = assembly.apply_preset(self)
        self._numbering = ActionNumbers(self.action_space)
        self.n_actions = self._numbering.count
        if self.use_action_masks is None and self.env is not None:
            self.use_action_masks = self.env.has_attr("action_masks")
        assembly.check_settings(self)
        assembly.warn_of_unused(self, vars(self).pop("_given", {}))
        self._convert_train_freq()
        self._setup_lr_schedule()
        vars(self).pop("_wiring", None)
        self.set_random_seed(self.seed)
        self._generators, saved = Generators(self.seed), vars(self).pop("generator_states", None)
        self._reseeded = saved is None or saved["seed"] != self.seed
        if not self._reseeded:
            self._generators.load_state_dict(saved)
        if self.replay_buffer is None:
            self.replay_buffer = replays.make_buffer(self)
        if loading:
            assembly.check_shape(self, self._built_with, "`load`")
        else:
            self._built_with: dict[str, Any] = assembly.shape_of(self)
        own_optimizer = assembly.build_policy(self, self._built_with)
        self._create_aliases()
        self._explorer = assembly.build_explorer(self, self._built_with)
        self._actor, self._wiring = self.make_actor(), Wiring(self, own_optimizer)
        self._trainer = Trainer(self, self._wiring)
        restoring.restore_parts(self, vars(self).pop("part_states", None))

    def _adopt_buffer(self) -> None:
        self._wiring.adopt_buffer()

    @property
    def active_backend(self) -> str:
        """The learner that trains this model as it now is: "numba" or "torch"."""
        return "torch" if self._wiring.obstacle() else "numba"

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the env and the global generators as SB3 does, and all that the agent draws from.

        :param seed: With None, nothing changes.
        """
        super().set_random_seed(seed)
        if seed is not None and "_wiring" in vars(self):
            self.seed = CHECKS["seed"]("seed", seed)
            self._generators = Generators(self.seed)
            self._wiring.reseed()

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
                self._trainer.pause(averaged=True)  # A run may end without a call of `train`.
            waiting, self._waiting_checkpoints = self._waiting_checkpoints, None
        except BaseException:
            self._waiting_checkpoints, self._torn, self._last_obs, self._acting_memories = None, True, None, None
            raise
        finally:
            self._trainer.pause()
        for path in waiting:
            checkpoint.write_checkpoint(self, path)
        self._trainer.check_progress(has_ended=True)
        return self

    @property
    def remaining_timesteps(self) -> int:
        """What is left of the last `learn` call. Learning exactly this much keeps schedules on their course."""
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
        resets = reset_num_timesteps or self._last_obs is None
        collecting.before_setup(self, reset_num_timesteps, resets)
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        collecting.after_setup(self, resets)
        if self.num_timesteps:
            resume_evaluations(result[1], self.num_timesteps)
        return result

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, train_freq: TrainFreq, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        """SB3's, except that a step at which a callback stops is stored, and the next call completes its rollout.

        :param env: The envs to step.
        :param callback: Called at each step.
        :param train_freq: How many steps or episodes to collect.
        """
        self._trainer.resume()
        self._trainer.follow_other_training()
        while self._waiting_checkpoints:
            checkpoint.write_checkpoint(self, self._waiting_checkpoints.pop(0))
        step = self._wiring.begin_rollout(type(callback) is not ConvertCallback or callback.callback is not None)
        is_own = env is self.env and kwargs.get("replay_buffer") is self.replay_buffer
        if step is not None and is_own and self._stopped_rollout is None:
            return unwatched.collect(self, step, train_freq, kwargs.get("log_interval"))
        collect = super().collect_rollouts
        if isinstance(env.unwrapped, SubprocVecEnv):  # an unread answer would put a worker a step ahead for good
            collect = uninterrupted(collect)
        return collecting.collect(self, collect, env, callback, train_freq, *args, **kwargs)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the envs, and their numbers for the buffer."""
        self._trainer.resume()  # for a subclass with a `collect_rollouts` of its own
        numbers = acting.act(self, self.random_warmup and self.num_timesteps < learning_starts)
        return self._numbering.actions(numbers), numbers

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        collecting.store(self, replay_buffer, buffer_action, new_obs, reward, dones, infos, super()._store_transition)

    def _on_step(self) -> None:
        if self.target_update_gradient_steps == 0:
            super()._on_step()
        else:
            self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
            self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make `gradient_steps` updates, each on `batch_size` transitions."""
        if self.num_timesteps >= self._refilled_at and gradient_steps > 0:
            self._trainer.train(gradient_steps, batch_size)
        if self.num_timesteps >= self._total_timesteps and self._waiting_checkpoints is not None:
            self._trainer.pause(averaged=True)  # here, so that callbacks see the mean when training ends

    def dump_logs(self) -> None:
        """Write the log, with the signs of whether the agent explores."""
        self._trainer.log()
        if self.logger.output_formats or type(self.logger) is not Logger:
            super().dump_logs()
        else:  # Nothing would read the averages.
            self.logger.dump(self.num_timesteps)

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
        :param deterministic: Be greedy on `q_values`. Otherwise explore as in training, with the newest weights.
        :param action_masks: The legal actions. A model that was trained with masks needs them.
        """
        return acting.predict(self, observation, state, episode_start, deterministic, action_masks)

    def member_q_values(self, observation: Any) -> np.ndarray:
        """Each chain's or head's Q-values, as (members, batch, actions). Their spread is the agent's uncertainty.

        :param observation: One observation, or a batch.
        """
        self._wiring.follow_aliases()
        self.policy.set_training_mode(False)
        with torch.no_grad():
            values = member_values(self.q_net, self.policy.obs_to_tensor(observation)[0]).cpu().numpy()
        for stage in self._wiring.stages.values():
            values = stage.in_env_units(values, self.q_net)
        return values

    def q_values(self, observation: Any) -> np.ndarray:
        """The mean over members, as (batch, actions). A single observation counts as a batch of one.

        :param observation: One observation, or a batch.
        """
        return self.member_q_values(observation).mean(0)

    def plan(self, reward_fn: Callable[[Any, Any, Any], float], gradient_steps: int = 20_000) -> Self:
        """A new agent for another reward, trained on this model's replay alone. It takes no step in the env.

        :param reward_fn: The reward of one transition, from its observation, its action and its next observation.
        :param gradient_steps: The updates that the new agent makes.
        """
        return planning.plan(self, reward_fn, integer("gradient_steps", gradient_steps, at_least=1))

    # Saving and loading

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *restoring.UNSAVED]

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model with its parts' states. If that fails, an earlier file at `path` stays whole.

        :param path: A path, which gets the suffix ".zip" if it has none, or an open file.
        :param exclude: Attributes to leave out.
        :param include: Attributes to save that SB3 leaves out by default.
        """
        with restoring.states_attached(self), open_for_saving(path, ".zip") as file:
            super().save(file, exclude, include)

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
        source = checked_model(cls, path, kwargs)
        given = {
            name: value for name, value in kwargs.items() if value is not None or name not in cls.preset_keys("default")
        }
        saved = read_member(source, "data", f"{source} is damaged.") if given else None
        settings = cls.recipe.implied_by(given, saved) | given
        model = super().load(source, env, device, custom_objects, print_system_info, force_reset, **settings)
        assembly.warn_of_unused(model, given)
        model._trainer.pause()
        return model

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3. A target network that is copied after every step is given as the online one, which it equals."""
        self._wiring.follow_aliases()
        parameters = super().get_parameters()
        if self._wiring.has_no_target():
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
        super().set_parameters(
            restoring.usable_parameters(self, load_path_or_dict, exact_match, device), exact_match, device
        )
        self._wiring.configure_optimizer(self._reseeded)

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Save the replay buffer, with a checksum. If that fails, an earlier file at `path` stays whole.

        :param path: A path or an open file.
        """
        restoring.save_replay(self, path)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Load a replay buffer of ours or of SB3's. This unpickles, so load only files that you trust.

        :param path: What `save_replay_buffer` wrote.
        :param truncate_last_traj: Whether a `HerReplayBuffer` ends the episodes that were in progress.
        """
        restoring.load_replay(self, path, truncate_last_traj)

    def save_checkpoint(self, path: PathOrFile) -> None:
        """Save the model, its replay and its env in one file. If that fails, an earlier file at `path` stays whole.

        Called during `learn`, as by a callback or a signal handler, it writes when the next rollout begins or `learn`
        returns: until then the env may be a step ahead of the replay buffer.

        :param path: Gets the suffix ".ckpt" if it has none.
        """
        if self._waiting_checkpoints is not None:
            self._waiting_checkpoints.append(path)
        else:
            checkpoint.write_checkpoint(self, path, self._torn)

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
        return checkpoint.read_checkpoint(cls, path, env, device, settings)
