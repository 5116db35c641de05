"""Dynamic loss scaling for float16, done inside `backward` so that the loop never sees it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nano_accel.hooks.backward import Proceed, Request

FIRST_SCALE = 2.0**15
GROW_AFTER = 2000


class LossScale:
    def __init__(self, notes: dict[Any, Any]) -> None:
        self._notes = notes
        notes.setdefault("loss scale", FIRST_SCALE)
        notes.setdefault("good steps", 0)
        self._scaled: dict[int, Tensor] | None = None

    def backward(self, proceed: Proceed, request: Request) -> Any:
        if not request.accumulates or request.create_graph:
            return proceed(request)
        if self._scaled is not None:  # checkpointing runs backward inside backward
            self._scale_earlier_gradients(request)
            return proceed(request)
        self._scaled = {}
        try:
            self._scale_earlier_gradients(request)
            return proceed(request.scaled(self._notes["loss scale"]))
        finally:
            _multiply(self._scaled.values(), 1 / self._notes["loss scale"])
            self._scaled = None

    def _scale_earlier_gradients(self, request: Request) -> None:
        """The scale is a power of two, so gradients that were already there come back exactly."""
        assert self._scaled is not None
        new = {id(leaf): leaf for leaf in request.leaves() if id(leaf) not in self._scaled}
        _multiply(new.values(), self._notes["loss scale"])
        self._scaled.update(new)

    @contextlib.contextmanager
    def step(self, optimizer: Optimizer, has_closure: bool) -> Iterator[None]:
        """After an overflow the optimizer is shown no gradients, so its step does nothing."""
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        grads = [(p, p.grad) for p in parameters if p.grad is not None]
        if has_closure or all(grad.sum().isfinite() for _, grad in grads):
            self._notes["good steps"] += 1
            if self._notes["good steps"] % GROW_AFTER == 0:
                self._notes["loss scale"] *= 2
            yield
            return
        self._notes["good steps"] = 0
        self._notes["loss scale"] = max(self._notes["loss scale"] / 2, 2.0**-14)
        for parameter, _ in grads:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, grad in grads:
                parameter.grad = grad


@torch.no_grad()
def _multiply(leaves: Iterable[Tensor], factor: float) -> None:
    for leaf in leaves:
        if leaf.grad is not None:
            leaf.grad.mul_(factor)
