"""The disk cache of compiled kernels. Processes share it, and no fault of it ends a run.

numba's own cache has an index that two processes can overwrite for each other, raises on a full disk or a cut file, and
would run damaged machine code. Here each variant is one file with a checksum, in the folder that numba chooses.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core import caching, serialize
from numba.core.compiler_lock import global_compiler_lock

# After waiting this many seconds for another process, compile anyway.
_PATIENCE = 120
_CHECKSUM = hashlib.sha256().digest_size
_COMPILING = "sb3_lmc is compiling for this CPU. That takes some seconds, and later runs reuse the result."
_UNWRITABLE = (
    "sb3_lmc can't store what it compiles, so each run compiles again. Set NUMBA_CACHE_DIR to a writable folder."
)
# For each compilation in progress, outermost first, what to release when it ends.
_in_progress: list[contextlib.ExitStack] = []


@functools.cache
def _say_once(message: str) -> None:
    logging.getLogger("sb3_lmc").warning(message)


class _Cache(caching.NullCache):
    """What a numba dispatcher asks for a variant before it compiles one, and gives the result to."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.files: Any = None
        with contextlib.suppress(RuntimeError):  # Neither the install nor the home folder can be written.
            self.files = caching.CompileResultCacheImpl(function)

    @property
    def cache_path(self) -> str | None:
        return self.files and self.files.locator.get_cache_path()

    def _path(self, signature: Any, codegen: Any) -> Path:
        key = hashlib.sha256(repr((signature, codegen.magic_tuple(), numba.__version__)).encode()).hexdigest()
        return Path(self.files.locator.get_cache_path(), f"{self.files.filename_base}.{key[:16]}.nbc")

    def _read(self, path: Path, signature: Any, context: Any) -> Any:
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        if hashlib.sha256(stored[_CHECKSUM:]).digest() != stored[:_CHECKSUM]:
            return None
        stored_signature, compiled = pickle.loads(stored[_CHECKSUM:])
        return self.files.rebuild(context, compiled) if stored_signature == signature else None

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        if self.files is None:
            return _say_once(_COMPILING)
        path = self._path(sig, target_context.codegen())
        if (found := self._read(path, sig, target_context)) is not None:
            return found
        _say_once(_COMPILING)
        if len(_in_progress) != 1:  # A process holds one lock at most, so none can wait for another in a circle.
            return None
        with contextlib.suppress(OSError, NotImplementedError):  # a timeout, or a file system without locks
            _in_progress[0].enter_context(FileLock(path.with_suffix(".nbl"), timeout=_PATIENCE))
        return self._read(path, sig, target_context)

    def save_overload(self, sig: Any, cres: Any) -> None:
        if self.files is None:
            return _say_once(_UNWRITABLE)
        if not self.files.check_cachable(cres):
            return
        path, contents = self._path(sig, cres.codegen), serialize.dumps((sig, self.files.reduce(cres)))
        draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(contents).digest() + contents)
            os.replace(draft, path)
        except OSError:
            _say_once(_UNWRITABLE)
            with contextlib.suppress(OSError):
                draft.unlink()


def attach_cache(dispatcher: Any) -> None:
    """Have a numba dispatcher keep its variants on disk. While it compiles one, other processes wait for the result.

    :param dispatcher: Its function's name must change whenever the code that it compiles to would.
    """
    compile_variant = dispatcher.compile

    def compile_once(signature: Any) -> Any:
        with global_compiler_lock, contextlib.ExitStack() as held:
            _in_progress.append(held)
            held.callback(_in_progress.pop)
            return compile_variant(signature)

    dispatcher._cache, dispatcher.compile = _Cache(dispatcher.py_func), compile_once
