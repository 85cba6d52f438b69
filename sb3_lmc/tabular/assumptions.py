"""An agent's assumptions about its problem, and how they are checked against a model and against the data."""

import dataclasses
from typing import Any

import numpy as np

from sb3_lmc.common.checks import InputError
from sb3_lmc.mdp import FiniteMDP, Outcomes
from sb3_lmc.tabular.counts import Counts, any_clash


def _clash(keys: list[np.ndarray], rewards: np.ndarray) -> tuple[int, int] | None:
    """Two positions that agree on every key but not on the reward."""
    single = rewards.astype(np.float32)
    order = np.lexsort((single, *keys))
    same = np.logical_and.reduce([key[order[1:]] == key[order[:-1]] for key in keys])
    found = np.flatnonzero(same & (single[order[1:]] != single[order[:-1]]))
    return (order[found[0]], order[found[0] + 1]) if len(found) else None


def rewards_follow_outcomes(outcomes: Outcomes) -> bool:
    """Whether some (step, state, action) can pay more than one reward."""
    return _clash([outcomes.row], outcomes.reward) is not None


def default_facts(model: FiniteMDP | None, reward_free: bool) -> dict[str, Any]:
    """Values for the settings that default to None, read from a model. Without one, the values that assume least."""
    return {
        "fixed_start": model is not None and np.count_nonzero(model.start) == 1,
        "terminates": model is None or model.outcomes.terminated.any(),
        "outcome_rewards": model is None or reward_free or rewards_follow_outcomes(model.outcomes),
    }


def check_same_layout(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Refuse to change, under existing counts, a field of `Assumptions` that gives them their meaning."""
    fixed = ["horizon", "n_states", "n_actions", "stationary", "reward_free"]
    # Rewards that were rounded to the ends of their range can't be brought back.
    fixed += ["reward_noise", "reward_range"] * saved["reward_noise"]
    for name in fixed:
        if saved[name] != current[name]:
            raise InputError(
                f"The counts were gathered with `{name}` = {saved[name]}, and can't be used with {current[name]}. "
                "Keep that setting, or start a new agent."
            )


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """The class of problems for which an agent's bounds hold. The fields are the agents' settings."""

    horizon: int
    n_states: int
    n_actions: int
    reward_free: bool
    reward_range: tuple[float, float]
    reward_noise: bool
    stationary: bool
    fixed_start: bool
    terminates: bool
    outcome_rewards: bool

    @property
    def low(self) -> float:
        """The reward that rescales to 0. The scale must hold 0, which is what an ended episode is paid."""
        return min(self.reward_range[0], 0.0)

    @property
    def span(self) -> float:
        """The difference of rewards that rescales to 1."""
        return (max(self.reward_range[1], 0.0) - self.low) or 1.0

    @property
    def depth(self) -> int:
        """The H of the formulas. A random start is a dummy first step."""
        return self.horizon + (not self.fixed_start)

    @property
    def n_outcomes(self) -> int:
        """K: an outcome is the next state, whether the episode ends, and which way a noisy reward was rounded."""
        return self.n_states * (1 + self.terminates) * (1 + self.reward_noise)

    def in_env_units(self, values: np.ndarray) -> np.ndarray:
        """Values whose first axis is the step, in the env's units."""
        steps_left = np.arange(self.horizon, 0, -1).reshape(-1, *[1] * (values.ndim - 1))
        return values * self.span + self.low * steps_left

    def rescaled(self, values: np.ndarray) -> np.ndarray:
        """Undo `in_env_units`."""
        return (values - self.in_env_units(np.zeros_like(values))) / self.span

    def shown(self, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The reward to count for each true one, and the chance of counting the top of the range instead.

        A noisy reward is rounded to an end of its range at random, which keeps its mean and makes it part of a
        finite outcome. One outside the range is kept as it is, for `against_counts` to find.
        """
        nothing = np.zeros(len(rewards))
        if not self.reward_noise:
            return (nothing if self.reward_free else rewards), nothing
        least, greatest = self.reward_range
        inside = self.inside(rewards)
        chance = ((rewards - least) / ((greatest - least) or 1.0)).clip(0, 1)
        return np.where(inside, least, rewards), np.where(inside, chance, 0.0)

    def inside(self, rewards: np.ndarray) -> np.ndarray:
        """Which rewards are in range, in the single precision that a VecEnv passes on."""
        least, greatest = np.array(self.reward_range, np.float32)
        single = rewards.clip(-1e31, 1e31).astype(np.float32)
        return (least <= single) & (single <= greatest)

    def against_model(self, mdp: FiniteMDP) -> str | None:
        """How a model contradicts these assumptions, if it does."""
        if self.stationary and not mdp.stationary:
            return "The env's model depends on the step, so its counts can't be pooled. Use `stationary=False`."
        if mdp.unbounded_noise and not self.reward_free:
            return "The env's rewards have unbounded noise, so no `reward_range` holds. Use a reward-free agent."
        return self._against(mdp.outcomes, np.flatnonzero(mdp.start))

    def against_counts(self, counts: Counts, checked: int = 1) -> str | None:
        """How the data contradict these assumptions, if they do. Only a new entry or start state can contradict them.

        :param checked: The entries before this one were checked already, and are skipped.
        """
        new = counts.entries[checked : counts.used]
        if not (
            (self.fixed_start and np.count_nonzero(counts.starts) > 1)
            or (not self.terminates and (new["target"] == self.n_states).any())
            or not self.inside(new["reward"]).all()
            or (not self.reward_noise and any_clash(counts.entries, checked, counts.used, self.outcome_rewards))
        ):
            return None
        seen = counts.table()
        outcomes = Outcomes(seen["row"], seen["count"], seen["state"], seen["reward"], seen["terminated"])
        return self._against(outcomes, np.flatnonzero(counts.starts))

    def _against(self, outcomes: Outcomes, starts: np.ndarray) -> str | None:
        def place(index: Any) -> str:
            state, action = divmod(outcomes.row[index] % (self.n_states * self.n_actions), self.n_actions)
            return f"action {action} in state {state}"

        if self.fixed_start and len(starts) > 1:
            return f"Episodes start in state {starts[0]} and in state {starts[1]}. Use `fixed_start=False`."
        if not self.terminates and outcomes.terminated.any():
            return f"An episode can end early, after {place(outcomes.terminated.argmax())}. Use `terminates=True`."
        if self.reward_free:
            return None
        rewards = outcomes.reward
        if not (inside := self.inside(rewards)).all():
            first = inside.argmin()
            return (
                f"The reward {rewards[first]:.7g}, for {place(first)}, is outside `reward_range` "
                f"{self.reward_range}. Give a range that holds every reward."
            )
        if self.reward_noise:
            return None
        if pair := _clash([outcomes.row, outcomes.next_state, outcomes.terminated], rewards):
            return (
                f"One outcome of {place(pair[0])} pays two different rewards, {rewards[pair[0]]:.9g} and "
                f"{rewards[pair[1]]:.9g}. If rewards are random, use `reward_noise=True`"
                + ("; if they depend on the step, `stationary=False`." if self.stationary else ".")
            )
        if not self.outcome_rewards and (pair := _clash([outcomes.row], rewards)):
            return f"The reward for {place(pair[0])} depends on the outcome. Use `outcome_rewards=True`."
        return None

    def sentences(self) -> tuple[str, ...]:
        """The assumptions in words."""
        if self.reward_free:
            rewards = "the rewards to plan for are in [0, 1], and scale the bound if they aren't"
        else:
            rewards = "rewards are in [{:g}, {:g}]".format(*self.reward_range)
        causes = "the step, state, action and outcome" if self.outcome_rewards else "the step, state and action"
        return (
            f"the env is Markov in its {self.n_states:,} states and {self.n_actions:,} actions",
            f"an episode lasts {self.horizon:,} steps" + (", unless it terminates" if self.terminates else ""),
            "transitions and rewards "
            + ("are the same at every step" if self.stationary else "may depend on the step"),
            "the start is fixed" if self.fixed_start else "starts may be random, and the bound is on their mean",
            rewards,
            "rewards may be random" if self.reward_noise else f"a reward is fixed by {causes}",
        )
