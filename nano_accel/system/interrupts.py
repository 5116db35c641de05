"""Defers Ctrl-C, and other signals whose handlers raise, during a call's set-up and clean-up."""

from __future__ import annotations

import contextlib
import signal
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any, TypeVar

from nano_accel.system import operating_system

T = TypeVar("T")

_SIGNALS = operating_system.signals("SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGBREAK", "SIGINT")

_holding = _is_switching = False
_pending: dict[int, Callable[..., Any]] = {}


def held(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls `function`, and handles signals afterwards. A second Ctrl-C does not wait."""
    return _call(True, function, args, kwargs)


def released(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Inside `held`, calls `function` with the program's own handlers in place."""
    return _call(False, function, args, kwargs)


def close_cut_contexts(error: BaseException) -> None:
    """Ends each generator's context that a signal has cut off from its `with` block.

    Otherwise its clean-up would run whenever the traceback is freed.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib) and frame.f_code.co_name in (
            "__enter__",
            "__exit__",
        ):
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if generator is not None and not generator.gi_running:
                generator.close()


def _call(holding: bool, function: Callable[..., T], args: Any, kwargs: Any) -> T:
    """No context manager will do: a signal can come between it and its `with` block."""
    if threading.current_thread() is not threading.main_thread():
        return function(*args, **kwargs)
    before = _holding
    try:
        try:
            _switch(holding)
            return function(*args, **kwargs)
        finally:
            _switch(before)
    finally:
        _switch(before)  # a signal may have cut the first try short


def _switch(holding: bool) -> None:
    global _holding, _is_switching
    if holding != _holding or _is_switching:
        _is_switching = True
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if isinstance(handler, _Deferred):
                if not holding:
                    signal.signal(number, handler.handler)
            elif holding and callable(handler):
                signal.signal(number, _Deferred(handler))
        _holding, _is_switching = holding, False
    while _pending and not holding:
        received, pending = _pending.popitem()
        pending(received, None)


class _Deferred:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: types.FrameType | None) -> None:
        if _holding and not (number == signal.SIGINT and number in _pending):
            _pending[number] = self.handler
        else:
            _pending.pop(number, None)
            self.handler(number, frame)
