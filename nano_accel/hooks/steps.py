"""Surrounds `optimizer.step()`, also for optimizers that the function makes itself."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

# wrapper(optimizer, whether the step has a closure)
Wrapper = Callable[[Optimizer, bool], contextlib.AbstractContextManager[None]]


class _Steps:
    """Step hooks fire again under `super().step()`, and not at all after an exception.

    So a step is known by the frame that runs its hooks.
    """

    def __init__(self, wrappers: Sequence[Wrapper]) -> None:
        self._wrappers = wrappers
        self._thread = threading.get_ident()
        self._frame: types.FrameType | None = None
        self.open = contextlib.ExitStack()

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() != self._thread or self._is_stepping():
            return
        self.open.close()
        self._frame = sys._getframe(1)
        has_closure = any(value is not None for value in (*args[1:], *kwargs.values()))
        for wrapper in self._wrappers:
            self.open.enter_context(wrapper(optimizer, has_closure))

    def after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if sys._getframe(1) is self._frame:
            self._frame = None
            self.open.close()

    def _is_stepping(self) -> bool:
        frame: types.FrameType | None = sys._getframe()
        while self._frame is not None and frame is not None:
            if frame is self._frame:
                return True
            frame = frame.f_back
        return False


@contextlib.contextmanager
def wrapped(wrappers: Sequence[Wrapper]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if wrappers:
            steps = _Steps(wrappers)
            stack.enter_context(steps.open)
            stack.enter_context(register_optimizer_step_pre_hook(steps.before))
            stack.enter_context(register_optimizer_step_post_hook(steps.after))
        yield
