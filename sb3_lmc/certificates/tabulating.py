"""Turning whatever a user calls a policy into a table over a finite problem's steps, states and actions."""

import inspect
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from sb3_lmc.certificates.function_checks import CALLS, NOT_A_TABLE, steady_answers
from sb3_lmc.certificates.named_policy import as_named
from sb3_lmc.certificates.names import name_of
from sb3_lmc.common.checks import InputError, flag
from sb3_lmc.episodic.policy import EpisodicPolicy
from sb3_lmc.episodic.states import StateIndex
from sb3_lmc.mdp.outcomes import read_policy


def takes_masks(policy: Any) -> bool:
    """Whether a model's `predict` should be given the env's action masks."""
    return "action_masks" in inspect.signature(policy.predict).parameters and getattr(policy, "use_action_masks", True)


def is_hand_written(policy: Any) -> bool:
    """Whether a policy is a function, or an object with a `predict`, whose code is the user's own."""
    if not hasattr(policy, "predict"):
        return callable(policy)
    home = getattr(policy.predict, "__module__", None) or ""
    return not home.startswith(("stable_baselines3.", "sb3_contrib.", "sb3_lmc."))


def check_deterministic(deterministic: Any, *policies: Any) -> bool:
    """Read `deterministic`, which only a model can obey."""
    if not flag("deterministic", deterministic) and not any(hasattr(policy, "predict") for policy in policies):
        raise InputError("`deterministic=False` is for a model. A function or a table acts as written. Leave it out.")
    return flag("deterministic", deterministic)


def _can_show(own: spaces.Space, given: spaces.Space) -> bool:
    """Whether a model for `own` can read observations of `given`. A Box may have been normalised or transposed."""
    if isinstance(own, spaces.Dict) and isinstance(given, spaces.Dict):
        return own.keys() == given.keys() and all(_can_show(own[key], given[key]) for key in own)
    if isinstance(own, spaces.Box) and (shape := given.shape) is not None:
        return own.shape == shape or (len(shape) == 3 and own.shape == (shape[2], *shape[:2]))
    return own == given


def check_spaces(policy: Any, env: Any) -> None:
    """Refuse a model that was made for other actions or other states."""
    for name in ("action_space", "observation_space"):
        own, given = getattr(policy, name, None), getattr(env, name)
        if own is not None and not (own == given if name == "action_space" else _can_show(own, given)):
            text = f"The policy's {name} is {own}, and the env's is {given}. Use the env that it is for."
            raise InputError(" ".join(text.split()))


def tabulate(
    policy: Any, index: StateIndex, action_space: Any, horizon: int, deterministic: bool = True, statistics: Any = None
) -> np.ndarray:
    """The (H,S,A) probabilities of a table, a function of the observation, or an SB3 model or policy.

    :param statistics: The VecNormalize that a function or a model sees its observations through.
    """
    first, n_actions = int(action_space.start), int(action_space.n)
    actions, shape = range(first, first + n_actions), (horizon, index.n_states, n_actions)
    named = as_named(policy)
    if named is None and not (hasattr(policy, "predict") or callable(policy)):
        table = read_policy(policy, *shape)
        return table / table.sum(axis=2, keepdims=True) if table.ndim == 3 else _one_hot(table, range(n_actions), shape)
    observations = [index.observation_of(state) for state in range(index.n_states)]
    if named is not None:
        return named.over([name_of(one) for one in observations], actions, np.ones(shape[:2], bool))
    if statistics:
        observations = [statistics.normalize_obs(one) for one in observations]
    if not hasattr(policy, "predict"):
        return _one_hot(steady_answers(policy, observations, policy), actions, shape)

    inner = getattr(policy, "policy", policy)
    if isinstance(inner, EpisodicPolicy):
        space = spaces.Box(-np.inf, np.inf, index.space.shape) if statistics and statistics.norm_obs else index.space
        return _one_hot(_by_step(policy, space, observations, horizon, deterministic), actions, shape)

    def ask(observation: Any) -> Any:
        start = {"episode_start": np.ones(1, bool)} if getattr(policy, "memory", False) is True else {}
        action, memory = policy.predict(observation, deterministic=True, **start)
        if memory is not None:
            advice = " To certify it without its memory, load it with `memory=False`." if start else ""
            raise InputError(f"The policy carries a `state` from step to step, {NOT_A_TABLE}{advice}")
        return action

    greedy = steady_answers(ask, observations, policy.predict if is_hand_written(policy) else None)
    if deterministic:
        return _one_hot(greedy, actions, shape)
    if not hasattr(inner, "get_distribution"):
        raise InputError(f"The policy's probabilities with `deterministic=False` are unknown, {NOT_A_TABLE}")
    with torch.no_grad():
        rows = [inner.get_distribution(inner.obs_to_tensor(one)[0]).distribution.probs for one in observations]
    probs = torch.cat(rows).double().cpu().numpy()
    return np.broadcast_to(probs / probs.sum(axis=1, keepdims=True), shape).copy()


def _by_step(policy: Any, space: spaces.Space, observations: list[Any], horizon: int, deterministic: bool) -> Any:
    """The (H,S) actions of a `predict` whose `state` is the step. It is asked in several orders, and must agree."""
    count, rng = len(observations), np.random.default_rng(0)
    tables = np.empty((2 + CALLS // (horizon * count), horizon, count))
    for table in tables:
        order = rng.permutation(count)
        empty: Any = create_empty_array(space, count)
        batch = concatenate(space, [observations[state] for state in order], empty)
        for step in rng.permutation(horizon):
            steps = np.full(count, step)
            table[step, order], memory = policy.predict(batch, state=(steps.copy(),), deterministic=deterministic)
            if memory is None or len(memory) != 1 or not np.array_equal(memory[0], steps + 1):
                raise InputError(f"The policy's `state` is not just the step, {NOT_A_TABLE}")
    if (tables != tables[0]).any():
        raise InputError(
            f"The policy gave two actions at one step and state. It has memory or randomness, {NOT_A_TABLE}"
        )
    return tables[0]


def _one_hot(table: Any, actions: range, shape: tuple[int, int, int]) -> np.ndarray:
    if isinstance(table, list):
        wrong = [(state, action) for state, action in enumerate(table) if action not in actions]
    else:
        wrong = [(at[-1], int(table[tuple(at)])) for at in np.argwhere(~np.isin(table, actions))[:1]]
    for state, action in wrong:
        raise InputError(
            f"In state {state} the policy gave {action!r}. Actions are from {actions[0]} to {actions[-1]}."
        )
    return np.broadcast_to(np.asarray(table)[..., None] == np.array(actions), shape).astype(float)
