"""Asking any kind of policy for its actions in several envs at once."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_lmc.certificates.normalization import normalizer_of
from sb3_lmc.certificates.tabulating import tabulate, takes_masks
from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.vector import has_attr
from sb3_lmc.episodic.stepping import Stepper, finite_states
from sb3_lmc.tabular.base import check_tables
from sb3_lmc.tabular.wrappers import vector_changers


class Player:
    """A plain function of one observation."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy

    def act(self, stepper: Stepper, slots: Sequence[int], steps: list[int]) -> list[Any]:
        """The actions in the envs `slots`. `steps` has every env's step within its episode."""
        return [self._policy(stepper.observations[slot]) for slot in slots]

    @contextlib.contextmanager
    def seeded(self, rng: np.random.Generator) -> Iterator[None]:
        """While this lasts, the policy's own randomness comes from `rng`."""
        yield


class TablePlayer(Player):
    """A table of steps and states."""

    def __init__(self, policy: Any, env: VecEnv, horizon: int | None, rng: np.random.Generator) -> None:
        index = finite_states(env)
        if index is None or horizon is None or not isinstance(env.action_space, spaces.Discrete):
            raise InputError(
                f"The policy is a {type(policy).__name__}, and a table needs finite states, actions and steps. "
                "Give an SB3 model, or a function of the observation."
            )
        check_tables(horizon, index.n_states, int(env.action_space.n))
        cuts = tabulate(policy, index, env.action_space, horizon).cumsum(axis=2)
        self._cuts, self._state_of = cuts / cuts[..., -1:], index.state_of
        self._first, self._rng = env.action_space.start, rng

    def act(self, stepper: Stepper, slots: Sequence[int], steps: list[int]) -> list[Any]:
        rows = (self._cuts[steps[slot], self._state_of(stepper.observations[slot])] for slot in slots)
        return [self._first + row.searchsorted(self._rng.random(), "right") for row in rows]


class ModelPlayer(Player):
    """Anything with SB3's `predict`. Its `state` is carried, and it is given masks if it takes them."""

    def __init__(self, policy: Any, env: VecEnv, deterministic: bool) -> None:
        self._policy, self._deterministic = policy, deterministic
        self._masked = takes_masks(policy) and has_attr(env, "action_masks")
        self._memory: dict[int, Any] = {}

    def act(self, stepper: Stepper, slots: Sequence[int], steps: list[int]) -> list[Any]:
        batch, starts = stepper.batch(), np.array(steps) == 0
        masks = np.array(stepper.env.env_method("action_masks")) if self._masked else None
        if self._deterministic:
            actions = self._predict(-1, slice(None), batch, starts, masks)
            return [actions[slot] for slot in slots]
        # SB3's DQN tosses one coin for a whole batch, which would tie the episodes to one another.
        return [self._predict(slot, slice(slot, slot + 1), batch, starts, masks)[0] for slot in slots]

    def _predict(self, key: int, part: slice, batch: Any, starts: np.ndarray, masks: np.ndarray | None) -> Any:
        if isinstance(batch, dict):
            shown: Any = {name: array[part] for name, array in batch.items()}
        else:
            shown = tuple(array[part] for array in batch) if isinstance(batch, tuple) else batch[part]
        extra = {} if masks is None else {"action_masks": masks[part]}
        actions, self._memory[key] = self._policy.predict(
            shown, state=self._memory.get(key), episode_start=starts[part], deterministic=self._deterministic, **extra
        )
        return actions

    @contextlib.contextmanager
    def seeded(self, rng: np.random.Generator) -> Iterator[None]:
        if self._deterministic or not isinstance(own := getattr(self._policy, "action_space", None), spaces.Space):
            yield
            return
        # SB3's DQN draws its random actions from its action space.
        self._policy.action_space = copy.deepcopy(own)
        self._policy.action_space.seed(int(rng.integers(2**31)))
        try:
            yield
        finally:
            self._policy.action_space = own


class Renormalised(Player):
    """A player that sees the raw observations through statistics of its own, or through none."""

    def __init__(self, player: Player, env: VecEnv, statistics: VecNormalize | None) -> None:
        self._player, self._statistics, self._view = player, statistics, Stepper(env)
        self._undone = normalizer_of(env)
        if self._undone and (outer := vector_changers(env)[0]) != type(self._undone).__name__:
            raise InputError(
                f"A policy needs other observations than the env's VecNormalize gives, but {outer} is around that. "
                "Make VecNormalize the outermost wrapper, or give `vec_normalize=True` and `other_vec_normalize=True`."
            )

    def act(self, stepper: Stepper, slots: Sequence[int], steps: list[int]) -> list[Any]:
        raw = self._undone.get_original_obs() if self._undone else stepper.batch()
        self._view.show(self._statistics.normalize_obs(raw) if self._statistics else raw)
        return self._player.act(self._view, slots, steps)

    def seeded(self, rng: np.random.Generator) -> Any:
        return self._player.seeded(rng)


def player_for(
    policy: Any,
    env: VecEnv,
    horizon: int | None,
    deterministic: bool,
    rng: np.random.Generator,
    statistics: VecNormalize | None,
) -> Player:
    """The player for an SB3 model or policy, a function or a table, whose observations `statistics` normalises."""
    if hasattr(policy, "predict"):
        player: Player = ModelPlayer(policy, env, deterministic)
    else:
        player = Player(policy) if callable(policy) else TablePlayer(policy, env, horizon, rng)
    return player if statistics is normalizer_of(env) else Renormalised(player, env, statistics)
