"""Dynamic loss scaling for float16, done inside `backward` so that the loop never sees it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nano_accel.engine.job import Job
from nano_accel.hooks.backward import Proceed, Request
from nano_accel.hooks.chain import Order
from nano_accel.optim.scaler import LossScaler, gradients_are_finite
from nano_accel.passes.interface import Automatic
from nano_accel.system import torch_private


class LossScaling(Automatic):
    name = "loss_scale"

    def skip_reason(self, job: Job) -> str | None:
        applies = job.config.precision is torch.float16 and "precision" in job.report.applied
        return None if applies else "it is for float16"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        hooks = _ScalingHooks(LossScaler(job.notes_on(job.modules[0]) if job.modules else {}))
        job.hooks.backward.add(Order.LOSS_SCALE, hooks.backward)
        job.hooks.steps.add(Order.SKIPPED_STEP, hooks.step)
        yield "the loss is scaled inside backward, and an overflow skips the step"


class _ScalingHooks:
    """They only ever read averaged gradients, so all workers keep one scale."""

    def __init__(self, scaler: LossScaler) -> None:
        self._scaler = scaler
        self._scaled: dict[int, Tensor] | None = None
        self._has_closure = False
        self._lowered = False  # for the overflow that the gradients now show

    def backward(self, proceed: Proceed, request: Request) -> Any:
        if not request.accumulates or request.create_graph:
            return proceed(request)
        leaves = request.leaves()
        if self._scaled is not None:  # checkpointing runs backward inside backward
            self._scale_earlier_gradients(leaves)
            return proceed(request)
        if any(any(torch_private.tensor_hooks(leaf)) for leaf in leaves):
            return proceed(request)  # a hook would clip, or step with, scaled gradients
        self._lowered = self._lowered and not gradients_are_finite(leaves)
        scaled = self._scaled = {}
        try:
            self._scale_earlier_gradients(leaves)
            result = proceed(request.scaled(self._scaler.scale))
        finally:
            self._scaler.unscale_gradients(scaled.values())
            self._scaled = None
        if not gradients_are_finite(scaled.values()):
            self._after_overflow(scaled.values())
        return result

    def _scale_earlier_gradients(self, leaves: Iterable[Tensor]) -> None:
        """The scale is a power of two, so gradients that were already there come back exactly."""
        assert self._scaled is not None
        new = {id(leaf): leaf for leaf in leaves if id(leaf) not in self._scaled}
        self._scaler.scale_gradients(new.values())
        self._scaled.update(new)

    def _after_overflow(self, leaves: Iterable[Tensor]) -> None:
        self._lower()  # here, because the loop may skip the step itself
        for leaf in leaves:
            if self._has_closure:  # the step has begun, so this is the last chance to skip it
                leaf.grad = None
            elif leaf.grad is not None and leaf.grad.layout is torch.strided:
                # Clipping by value would hide an infinity from the step, but keeps a NaN.
                leaf.grad.nan_to_num_(math.nan, math.nan, math.nan)

    def _lower(self) -> None:
        if not self._lowered:
            self._scaler.back_off()
        self._lowered = True

    @contextlib.contextmanager
    def step(self, optimizer: Optimizer, has_closure: bool) -> Iterator[None]:
        """After an overflow the optimizer is shown no gradients, so its step does nothing."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        hidden = []
        if has_closure or gradients_are_finite(parameters):
            self._scaler.count_good_step(may_grow=self._scaled is None)
        else:
            self._lower()
            hidden = [(parameter, parameter.grad) for parameter in parameters]
        for parameter, _ in hidden:
            parameter.grad = None
        self._has_closure = has_closure
        try:
            yield
        finally:
            self._has_closure = self._lowered = False
            for parameter, grad in hidden:
                parameter.grad = grad
