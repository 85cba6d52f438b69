"""A policy over named states and actions, as a table that a person can read and edit."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from sb3_lmc.certificates.names import as_cell, from_cell, name_of, numbered
from sb3_lmc.certificates.sheets import Sheet
from sb3_lmc.common.checks import InputError, integer
from sb3_lmc.mdp.outcomes import ROW_SUM_TOLERANCE
from sb3_lmc.persistence.files import atomic_write, check_format
from sb3_lmc.tabular.base import MAX_CELLS, check_tables

OTHER = "(any other)"
TABLE_FORMAT = 1


@dataclasses.dataclass(frozen=True, eq=False)
class NamedPolicy:
    """A policy as a table over the names of states and actions. Steps count from 0.

    :param states: The states' names. "(any other)", if it is listed, stands for all that aren't.
    :param actions: The actions' names.
    :param probabilities: Of shape (H,S,A), or (1,S,A) for every step. A row of zeros means that the policy is undefined
        there.
    :param notes: Extra columns for `to_frame` and `to_csv`, each as an (H,S) array.
    """

    states: Sequence[Any]
    actions: Sequence[Any]
    probabilities: np.ndarray
    notes: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)

    @functools.cached_property
    def _places(self) -> dict[Any, int]:
        return {name: place for place, name in enumerate(self.states)}

    def _place(self, state: Any) -> int:
        return self._places.get(state, self._places.get(OTHER, -1))

    def places(self, states: Sequence[Any]) -> np.ndarray:
        """The row of `probabilities` for each of some states, or -1 where the policy has none.

        :param states: Their names.
        """
        return np.array([self._place(one) for one in states])

    def action(self, step: int, state: Any) -> Any:
        """The action to take. It is an error if the policy is random or undefined there.

        :param step: The step within the episode.
        :param state: The state's name.
        """
        layers, place = len(self.probabilities), self._place(name_of(state))
        step = integer("step", step, at_least=0, at_most=layers - 1 if layers > 1 else None)
        probs = self.probabilities[step % layers, place]
        if place < 0 or np.count_nonzero(probs) != 1:
            raise InputError(f"The policy has no single action for state {state!r} at step {step}. See `to_frame()`.")
        return self.actions[probs.argmax()]

    def over(self, states: Sequence[Any], actions: Sequence[Any], needed: np.ndarray) -> np.ndarray:
        """The (H,S,A) probabilities over other lists of names.

        :param states: The S states.
        :param actions: The A actions, which must include all that the policy takes.
        :param needed: (H,S) flags for where the policy must be defined. If it isn't elsewhere, it takes the first
            action.
        """
        horizon, layers = len(needed), len(self.probabilities)
        if layers not in (1, horizon):
            raise InputError(f"The policy has {layers} steps, and the horizon is {horizon}. Make them the same.")
        columns, places = {name: at for at, name in enumerate(actions)}, self.places(states)
        result = np.zeros((horizon, len(states), len(actions)))
        for own, name in enumerate(self.actions):
            probs = self.probabilities[:, places, own] * (places >= 0)
            if name in columns:
                result[..., columns[name]] = probs
            elif probs.any():
                raise InputError(f"The policy takes the action {name!r}, which is not among {list(actions)[:20]}.")
        undefined = ~result.any(axis=2)
        for step, state in np.argwhere(undefined & needed)[:1].tolist():
            when = f" at step {step}" if layers > 1 else ""
            raise InputError(
                f"The policy has no action for state {states[state]!r}{when}. Give one, or one for {OTHER!r}."
            )
        result[undefined, 0] = 1.0
        return result

    def to_frame(self) -> pd.DataFrame:
        """A row for each step and state, and each action that the policy can take there."""
        return self._frame(list(self.states), list(self.actions))

    def _frame(self, states: list[Any], actions: list[Any]) -> pd.DataFrame:
        step, state, action = np.nonzero(self.probabilities)
        probs = self.probabilities[step, state, action]
        columns: dict[str, Any] = {"step": step} if len(self.probabilities) > 1 else {}
        columns["state"] = pd.Series(states, dtype=object).to_numpy()[state]
        columns["action"] = pd.Series(actions, dtype=object).to_numpy()[action]
        if (probs < 1).any():
            columns["probability"] = probs
        return pd.DataFrame(columns | {name: values[step, state] for name, values in self.notes.items()})

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame()` for a spreadsheet. A name that would run as a formula gets an apostrophe before it.

        :param path: The file to write, which `read` takes back.
        """
        frame = self._frame(list(map(as_cell, self.states)), list(map(as_cell, self.actions)))
        with atomic_write(path) as file:
            frame.assign(format_version=TABLE_FORMAT).to_csv(file, index=False, encoding="utf-8-sig")

    @classmethod
    def read(cls, source: Any) -> Self:
        """Read a policy from a table.

        :param source: A CSV or Parquet file, or a DataFrame, of `state` and `action`, and optionally `step` and
            `probability`.
        """
        sheet = Sheet(source, ("state", "action"), ("step", "probability", "format_version"))
        frame = sheet.frame
        if "format_version" in frame:
            versions = pd.to_numeric(frame["format_version"], errors="coerce").fillna(0)
            check_format(sheet.label, int(versions.max()), TABLE_FORMAT)
        (state, states), (action, actions) = numbered(frame["state"]), numbered(frame["action"])
        sheet.refuse_cell(state < 0, "state", "Fill it in.")
        sheet.refuse_cell(action < 0, "action", "Fill it in.")
        step, probs = np.zeros(len(frame)), np.ones(len(frame))
        if "step" in frame:
            step = sheet.numbers("step", MAX_CELLS)
            sheet.refuse_cell((step < 0) | (step % 1 > 0), "step", "Count the steps from 0.")
        if "probability" in frame:
            probs = sheet.numbers("probability", 1)
            sheet.refuse_cell((probs < 0) | (probs > 1), "probability", "It must be from 0 to 1.")
        shape = (int(step.max()) + 1, len(states), len(actions))
        check_tables(*shape)
        table, steps = np.zeros(shape), step.astype(int)
        np.add.at(table, (steps, state, action), probs)
        totals = table.sum(axis=2)[steps, state]
        fix = "Give it one action at each step, or probabilities that sum to 1."
        sheet.refuse_cell(abs(totals - 1) > ROW_SUM_TOLERANCE, "state", fix)
        if sheet.is_text:
            states, actions = list(map(from_cell, states)), list(map(from_cell, actions))
        return cls(states, actions, table / np.maximum(table.sum(axis=2, keepdims=True), 0.5))


def as_named(policy: Any) -> NamedPolicy | None:
    """A policy that is given by names: a `NamedPolicy`, a table's path, a DataFrame or a {state: action} dict."""
    if isinstance(policy, Mapping):
        policy = pd.DataFrame({"state": list(policy), "action": list(policy.values())}, dtype=object)
    if isinstance(policy, str | os.PathLike | pd.DataFrame):
        return NamedPolicy.read(policy)
    return policy if isinstance(policy, NamedPolicy) else None
