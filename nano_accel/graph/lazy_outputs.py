"""Guards the outputs with skipped rows that outlive their model's call.

While the loop holds one, a torch function mode fills it in before it is read, and copies a weight
before that is written to. A loop that drops them, as most do, runs with no mode.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nano_accel.graph import deferred, effects
from nano_accel.graph.remainder import Remainder
from nano_accel.hooks.calls import Args, Kwargs, Proceed, WeakTensorSet
from nano_accel.system import pytree, torch_private

# Each holds the weights as they were, so only this many calls' outputs stay uncomputed.
_MOST_WAITING = 2


class LazyOutputs(torch_private.FunctionMode):
    """One thread's."""

    def __init__(self) -> None:
        self._waiting: list[weakref.ref[Remainder]] = []
        self._shared = WeakTensorSet()
        self._thread: int | None = None

    def waiting(self) -> list[Remainder]:
        found = (reference() for reference in self._waiting)
        return [each for each in found if each is not None and each.is_unresolved]

    def add(self, remainder: Remainder) -> None:
        for weight in remainder.weights:
            self._shared.add(weight)
        waiting = [*self.waiting(), remainder]
        self._waiting = [weakref.ref(each, self._stop_if_idle) for each in waiting]
        for oldest in waiting[:-_MOST_WAITING]:
            oldest.resolve()

    def start(self) -> None:
        self._thread = threading.get_ident()
        torch_private.add_outermost_function_mode(self)

    def stop(self) -> None:
        """In another thread it can't be removed, and stays without doing anything."""
        if self._thread == threading.get_ident():
            torch_private.remove_function_mode(self)

    def _stop_if_idle(self, _: Any = None) -> None:
        if not self.waiting():
            self.stop()

    def settle(self) -> None:
        if self._waiting:
            for each in self.waiting():
                each.resolve()
            self.stop()

    def close(self) -> None:
        try:
            self.settle()
        finally:
            self.stop()
        for weight in self._shared:
            weight.data_ptr()  # which ends copy-on-write

    @contextlib.contextmanager
    def step(self, optimizer: Optimizer, has_closure: bool) -> Iterator[None]:
        """Our optimizers write through addresses that they have kept."""
        if self.waiting():
            with torch_private.unobserved():
                weights = (p for group in optimizer.param_groups for p in group["params"])
                self._before_write([p for p in weights if has_closure or p.grad is not None])
        self._stop_if_idle()
        yield

    def function(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """In a recorded call, whose own mode takes this one's place."""
        if effects.may_write(function, kwargs):
            self._before_write(x for x in pytree.operands(args, kwargs) if not deferred.pending(x))
        return proceed(function, args, kwargs)

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (torch.compiler.is_dynamo_compiling() or function in deferred.METADATA):
            deferred.resolve(operands := pytree.operands(args, kwargs))
            if function in (Tensor.backward, torch.autograd.backward):  # no mode sees its hooks
                weights = (weight for each in self.waiting() for weight in each.weights)
                self._before_write([w for w in weights if any(torch_private.tensor_hooks(w))])
            elif effects.may_write(function, kwargs):
                self._before_write(operands)
        return function(*args, **kwargs)

    def _before_write(self, tensors: Iterable[Tensor]) -> None:
        tensors = [*tensors]
        for each in self.waiting():
            each.before_write(tensors)
