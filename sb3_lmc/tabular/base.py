"""What all the tabular agents do: play batches of episodes, stepped or simulated, count them, and replan."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Never, Self

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv

from sb3_lmc.common.checks import InputError, number
from sb3_lmc.common.memory import require_memory
from sb3_lmc.episodic.collector import Episode
from sb3_lmc.episodic.stepping import LOST_WORKER
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.mdp.outcomes import check_size
from sb3_lmc.tabular.assumptions import check_same_layout
from sb3_lmc.tabular.counts import Counts
from sb3_lmc.tabular.env_identity import EnvBoundAlgorithm
from sb3_lmc.tabular.estimates import empirical_mdp, empirical_outcomes
from sb3_lmc.tabular.policy import TabularPolicy
from sb3_lmc.tabular.recorder import Batch, Recorder, with_rounded_rewards
from sb3_lmc.tabular.simulator import ANY_ACTION, Simulator

MAX_CELLS = 10**7
MAX_COUNT = 2**62 - 1
# Transitions to queue before they are counted and checked, if no replanning comes first.
QUEUE_LENGTH = 2048
# The most that an agent or a certificate holds at once for each step and state, and for each action there.
_BYTES_PER_STATE, _BYTES_PER_ACTION = 200, 200


def check_tables(horizon: int, n_states: int, n_actions: int) -> None:
    """Refuse a problem that is over the limit, or whose counts and bounds would not fit in the free memory."""
    check_size(horizon, n_states, n_actions, MAX_CELLS)
    require_memory(
        horizon * n_states * (_BYTES_PER_ACTION * n_actions + _BYTES_PER_STATE),
        f"A problem of horizon × states × actions = {horizon:,} × {n_states:,} × {n_actions:,}",
        "Use a shorter horizon or fewer states",
    )


class AssumptionError(InputError):
    """The data contradict what the agent assumes. Its counts are kept, and it has no certificate."""


class TabularAlgorithm(EnvBoundAlgorithm):
    """The base of the tabular agents. A subclass gives `_setup_rule` and `_plan`.

    Training alternates between playing a batch of episodes and replanning, which recomputes the policy from all the
    visit counts so far.

    An env's model is its exact transition probabilities and rewards, as `.mdp` or a toy-text `P` table. If they are
    None, `fixed_start`, `terminates` and `outcome_rewards` are read from it. Without a model they take the values that
    assume least. An agent that gives a certificate reads a model of your own only with `simulate`, because such a model
    may leave out rare outcomes.

    :param delta: The chance that the confidence bounds may fail.
    :param reward_range: The least and greatest reward of a step. Needed unless the env's model is used.
    :param reward_noise: Allow rewards that are random even given the state, the action and the next state.
    :param stationary: Assume that the env is the same at every step, so that all steps share their counts.
    :param replan_growth: Replan each time the number of episodes has grown by this fraction. 0 replans after every
        episode.
    :param simulate: Draw whole batches of episodes from the env's `.mdp` or `P` table. Callbacks fire once a batch.
    :param fixed_start: Every episode starts in the same state.
    :param terminates: An episode can end before the horizon.
    :param outcome_rewards: A reward can depend on the next state.
    :param read_model: If False, the env's model is never looked at.
    """

    policy_aliases: ClassVar[dict[str, Any]] = {"TabularPolicy": TabularPolicy}
    policy: TabularPolicy
    # Settings that the plan depends on, besides the assumptions.
    _rule_settings: ClassVar[tuple[str, ...]] = ("delta",)
    # The values that earlier releases used for those of these settings that their files don't record.
    _released_rule: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        *,
        delta: float = 0.1,
        horizon: int | None = None,
        reward_range: Sequence[float] | None = None,
        reward_noise: bool = False,
        stationary: bool = False,
        replan_growth: float = 0.0,
        simulate: bool = False,
        fixed_start: bool | None = None,
        terminates: bool | None = None,
        outcome_rewards: bool | None = None,
        read_model: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Never,
    ) -> None:
        super().__init__(policy, env, horizon, stats_window_size, tensorboard_log, verbose, seed, device, **unknown)
        self.delta, self.reward_noise = delta, reward_noise
        self.reward_range: Any = reward_range
        self.stationary, self.replan_growth, self.simulate = stationary, replan_growth, simulate
        self.fixed_start, self.terminates, self.outcome_rewards = fixed_start, terminates, outcome_rewards
        self.read_model = read_model
        if _init_setup_model:
            self._setup_model()

    # What a rule provides

    def _setup_rule(self) -> None:
        """Check the rule's settings, and put the arrays that `_plan` fills into `_tables`."""
        raise NotImplementedError

    def _plan(self) -> None:
        """Compute the policies, and any bounds, from the counts."""
        raise NotImplementedError

    def _next_batch(self) -> Batch:
        self._replan()
        return Batch(self.policy.exploring_table.copy(), self._counts, self._batch_size(self.episodes))

    def _batch_size(self, episodes: int) -> int:
        return max(1, int(self.replan_growth * episodes))

    # What users read

    @property
    def certificate(self) -> Any:
        """None, for the agents that certify nothing."""
        return None

    @property
    def counts(self) -> np.ndarray:
        """Visits, of shape (H,S,A). If `stationary` it is (2,S,A): all steps but the last, then the last."""
        self._gather()
        return self._counts.visits

    def estimated_mdp(self) -> FiniteMDP:
        """The empirical model. In it an untried action stays put and pays the least reward."""
        self._gather()
        return empirical_mdp(self._counts, empirical_outcomes(self._counts, self._assumptions.reward_range[0]))

    # Setting up

    def _setup_agent(self) -> None:
        if self.state_index is None:
            raise InputError(
                f"{type(self).__name__} needs finitely many states (Discrete, or a small Box of integers), "
                f"not continuous observations such as {self.observation_space}. Discretise them in a wrapper."
            )
        self.n_states = self.state_index.n_states
        check_tables(self.horizon, self.n_states, self.n_actions)
        self.delta = number("delta", self.delta, above=0, below=1)
        self.replan_growth = number("replan_growth", self.replan_growth, at_least=0, at_most=1000)
        model = self._settle_assumptions()
        self._simulator = Simulator(model, self._assumptions) if model is not None and self.simulate else None
        self._recorder = Recorder(self._assumptions)
        self._counts = self._new_counts()
        self.episodes, self._simulated = 0, False
        # A failed assumption. `_contradiction` can be found again in the counts, and `_spoiled` can't, so it is saved.
        self._spoiled: str | None = None
        self._contradiction: str | None = None
        self._audited, self._planned = (1, 0), -1
        self.policy = self.policy_class(self.observation_space, self.action_space, self.horizon, self.state_index)  # type: ignore[assignment]
        self._tables: dict[str, np.ndarray] = {
            "table": self.policy.table,
            "exploring_table": self.policy.exploring_table,
        }
        self._batch = Batch(self.policy.exploring_table.copy(), self._counts, 0)
        self._setup_rule()
        self._rule = {**vars(self._assumptions), **{name: getattr(self, name) for name in self._rule_settings}}
        self._rule["agent"] = next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith("sb3_lmc."))
        self._configured = self._settings()

    def _new_counts(self) -> Counts:
        return Counts(self.horizon, self.n_states, self.n_actions, self.stationary)

    def learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> Self:
        """Explore for up to `total_timesteps` more steps. The arguments are SB3's, and the counts carry on."""
        self._follow_changes()
        self._gather()
        self._audit()
        self._refuse_if_violated()
        try:
            return super().learn(total_timesteps, *args, **kwargs)
        finally:
            with contextlib.suppress(*LOST_WORKER):
                self._note_running_state()

    # Gathering data

    @property
    def _read(self) -> Callable[[Any], int]:
        state_of = super()._read

        def read(observation: Any) -> int:
            try:
                return state_of(observation)
            except InputError as error:
                self._spoiled = str(error)
                raise AssumptionError(f"{error} The counts are kept, but nothing is certified.") from error

        return read

    def _take_batch(self) -> Batch:
        if not self._batch.remaining:
            self._batch = self._next_batch()
        return self._batch

    def _explore(self, episode: Episode) -> int:
        if episode.memo is None:
            episode.memo = [self._take_batch(), 0]
            self._batch.remaining -= 1
        action = episode.memo[0].table.item(len(episode.actions), episode.states[-1])
        return int(self.rng.integers(self.n_actions)) if action == ANY_ACTION else action

    def _learn_from(self, episode: Episode) -> None:
        self._recorder.take(episode)
        self.episodes += 1
        if episode.truncated and not episode.terminated and len(episode.actions) < self.horizon:
            self._spoiled = (
                f"An episode was truncated after {len(episode.actions)} steps, short of the horizon "
                f"{self.horizon}. Use a `horizon` that the env always allows, or remove what cuts it short."
            )
        cut_short = len(episode.actions) == self.horizon and not (episode.terminated or episode.truncated)
        if cut_short and self._horizon_is_guessed and self._certifies:
            self._spoiled = (
                f"An episode went on past {self.horizon} steps, the length that an attribute of the env "
                "suggests. Give `horizon`, the steps in an episode, or add a time limit."
            )
        if self._spoiled or self._recorder.waiting >= QUEUE_LENGTH:
            self._gather()
            self._refuse_if_violated()

    def _gather(self) -> None:
        """Count every step so far, and check the counts against the assumptions.

        Running episodes are included. Otherwise the counts would favour the outcomes that end an episode.
        """
        for episode in self._running:
            self._recorder.take(episode)
        if self._recorder.waiting:
            self._recorder.flush(self.rng)
            self._audit()

    def _audit(self) -> None:
        variety = (self._counts.used, int(np.count_nonzero(self._counts.starts)))
        if variety != self._audited:
            checked = 1 if self._contradiction else max(self._audited[0], 1)
            self._contradiction = self._assumptions.against_counts(self._counts, checked)
            self._audited = variety

    @property
    def _violation(self) -> str | None:
        return self._spoiled or self._contradiction or self._other_env

    def _refuse_if_violated(self) -> None:
        if self._violation:
            raise AssumptionError(f"{self._violation} The counts are kept, but nothing is certified.")

    def _replan(self) -> None:
        self._gather()
        self._refuse_if_violated()
        if self._planned != self._counts.version:
            if self._counts.tidy():
                self._audited = (0, 0)
            self._plan()
            self._planned = self._counts.version

    def _finished(self) -> bool:
        if not self._batch.remaining:
            self._replan()
        return False

    def _collect(self, callback: BaseCallback | None) -> None:
        if self._simulator is None:
            super()._collect(callback)
        else:
            self._collect_simulated(self._simulator, callback)
            # The model fits the assumptions, but it may not fit what stepping the env showed earlier.
            self._audit()
        self._replan()

    def _collect_simulated(self, simulator: Simulator, callback: BaseCallback | None) -> None:
        assert self.ep_info_buffer is not None
        most_episodes = MAX_COUNT // (self.horizon if self.stationary else 1)
        going = not self._finished()
        if going and not self.replan_growth and self._total_timesteps - self.num_timesteps > 10**9 * self.horizon:
            warnings.warn(
                "With `replan_growth` = 0 each batch is one episode, so this budget could last for days. "
                "Try `replan_growth=0.02`.",
                stacklevel=2,
            )
        while going and self.num_timesteps < self._total_timesteps:
            if self.episodes >= most_episodes:
                warnings.warn(f"Stopped after {self.episodes:.3g} episodes: a count could overflow.", stacklevel=2)
                break
            batch = self._take_batch()
            affordable = max(1, (self._total_timesteps - self.num_timesteps) // self.horizon)
            size = min(batch.remaining, affordable, most_episodes - self.episodes)
            self._simulated = True
            steps, reward = simulator.run(batch.table, size, batch.counts, self.rng)
            batch.remaining -= size
            self.episodes += size
            self.num_timesteps += steps
            self._lifetime_steps += steps
            means = {"r": reward / size, "l": steps / size}
            self.ep_info_buffer.extend([means] * min(size, self._stats_window_size))
            going = not self._finished()
            self._count_episodes(size)
            if callback is not None:
                dones = np.ones(self.n_envs, bool)
                infos = [{"episode": means}] * self.n_envs
                going &= self._notify(callback, dones=dones, infos=infos, batch_episodes=size)

    # Saving

    def _excluded_save_params(self) -> list[str]:
        built = ["_simulator", "_recorder", "_counts", "_tables", "_batch", "_rule"]
        return [*super()._excluded_save_params(), *built, "_audited", "_planned", "_contradiction", "_spoiled"]

    def _get_state(self) -> dict[str, Any]:
        self._gather()
        return {
            **self._counts.get_state("counts"),
            **{f"tables.{name}": table for name, table in self._tables.items()},
            "rule": self._rule,
            "model_id": self._model_id,
            "origin": self._origin,
            "unconfirmed_env": self._unconfirmed_env,
            "plan_is_current": self._planned == self._counts.version,
            "batch.table": self._batch.table,
            "batch.remaining": self._batch.remaining,
            "episodes": self.episodes,
            "lifetime_steps": self._lifetime_steps,
            "simulated": self._simulated,
            "spoiled": self._spoiled,
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        rule, saved_rule = self._rule, self._released_rule | state["rule"]
        check_same_layout(saved_rule, rule)
        self._take_origin(state)

        if state["lifetime_steps"] != self._lifetime_steps:
            # The loaded counts may come from this same seed. Reseed, so that no random number is counted twice.
            self._lifetime_steps += state["lifetime_steps"]
            self._last_obs = None
            self.set_random_seed(self.seed)
        self._gather()
        self._counts = self._new_counts()
        if rule["reward_noise"] and not saved_rule["reward_noise"]:
            state = with_rounded_rewards(state, self._assumptions, self.rng)
        self._counts.restore(state, "counts")
        self.episodes, self._simulated, self._spoiled = state["episodes"], state["simulated"], state["spoiled"]
        self._batch = Batch(state["batch.table"].copy(), self._counts, state["batch.remaining"])
        for episode in self._running:
            if episode.memo is not None:
                episode.memo[0] = self._batch
        self._audited, self._planned = (0, 0), -1
        self._audit()
        if saved_rule == rule:
            for name, table in self._tables.items():
                table[...] = state[f"tables.{name}"]
            self._planned = self._counts.version if state["plan_is_current"] else -1
        elif not self._violation:
            self._setup_rule()
            self._replan()
