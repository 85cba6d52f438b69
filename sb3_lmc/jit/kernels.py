"""The decorator for numba kernels: compiled on first use, and cached on disk."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_lmc.jit.cache import attach_cache

Function = TypeVar("Function", bound=Callable[..., Any])

# Lets sums vectorise, while NaN and infinity keep their meaning for divergence checks and masks.
FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}

# With NUMBA_DISABLE_JIT=1 kernels run as plain Python, and torch takes over wherever it can.
JIT_IS_OFF = bool(getattr(numba.config, "DISABLE_JIT", False))

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
_PACKAGE = Path(__file__).parent.parent
_IMPORT = re.compile(r"^from sb3_lmc\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def source_digest(path: Path, package: Path = _PACKAGE) -> str:
    """A hash of a module and of every module of ours that it imports from, directly or not.

    :param path: The module's file.
    :param package: The folder in which its imports are looked for.
    """
    sources: dict[Path, str] = {}
    pending = [path]
    while pending:
        file = pending.pop()
        if file not in sources and file.is_file():
            sources[file] = file.read_text(encoding="utf-8")
            for module, names in _IMPORT.findall(sources[file]):
                stem = package.joinpath(*module.split("."))
                pending += [stem.with_suffix(".py"), *(stem / f"{name}.py" for name in re.findall(r"\w+", names))]
    return hashlib.sha256("".join(sources.values()).encode()).hexdigest()[:12]


def _with_fields(value: Any) -> Any:
    """In a kernel the fields of an array's records are attributes."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_with_fields, value))
    has_fields = type(value) is np.ndarray and value.dtype.names and value.dtype.type is not np.record
    return value.view(np.dtype((np.record, value.dtype))) if has_fields else value


def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        # Kernels count on integers that wrap around, and on division that gives infinity.
        with np.errstate(all="ignore"):
            return function(*map(_with_fields, arguments), **named)

    return call


def kernel(**options: Any) -> Callable[[Function], Function]:
    """`numba.njit` with a disk cache that notices changes to callees in other files.

    The cache knows a function by its name, so the digest of its file and that file's imports goes into the name.

    :param options: For `numba.njit`.
    """

    def decorate(function: Function) -> Function:
        if JIT_IS_OFF:
            return cast(Function, _as_python(function))
        function.__qualname__ += "_" + source_digest(Path(function.__code__.co_filename))
        compiled = numba.njit(**_OPTIONS | options)(function)
        attach_cache(compiled)
        return cast(Function, compiled)

    return decorate


def tuple_intrinsic(write: Callable[..., None]) -> Any:
    """A function for kernels that takes one tuple, and whose instructions `write(builder, *parts)` emits.

    :param write: Among the parts that it gets, an array is a pointer to its first entry.
    """

    def declare(typing: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            parts = [
                context.make_array(kind)(context, builder, value).data if isinstance(kind, numba.types.Array) else value
                for kind, value in zip(arguments, cgutils.unpack_tuple(builder, values[0]), strict=True)
            ]
            write(builder, *parts)
            return context.get_dummy_value()

        return numba.types.void(arguments), generate

    return intrinsic(declare)
