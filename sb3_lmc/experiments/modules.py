"""Finds the file of a module, its code, and the other modules of the user's that it imports."""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from sb3_lmc.zoo.user_code import is_own, source_of

# The code of these packages is tracked by their versions, so their files need not be hashed.
_HOSTS = {"sb3_lmc", "gymnasium", "stable_baselines3", "sb3_contrib", "rl_zoo3", "torch", *sys.stdlib_module_names}


def is_host(name: str) -> bool:
    """Whether a module is part of Python, of this package, or of a library that runs every sweep."""
    return name.partition(".")[0] in _HOSTS


@functools.lru_cache(maxsize=256)
def code_of(source: bytes, suffix: str) -> str | bytes:
    """A module's code without its comments, layout and line ends. A compiled module stays as it is."""
    return ast.unparse(ast.parse(source)) if suffix == ".py" else source


@functools.lru_cache(maxsize=256)
def _imports(source: bytes, package: str) -> list[str]:
    """Every name in a module's source that may be of a module that it imports."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


def _find(name: str) -> tuple[str | None, Iterable[str]]:
    """A module's file, and the folders of its submodules. Nothing is imported, not even the packages above it."""
    if name in sys.modules:
        attributes = getattr(sys.modules[name], "__dict__", {})
        return attributes.get("__file__"), attributes.get("__path__") or ()
    parent, _, last = name.rpartition(".")
    if not parent:
        spec = importlib.util.find_spec(name)
        return (spec.origin, spec.submodule_search_locations or ()) if spec else (None, ())
    folders = list(_find(parent)[1])
    spec = importlib.machinery.PathFinder.find_spec(last, folders)
    return getattr(spec, "origin", None), [os.path.join(folder, last) for folder in folders]


def file_of(name: str) -> Path | None:
    """The file of a module. The running script has none here, so that an edit to its sweep is no edit to its env."""
    file = None if name == "__main__" else _find(name)[0]
    return Path(file) if file and os.path.isfile(file) else None


def is_users(name: str) -> bool:
    return not is_host(name) and (path := file_of(name)) is not None and is_own(name, path)


def loaded_code(name: str, path: Path) -> str | bytes:
    """A module's code as this process runs it, even if the file has been edited since."""
    return code_of(source_of(name, path) if is_own(name, path) else path.read_bytes(), path.suffix)


def imported_by(name: str) -> list[str]:
    """The user's modules that come with a module: the packages above it, and what its `import` statements name.

    A statement leaves no trace at run time if another module has loaded its target already.
    """
    names = [name.rsplit(".", levels)[0] for levels in range(1, name.count(".") + 1)]
    if (path := file_of(name)) is not None and path.suffix == ".py" and is_own(name, path):
        with contextlib.suppress(SyntaxError):
            names += _imports(source_of(name, path), name if path.stem == "__init__" else name.rpartition(".")[0])
    return list(filter(is_users, names))
