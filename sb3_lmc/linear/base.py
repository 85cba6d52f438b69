"""The SB3 algorithm behind every linear agent. An agent adds only how it draws an episode's plan."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Never, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv

from sb3_lmc.common.checks import InputError, choice, flag, integer, number
from sb3_lmc.episodic.algorithm import EpisodicAlgorithm
from sb3_lmc.episodic.collector import Episode
from sb3_lmc.episodic.states import split_batch
from sb3_lmc.episodic.stepping import env_attribute
from sb3_lmc.linear.backward import greedy_actions
from sb3_lmc.linear.basis import Basis
from sb3_lmc.linear.features import MAX_FEATURES, FourierFeatures, FunctionFeatures
from sb3_lmc.linear.planner import Plan, Planner
from sb3_lmc.linear.policy import LinearPolicy
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.mdp.outcomes import check_size, finite_array, read_range

MAX_TABLE_CELLS = 10**7
MIN_RIDGE = 1e-16
# The greatest bonus, noise or temperature, so that none of them overflows by itself.
MAX_SCALE = 1e20

Features = str | np.ndarray | Sequence[Any] | Callable[[Any, Any], Any]


class LinearAlgorithm(EpisodicAlgorithm):
    """Least-squares value iteration: before each episode, ridge regressions from the last step back to the first.

    With features φ and targets y, each step's ridge estimate is ŵ = Λ⁻¹ Σ φ y, where Λ = λI + Σ φφᵀ. Rewards are
    divided by the width of `reward_range`, so bonuses, noise and temperatures don't depend on their scale.

    :param features: "one_hot", "fourier", an (S, A, d) array, or a function `features(observation, action)` that
        returns d numbers. By default the env's own `features`, else one-hot, else Fourier features of a Box.
    :param ridge: λ, the weight of ‖w‖² in the regression. By default it is 1/(2H)² for a horizon H, so that the prior
        covers every return. With `per_step=False` it is 0.01. For the Langevin agents it is 0.02, because they mix
        slowly under a wider prior.
    :param per_step: One weight vector for each step. If False, a single one is fitted to the data of all steps.
    :param reward_range: The least and the greatest mean reward of a step. By default the range of the env's model, or
        else (0, 1), widened to hold every reward seen.
    :param normalize_features: Rescale the features, so that no setting depends on their units.
    :param n_features: Fourier features for each action.
    :param bandwidth: The distance over which Fourier features generalise, as one number or one for each entry of the
        observation. The unit is half the entry's range, or 1 if it has no range.
    """

    policy_aliases: ClassVar[dict[str, Any]] = {"LinearPolicy": LinearPolicy}
    policy: LinearPolicy
    ridge: Any
    features: Any
    reward_range: Any
    # Whether the agent's rule makes sense with one weight vector for all steps.
    _can_pool: ClassVar[bool] = True

    def __init__(
        self,
        policy: str | type[LinearPolicy] = "LinearPolicy",
        env: GymEnv | str | None = None,
        features: Features | None = None,
        *,
        ridge: float | None = None,
        per_step: bool = True,
        horizon: int | None = None,
        reward_range: Sequence[float] | None = None,
        normalize_features: bool = True,
        n_features: int = 64,
        bandwidth: float | Sequence[float] | np.ndarray = 1.0,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Never,
    ) -> None:
        super().__init__(policy, env, horizon, stats_window_size, tensorboard_log, verbose, seed, device, **unknown)
        self.features, self.ridge, self.per_step, self.reward_range = features, ridge, per_step, reward_range
        self.normalize_features, self.n_features, self.bandwidth = normalize_features, n_features, bandwidth
        # Kept only while it is needed: the values of a function on few states are stored instead.
        self._feature_function: Any = None
        self._fingerprint: str | None = None
        if _init_setup_model:
            self._setup_model()

    # What an agent provides

    def _check_settings(self) -> None:
        """Check the agent's own settings, and replace each with its plain value."""

    def _default_ridge(self) -> float:
        return max(1 / (2 * self.horizon) ** 2, MIN_RIDGE) if self.per_step else 0.01

    def _draw_plan(self, start: Any) -> Plan:
        """The plan for an episode that begins in the state `start`, from `self._planner.fit`."""
        raise NotImplementedError

    # Setting up

    def _setup_agent(self) -> None:
        name = type(self).__name__
        self.ridge = number("ridge", self._default_ridge() if self.ridge is None else self.ridge, at_least=MIN_RIDGE)
        self.per_step = flag("per_step", self.per_step)
        if not (self.per_step or self._can_pool):
            raise InputError(f"{name} is defined only with a weight vector for each step. Leave `per_step=True`.")
        self.normalize_features = flag("normalize_features", self.normalize_features)
        self.n_features = integer("n_features", self.n_features, at_least=1)
        self.bandwidth = finite_array("bandwidth", self.bandwidth).tolist()
        if self.reward_range is not None:
            self.reward_range = read_range(self.reward_range)
        if self.state_index is None and self.observation_space.shape is None:
            raise InputError(
                f"{name} can't read {self.observation_space}. Wrap the env in `gymnasium.wrappers.FlattenObservation`."
            )
        self._check_settings()
        # On loading, `_set_state` brings the features.
        if not self._saved:
            self._create_planner(self._new_basis(), self.reward_range or self._model_reward_range())

    def _read_env(self, *args: Any) -> None:
        super()._read_env(*args)
        # Too many states to number in 64 bits: take the observations as vectors.
        if self.state_index is not None and self.state_index.n_states >= 2**63:
            self.state_index = None

    def _new_basis(self) -> Basis:
        features, index, space = self.features, self.state_index, self.observation_space
        if features is None:
            own = env_attribute(self.env, "features")
            features = own if callable(own) or np.ndim(own) == 3 else "fourier" if index is None else "one_hot"
        self._fingerprint = _fingerprint(features)
        if callable(features):
            function: Any = FunctionFeatures(features, self._env_actions)
        elif isinstance(features, str) and features == "fourier":
            if not isinstance(space, spaces.Box):
                raise InputError(f"Fourier features need Box observations, not {space}. Give other `features`.")
            count = integer("n_features", self.n_features, at_most=MAX_FEATURES // self.n_actions)
            waves = FourierFeatures.draw_waves(space, count, self.bandwidth, self.rng)
            function = FourierFeatures(waves, self.n_actions)
        else:
            if index is not None:
                check_size(self.horizon if self.per_step else 1, index.n_states, self.n_actions, MAX_TABLE_CELLS)
            return Basis.of_table(features, index, self.n_actions, self.normalize_features)
        basis = Basis.of_function(function, space, index, self.n_actions, self.normalize_features)
        self._feature_function = features if isinstance(basis.function, FunctionFeatures) else None
        return basis

    @property
    def _env_actions(self) -> range:
        return range(int(self.action_space.start), int(self.action_space.start) + self.n_actions)

    def _model_reward_range(self) -> tuple[float, float]:
        mdp = env_attribute(self.env, "mdp")
        return mdp.reward_range if isinstance(mdp, FiniteMDP) and not mdp.unbounded_noise else (0.0, 1.0)

    def _create_planner(self, basis: Basis, reward_range: tuple[float, float]) -> None:
        self._planner = Planner(basis, self.state_index, self.horizon, self.per_step, self.ridge, reward_range)
        self.policy = self.policy_class(self.observation_space, self.action_space, self._planner)  # type: ignore
        self._fitted_with = json.dumps(self._fixed_settings())

    # Learning

    def learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> Self:
        """Explore for `total_timesteps` more steps. The arguments are SB3's, and the regressions carry on."""
        # Settings may have been assigned since the last call.
        self._check_settings()
        self._require_fit(self._fitted_with)
        return super().learn(total_timesteps, *args, **kwargs)

    def _key(self) -> int:
        """The name of a fresh stream of noise for the kernels."""
        return int(self.rng.bit_generator.random_raw()) >> 1

    def _explore(self, episode: Episode) -> int:
        plan, step = episode.memo, len(episode.actions)
        if plan is None:
            plan = episode.memo = self._planner.exploring = self._draw_plan(episode.states[0])
            if plan.q is not None:
                plan.actions = greedy_actions(plan.q.reshape(-1, self.n_actions), self._key()).reshape(len(plan.q), -1)
        if plan.actions is not None:
            return plan.actions.item(step if self.per_step else 0, episode.states[-1])
        return greedy_actions(self._planner.values(plan, step, episode.states[-1:]), self._key()).item()

    def _learn_from(self, episode: Episode) -> None:
        if not math.isfinite(sum(episode.rewards)):
            raise InputError("The env paid a reward that is NaN or infinite. Rewards must be finite numbers.")
        if self.reward_range is None:
            self._planner.cover(min(episode.rewards), max(episode.rewards))
        self._planner.add(episode)

    def q_values(self, observation: Any, step: int = 0, deterministic: bool = True) -> np.ndarray:
        """The action values of one observation or a batch, of shape (batch, actions), in the env's units.

        :param observation: One observation, or a batch as a VecEnv gives it.
        :param step: The step within the episode, from 0.
        :param deterministic: The ridge estimate. If False, the values of the latest training episode, with its bonus or
            noise.
        """
        step = integer("step", step, at_least=0, at_most=self.horizon - 1)
        states = [self._read(one) for one in split_batch(self.observation_space, observation)[0]]
        plan = self._planner.plan(deterministic)
        return self._planner.values(plan, step, states) * plan.scoring.unit

    # Saving and loading

    def _fixed_settings(self) -> dict[str, Any]:
        """What the stored sums depend on."""
        names = ("horizon", "n_actions", "ridge", "per_step", "normalize_features", "n_features", "bandwidth")
        fixed = {name: getattr(self, name) for name in names}
        fixed["n_states"] = self.state_index and self.state_index.n_states
        return fixed | {"features": self._fingerprint if self.features is None else _fingerprint(self.features)}

    def _require_fit(self, settings: str) -> None:
        fixed = self._fixed_settings()
        for name, earlier in json.loads(settings).items():
            if fixed[name] != earlier:
                raise InputError(
                    f"The model was fitted with `{name}` = {earlier}, not {fixed[name]}. That can't change once "
                    "it is built: keep it, or start a new model."
                )

    def _get_state(self) -> dict[str, Any]:
        return self._planner.state_dict() | {"settings": self._fitted_with}

    def _set_state(self, state: dict[str, Any]) -> None:
        if "gram" not in state:
            raise InputError("These are not the parameters of a linear agent.")
        self._require_fit(state["settings"])
        if not state["tabulated"] and callable(self.features):
            self._feature_function = self.features
        basis = Basis.from_state_dict(state, self._feature_function, self._env_actions)
        self._create_planner(basis, self.reward_range or tuple(state["reward_range"].tolist()))
        self._planner.load_state_dict(state)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_planner", *([] if isinstance(self.features, str) else ["features"])]


def _fingerprint(features: Any) -> str:
    """A short text that tells one `features` setting from another."""
    if isinstance(features, str):
        return choice("features", features, ("one_hot", "fourier"))
    if callable(features):
        return "a function"
    return f"the array {hashlib.sha256(finite_array('features', features).tobytes()).hexdigest()[:8]}"
