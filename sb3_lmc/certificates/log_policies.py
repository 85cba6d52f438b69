"""Turning the policy that a user brings to a log into a table over the log's names."""

from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_lmc.certificates.function_checks import steady_answers
from sb3_lmc.certificates.logs import Log
from sb3_lmc.certificates.named_policy import OTHER, NamedPolicy, as_named
from sb3_lmc.certificates.names import name_of
from sb3_lmc.certificates.normalization import is_in_doubt, was_normalized
from sb3_lmc.certificates.tabulating import tabulate
from sb3_lmc.common.checks import InputError
from sb3_lmc.episodic.states import StateIndex
from sb3_lmc.mdp.outcomes import finite_array
from sb3_lmc.tabular.base import check_tables


def _states_as_logged(log: Log) -> dict[Any, Any]:
    """For the name of each state that was acted in, the cell that the log has for it.

    A CSV file has no types. As in pandas, its states are numbers only if all of them are, and otherwise text.
    """
    codes, rows = np.unique(log.state, return_index=True)
    names = [log.states[code] for code in codes]
    if log.sheet.is_text and not any(isinstance(name, str) for name in names):
        return dict(zip(names, names, strict=True))
    cells = log.sheet.frame["state"].iloc[log.position[rows]].tolist()
    return dict(zip(names, map(str.strip, cells) if log.sheet.is_text else cells, strict=True))


def _from_function(function: Any, log: Log, listed: list[Any]) -> NamedPolicy:
    def ask(state: Any) -> Any:
        # A rule may leave out some states. One that the bounds need is reported later.
        try:
            return function(state)
        except LookupError:
            return None

    cells = _states_as_logged(log)
    as_text = all(isinstance(cell, str) for cell in cells.values())
    cells = {name: str(name) if as_text else name for name in listed if name != OTHER} | cells
    answers = steady_answers(ask, list(cells.values()), function)
    if not (pairs := [pair for pair in zip(cells, answers, strict=True) if pair[1] is not None]):
        example = next(iter(cells.values()))
        raise InputError(f"The policy gave no action for any of the log's states, such as {example!r}.")
    return NamedPolicy.read(pd.DataFrame(pairs, columns=["state", "action"], dtype=object))


def _from_model(model: Any, horizon: int) -> NamedPolicy:
    index = getattr(model, "state_index", None) or StateIndex.of(model.observation_space, boxes=True)
    if index is None or not isinstance(space := model.action_space, spaces.Discrete):
        raise InputError("The model's states or actions aren't finite. Give a function from a state to an action.")
    statistics = getattr(model, "_vec_normalize_env", None)
    if statistics is None and was_normalized(model):
        raise InputError(
            "The model was trained in a VecNormalize, whose statistics its file doesn't hold. Give a function that "
            "normalises a state and returns the model's action."
        )
    if statistics is None and is_in_doubt(model):
        raise InputError(
            "The model doesn't show whether it was trained in a VecNormalize. Load it without an env, or give a "
            "function that returns its action."
        )
    check_tables(horizon, index.n_states, int(space.n))
    own = [name_of(index.observation_of(state)) for state in range(index.n_states)]
    probs = tabulate(model, index, space, horizon, statistics=statistics)
    return NamedPolicy(own, range(space.start, space.start + space.n), probs)


def policy_for_log(
    policy: Any, log: Log, states: list[Any] | None, actions: list[Any] | None, horizon: int
) -> NamedPolicy:
    """Any kind of policy, over names.

    :param states: The states that the user listed, which an array's rows stand for.
    :param actions: Likewise.
    """
    if (named := as_named(policy)) is not None:
        return named
    if hasattr(policy, "predict"):
        return _from_model(policy, horizon)
    if callable(policy):
        return _from_function(policy, log, states or [])
    table = np.atleast_1d(finite_array("policy", policy))
    n_states = table.shape[min(table.ndim - 1, 1)]
    n_actions = len(actions) if actions else table.shape[2] if table.ndim == 3 else int(table.max(initial=0)) + 1
    check_tables(horizon, n_states, n_actions)
    index = StateIndex(spaces.Discrete(len(states) if states else max(n_states, 1)))
    probs = tabulate(table, index, spaces.Discrete(n_actions), horizon)
    return NamedPolicy(states or range(n_states), actions or range(n_actions), probs)
