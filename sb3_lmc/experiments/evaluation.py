"""Scores a run's deterministic policy: by playing episodes, and exactly where the env has a model."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_lmc.common.checks import InputError
from sb3_lmc.envs.base import FiniteEnv
from sb3_lmc.episodic.algorithm import EpisodicAlgorithm
from sb3_lmc.experiments.store import Record
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.tabular.known_model import read_model
from sb3_lmc.tabular.reward_free import RewardFreeAlgorithm
from sb3_lmc.zoo.masks import with_masks

# Up to this many observation entries, one batch over all states costs less than asking for each when it is reached.
_WHOLE_TABLE = 200_000


def exact_value(mdp: FiniteMDP, act: Callable[[int, np.ndarray], np.ndarray]) -> float:
    """The expected return of `act(step, states) -> actions`, which is asked only about states that it reaches."""
    outcomes, pairs = mdp.outcomes, mdp.n_states * mdp.n_actions
    weights: np.ndarray = mdp.start
    value = 0.0
    for step in range(mdp.horizon):
        states = np.flatnonzero(weights)
        if not len(states):
            break
        rows = states * mdp.n_actions + act(step, states) + (0 if mdp.stationary else step * pairs)
        counts = mdp.offsets[rows + 1] - mdp.offsets[rows]
        taken = np.arange(counts.sum()) + np.repeat(mdp.offsets[rows + 1] - counts.cumsum(), counts)
        flow = weights[states].repeat(counts) * outcomes.probability[taken]
        value += float(flow @ outcomes.reward[taken])
        weights = np.bincount(outcomes.next_state[taken], flow * ~outcomes.terminated[taken], mdp.n_states)
    return value


def _model_of(env: gym.Env, settings: Record) -> FiniteMDP | None:
    """The env's model, unless a wrapper or a subclass could have changed what the agent sees, does or earns."""
    wrapped = any(settings["params"].get(key) for key in ("env_wrapper", "vec_env_wrapper", "frame_stack"))
    spec = gym.spec(settings["env"]["id"])
    inner = env.unwrapped
    readable = isinstance(inner, FiniteEnv) or isinstance(inner.observation_space, gym.spaces.Discrete)
    if wrapped or settings["env"]["wrappers"] or spec.additional_wrappers or not readable:
        return None
    limits = [settings["env"]["kwargs"].get("max_episode_steps") or spec.max_episode_steps]
    if isinstance(own := getattr(inner, "mdp", None), FiniteMDP):
        limits.append(own.horizon)
    horizon = min(filter(None, limits), default=None)
    if horizon is None:
        return None
    try:
        return read_model(DummyVecEnv([lambda: inner]), horizon)
    except InputError:
        return None


class Evaluator:
    """Keeps a run's evaluations in `history`: steps, mean returns, shares of successes and exact values."""

    def __init__(self, model: Any, env: Any, settings: Record):
        self.history: Record = {"timesteps": [], "returns": [], "successes": [], "values": []}
        self._model, self._env, self._n_episodes = model, env, settings["n_eval_episodes"]
        self._agent = with_masks(model, env)
        self._normalizer = unwrap_vec_normalize(env)
        self._inner = env.envs[0].unwrapped
        # A mask or a memory makes the action depend on more than the step and the state.
        markov = self._agent is model and not isinstance(model, RecurrentPPO) and not getattr(model, "memory", False)
        self._mdp = _model_of(env.envs[0], settings) if markov else None
        self.optimal_value = None if self._mdp is None else self._mdp.optimal_value()
        self._by_step = isinstance(model, EpisodicAlgorithm)
        self._table: np.ndarray | None = None
        self._value: float | None = None

    def evaluate(self) -> None:
        """Add an evaluation. One at the same step as the last replaces it, as the model may have trained since."""
        if self._normalizer is not None and self._normalizer.norm_obs:
            training: VecNormalize = self._model.get_vec_normalize_env()
            self._normalizer.obs_rms = training.obs_rms
        if self._mdp is not None:
            if isinstance(self._model, RewardFreeAlgorithm):
                # Its own policy only explores, so evaluate the policy that it plans for the env's rewards.
                self._agent = self._model.plan(self._mdp)
            self._update_value(self._mdp)
        returns, successes = self._play(self._env)
        share = None if None in successes else float(np.mean(successes))
        row = (int(self._model.num_timesteps), float(np.mean(returns)), share, self._value)
        kept = len(self.history["timesteps"]) - (self.history["timesteps"][-1:] == [row[0]])
        for column, value in zip(self.history.values(), row, strict=True):
            column[kept:] = [value]

    def _update_value(self, mdp: FiniteMDP) -> None:
        if self._by_step or mdp.n_states * np.prod(self._inner.observation_space.shape) > _WHOLE_TABLE:
            self._value = exact_value(mdp, self._act)
            return
        table = self._act(0, np.arange(mdp.n_states))
        if self._table is None or (table != self._table).any():
            self._table, self._value = table, exact_value(mdp, lambda _, states: table[states])

    def _act(self, step: int, states: np.ndarray) -> np.ndarray:
        observations: Any = states
        if isinstance(self._inner, FiniteEnv):
            observations = np.array([self._inner.encoding.encode(state) for state in states])
        if self._normalizer is not None:
            observations = self._normalizer.normalize_obs(observations)
        memory = (np.full(len(states), step),) if self._by_step else None
        return self._agent.predict(observations, memory, np.full(len(states), step == 0), deterministic=True)[0]

    def _play(self, env: VecEnv) -> tuple[list[float], list[Any]]:
        returns: list[float] = []
        successes = []
        table = self._table if isinstance(self._inner, FiniteEnv) else None
        observation, memory, starts = env.reset(), None, np.ones(1, bool)
        while len(returns) < self._n_episodes:
            if table is None:
                action, memory = self._agent.predict(observation, memory, starts, deterministic=True)
            else:
                action = table[self._inner.state, None]
            observation, _, starts, (info,) = env.step(action)
            # The monitor's episodes are whole games with raw rewards, whatever an Atari wrapper does to them.
            if "episode" in info:
                returns.append(info["episode"]["r"])
                successes.append(info.get("is_success"))
        return returns, successes
