"""Tells the report where a step's time goes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from nano_accel.engine.job import Job
from nano_accel.hooks import backward, patches, seats
from nano_accel.hooks.chain import Order
from nano_accel.passes.interface import Automatic
from nano_accel.system import native_library, torch_private
from nano_accel.system.patching import patched


class Timing(Automatic):
    name = "timing"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        clock, hooks = _Clock(job), job.hooks
        hooks.calls.models.add(Order.TIMING, functools.partial(clock.run, "forward"))
        hooks.backward.add(Order.TIMING, clock.backward)
        hooks.steps.add(Order.TIMING, clock.step)
        hooks.timed = job.tuner.timed = clock.run
        job.on_thread.append(clock.resume)
        kind: Any = type(job.group)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_timing_loaders.held())
            for name in _operations(kind):
                timed = clock.timed("exchange", getattr(job.group, name))
                stack.enter_context(patched(job.group, name, timed))
            stack.callback(clock.switch, "other")
            yield "the report says where a step's time goes"


def _time_loading(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def next_batch(iterator: Any) -> Any:
        hooks = seats.local.seat.hooks
        return hooks.timed("data", plain, iterator) if hooks and hooks.timed else plain(iterator)

    return next_batch


_timing_loaders = patches.shared(torch_private.NEXT_BATCH, _time_loading)


@functools.cache
def _operations(kind: Any) -> list[str]:
    """A group's operations are the public methods that state a purpose."""
    methods = inspect.getmembers(kind, inspect.isfunction)
    return [n for n, f in methods if n[0] != "_" and "purpose" in inspect.signature(f).parameters]


class _Clock:
    """Each moment counts for the innermost part that is running."""

    def __init__(self, job: Job) -> None:
        self._job, self._report, self._calls = job, job.report, job.hooks.calls
        self._part = self._outside_step = "other"
        self.resume()

    def resume(self) -> None:
        self._thread, self._since = threading.get_ident(), time.perf_counter()
        self._meter = native_library.meter()
        self._meter.seconds = self._meter.in_blas[0] = 0.0

    def switch(self, part: str) -> str:
        now, before, report = time.perf_counter(), self._part, self._report
        report.spent[before] += now - self._since - self._calls.idle_seconds
        report.spent["forward"] += self._calls.idle_seconds
        if before in ("forward", "backward"):
            report.in_kernels += self._meter.seconds + self._meter.in_blas[0]
        self._part, self._since = part, now
        self._calls.idle_seconds = self._meter.seconds = self._meter.in_blas[0] = 0.0
        return before

    def run(self, part: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self.switch(part)
        try:
            return function(*args, **kwargs)
        finally:
            self.switch(before)

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timing(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return function(*args, **kwargs)
            return self.run(part, function, *args, **kwargs)

        return timing

    def backward(self, proceed: backward.Proceed, request: backward.Request) -> Any:
        self._job.backward_passes += request.accumulates and self._part != "backward"
        return self.run("backward", proceed, request)

    def step(self, optimizer: Optimizer, has_closure: bool) -> _Clock:
        self._job.count_step(optimizer)
        return self

    def __enter__(self) -> None:
        self._outside_step = self.switch("optimizer")

    def __exit__(self, *error: object) -> None:
        self.switch(self._outside_step)
