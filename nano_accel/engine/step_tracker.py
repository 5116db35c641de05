"""Counts a call's steps, and tells a launcher when no update is in progress."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from nano_accel.hooks import Hooks, backward
from nano_accel.hooks.chain import Order


class StepTracker:
    """A launcher overrides `between_steps` and `leaving`."""

    def __init__(self) -> None:
        # Not by id: a new optimizer may get a freed one's address on only some workers.
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._steps = self._backwards = self._depth = 0
        self._stepped_in_backward = False
        # Both stay set if the step raises.
        self.in_step = self.has_closure = False

    @property
    def step(self) -> int:
        """The most steps that one optimizer has made; without any, the backward passes."""
        return self._steps or self._backwards

    def attach(self, hooks: Hooks) -> None:
        hooks.steps.add(Order.STEP_TRACKER, self._step)
        hooks.backward.add(Order.STEP_TRACKER, self._backward)

    def between_steps(self) -> None:
        """No weights are half updated now."""

    def leaving(self, error: BaseException | None) -> None:
        """The function has ended. The passes are still applied."""

    @contextlib.contextmanager
    def _step(self, optimizer: Optimizer, has_closure: bool) -> Iterator[None]:
        self.in_step, self.has_closure = True, has_closure
        yield
        self.in_step = self.has_closure = False
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        self._steps = max(self._steps, self._counts[optimizer])
        if self._depth:  # a hook steps one parameter, and the others are still to come
            self._stepped_in_backward = True
        else:
            self.between_steps()

    def _backward(self, proceed: backward.Proceed, request: backward.Request) -> Any:
        outermost = not (self._depth or self.in_step)
        if outermost and self._backwards and not self._steps:  # it may update the weights by hand
            self.between_steps()
        self._depth += 1
        try:
            result = proceed(request)
        finally:
            self._depth -= 1
        self._backwards += outermost
        if outermost and self._stepped_in_backward:
            self._stepped_in_backward = False
            self.between_steps()
        return result
