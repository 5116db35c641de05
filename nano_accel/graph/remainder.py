"""The rows that were skipped in values that Python holds. If one is read, they are filled in."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from nano_accel.graph import deferred
from nano_accel.graph.deferred import Deferred
from nano_accel.graph.run import Host, Run
from nano_accel.graph.thread_state import ThreadState


class Remainder:
    """It has the inputs as they were, so a later step of the optimizer changes nothing.

    The values keep their place in autograd's graph, whose saved tensors are filled in too.
    """

    def __init__(
        self, run: Run, inputs: Mapping[int, Tensor], host: Host, on_read: Callable[[], None]
    ) -> None:
        self._rows, self._on_read = [*run.rows.values()], on_read
        self._filling: Run | None = Run(run.plan, inputs, host, {}, run.gaps)
        self._state = ThreadState()
        self._placeholders: list[weakref.ref[Deferred]] = []
        self._lock = threading.RLock()

    @property
    def is_unresolved(self) -> bool:
        return self._filling is not None

    def adopt(self, placeholder: Deferred, value: Tensor) -> None:
        vars(placeholder).update(_source=self, _value=value)
        self._placeholders.append(weakref.ref(placeholder))

    def extend(self, function: Any, args: Any, kwargs: Any) -> None:
        return None

    def resolve(self) -> None:
        with self._lock, self._state.restored(), torch.no_grad():
            if self._filling is not None:
                self._filling.finish()
                for rows in self._rows:
                    rows.is_outdated = True
                self._filling = None
                self._on_read()
            for reference in self._placeholders:
                if type(placeholder := reference()) is Deferred:
                    deferred.fill(placeholder, vars(placeholder).pop("_value"))
