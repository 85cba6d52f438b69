"""The inputs of a run beyond its settings: a digest of each, and the check of whether they are still the same.

An input has a label: `file PATH`, `listing FOLDER`, `module NAME`, `variable NAME` for one of the environment,
or `named TEXT` for a path that a setting gives. Its digest is None if there is no such thing.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import platform
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sb3_lmc
from sb3_lmc.experiments import modules
from sb3_lmc.experiments.store import MANIFEST, Record

Digests = dict[str, str | None]

# Some file systems round a file's times to two seconds, so they can't tell two quick edits apart.
_SETTLED_SECONDS = 3


def digest(data: Any) -> str:
    """A short hash of plain data."""
    return hashlib.sha256(ascii(data).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=2**16)
def _contents(path: str, *_state: Any) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _file_digest(path: str) -> str | None:
    """A file that has not been touched is hashed once. A pipe or a device is never read."""
    if not os.path.isfile(path):
        return None
    state = os.stat(path)
    read = _contents if time.time() - state.st_mtime > _SETTLED_SECONDS else _contents.__wrapped__
    return read(path, state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns)


def _entries(folder: str) -> list[str]:
    """The names in a folder, without hidden files, bytecode and the results of sweeps."""
    names = (name for name in os.listdir(folder) if not name.startswith(".") and name != "__pycache__")
    return sorted(name for name in names if not os.path.isfile(os.path.join(folder, name, MANIFEST)))


def _tree_digest(path: str, above: tuple[str, ...] = ()) -> str | None:
    if not os.path.isdir(path) or (real := os.path.realpath(path)) in above:
        return _file_digest(path)
    return digest([(name, _tree_digest(os.path.join(path, name), (*above, real))) for name in _entries(path)])


def digest_of(label: str, folders: Sequence[str] = ()) -> str | None:
    """The digest that an input has now. `folders` are where the path in a setting may start."""
    kind, _, name = label.partition(" ")
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if kind == "module":
            path = modules.file_of(name)
            return None if path is None else digest(modules.code_of(path.read_bytes(), path.suffix))
        if kind == "variable":
            return digest(os.environ[name]) if name in os.environ else None
        if kind == "listing":
            return digest(_entries(name))
        return _file_digest(name) if kind == "file" else _tree_digest(_path_of(name, folders))
    return None


def locate(value: Any, folders: Sequence[str]) -> Any:
    """`value`, with the whole path of each file that it names and that lies in `folders` and not in the current one."""
    if isinstance(value, dict):
        return {key: locate(item, folders) for key, item in value.items()}
    if isinstance(value, list):
        return [locate(item, folders) for item in value]
    if not isinstance(value, str) or os.path.exists(value) or not re.search(r"[./\\]", value):
        return value
    return next(filter(os.path.exists, (os.path.join(folder, value) for folder in folders)), value)


def _path_of(text: str, folders: Sequence[str]) -> str:
    return os.path.abspath(os.path.expanduser(locate(text, folders)))


def named_paths(value: Any, folders: Sequence[str]) -> dict[str, str]:
    """The files and folders that the values in some settings name, by their labels."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return {label: path for item in items for label, path in named_paths(item, folders).items()}
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    # A setting of "/" is far more likely to be a separator than the root folder.
    if isinstance(text, str) and text.strip("/\\") and os.path.exists(path := _path_of(text, folders)):
        return {f"named {text}": path}
    return {}


@functools.cache
def _version(name: str) -> str | None:
    if name == "python":
        return platform.python_version()
    if name == "sb3_lmc":
        return sb3_lmc.__version__
    if name == "sb3_lmc source":  # The code in a clone changes while its version stays.
        roots = [Path(str(package.__file__)).parent for package in (sb3_lmc, sb3_lmc.envs)]
        files = {path.resolve() for root in roots for path in root.rglob("*.py")}
        return digest(sorted(digest(path.read_bytes().splitlines()) for path in files))
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return None


_distributions = functools.cache(importlib.metadata.packages_distributions)


def versions() -> Digests:
    """The version of Python, of this package, and of every installed library that this process has loaded."""
    loaded = {name for module in list(sys.modules) for name in _distributions().get(module, ()) if name}
    return {name: _version(name) for name in ["sb3_lmc", "sb3_lmc source", "python", *sorted(loaded)]}


def changes(runs: Sequence[Record], folders: Sequence[str]) -> list[list[str]]:
    """For each run's `versions`, `inputs` and `folders`, the names of those that this process finds different."""
    now = functools.cache(lambda label: digest_of(label, folders))

    def changed(run: Record) -> Iterator[str]:
        yield from (name for name, version in run["versions"].items() if _version(name) != version)
        for label, recorded in run["inputs"].items():
            # After a study was moved or copied, its code may reach a file at the old place or at the new one.
            found = {now(place) for place in _places(label, run["folders"], folders)}
            if (found - {None} or {None}) != {recorded}:
                yield label.partition(" ")[2]

    return [list(changed(run)) for run in runs]


def _places(label: str, before: Sequence[str], folders: Sequence[str]) -> Iterator[str]:
    yield label
    kind, _, name = label.partition(" ")
    for old, new in zip(before, folders, strict=True):
        if old != new and kind in ("file", "listing") and Path(name).is_relative_to(old):
            yield f"{kind} {Path(new, Path(name).relative_to(old))}"
