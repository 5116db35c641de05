"""Surrounds `optimizer.step()`, also for optimizers that the function makes itself."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nano_accel.hooks import seats
from nano_accel.hooks.chain import Chain
from nano_accel.system import torch_private
from nano_accel.system.patching import Shared

# Their steps begin by calling the closure, and call it once.
_ONE_EVALUATION = optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad

# wrapper(optimizer, whether the step has a closure). PyTorch offers only a hook before a step and
# one after it, so these are context managers, entered in the chain's order.
Wrapper = Callable[[Optimizer, bool], contextlib.AbstractContextManager[None]]


class Steps(Chain[Wrapper]):
    """Step hooks fire again under `super().step()`, and not at all after an exception.

    So a step is known by the frame that runs its hooks.
    """

    def __init__(self) -> None:
        super().__init__()
        # Whether a closure may run ahead of the wrappers, which then see an ordinary step.
        self.hoists_closures = False
        # Given an optimizer and its plain `step`, it may step with no hook and no wrapper.
        self.shortcut: Callable[[Optimizer, Callable[..., Any]], Any] | None = None
        self._frame: types.FrameType | None = None
        # Not an ExitStack, whose cost a tiny model would notice.
        self._open: list[contextlib.AbstractContextManager[None]] = []

    @property
    def is_running(self) -> bool:
        return self._frame is not None

    def before(self, frame: types.FrameType, optimizer: Optimizer, *given: Any) -> Any:
        """Gives other arguments for the step, or None."""
        if self._frame is not None:
            if self._is_in_step():
                return None
            self.close()
        closures = [value for value in given if value is not None]
        replaced: Any = None
        if closures and self._can_hoist(optimizer, closures):
            with torch.enable_grad():
                loss = closures.pop()()
            replaced = (optimizer, lambda: loss), {}
        self._frame = frame
        for wrapper in self:
            context = wrapper(optimizer, bool(closures))
            context.__enter__()
            self._open.append(context)
        return replaced

    def after(self, frame: types.FrameType) -> None:
        if frame is self._frame:
            self.close()

    def _can_hoist(self, optimizer: Optimizer, closures: list[Any]) -> bool:
        is_known = type(optimizer) in _ONE_EVALUATION and len(closures) == 1
        return self.hoists_closures and is_known and not torch_private.has_step_hooks(optimizer)

    def close(self, *error: Any) -> None:
        self._frame = None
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


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    hooks = seats.hooks()
    if hooks is None:
        return None
    if hooks.plans is not None and hooks.plans.step is not None:
        hooks.plans.leave("an optimizer steps before its backward pass")
    hooks.on_use(optimizer)
    return hooks.steps.before(sys._getframe(1), optimizer, *args[1:], *kwargs.values())


def _after(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (hooks := seats.local.seat.hooks) is not None:
        hooks.steps.after(sys._getframe(1))


@contextlib.contextmanager
def _registered() -> Iterator[None]:
    with register_optimizer_step_pre_hook(_before), register_optimizer_step_post_hook(_after):
        yield


patch = Shared(_registered)
