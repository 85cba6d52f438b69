"""Importing a user's own modules, from beside their files, and again once they have been edited."""

import contextlib
import importlib.util
import os
import pkgutil
import sys
import sysconfig
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from sb3_lmc.common.checks import InputError

_STANDARD = sysconfig.get_path("stdlib")
# The folders that we put on `sys.path`, and each module that a result depends on, with its source as it was run.
_folders: list[str] = []
_sources: dict[str, tuple[Path, bytes]] = {}


def _lies_in(module: ModuleType, folder: str) -> bool:
    """Whether a module, or the package that it is part of, is found directly in `folder`."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str):
        return False
    top = os.path.join(folder, module.__name__.partition(".")[0])
    return file.startswith((top + ".", top + os.sep))


def is_own(name: str, path: Path) -> bool:
    """Whether a module is the user's, and not an installed library's or ours."""
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or path.is_relative_to(_STANDARD)
    return not installed and name.partition(".")[0] != "sb3_lmc"


def source_of(name: str, path: Path) -> bytes:
    """A module's file as it was when first asked for. `refresh` forgets the module once that has changed."""
    if name not in _sources or _sources[name][0] != path:
        _sources[name] = path, path.read_bytes()
    return _sources[name][1]


def refresh(data_changed: bool) -> None:
    """After an edit to one of the modules that results depend on, or to their data, let them all be imported anew."""
    importlib.invalidate_caches()
    if data_changed or any(path.is_file() and path.read_bytes() != source for path, source in _sources.values()):
        for name, (path, _) in _sources.items():
            if getattr(sys.modules.get(name), "__file__", None) == str(path):
                # A submodule that stayed would be no attribute of the new package.
                for loaded in [loaded for loaded in sys.modules if f"{loaded}.".startswith(f"{name}.")]:
                    del sys.modules[loaded]
            # Bytecode is matched to its source by size and by the second, which a quick edit may leave alike.
            with contextlib.suppress(OSError):
                os.remove(importlib.util.cache_from_source(str(path)))
        _sources.clear()


def own_files(names: Iterable[str], folders: Iterable[str]) -> list[Path]:
    """The files of those of the named modules that lie directly in `folders`."""
    paths = [_sources[name][0] for name in dict.fromkeys(names) if name in _sources]
    return [path for path in paths if str(path.parent) in folders]


def _look_in(folders: list[str]) -> None:
    """Search these folders after all others, and before those of earlier calls, whose modules they replace."""
    earlier = [folder for folder in _folders if folder not in folders and folder in sys.path]
    here = {found.name for found in pkgutil.iter_modules(folders if earlier else [])} - {"__main__"}
    for name in [name for name in sys.modules if name.partition(".")[0] in here]:
        if any(_lies_in(sys.modules[name], folder) for folder in earlier):
            del sys.modules[name]
    added = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    sys.path[:] = [folder for folder in sys.path if folder not in earlier] + added + earlier
    _folders[:] = dict.fromkeys(_folders + added)


def import_modules(names: Iterable[str], folders: Iterable[str | Path] = ()) -> list[str]:
    """Import modules that are installed or lie in one of `folders`, and return their names. `.py` may be left on."""
    places = list(map(str, folders))
    if places:
        _look_in(places)
    names = [name.removesuffix(".py") for name in names]
    for name in names:
        try:
            module = importlib.import_module(name)
        except (ImportError, SyntaxError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot import {name!r}: {error}. Give the name of a module that is installed, or lies in the "
                "current folder or beside the sweep file."
            ) from error
        if (file := getattr(module, "__file__", None)) and name != "__main__" and is_own(name, Path(file)):
            source_of(name, Path(file))
        own = [Path(place, f"{name}.py") for place in places if Path(place, f"{name}.py").is_file()]
        if own and not any(_lies_in(module, place) for place in places):
            warnings.warn(f"{own[0]} is hidden by {module}, which is used instead. Rename the file.", stacklevel=2)
    return names
