"""Runs a small model's whole step by a plan, loss and backward too. The engine is in capture/."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nano_accel.capture.loop import Owner
from nano_accel.capture.steps import Steps
from nano_accel.engine.job import Job
from nano_accel.hooks import patches, seats
from nano_accel.hooks.chain import Order
from nano_accel.passes.graph import Graph
from nano_accel.passes.interface import Automatic


class Plans(Automatic):
    name = "plans"

    def skip_reason(self, job: Job) -> str | None:
        config = job.config
        if Graph.name not in job.report.applied:
            return "it needs the graph"
        if job.group is not None or job.is_a_share or Order.SPLIT in job.hooks.calls.models:
            return "it is for one process"
        may_be_float32 = Order.BACK_OFF_TO_FLOAT32 in job.hooks.calls.models
        is_lowered = config.precision not in (None, "auto") and not may_be_float32
        is_changed = config.passes or config.sparsity or is_lowered
        return "a flag changes the model's calls" if is_changed else None

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        hooks, host = job.hooks, _Host(job)
        hooks.plans = steps = Steps(host)

        def settle() -> None:
            if steps.step is not None:
                steps.passes_unseen()
            host.settle()

        hooks.settle = settle
        with (
            _PATCH.held(),
            job.reporting_use(self.name, lambda: job.why_no_kernels() or host.reason),
        ):
            try:
                yield "a small model's whole step runs by a plan, with its loss and backward"
            finally:
                steps.stop()
                steps.leave("the call has ended before its backward pass")


class _Host:
    def __init__(self, job: Job) -> None:
        self.calls, self.settle, self._job = job.hooks.calls, job.hooks.settle, job
        self.tuner, self.update_barriers = job.tuner, job.hooks.update_barriers
        self.reason = "no small model has had enough steps of one kind"

    def notes_on(self, owner: Owner) -> dict[Any, Any]:
        return self._job.notes_on(owner)

    def ran(self, seconds_in_backward: float) -> None:
        report = self._job.report
        report.count(Plans.name)
        self._job.backward_passes += 1
        report.spent["backward"] += seconds_in_backward
        report.spent["other"] -= seconds_in_backward

    def left(self, reason: str) -> None:
        self.reason = f"the step has no plan, since {reason}"


class _Backward:
    """`Tensor.backward`. The class still gives the plain one, by which subclasses know it."""

    def __init__(self, plain: Any) -> None:
        self._plain = plain

    def __get__(self, tensor: Tensor | None, kind: Any = None) -> Any:
        if type(tensor) is Tensor and (hooks := seats.local.seat.hooks) and hooks.plans:
            return functools.partial(hooks.plans.backward, tensor)
        return self._plain.__get__(tensor, kind)


_PATCH = patches.shared("Tensor.backward", _Backward)
