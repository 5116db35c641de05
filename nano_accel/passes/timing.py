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
from nano_accel.hooks import patches
from nano_accel.hooks.chain import Order
from nano_accel.passes.interface import Automatic
from nano_accel.report import Report
from nano_accel.system import torch_private
from nano_accel.system.patching import patched


class Timing(Automatic):
    name = "timing"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        clock, hooks = _Clock(job.report), job.hooks
        hooks.calls.models.add(Order.TIMING, functools.partial(clock.run, "forward"))
        hooks.backward.add(Order.TIMING, functools.partial(clock.run, "backward"))
        hooks.steps.add(Order.TIMING, clock.step)
        kind: Any = type(job.group)
        with contextlib.ExitStack() as stack:
            loading = functools.partial(clock.timed, "data")
            stack.enter_context(patches.wrap(torch_private.NEXT_BATCH, loading))
            for name in _operations(kind):
                timed = clock.timed("exchange", getattr(job.group, name))
                stack.enter_context(patched(job.group, name, timed))
            stack.callback(clock.switch, "other")
            yield "the report says where a step's time goes"


@functools.cache
def _operations(kind: Any) -> list[str]:
    """A group's operations are the public methods that state a purpose."""
    methods = inspect.getmembers(kind, inspect.isfunction)
    return [n for n, f in methods if n[0] != "_" and "purpose" in inspect.signature(f).parameters]


class _Clock:
    """Each moment counts for the innermost part that is running."""

    def __init__(self, report: Report) -> None:
        self._report, self._thread = report, threading.get_ident()
        self._part, self._since = "other", time.perf_counter()
        self._outside_step = "other"

    def switch(self, part: str) -> str:
        now, before = time.perf_counter(), self._part
        self._report.spent[before] += now - self._since
        self._part, self._since = part, now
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

    def step(self, optimizer: Optimizer, has_closure: bool) -> _Clock:
        return self

    def __enter__(self) -> None:
        self._outside_step = self.switch("optimizer")

    def __exit__(self, *error: object) -> None:
        self._report.steps += 1
        self.switch(self._outside_step)
