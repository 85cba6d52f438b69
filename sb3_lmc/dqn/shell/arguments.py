"""Gives an agent's constructor its signature and its help, from the settings' own fields."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Concatenate, Never, ParamSpec

from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_lmc.dqn.configuration import group_of
from sb3_lmc.dqn.settings import CommonSettings, PartSettings, passed_on

Parameters = ParamSpec("Parameters")


@dataclass(frozen=True)
class _Task(PartSettings):
    """What to learn, and how."""

    policy: str | type[DQNPolicy] = passed_on(
        dataclasses.MISSING, '"MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a class.'
    )
    env: GymEnv | str = passed_on(dataclasses.MISSING, "An env, a `VecEnv` or a Gymnasium id.")
    _: dataclasses.KW_ONLY
    preset: str = passed_on(
        "default",
        "The name of a set of values for all the settings that you leave out. It is a key of the class's `presets`.",
    )


@dataclass(frozen=True)
class Arguments(CommonSettings, _Task):
    """The arguments of every agent."""


def _parameter(field: dataclasses.Field) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if field.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    if not field.metadata.get("passed_on"):  # The preset gives it its value.
        return inspect.Parameter(field.name, kind, default=None, annotation=field.type | None)  # type: ignore[operator]
    default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
    return inspect.Parameter(field.name, kind, default=default, annotation=field.type)


def takes(
    arguments: Callable[Parameters, Any],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, Parameters], None]]:
    """Give an `__init__(self, *args, **kwargs)` the signature of a dataclass, for `help`, editors and type checkers."""

    def decorate(constructor: Any) -> Any:
        listed = sorted(map(_parameter, dataclasses.fields(arguments)), key=lambda one: one.kind)  # type: ignore[arg-type]
        this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        unknown = inspect.Parameter("unknown", inspect.Parameter.VAR_KEYWORD, annotation=Never)
        constructor.__signature__, constructor.arguments = inspect.Signature([this, *listed, unknown]), arguments
        return constructor

    return decorate


def _described(field: dataclasses.Field) -> Iterator[str]:
    yield textwrap.fill(f":param {field.name}: {field.metadata['meaning']}", 112, subsequent_indent="    ")
    for key in dataclasses.fields(group) if (group := group_of(field)) else ():
        yield textwrap.fill(f"    `{key.name}`: {key.metadata['meaning']}", 112, subsequent_indent="        ")


def describe(arguments: type) -> str:
    """The part of an agent's docstring that lists its arguments, group by group."""
    sections = ["An argument that you leave out gets the preset's value. One that you give changes no other setting."]
    for group in reversed(arguments.__mro__[:-1]):
        own = vars(group).get("__annotations__", {})
        if fields := [field for field in dataclasses.fields(group) if field.name in own and field.name[0] != "_"]:
            title = inspect.cleandoc(group.__doc__ or "").splitlines()[0]
            sections.append("\n".join([title, "", *(line for field in fields for line in _described(field))]))
    return "\n\n".join(sections)
