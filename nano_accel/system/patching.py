"""Changes that last for a `with` block: an attribute, a paused collector, a shared patch."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nano_accel.system import operating_system

_ABSENT = object()
_MANY_OBJECTS = 200_000


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and no garbage, which collections would only slow down."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """For work whose many objects die by themselves, but only after a training step.

    Each young collection would move them to an older generation. That soon brings on a full one,
    which takes a third of a second once a large library has been imported.
    """
    before = gc.get_threshold()
    raised = (before[0] and max(before[0], _MANY_OBJECTS), *before[1:])
    try:
        gc.set_threshold(*raised)
        yield
    finally:
        if gc.get_threshold() == raised:
            gc.set_threshold(*before)


class Shared:
    """A process-wide change that several threads may need. The first makes it, the last undoes it.

    >>> with Shared(lambda: patched(owner, "name", value)).held(): ...
    """

    def __init__(self, change: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._change, self._undo, self._holders = change, contextlib.ExitStack(), 0
        self._new_lock()
        operating_system.after_fork(self._new_lock)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._undo.enter_context(self._change())
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()

    def _new_lock(self) -> None:
        self._lock = threading.RLock()
