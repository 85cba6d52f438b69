"""Validates an agent's settings with pydantic, and merges a user's arguments into a preset's values."""

import contextlib
import dataclasses
import functools
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from stable_baselines3.common.type_aliases import Schedule

from sb3_lmc.common.checks import InputError, known_names
from sb3_lmc.dqn.settings import CommonSettings, PartSettings

Values = dict[str, Any]
Kind = TypeVar("Kind", bound=PartSettings)

# SB3's setting and ours for the same period. Exactly one of each pair has a value.
PERIODS = (("target_update_interval", "target_update_gradient_steps"), ("exploration_fraction", "exploration_steps"))
NESTED = ("explorer_kwargs", "deep_kwargs")
_ALTERNATIVES = (*PERIODS, ("even_replay", "best_share", "prioritized_replay"))


def fields_of(*kinds: type[PartSettings]) -> dict[str, dataclasses.Field]:
    """The settings of these groups, by name."""
    return _fields_of(kinds)  # type: ignore[arg-type]  # mypy takes a dataclass's `__hash__` for its class's


@functools.cache
def _fields_of(kinds: tuple) -> dict[str, dataclasses.Field]:
    fields = (field for kind in kinds for field in dataclasses.fields(kind))
    return {field.name: field for field in fields if not field.metadata.get("passed_on")}


def group_of(field: dataclasses.Field) -> type[PartSettings] | None:
    """The group of settings that a field such as `explorer_kwargs` holds as a dict."""
    check = field.metadata.get("check")
    return check if isinstance(check, type) and issubclass(check, PartSettings) else None


@functools.cache
def _adapter(field: dataclasses.Field) -> tuple[TypeAdapter, bool]:
    """What checks a field's values, and whether it takes a schedule too."""
    check, is_scheduled = field.metadata.get("check"), Schedule in typing.get_args(field.type)
    kind: Any = float if is_scheduled else field.type
    kind = Annotated[kind, check] if isinstance(check, FieldInfo) else kind
    return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True)), is_scheduled


def checked(field: dataclasses.Field, value: Any, name: str | None = None) -> Any:
    """The plain value of a setting, or an error that names it. NumPy's numbers, and text such as "1e8", are numbers."""
    name, check = name or field.name, field.metadata.get("check")
    if group := group_of(field):
        if not isinstance(value, Mapping):
            raise InputError(f"`{name}` must be a dict, not {value!r}.")
        known_names(f"key of `{name}`,", value, fields_of(group))
        return _checked_values(fields_of(group), value)
    if callable(check):
        return check(name, value)
    adapter, is_scheduled = _adapter(field)
    if is_scheduled and callable(value):
        for remaining in (1.0, 0.0):  # A run reaches both ends.
            checked(field, value(remaining), f"{name}({remaining})")
        return value
    plain = value.tolist() if hasattr(value, "tolist") and field.type is not np.ndarray else value
    if isinstance(plain, str) and int in (field.type, *typing.get_args(field.type)):
        with contextlib.suppress(ValueError):
            plain = float(plain)
    try:
        result = adapter.validate_python(plain)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{index}]" for index in first["loc"] if isinstance(index, int))
        problem = (
            first["msg"].replace("Input should", "must", 1) if "Input" in first["msg"] else f"is wrong: {first['msg']}"
        )
        raise InputError(f"`{name}{place}` {problem}, not {value!r}.") from None
    if isinstance(plain, bool) and not isinstance(result, bool):
        raise InputError(f"`{name}` must be a number, not {value!r}.")
    return result


def _checked_values(fields: dict[str, dataclasses.Field], values: Mapping[str, Any]) -> Values:
    """A value for every field. One that is missing or None gets its default."""
    found = {}
    for name, field in fields.items():
        value = values.get(name)
        if value is None:
            value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        found[name] = (
            checked(field, value or {}) if group_of(field) else None if value is None else checked(field, value)
        )
    return found


def replaced(values: Mapping[str, Any], given: Mapping[str, Any]) -> Values:
    """`values`, with each `given` setting replacing its own value. A dict such as `explorer_kwargs` is merged by key.

    Some settings are alternative ways to control one thing. Giving one of them sets the others to None. As in SB3,
    giving `target_update_interval` without `tau` makes each target update a full copy.
    """
    result = {**values, **given}
    for name, value in given.items():
        if name in NESTED and isinstance(value, Mapping):
            result[name] = {**(values.get(name) or {}), **value}
    for names in _ALTERNATIVES:
        chosen = [
            name for name in names if given.get(name) or (name == "exploration_fraction" and given.get(name) == 0)
        ]
        if len(chosen) > 1:
            raise InputError(f"`{chosen[0]}` and `{chosen[1]}` are two ways to set one thing. Give only one of them.")
        result |= {name: None for name in names if chosen and name not in chosen}
    if given.get("target_update_interval") and values.get("target_update_gradient_steps") and "tau" not in given:
        result["tau"] = 1.0
    return result


class Configuration:
    """An agent's checked settings. `configuration[Group]` gives a group's, with defaults for any that the agent lacks.

    :param kinds: The agent's groups of settings.
    :param values: By name. One that is missing or None gets its field's default.
    :ivar values: The checked values, by the names of the agent's arguments.
    :ivar flat: The same, and also the keys of dicts such as `explorer_kwargs`.
    """

    def __init__(self, kinds: Iterable[type[PartSettings]], values: Mapping[str, Any]) -> None:
        self.kinds = tuple(kinds)
        self.values = _checked_values(fields_of(*self.kinds), values)
        for sb3s, ours in PERIODS:
            self.values[ours] = self.values[ours] or None
            if self.values[sb3s] is self.values[ours] is None:
                raise InputError(f"Give `{sb3s}`, or a positive `{ours}`.")
        self.flat = dict(self.values)
        self._groups: dict[type, Any] = {}
        for name, field in fields_of(*self.kinds).items():
            if group := group_of(field):
                self.flat |= self.values[name]
                self._groups[group] = group(**self.values[name])
        self._known = (*self.kinds, *self._groups)
        self.common = self[CommonSettings]

    def __getitem__(self, kind: type[Kind]) -> Kind:
        if kind not in self._groups:
            own = fields_of(*self._known)
            names = [name for name, field in fields_of(kind).items() if own.get(name) is field]
            self._groups[kind] = kind(**{name: self.flat[name] for name in names})
        return self._groups[kind]

    def at(self, name: str, remaining: float) -> Any:
        """A setting's value when this fraction of the run is left. SB3 can overshoot, so that is clipped at 0."""
        value = self.values.get(name)
        return checked(fields_of(*self.kinds)[name], value(max(remaining, 0))) if callable(value) else value

    def attributes(self) -> Values:
        """The values for an agent to hold as attributes. Its dicts are copies, so that an edit to one shows."""
        return {name: dict(value) if type(value) is dict else value for name, value in self.values.items()}

    def assigned(self, attributes: Mapping[str, Any]) -> Values:
        """The settings that a user has changed by assigning to the agent's attributes, with their new values."""
        pairs = ((name, old, attributes.get(name)) for name, old in self.values.items())
        return {name: new for name, old, new in pairs if new is not old and not (type(new) is dict and new == old)}


def refuse_nested(kinds: Iterable[type[PartSettings]], names: Iterable[str]) -> None:
    """Refuse names that belong inside a dict such as `explorer_kwargs`, and say so."""
    for outer, field in fields_of(*kinds).items():
        for name in sorted(fields_of(group).keys() & names) if (group := group_of(field)) else ():
            raise InputError(f'`{name}` is a key of `{outer}`. Write `{outer}={{"{name}": ...}}`.')
