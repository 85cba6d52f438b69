"""Makes the manual's reference from the code. `python scripts/reference.py` lists what has no documentation.

`mkdocs.yml` loads this as a hook, which fills in each `<!-- reference: ... -->` of a page, and as an extension of
mkdocstrings, which gives each class the descriptions of all its arguments.
"""

import contextlib
import functools
import importlib
import inspect
import io
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import griffe
import gymnasium as gym

import sb3_lmc
from sb3_lmc import cli
from sb3_lmc.dqn.configuration import fields_of

MARKER = re.compile(r"<!-- reference: (.+?) -->")
# What the manual tells users to subclass, import or read, beyond each package's `__all__`.
ALSO_PUBLIC = {
    "tabular": ["base.TabularAlgorithm", "certified.CertifiedAlgorithm"],
    "linear": ["base.LinearAlgorithm"],
    "experiments": ["results.Run", "results.Cell"],
    "envs": ["base.FiniteEnv", "atari.AtariWrapper", "bsuite.GoodEpisodes", "vector.as_vec_env"],
}
_PARAMETER = re.compile(r"^:param (\w+):(.*(?:\n +\S.*)*)\n?", re.MULTILINE)
_BORROWING = re.compile(r"(?:those\s+of|as\s+in|as\s+for)\s+((?:`\w+`(?:,\s+|\s+and\s+)?)+)|\A`\w+` for")


def env_specs() -> list[gym.envs.registration.EnvSpec]:
    return [spec for spec in gym.registry.values() if spec.namespace == "sb3_lmc"]


@functools.cache
def public_names() -> dict[str, dict[str, Any]]:
    """For each package that has any, its public objects by the paths that users import."""
    found = {}
    for package in (info.name for info in pkgutil.iter_modules(sb3_lmc.__path__) if info.ispkg):
        names = [*getattr(importlib.import_module(f"sb3_lmc.{package}"), "__all__", ()), *ALSO_PUBLIC.get(package, ())]
        paths = [f"sb3_lmc.{package}.{name}" for name in names]
        if package == "envs":
            paths = [str(spec.entry_point).replace(":", ".") for spec in env_specs()] + paths
        if paths:
            found[package] = {path: pkgutil.resolve_name(path) for path in paths}
    return found


@functools.cache
def _by_title() -> dict[str, Any]:
    return {path.rpartition(".")[2]: thing for names in public_names().values() for path, thing in names.items()}


def _is_ours(thing: Any) -> bool:
    return thing.__module__.startswith("sb3_lmc")


def _own_text(thing: Any) -> str:
    """A docstring that someone wrote. Dataclasses and named tuples make one up."""
    text = inspect.cleandoc(thing.__doc__ or "")
    return "" if text.startswith(f"{getattr(thing, '__name__', None)}(") else text


def arguments(thing: Any) -> list[str]:
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):  # an exception or a property
        return []
    named = (one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))
    return [name for name in named if name[0] != "_" and name not in ("self", "cls")]


def _texts(thing: Any, seen: tuple[Any, ...] = ()) -> Iterator[str]:
    """The docstrings that may describe an argument, nearest first: its own, those it refers to, and its bases'."""
    for owner in inspect.getmro(thing) if inspect.isclass(thing) else [thing]:
        yield (text := _own_text(owner))
        for phrase in _BORROWING.finditer(text):
            for other in map(_by_title().get, re.findall(r"`(\w+)`", phrase[0])):
                if other is not None and other not in seen:
                    yield from _texts(other, (*seen, thing))


def _described(texts: Iterable[str]) -> dict[str, str]:
    pairs = [pair for text in texts for pair in _PARAMETER.findall(text)]
    return {name: " ".join(meaning.split()) for name, meaning in reversed(pairs) if meaning.strip()}


def descriptions(thing: Any) -> dict[str, str]:
    """The `:param` text of each argument that has one."""
    texts = list(_texts(thing))
    if inspect.isclass(thing) and issubclass(thing, sb3_lmc.dqn.BaseDQN):
        texts.insert(1, _own_text(sb3_lmc.EpsilonDQN))  # Only the agents' docstrings are made from the settings.
    known = _described(texts)
    return {name: known[name] for name in arguments(thing) if name in known}


def members(kind: Any) -> dict[str, Any]:
    """The public methods and properties that we give a class, but for those that a public base of it shows."""
    if not inspect.isclass(kind):
        return {}
    shown = [base for base in kind.__mro__[1:] if any(base is thing for thing in _by_title().values())]
    found = {}
    for owner in filter(_is_ours, reversed(kind.__mro__)):
        for name, member in vars(owner).items():
            is_code = inspect.isroutine(member) or isinstance(member, property | functools.cached_property)
            if is_code and name[0] != "_" and not any(owner in base.__mro__ for base in shown):
                found[name] = getattr(kind, name)
    return found


def _member_texts(kind: type, name: str) -> list[str]:
    versions = (getattr(owner, name) for owner in kind.__mro__ if name in vars(owner))
    return [text for text in map(_own_text, versions) if text]


def _left_out(thing: Any, text: str, described: Iterable[str]) -> list[str]:
    return [name for name in arguments(thing) if name not in {*re.findall(r"\w+", text), *described}]


def gaps_of(path: str, thing: Any) -> Iterator[str]:
    """What a public object leaves undocumented. An argument needs a `:param`, or its name in backticks.

    For a method, the plain word will do, or the class's `:param`. One that overrides a method of SB3's, Gymnasium's
    or torch's is documented there, with the arguments that it shares.
    """
    if not callable(thing):
        if not any(path.rpartition(".")[2] in _own_text(other) for other in _by_title().values() if callable(other)):
            yield path
        return
    if not _own_text(thing):
        yield path
    owners = filter(_is_ours, inspect.getmro(thing)) if inspect.isclass(thing) else [thing]
    quoted = " ".join(re.findall(r"`(.+?)`", " ".join(map(_own_text, owners))))
    yield from (f"{path}({name})" for name in _left_out(thing, quoted, descriptions(thing)))
    for name, member in members(thing).items():
        hosts = [getattr(base, name) for base in thing.__mro__ if name in vars(base) and not _is_ours(base)]
        texts = _member_texts(thing, name)
        if not texts and not hosts:
            yield f"{path}.{name}"
        described = [*_described(texts), *descriptions(thing), *(one for host in hosts for one in arguments(host))]
        yield from (f"{path}.{name}({argument})" for argument in _left_out(member, " ".join(texts), described))


def gaps() -> list[str]:
    return [gap for names in public_names().values() for path, thing in names.items() for gap in gaps_of(path, thing)]


@functools.cache
def help_of(command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return text.getvalue()


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def _source(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__name__}"


def _package(name: str) -> Iterator[str]:
    for path, thing in public_names()[name].items():
        if callable(thing):
            listed = list(members(thing))
            yield f"::: {_source(thing)}\n    options: {{members: {listed}, inherited_members: {listed}}}"
        else:
            yield f"## {path.rpartition('.')[2]}\n\n`{path}` holds " + ", ".join(f"`{item}`" for item in thing) + "."


def _presets() -> Iterator[str]:
    def cell(value: Any) -> str:
        return f"`{value:g}`" if isinstance(value, float) else f"`{value!r}`"

    for agent in (getattr(sb3_lmc, name) for name in sb3_lmc.__all__ if name.endswith("DQN")):
        rows = (
            [f"`{name}`", *(cell(values.get(name, field.default)) for values in agent.presets.values())]
            for name, field in sorted(fields_of(*agent.recipe.kinds).items())
        )
        yield f"## {agent.__name__}\n\n" + _table(["Setting", *(f'`"{key}"`' for key in agent.presets)], rows)


def _commands() -> Iterator[str]:
    for command, (_, summary) in cli.COMMANDS.items():
        yield f"## {command}\n\n{summary[0].upper()}{summary[1:]}.\n\n{textwrap.indent(help_of(command), '    ')}"


def _env_ids() -> Iterator[str]:
    def row(spec: gym.envs.registration.EnvSpec) -> list[str]:
        module, _, title = str(spec.entry_point).partition(":")
        fixed = ", ".join(f"`{name}={value!r}`" for name, value in spec.kwargs.items())
        return [f"`{spec.id}`", f"[{title}](#{module}.{title})", fixed, str(spec.reward_threshold or "")]

    yield _table(["Id", "Class", "With", "`reward_threshold`"], map(row, env_specs()))


def _search_spaces() -> Iterator[str]:
    from sb3_lmc.zoo.algorithms import OURS
    from sb3_lmc.zoo.search_spaces import SPACES

    def options(values: Any) -> str:
        return " or ".join(map(str, values)) if isinstance(values, list) else f"{values[0]:g} to {values[1]:g}"

    rows = (
        [f"`{name}`", f"`{title}`", "; ".join(f"`{key}` {options(values)}" for key, values in SPACES[name].items())]
        for name, title in OURS.items()
    )
    yield _table(["Name", "Class", "`-optimize` searches"], rows)


TABLES = {"presets": _presets, "commands": _commands, "env ids": _env_ids, "search spaces": _search_spaces}


def on_page_markdown(markdown: str, **_: Any) -> str:
    """MkDocs calls this for each page."""
    return MARKER.sub(lambda at: "\n\n".join(TABLES[at[1]]() if at[1] in TABLES else _package(at[1])), markdown)


def _as_item(parameter: re.Match) -> str:
    meaning, *keys = re.split(r"\n    (?=`\w+`:)", parameter[2])
    return (
        "\n    - ".join([f"- `{parameter[1]}`: {' '.join(meaning.split())}", *(" ".join(key.split()) for key in keys)])
        + "\n"
    )


class LiveDocstrings(griffe.Extension):
    """Shows each public docstring as it is at run time, with the arguments that it inherits or borrows."""

    def on_package(self, *, pkg: griffe.Module, loader: griffe.GriffeLoader, **_: Any) -> None:
        for path, thing in (pair for names in public_names().values() for pair in names.items() if callable(pair[1])):
            home, _dot, title = path.rpartition(".")
            listed = (f":param {name}: {meaning}" for name, meaning in descriptions(thing).items())
            lines = [f"`from {home} import {title}`", "", _PARAMETER.sub("", _own_text(thing)).strip(), "", *listed]
            if inspect.isclass(thing) and sb3_lmc.dqn.BaseDQN in thing.__bases__:  # Their arguments keep their groups.
                lines[2:] = [_PARAMETER.sub(_as_item, _own_text(thing))]
            found = pkg[_source(thing).removeprefix("sb3_lmc.")]
            found.docstring = griffe.Docstring("\n".join(lines), parent=found, parser=loader.docstring_parser)


if __name__ == "__main__":
    sys.exit("\n".join(gaps()) or None)
