"""Defers Ctrl-C while a model is partly updated.

The handler is installed only for the length of a call, and passes every signal on to the one that it replaced.
"""

import functools
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# A second Ctrl-C this many seconds after one that is still held is not held, so that a user can always get out.
_PATIENCE = 1.0
_replaced: list[Any] = []
_held_since: list[float] = []


def _hold(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The handler looks for this frame. A flag would itself have to be set and cleared without interruption."""
    return function(*args, **kwargs)


def _is_held(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not _hold.__code__:
        frame = frame.f_back
    return frame is not None


def _handle(number: int, frame: FrameType | None) -> None:
    if _is_held(frame) and not (_held_since and time.monotonic() - _held_since[0] > _PATIENCE):
        _held_since.append(time.monotonic())
        return
    _held_since.clear()
    try:
        (_replaced[0] if _replaced else signal.default_int_handler)(number, frame)
    except BaseException:
        _uninstall()
        raise


def _uninstall() -> None:
    if _replaced and signal.getsignal(signal.SIGINT) is _handle:
        signal.signal(signal.SIGINT, _replaced[0])
    _replaced.clear()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def listening(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with the handler in place, which spares each `uninterrupted` call inside it the installing."""
    if _replaced or not _in_main_thread() or not callable(earlier := signal.getsignal(signal.SIGINT)):
        return function(*args, **kwargs)
    try:
        _replaced.append(signal.default_int_handler if earlier is _handle else earlier)
        signal.signal(signal.SIGINT, _handle)
        return function(*args, **kwargs)
    finally:
        # Held, so that no signal falls between putting the earlier handler back and noting it.
        try:
            _hold(_uninstall, (), {})
        finally:
            _replaced.clear()
        if _held_since:
            _held_since.clear()
            signal.raise_signal(signal.SIGINT)


def uninterrupted(function: Function) -> Function:
    """A Ctrl-C that comes during `function` takes effect when it returns."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return _hold(function, args, kwargs) if _replaced else listening(_hold, function, args, kwargs)
        finally:
            if _held_since and _in_main_thread() and not _is_held(sys._getframe()):
                _handle(signal.SIGINT, sys._getframe())

    return cast(Function, guarded)
