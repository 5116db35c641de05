"""Applies the passes in order, calls the function, and undoes them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nano_accel import discover, parallel
from nano_accel.hooks import Hooks
from nano_accel.job import Job
from nano_accel.passes import registry


class Running:
    """The call that is running in this process. The hooks are process-wide, so there is one."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.thread = threading.get_ident()
        self.sharing = parallel.for_job(job)
        self.applied = contextlib.ExitStack()

    def apply(self) -> None:
        job = self.job
        job.hooks = Hooks()
        job.report.mode, job.report.applied, job.report.skipped = job.mode, {}, {}
        if self.sharing is not None:
            self.applied.enter_context(self.sharing.attached())
        for each in registry.in_order(job.config):
            reason = registry.skip_reason(each, job)
            if reason is None:
                job.report.applied[each.name] = self.applied.enter_context(each.apply(job)) or "on"
            else:
                job.report.skipped[each.name] = reason
        self.applied.enter_context(job.hooks.installed(job.modules))

    def take_in(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Adds objects that the function made, and applies the passes to the larger job."""
        job = self.job
        known = [*job.modules, *job.optimizers, *job.loaders]
        parameters = {id(parameter) for parameter in job.parameters()}
        discover.extend(job, roots)
        now = [*job.modules, *job.optimizers, *job.loaders]
        if list(map(id, known)) == list(map(id, now)):
            return
        self.applied.close()
        if self.sharing is not None:
            if self.sharing.mode != job.mode:
                self.sharing = parallel.for_job(job)
            assert self.sharing is not None
            self.sharing.adopt([p for p in job.parameters() if id(p) not in parameters])
        self.apply()


_running: Running | None = None


def current() -> Running | None:
    return _running


def run(job: Job, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The whole of one call, in the caller or in a worker. Fills `job.report` as it goes."""
    global _running
    job.report.num_processes, job.report.threads = job.world_size, torch.get_num_threads()
    running = Running(job)
    try:
        _running = running
        with running.applied:
            running.apply()
            result = function(*args, **kwargs)
            if running.sharing is not None:
                running.sharing.finish()
            return result
    finally:
        _running = None
