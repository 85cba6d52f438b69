"""How far a given policy is from the best, on a finite problem."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lmc.certificates.episodes import vectorised
from sb3_lmc.certificates.function_checks import check_answer, check_by_playing, holds_env
from sb3_lmc.certificates.names import name_of
from sb3_lmc.certificates.normalization import statistics_for
from sb3_lmc.certificates.results import GapCertificate
from sb3_lmc.certificates.tabulating import check_deterministic, check_spaces, is_hand_written, tabulate, takes_masks
from sb3_lmc.certificates.verdict import Verdict
from sb3_lmc.common.checks import InputError, integer
from sb3_lmc.envs.vector import has_attr
from sb3_lmc.episodic.collector import Episode
from sb3_lmc.episodic.policy import EpisodicPolicy
from sb3_lmc.tabular import BPIUCRL
from sb3_lmc.tabular.evidence import Evidence

STEPPED_EPISODES, SIMULATED_EPISODES = 10**6, 10**15


class PolicyJudge(BPIUCRL):
    """Explores until the gap of the (H,S,A) probabilities `judged` is known to be within `epsilon`, or beyond it."""

    judged: np.ndarray
    most_episodes: int
    at_least: float = 0.0
    history: tuple[tuple[int, float, float], ...] = ()

    # A function that may read the env. It must act as `judged` says at every step that is explored.
    watched: Callable[[Any], Any] | None = None

    def _explore(self, episode: Episode) -> int:
        if self.watched is not None:
            step, state = len(episode.actions), episode.states[-1]
            expected = int(self.action_space.start + self.judged[step, state].argmax())
            check_answer(self.watched, self._stepper.observations[episode.slot], step, expected)
        return super()._explore(episode)

    def _rescaled_bound(self, evidence: Evidence) -> float:
        self.best = evidence.q_bounds()
        self.verdict = verdict = Verdict(evidence, self.best, self.judged)
        self.policy.exploring_table[...] = evidence.most_informative(verdict.gaps, self.best.optimistic)
        self.at_least = verdict.at_least
        self.history += ((self.episodes, verdict.at_least, verdict.bound),)
        return verdict.gaps.bound

    def _batch_size(self, episodes: int) -> int:
        return max(1, min(super()._batch_size(episodes), self.most_episodes - episodes))

    @property
    def _decided(self) -> bool:
        return super()._decided or self.at_least > self.epsilon

    def _finished(self) -> bool:
        return super()._finished() or self.episodes >= self.most_episodes


def _as_function(policy: Any, statistics: VecNormalize | None) -> Callable[[Any], Any]:
    def ask(observation: Any) -> Any:
        shown = statistics.normalize_obs(observation) if statistics else observation
        return policy.predict(shown, deterministic=True)[0] if hasattr(policy, "predict") else policy(shown)

    return ask


def certify_gap(
    policy: Any,
    env: Any,
    epsilon: float,
    delta: float = 0.05,
    horizon: int | None = None,
    reward_range: Sequence[float] | None = None,
    stationary: bool = False,
    simulate: bool = False,
    max_episodes: int | None = None,
    seed: int | None = None,
    *,
    reward_noise: bool = False,
    fixed_start: bool | None = None,
    read_model: bool = True,
    deterministic: bool = True,
    vec_normalize: VecNormalize | bool | None = None,
    progress_bar: bool = False,
) -> GapCertificate:
    """Explore `env` until `policy` is proved to be within `epsilon` of the best, or proved not to be.

    The gap is the best possible expected return minus the policy's. The env is explored as by `BPIUCRL` with
    `stopping="gap"` and `threshold="mixture"`. Ctrl-C returns what is proved so far.

    :param policy: An SB3 model or policy, a function of the observation, (S,) or (H,S) actions counted from 0, (H,S,A)
        probabilities, or a table that `NamedPolicy.read` accepts. It may depend on the step and the state, and on
        nothing else. A function that draws random numbers, or acts on something that it reads from the env, is refused.
    :param env: A Gymnasium env with finitely many states and actions, its id, or any vector env. It is reseeded.
    :param epsilon: The gap to decide on, in the env's units.
    :param delta: The chance that the bounds may fail.
    :param horizon: Steps in an episode. By default, the env's time limit, or else its `horizon`.
    :param reward_range: The least and the greatest reward of a step. Needed unless the env is one of ours or of
        Gymnasium's toy-text envs, or is simulated.
    :param stationary: Assume that the env is the same at every step, so that all steps share their counts.
    :param simulate: Draw the episodes from the env's `.mdp` or `P` table, which is far quicker than stepping it.
    :param max_episodes: By default 1e6, or 1e15 with `simulate`.
    :param seed: Fixes the episodes.
    :param reward_noise: Allow rewards that are random even given the state, the action and the next state.
    :param fixed_start: Every episode starts in the same state. By default this is assumed only if the env's model shows
        it.
    :param read_model: If False, the env's model is never looked at.
    :param deterministic: If False, judge the probabilities of an actor-critic model, and not its likeliest actions.
    :param vec_normalize: The statistics that normalise the policy's observations, or False for none. By default a model
        gets those that it was trained with, and it is an error if they can't be found.
    :param progress_bar: Show the progress and the bounds so far.
    """
    default = SIMULATED_EPISODES if simulate else STEPPED_EPISODES
    budget = integer("max_episodes", default if max_episodes is None else max_episodes, at_least=1)
    deterministic = check_deterministic(deterministic, policy)
    with vectorised(env, seed) as (envs, rng):
        judge = PolicyJudge(
            *("TabularPolicy", envs, epsilon, delta, horizon, reward_range, reward_noise, stationary, "mixture", 0.02),
            *(simulate, int(rng.integers(2**31))),
            fixed_start=fixed_start,
            read_model=read_model,
        )
        check_spaces(policy, envs)
        if hasattr(policy, "predict") and takes_masks(policy) and has_attr(envs, "action_masks"):
            raise InputError("The policy needs action masks, which only a running env can give. Use `certify_value`.")
        index, first = judge.state_index, int(judge.action_space.start)
        assert index is not None
        statistics = statistics_for(policy, envs, vec_normalize, "vec_normalize")
        judge.judged = probs = tabulate(policy, index, envs.action_space, judge.horizon, deterministic, statistics)
        if (
            is_hand_written(policy)
            and deterministic
            and not isinstance(getattr(policy, "policy", policy), EpisodicPolicy)
        ):
            ask = _as_function(policy, statistics)
            check_by_playing(ask, first + probs.argmax(axis=2), index, envs, rng)
            judge.watched = ask if holds_env(getattr(policy, "predict", policy), envs) else None
        judge.most_episodes, interrupted = budget, True
        with contextlib.suppress(KeyboardInterrupt):
            judge.learn(10**30, log_interval=None, progress_bar=progress_bar)
            interrupted = False
        judge._replan()
    proof, evidence = judge.certificate, judge._evidence()
    estimate = evidence.estimate(probs)
    return GapCertificate(
        proof.delta,
        (*proof.assumptions, "the policy acts as its `table` says"),
        proof.episodes,
        **judge.verdict.fields(
            lambda state: name_of(index.observation_of(state)), range(first, first + probs.shape[2])
        ),
        certified=proof.certified,
        epsilon=proof.epsilon,
        estimate=estimate,
        estimated_gap=max(round(evidence.estimate() - estimate, 9), 0.0),
        simulated=proof.simulated,
        env=str(proof.env),
        episodes_needed=None if interrupted else judge.episodes_needed(),
        table=probs.argmax(axis=2) if (probs.max(axis=2) == 1).all() else probs,
        better=judge.best.pessimistic,
        history=list(judge.history),
    )
