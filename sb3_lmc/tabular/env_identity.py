"""The identity of a tabular agent's environment: which env gave its counts, and what is assumed of it."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

from stable_baselines3.common.vec_env import VecEnv

from sb3_lmc.common.checks import InputError, flag
from sb3_lmc.episodic.algorithm import EpisodicAlgorithm
from sb3_lmc.episodic.stepping import time_limit
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.mdp.outcomes import read_range
from sb3_lmc.persistence.saving import setting_names
from sb3_lmc.tabular import env_description, known_model, random_streams
from sb3_lmc.tabular.assumptions import Assumptions, default_facts


class EnvBoundAlgorithm(EpisodicAlgorithm):
    """Resolves an agent's assumptions, and detects a change to its settings or its env since it gathered its counts."""

    _numbers_boxes = True
    _reward_free: ClassVar[bool] = False
    _certifies: ClassVar[bool] = False
    policy: Any
    n_states: int
    episodes: int = 0
    reward_range: Any
    reward_noise: bool
    stationary: bool
    simulate: bool
    read_model: bool
    fixed_start: bool | None
    terminates: bool | None
    outcome_rewards: bool | None
    _configured: dict[str, str]
    # The last `learn` found the env changed in place. The next checks again, in case that was undone.
    _env_in_doubt = False
    # Why the env that gave earlier counts could not be shown to be this one. The certificate lists it as an assumption.
    _unconfirmed_env: str | None = None

    def _trusted_model(self, tested: bool) -> tuple[FiniteMDP | None, str]:
        """The env's model, or else the reason why there is none."""
        if self.env is None or not self.read_model:
            return None, "`read_model` is False"
        try:
            return known_model.read_model(self.env, self.horizon, tested, self._horizon_is_guessed), ""
        except known_model.NoModelError as error:
            return None, str(error)

    def _settle_assumptions(self) -> FiniteMDP | None:
        """Fill in the settings that are None, from the env's model if it can be used. Return that model."""
        for name in ("reward_noise", "stationary", "simulate", "read_model"):
            setattr(self, name, flag(name, getattr(self, name)))
        model, obstacle = self._trusted_model(tested=self.simulate)
        if model is None and self.simulate and self.env is not None:
            raise InputError(f"`simulate` needs a model, but {obstacle}. Use `simulate=False` to step the env.")
        self._model_id = self._present_model = model and known_model.fingerprint(model, not self._reward_free)
        self._origin = self._present = (
            None if self.env is None else env_description.describe(self.env, model is not None)
        )
        self._other_env: str | None = None
        if self._certifies and self._present and (reason := env_description.mixture(self._present, model is not None)):
            self._other_env = (
                f"The envs' counts can't be pooled, because {reason}. Build them all alike, or use one env. If they "
                "do behave alike, say so with `set_env(env, same_env=True)`."
            )
        if model is not None and self._certifies and not (self.simulate or known_model.is_vouched_for(self.env)):
            self._fill_open_settings(None, known_model.NOT_VOUCHED_FOR)
        else:
            self._fill_open_settings(model, obstacle)

        noise = self.reward_noise and not self._reward_free
        self._assumptions = Assumptions(
            self.horizon,
            self.n_states,
            self.n_actions,
            self._reward_free,
            (0.0, 1.0) if self._reward_free else self.reward_range,
            noise,
            self.stationary,
            bool(self.fixed_start),
            bool(self.terminates),
            self.outcome_rewards or noise,
        )
        if model is not None and (contradiction := self._assumptions.against_model(model)):
            raise InputError(contradiction)
        return model

    def _fill_open_settings(self, model: FiniteMDP | None, obstacle: str) -> None:
        if self.reward_range is not None:
            self.reward_range = read_range(self.reward_range)
        borrowed: dict[str, str] = getattr(self, "_borrowed", {})
        if self.env is not None and not self.episodes:
            # Settings that were read from an earlier env's model need not hold for this one. If the agent has counts,
            # `_take_origin` checks the new env instead.
            for name in [name for name, value in borrowed.items() if repr(getattr(self, name)) == value]:
                setattr(self, name, None)
            borrowed = {}
        facts = default_facts(model, self._reward_free)
        left_open = [name for name in (*facts, "reward_range") if getattr(self, name) is None]
        if self.reward_range is None and not self._reward_free:
            if model is None:
                raise InputError(f"Give `reward_range`, as (least, greatest). It can't be looked up: {obstacle}.")
            self.reward_range = model.reward_range
        for name, default in facts.items():
            setattr(self, name, flag(name, default if name in left_open else getattr(self, name)))
        self._borrowed = borrowed | {name: repr(getattr(self, name)) for name in left_open}

    def _settings(self) -> dict[str, str]:
        return {name: repr(getattr(self, name, None)) for name in setting_names(type(self)) - {"policy", "env"}}

    @contextlib.contextmanager
    def _reconfiguring(self, same_env: bool = False) -> Iterator[None]:
        """Apply a changed setting or env as `load` would. If it is refused, the agent stays as it was."""
        state, before = self._get_state(), dict(vars(self))
        try:
            yield
            self._read_env(self.env, self._encoding)
            self._setup_agent()
            state["same_env"] = same_env or self.env is before["env"]
            self._set_state(state | {"origin": self._origin} if same_env else state)
        except InputError:
            vars(self).update(before)
            raise

    def set_env(self, env: Any, force_reset: bool = True, same_env: bool = False) -> None:
        """Continue in another copy of the env. If it may behave differently, the certificate becomes invalid.

        :param same_env: State that it behaves like the env that gave the counts, although it is built differently.
        """
        with self._reconfiguring(flag("same_env", same_env)):
            super().set_env(env, force_reset)

    def _follow_changes(self) -> None:
        """Apply any settings that were assigned, and any change to the env in place, since the last check."""
        altered = self._env_was_altered()
        if altered or self._env_in_doubt or self._settings() != self._configured:
            try:
                with self._reconfiguring():
                    pass
            except InputError as error:
                if altered:
                    self._other_env, self._env_in_doubt = f"The env was changed. {error}", True
                raise
            self._env_in_doubt = False

    def _before_reset(self, env: VecEnv) -> None:
        if not self.simulate and (self.n_envs > 1 or self._lifetime_steps):
            random_streams.reseed(env, self._fresh_seed())

    def _env_was_altered(self) -> bool:
        """Whether the env's time limit, settings or model have changed in place, or the model is no longer usable."""
        if (time_limit(self.env) or self.horizon) < self.horizon:
            return True
        if self.env and self._present and self._has_attributes:
            found = env_description.difference(
                self._present, env_description.describe(self.env, self._present_model is not None), False
            )
            if found and found.certain:
                return True
        if self._present_model is None:
            return False
        model = self._trusted_model(tested=self.simulate)[0]
        return model is None or known_model.fingerprint(model, not self._reward_free) != self._present_model

    @property
    def _has_attributes(self) -> bool:
        return self._present is not None and any(one["read"] or one["unread"] for one in self._present["envs"])

    def _note_running_state(self) -> None:
        """After stepping the env, treat the attributes that changed meanwhile as running state, and not as settings."""
        if self.env and self._present and self._has_attributes:
            env_description.forget_what_moved(
                self._present, env_description.describe(self.env, self._present_model is not None)
            )

    def _take_origin(self, state: dict[str, Any]) -> None:
        """Note where the counts in `state` came from, and whether the present env may be another."""
        model_id, earlier, present = state["model_id"], state.get("origin"), self._present
        self._unconfirmed_env = state.get("unconfirmed_env")
        if len({self._present_model, model_id} - {None}) > 1:
            raise InputError("The counts come from an env with another model. Use that env, or start a new agent.")
        # Envs that differ from one another are accepted if the user gave `same_env`. With earlier counts, each is
        # compared with the env of those counts below.
        if state.get("same_env") or len(state["counts.count"]):
            self._other_env = None
        if present is None:
            self._model_id, self._origin = model_id, earlier
            return
        found, same_model = None, bool(model_id and self._present_model)
        if len(state["counts.count"]) and earlier is not None:
            found = env_description.difference(earlier, present, same_model)
        elif len(state["counts.count"]) and not (same_model and all(one["modelled"] for one in present["envs"])):
            # Release 0.1.1 saved no description of the env. It read a model only if no wrapper could change the env.
            wrapped = present["vector"] or any(len(one["class or wrappers"]) > 1 for one in present["envs"])
            if model_id and not same_model and (wrapped or (state["simulated"] and self.read_model)):
                found = env_description.Difference(True, "its class or wrappers may change what its model says")
            else:
                found = env_description.Difference(False, "the file keeps no description to compare it with")
        if found:
            first = earlier["name"] if earlier else "an env with a model" if model_id else "an unnamed env"
            message = env_description.mismatch(first, present["name"], found.reason)
            if found.certain:
                self._other_env = message
            elif not state.get("same_env"):
                self._unconfirmed_env = found.reason
                warnings.warn(f"The bounds hold here only if the env is unchanged. {message}", stacklevel=2)
        if self._other_env:
            self._model_id, self._origin = model_id, earlier
            warnings.warn(f"Nothing is certified for this env. {self._other_env}", stacklevel=2)
        else:
            self._model_id, self._origin = self._present_model or model_id, present

    def _excluded_save_params(self) -> list[str]:
        of_the_env = ["_origin", "_present", "_present_model", "_other_env", "_env_in_doubt", "_unconfirmed_env"]
        return [*super()._excluded_save_params(), "_assumptions", "_configured", *of_the_env]
