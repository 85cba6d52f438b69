"""Digests of code and objects that exist only in this process, such as a class in a notebook or an array argument."""

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import joblib

from sb3_lmc.experiments import modules
from sb3_lmc.experiments.inputs import digest

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_KEPT_BY_PYTHON = ("__", "_abc_", "_is_protocol")


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _members(owner: Any) -> dict[str, Any]:
    return {k: v for k, v in vars(owner).items() if inspect.isfunction(v) or not k.startswith(_KEPT_BY_PYTHON)}


class Fingerprints:
    """Collects digests by name.

    :ivar modules: The modules that the objects come from. Their files are among a run's inputs.
    """

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self.modules: set[str] = set()

    def add(self, name: str, value: Any) -> None:
        """Add an object, with any code behind it that has no file."""
        self.digests[name] = digest(self._describe(value, {}))

    def add_module_state(self, name: str) -> None:
        """Add the values and code that a module holds now, which its file alone may not explain."""
        self.add(f"module {name}", list(_state(sys.modules[name], name, ())))

    def _describe(self, value: Any, seen: dict[int, Any]) -> Any:
        """Plain data that differs if `value` does."""
        if isinstance(value, _SCALARS):
            return value
        if id(value) in seen:
            return list(seen).index(id(value))
        seen[id(value)] = value
        parts: Any
        if isinstance(value, os.PathLike):
            parts = os.fspath(value)
        elif isinstance(value, types.ModuleType):
            self.modules.add(parts := value.__name__)
        elif isinstance(value, type | types.FunctionType):
            parts = [value.__qualname__, *self._parts_of_code(value)]
        elif isinstance(value, types.CodeType):
            parts = [value.co_code, value.co_names, value.co_consts]
        elif isinstance(value, functools.partial):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, staticmethod | classmethod | property):
            parts = [value.fget if isinstance(value, property) else value.__func__]
        elif callable(value) and hasattr(value, "__wrapped__"):  # such as a function under `functools.cache`
            parts = [value.__wrapped__]
        elif isinstance(value, dict | list | tuple | set | frozenset):
            parts = list(value.items()) if isinstance(value, dict) else value
            parts = sorted(map(repr, parts)) if isinstance(parts, set | frozenset) else parts
        else:
            try:
                parts = [type(value), joblib.hash(value)]
            except Exception:  # Pickling can raise anything. An address in this text only prevents reuse.
                parts = [type(value), repr(value)]
        return parts if isinstance(parts, str) else [self._describe(part, seen) for part in parts]

    def _parts_of_code(self, code: Any) -> list[Any]:
        name, bases = str(code.__module__), list(getattr(code, "__bases__", ()))
        self.modules.add(name)
        owner: Any = sys.modules.get(name)
        for part in code.__qualname__.split("."):
            owner = getattr(owner, part, None)
        if modules.is_host(name) or (inspect.unwrap(owner) is inspect.unwrap(code) and modules.file_of(name)):
            return [name, *bases]
        if isinstance(code, type):
            return [*bases, _members(code)]
        cells = [cell.cell_contents for cell in code.__closure__ or () if cell != types.CellType()]
        used = {key: code.__globals__[key] for key in _global_names(code.__code__) if key in code.__globals__}
        return [code.__code__, code.__defaults__, code.__kwdefaults__, cells, used]


def _state(owner: Any, module: str, above: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """The data and code in a module or in one of its classes."""
    for name, value in _members(owner).items():
        if inspect.isfunction(value) and value.__module__ == module:
            yield name, value.__code__
        elif isinstance(value, type) and value.__module__ == module and value not in above:
            yield name, list(_state(value, module, (*above, value)))
        # A space holds a generator that runs advance, and what doesn't pickle is a handle and not data.
        elif not (callable(value) or isinstance(value, types.ModuleType | gym.Space | os.PathLike)):
            with contextlib.suppress(Exception):
                yield name, joblib.hash(value)
