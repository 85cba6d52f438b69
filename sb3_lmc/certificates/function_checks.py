"""Checking that a policy function depends only on the state, so that a table of its actions describes it."""

import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_lmc.certificates.names import name_of
from sb3_lmc.common.checks import InputError
from sb3_lmc.episodic.states import StateIndex
from sb3_lmc.episodic.stepping import held_at, stepper_for
from sb3_lmc.persistence.env_state import layers_of
from sb3_lmc.tabular.random_streams import GENERATORS, reachable

NOT_A_TABLE = "so it can't be written as a table of steps and states. `certify_value` takes any policy."
# Calls that must agree, so that randomness from a hidden source shows even on a few states.
CALLS = 500
# The steps, and the fewest episodes, in which a function is compared with its table before anything is certified.
_PLAYED_STEPS, _PLAYED_EPISODES = 3000, 4


def _generator_states(generators: list[Any]) -> list[bytes]:
    # A SystemRandom has no state to compare.
    held = [one for one in generators if not isinstance(one, random.SystemRandom)]
    states = [one.get_state().numpy() if isinstance(one, torch.Generator) else one for one in held]
    return list(map(pickle.dumps, (*states, random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())))


def steady_answers(ask: Callable[[Any], Any], questions: Sequence[Any], policy: Any = None) -> list[Any]:
    """`ask`'s action for each of `questions`. They are asked repeatedly in random orders, and the answers must agree.

    :param policy: The user's function behind `ask`, which must draw no random numbers. Repeated calls alone could miss
        a rare random action.
    """
    generators = [one for one in reachable([policy], with_globals=True) if isinstance(one, GENERATORS)]
    before = _generator_states(generators)
    answers, rng = [name_of(ask(one)) for one in questions], np.random.default_rng(0)
    for _ in range(1 + CALLS // len(questions)):
        for place in rng.permutation(len(questions)).tolist():
            if name_of(ask(questions[place])) != answers[place]:
                raise InputError(
                    f"The policy gave two actions for {questions[place]!r}. It has memory or randomness, {NOT_A_TABLE} "
                    "If you know its probabilities, give those."
                )
    if policy is not None and _generator_states(generators) != before:
        raise InputError(f"The policy draws random numbers, {NOT_A_TABLE} If you know its probabilities, give those.")
    return answers


def holds_env(policy: Any, env: VecEnv) -> bool:
    """Whether a policy has a reference to the env or to one of its wrappers, and so may read it."""
    core = env.unwrapped
    inner = [layer for one in core.envs for layer in layers_of(one)] if isinstance(core, DummyVecEnv) else []
    return not set(map(id, [*layers_of(env), *inner])).isdisjoint(map(id, reachable([policy], with_globals=True)))


def check_answer(ask: Callable[[Any], Any], observation: Any, step: int, expected: int) -> None:
    """Refuse a function whose action in a running env differs from the one that it gave outside an episode."""
    if (action := name_of(ask(observation))) != expected:
        raise InputError(
            f"The policy took action {action!r} for {observation!r} at step {step} of a real episode, and {expected} "
            f"when it was asked outside one. It reads the env or has memory, {NOT_A_TABLE} If it reads only the "
            "step, give an (H,S) table."
        )


def check_by_playing(
    ask: Callable[[Any], Any], table: np.ndarray, index: StateIndex, env: VecEnv, rng: np.random.Generator
) -> None:
    """Compare a function with its (H,S) table of the env's actions, in episodes of its own and of random actions."""
    stepper, horizon, state_of = stepper_for(env), len(table), index.state_of
    first, count = env.action_space.start, env.action_space.n  # type: ignore[attr-defined]
    with held_at(env, "allow_early_resets", True):
        played = episodes = 0
        while played < _PLAYED_STEPS or episodes < _PLAYED_EPISODES:
            stepper.show(env.reset())
            for step in range(horizon):
                actions = [table.item(step, state_of(one)) for one in stepper.observations]
                for observation, action in zip(stepper.observations, actions, strict=True):
                    check_answer(ask, observation, step, action)
                if episodes % 2:
                    actions = (first + rng.integers(count, size=len(actions))).tolist()
                played += len(actions)
                if any(terminated or truncated for _, _, terminated, truncated, _ in stepper.step(actions)):
                    break
            episodes += 1
