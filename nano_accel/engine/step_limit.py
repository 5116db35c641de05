"""Ends any training loop after some steps, and notes their times, weights and first gradients."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nano_accel.hooks import patches
from nano_accel.hooks.backward import Request
from nano_accel.optim.counting import Rounds, is_inner_step
from nano_accel.system import torch_private

# Weights are looked for in so many backward passes. Later ones may have a plan, and no graph.
_SEARCHED_PASSES = 12
# So many of the smallest weights are watched for a change.
_WATCHED = 16


class _Enough(BaseException):
    """Not an Exception, which the loop might catch."""


class StepLimit:
    """A step is a round of the optimizers, or else a change of the weights after `backward`."""

    def __init__(self, steps: int) -> None:
        self.clock: list[float] = []
        self.gradients: list[Tensor] = []
        self.weights: dict[int, Tensor] = {}
        self._steps, self._rounds, self._round_size = steps, Rounds(), 0
        self._passes, self._has_optimizer = 0, False
        self._watched: list[tuple[Tensor, Tensor]] = []

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        backward = _Backward(inspect.getattr_static(Tensor, "backward"), self._backward)
        with (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
            patches.wrap("Tensor.backward", lambda _: backward),
            contextlib.suppress(_Enough),
        ):
            yield
            self._note_a_change()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        is_done = self._has_optimizer and len(self.clock) >= self._steps
        if is_done and optimizer in self._rounds.members and not is_inner_step(optimizer):
            raise _Enough

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if is_inner_step(optimizer):
            return
        if not self._has_optimizer:
            self.clock, self.gradients, self.weights, self._has_optimizer = [], [], {}, True
        size = len(self._rounds.members)
        if self._rounds.begins_with(optimizer):
            self._round_size = size or (len(self.clock) > 0)
            self.clock.append(time.perf_counter())
        own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.weights.update(zip(map(id, own), own, strict=True))
        if len(self.clock) == 1:
            self.gradients += _gradients(own)
        if len(self.clock) >= self._steps and len(self._rounds.members) == self._round_size:
            raise _Enough

    def _backward(
        self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._has_optimizer:
            return backward(*args, **kwargs)
        self._note_a_change()
        self._passes += 1
        if self._passes <= _SEARCHED_PASSES and loss.requires_grad:
            leaves = Request([loss], [None], False, False, (), True, True).leaves()
            self.weights.update(zip(map(id, leaves), leaves, strict=True))
        result = backward(*args, **kwargs)
        with torch_private.unobserved():
            if not self.clock:
                self.gradients = _gradients(self.weights.values())
            smallest = sorted(self.weights.values(), key=Tensor.numel)[:_WATCHED]
            self._watched = [(each, each.detach().clone()) for each in smallest]
        return result

    def _note_a_change(self) -> None:
        with torch_private.unobserved():
            if self._has_optimizer or all(torch.equal(*pair) for pair in self._watched):
                return
        self.clock.append(time.perf_counter())
        if len(self.clock) >= self._steps:
            raise _Enough


def _gradients(weights: Iterable[Tensor]) -> list[Tensor]:
    return [each.grad.detach().to_dense().clone() for each in weights if each.grad is not None]


class _Backward:
    """`Tensor.backward` for this thread. The class still gives the plain one, as modes expect."""

    def __init__(self, plain: Any, wrapper: Callable[..., Any]) -> None:
        self._plain, self._wrapper, self._thread = plain, wrapper, threading.get_ident()

    def __get__(self, tensor: Tensor | None, kind: Any = None) -> Any:
        bound = self._plain.__get__(tensor, kind)
        if tensor is None or threading.get_ident() != self._thread:
            return bound
        return functools.partial(self._wrapper, bound, tensor)
