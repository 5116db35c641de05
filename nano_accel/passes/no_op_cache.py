"""Intercepting a torch function costs microseconds, which a tiny model would notice."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from nano_accel.hooks.calls import Args, Calls, Kwargs, kind_of


class NoOpCache:
    """Remembers the kinds of model call in which one pass found nothing to do."""

    def __init__(self, calls: Calls) -> None:
        self.worked, self._calls = False, calls
        self._idle: weakref.WeakKeyDictionary[nn.Module, set[Any]] = weakref.WeakKeyDictionary()

    def kind(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Starts a call. None if the pass may leave it alone."""
        kind, self.worked = kind_of(module, args, kwargs), False
        return None if kind in self._idle.get(module, ()) else kind

    def ended(self, module: nn.Module, kind: Any) -> None:
        if self.worked:
            self._calls.worked = True
        else:
            self._idle.setdefault(module, set()).add(kind)
