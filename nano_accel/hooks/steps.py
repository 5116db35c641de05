"""Surrounds `optimizer.step()`, also for optimizers that the function makes itself."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nano_accel.hooks.chain import Chain

# wrapper(optimizer, whether the step has a closure). PyTorch offers only a hook before a step and
# one after it, so these are context managers, entered in the chain's order.
Wrapper = Callable[[Optimizer, bool], contextlib.AbstractContextManager[None]]


class _Steps:
    """Step hooks fire again under `super().step()`, and not at all after an exception.

    So a step is known by the frame that runs its hooks.
    """

    def __init__(self, wrappers: Chain[Wrapper]) -> None:
        self._wrappers = [*wrappers]
        self._thread = threading.get_ident()
        self._frame: types.FrameType | None = None
        # Not an ExitStack, whose cost a tiny model would notice.
        self._open: list[contextlib.AbstractContextManager[None]] = []

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() != self._thread:
            return
        if self._frame is not None:
            if self._is_in_step():
                return
            self.close()
        self._frame = sys._getframe(1)
        given = (*args[1:], *kwargs.values())
        has_closure = bool(given) and any(value is not None for value in given)
        for wrapper in self._wrappers:
            context = wrapper(optimizer, has_closure)
            context.__enter__()
            self._open.append(context)

    def after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if sys._getframe(1) is self._frame:
            self._frame = None
            self.close()

    def close(self, *error: Any) -> None:
        try:
            while self._open:
                self._open.pop().__exit__(*error or (None, None, None))
        finally:
            if self._open:  # one has raised, and the others must still be left
                self.close(*sys.exc_info())

    def _is_in_step(self) -> bool:
        frame: types.FrameType | None = sys._getframe()
        while frame is not None:
            if frame is self._frame:
                return True
            frame = frame.f_back
        return False


@contextlib.contextmanager
def wrapped(wrappers: Chain[Wrapper]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if wrappers:
            steps = _Steps(wrappers)
            stack.push(steps.close)
            stack.enter_context(register_optimizer_step_pre_hook(steps.before))
            stack.enter_context(register_optimizer_step_post_hook(steps.after))
        yield
