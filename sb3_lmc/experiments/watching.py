"""Records what a run really reads: its files, folder listings, modules and environment variables."""

import contextlib
import functools
import importlib
import os
import re
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from sb3_lmc.experiments import modules
from sb3_lmc.experiments.inputs import Digests, digest, digest_of
from sb3_lmc.zoo import user_code
from sb3_lmc.zoo.patches import around, swapped

# Python's audit events that concern a path, and what each does to it. "stat" is our own.
_EVENTS = {
    **dict.fromkeys(("open", "exec", "sqlite3.connect", "ctypes.dlopen"), "file"),
    **dict.fromkeys(("os.listdir", "os.scandir"), "listing"),
    **dict.fromkeys(("os.rename", "os.remove", "os.mkdir"), "write"),
    "stat": "file",
}
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# What these modules read is not an input of the run: source lines for warnings, compiled kernels, checkpoints and our
# digests.
_BOOKKEEPING = re.compile(
    r"(linecache|inspect|importlib\.metadata|numba|threadpoolctl|sb3_lmc\.jit"
    r"|sb3_lmc\.experiments\.(checkpoints|inputs|modules))\b"
)
_LOADING = ("_find_and_load", user_code.source_of.__name__)
_PASSING_ON = (__name__, around.__module__, "os", "collections.abc")
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_UNSTEADY = "changed during the run"

_active: list["Reads"] = []
# A module may keep what it once read, and serve later runs from memory. So its reads are remembered with the module.
_kept: "weakref.WeakKeyDictionary[ModuleType, Digests]" = weakref.WeakKeyDictionary()
# The reads that a setting asked for. Only the runs with that setting depend on them.
_asked: "weakref.WeakKeyDictionary[ModuleType, Digests]" = weakref.WeakKeyDictionary()
_files_imported: set[str] = set()
# The labels of the environment variables that runs have set. They are outputs, and differ between processes.
_assigned: set[str] = set()


@functools.cache
def _is_users(name: str, file: str | None) -> bool:
    return not modules.is_host(name) and (name == "__main__" if file is None else user_code.is_own(name, Path(file)))


def _readers() -> list[str] | None:
    """The modules on whose behalf the present call is made, or None if it is part of an import or of bookkeeping."""
    frame: FrameType | None = sys._getframe()
    names, for_user = [], False
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if not for_user and (frame.f_code.co_name in _LOADING or _BOOKKEEPING.match(name)):
            return None
        if name.startswith("sb3_lmc.experiments.") and name != __name__:
            break
        if not modules.is_host(name):
            names.append(name)
            for_user = for_user or _is_users(name, frame.f_globals.get("__file__"))
        frame = frame.f_back
    return names


def _asked_by_user() -> bool:
    """Whether the user's own code is reading `os.environ`. Libraries read it for their own purposes."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") in _PASSING_ON:
        frame = frame.f_back
    return frame is not None and _is_users(str(frame.f_globals.get("__name__")), frame.f_globals.get("__file__"))


def _lies_in(path: str, places: Iterable[str]) -> bool:
    return any(path == place or path.startswith(os.path.join(place, "")) for place in places)


class Reads:
    """What one stretch of work has read.

    :param named: The paths that its settings name, by their labels.
    :ivar modules: The modules that it is known to use, without those that they import.
    """

    def __init__(self, named: Mapping[str, str]) -> None:
        self.modules: set[str] = set()
        self._named = named
        self._digests: Digests = {}
        self._opened: set[str] = set()
        self._written: set[str] = set()
        self._new_folders: set[str] = set()
        self._by_reader: defaultdict[str, set[str]] = defaultdict(set)
        self._other_threads = set(threading.enumerate()) - {threading.current_thread()}

    def add(self, digests: Digests) -> None:
        """Add these inputs. One that changed during the run gets a digest that never matches, to prevent reuse."""
        for label, value in digests.items():
            self._digests[label] = value if self._digests.get(label, value) == value else _UNSTEADY

    def note_module(self, name: str) -> None:
        if not modules.is_host(name) and (readers := self._readers()) is not None:
            self.modules.add(name)
            for reader in readers:
                self._by_reader[reader].add(f"module {name}")

    def note_variable(self, name: str) -> None:
        if _asked_by_user() and (readers := self._readers()) is not None:
            self.add({(label := f"variable {name}"): digest_of(label)})
            for reader in readers:
                self._by_reader[reader].add(label)

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Record one of `_EVENTS`. Python reports it before the operation, so the file is not yet modified."""
        target = arguments[event == "os.rename"]
        if event == "exec":
            _files_imported.add(target := getattr(target, "co_filename", "<"))
            if target.startswith("<"):
                return
        kind = "write" if event == "open" and arguments[2] & _WRITES else _EVENTS[event]
        target = "." if target is None and kind == "listing" else target
        if not isinstance(target, str | bytes | os.PathLike) or (readers := self._readers()) is None:
            return
        path = os.path.abspath(os.fsdecode(target))
        if path.startswith(_SYSTEM) or "__pycache__" in path or not user_code.is_own("", Path(path)):
            return
        if kind == "write":
            self._written.add(path)
            if event == "os.mkdir" and not os.access(path, os.F_OK):
                self._new_folders.add(path)
        # Libraries check for many files of their own. So a stat or a listing counts only if code such as an env's made
        # it.
        elif (readers or event == "open") and path not in self._written and not _lies_in(path, self._new_folders):
            self.add({(label := f"{kind} {path}"): digest_of(label)})
            if event != "stat" and self._digests[label] is not None:
                self._opened.add(label)
            for reader in readers:
                self._by_reader[reader].add(label)

    def _readers(self) -> list[str] | None:
        return None if threading.current_thread() in self._other_threads else _readers()

    def _own_inputs(self) -> Digests:
        """What was read, less the run's outputs: files that it checked for and then wrote, and folders for its logs."""

        def is_output(label: str) -> bool:
            if label in self._named:
                return any(_lies_in(path, [self._named[label]]) for path in list(self._written))
            return label in _assigned or (label not in self._opened and label.partition(" ")[2] in self._written)

        return {label: value for label, value in list(self._digests.items()) if not is_output(label)}

    def leave_with_modules(self) -> None:
        own = self._own_inputs()
        for reader, labels in list(self._by_reader.items()):
            if isinstance(module := sys.modules.get(reader), ModuleType):
                for label in [label for label in labels if label in own or label.startswith("module ")]:
                    is_asked = _lies_in(label.partition(" ")[2], self._named.values())
                    (_asked if is_asked else _kept).setdefault(module, {})[label] = own.get(label)

    def modules_used(self) -> list[str]:
        """The modules that are known to be used, and all of the user's that they import."""
        found, waiting = set(), list(self.modules)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += modules.imported_by(name)
                waiting += [label.removeprefix("module ") for label in _kept_by(name) if label.startswith("module ")]
        return sorted(found)

    def inputs(self) -> Digests:
        """The digest of everything that the work so far depends on."""
        earlier: Digests = {}
        code: Digests = {}
        for name in self.modules_used():
            earlier |= {label: value for label, value in _kept_by(name).items() if not label.startswith("module ")}
            if (path := modules.file_of(name)) is not None:
                with contextlib.suppress(SyntaxError):
                    code[f"module {name}"] = digest(modules.loaded_code(name, path))
        return dict(sorted((earlier | code | self._own_inputs()).items()))


def _kept_by(name: str) -> Digests:
    return _kept.get(module, {}) if isinstance(module := sys.modules.get(name), ModuleType) else {}


def was_imported_unwatched(name: str) -> bool:
    """Whether a module of the user's was loaded before any sweep, so that what it read on import is unknown."""
    return name in sys.modules and modules.is_users(name) and str(modules.file_of(name)) not in _files_imported


def _listen(event: str, arguments: tuple[Any, ...]) -> None:
    if _active and event in _EVENTS:
        _active[-1].note(event, arguments)
    elif _active and event in ("os.putenv", "os.unsetenv"):
        _assigned.add(f"variable {os.fsdecode(arguments[0])}")


@functools.cache
def _start_listening() -> None:
    """Python can't remove an audit hook. This one is added by the first sweep, and does nothing outside `watched`."""
    sys.addaudithook(_listen)


def _stat(original: Callable[..., Any], path: Any, **options: Any) -> Any:
    _listen("stat", (path,))
    return original(path, **options)


def _variable(original: Callable[..., Any], environment: Any, name: Any) -> Any:
    if _active and isinstance(name, str | bytes):
        _active[-1].note_variable(os.fsdecode(name))
    return original(environment, name)


def _import(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    module = original(*arguments, **options)
    if _active:
        _active[-1].note_module(getattr(module, "__name__", "sys"))
    return module


@contextlib.contextmanager
def watched(named: Mapping[str, str] | None = None) -> Iterator[Reads]:
    """Record what is read while this lasts.

    Python has no event for asking whether a file exists, for reading an environment variable, nor for `import_module`
    of a module that is loaded already, which is how Gymnasium and rl-zoo reach envs, wrappers and callbacks. So those
    calls are wrapped meanwhile.
    """
    _start_listening()
    machinery: Any = importlib._bootstrap
    with (
        swapped(os, stat=around(os.stat, _stat)),
        swapped(type(os.environ), __getitem__=around(type(os.environ).__getitem__, _variable)),
        swapped(machinery, _gcd_import=around(machinery._gcd_import, _import)),
    ):
        _active.append(reads := Reads(named or {}))
        try:
            yield reads
        finally:
            _active.remove(reads)
            reads.leave_with_modules()


def refresh() -> None:
    """Let the user's modules be imported anew if one of them, or a file that one of them has read, was edited."""
    remembered = (
        item
        for module, digests in [*_kept.items(), *_asked.items()]
        if sys.modules.get(module.__name__) is module and modules.is_users(module.__name__)
        for item in digests.items()
    )
    user_code.refresh(any(digest_of(label) != value for label, value in remembered if not label.startswith("module ")))
