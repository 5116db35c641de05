"""Patches are process-wide, and hooks belong to one thread. A thread's seat joins the two."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from nano_accel.system import operating_system
from nano_accel.system.patching import Shared, patched


class Seat:
    """Another thread may empty it, when the call that this thread has followed ends."""

    __slots__ = ("hooks",)

    def __init__(self, hooks: Any = None) -> None:
        self.hooks = hooks


class _Local(threading.local):
    seat = Seat()


local = _Local()
# Each is asked whether a thread without hooks belongs to its call, and if so seats it. It is given
# the module that is being called, if any.
Leader = Callable[[nn.Module | None], None]
_leaders: list[Leader] = []
_started_under: weakref.WeakKeyDictionary[threading.Thread, Leader] = weakref.WeakKeyDictionary()


def hooks(module: nn.Module | None = None) -> Any:
    """This thread's `Hooks`, or None. `module` is the one that the thread is about to call."""
    for follow in () if local.seat.hooks is not None else _leaders[:]:
        follow(module)
        if local.seat.hooks is not None:
            break
    return local.seat.hooks


def take(own: Any) -> Seat:
    local.seat = Seat(own)
    return local.seat


@contextlib.contextmanager
def taken(own: Any) -> Iterator[None]:
    before, seat = local.seat, take(own)
    try:
        yield
    finally:
        seat.hooks = None
        if local.seat is seat:
            local.seat = before


def retaken(own: Any) -> contextlib.AbstractContextManager[None]:
    """`taken`, unless this thread has that seat now. A backward pass may come after its call."""
    return contextlib.nullcontext() if local.seat.hooks is own else taken(own)


@contextlib.contextmanager
def leading(follow: Leader) -> Iterator[None]:
    """Other threads may follow this call. Those that it starts are remembered."""
    with _noting_starts.held():
        _leaders.append(follow)
        try:
            yield
        finally:
            _leaders.remove(follow)


def was_started_under(follow: Leader) -> bool:
    return _started_under.get(threading.current_thread()) == follow


def _note_starts() -> contextlib.AbstractContextManager[None]:
    plain = threading.Thread.start

    def start(thread: threading.Thread) -> None:
        own = local.seat.hooks
        if own is not None:
            own.settle()  # no mode is in force there
        leader = own.leader if own else _started_under.get(threading.current_thread())
        if leader is not None:
            _started_under[thread] = leader
        plain(thread)

    return patched(threading.Thread, "start", start)


def _leave_all() -> None:
    """A forked process, such as a loader's, is no part of the call."""
    local.seat = Seat()
    _leaders.clear()


_noting_starts = Shared(_note_starts)
operating_system.after_fork(_leave_all)
