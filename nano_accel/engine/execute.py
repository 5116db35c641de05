"""Applies the passes in order, calls the function, and undoes them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nano_accel.distributed import modes
from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.transport import Cancelled
from nano_accel.engine import discover
from nano_accel.engine.job import Job
from nano_accel.engine.step_tracker import StepTracker
from nano_accel.hooks import Hooks
from nano_accel.passes import registry
from nano_accel.report import ModelCalls, Report
from nano_accel.system import interrupts


class Running:
    """The call that is running in this process. The hooks are process-wide, so there is one."""

    def __init__(self, job: Job, tracker: StepTracker) -> None:
        self.job, self.tracker = job, tracker
        self.thread = threading.get_ident()
        self.data_parallel = modes.for_job(job)
        self.applied = contextlib.ExitStack()

    def shielded(self) -> contextlib.AbstractContextManager[None]:
        group = self.job.group
        return contextlib.nullcontext() if group is None else group.shielded()

    def apply(self) -> None:
        job = self.job
        job.hooks = Hooks()
        job.hooks.calls.on_other_device = functools.partial(_report_device, job.report)
        job.report.mode, job.report.applied, job.report.skipped = job.mode, {}, {}
        if self.data_parallel is not None:
            self.tracker.attach(job.hooks)
            self.applied.enter_context(self.data_parallel.attached())
        for each in registry.in_order(job.config):
            reason = registry.skip_reason(each, job)
            if reason is None:
                job.report.applied[each.name] = self.applied.enter_context(each.apply(job)) or "on"
            else:
                job.report.skipped[each.name] = reason
        self.applied.enter_context(job.hooks.installed(job.modules))

    def add_objects(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Adds objects that the function made, and applies the passes to the larger job."""
        job = self.job
        known = [*job.modules, *job.optimizers, *job.loaders]
        parameters = {id(parameter) for parameter in job.parameters()}
        discover.extend(job, roots)
        now = [*job.modules, *job.optimizers, *job.loaders]
        if list(map(id, known)) == list(map(id, now)):
            return
        if job.group is not None and job.scattered and not job.group.alone:
            # A worker that has failed would miss the passes' collectives.
            job.group.barrier("setup()")
        interrupts.held(self._apply_again, parameters)

    def _apply_again(self, parameters: set[int]) -> None:
        job = self.job
        with self.shielded():
            self.applied.close()
            if self.data_parallel is not None:
                if self.data_parallel.mode != job.mode:
                    self.data_parallel = modes.for_job(job)
                assert self.data_parallel is not None
                self.data_parallel.adopt([p for p in job.parameters() if id(p) not in parameters])
            self.apply()

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        with self.shielded():
            self.apply()
        result = interrupts.released(function, *args, **kwargs)
        # A closed transport: the function has caught a Ctrl-C that hit each worker somewhere else.
        if self.data_parallel is not None and not self.data_parallel.group.transport.closed:
            self.data_parallel.finish()
        return result

    def regroup(self, group: Group, error: BaseException | None) -> None:
        """Readies the workers for the passes' last collectives, and records any half-made step."""
        tracker = self.tracker
        with group.shielded():
            tracker.leaving(error)
            self.job.join.joined, self.job.join.is_joined = 0, False
            together = group.regroup()
        with contextlib.suppress(Cancelled):
            if together:
                steps = group.barrier("counting the steps", tracker.step)
                if self.job.scattered and len(set(steps)) > 1:
                    self.job.scattered.add("a step that only some workers made")
        if not together and tracker.in_step:
            self.job.scattered.add("a step that was cut short")


def _report_device(report: Report, module: torch.nn.Module, device: torch.device) -> None:
    calls = report.models.setdefault(type(module).__name__, ModelCalls())
    calls.whole += 1
    calls.reason = f"it ran as in the plain call, since it or its input is on {device}, not the CPU"


_running: Running | None = None


def current() -> Running | None:
    return _running


def run(
    job: Job,
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    tracker: StepTracker | None = None,
) -> Any:
    """The whole of one call, in the caller or in a worker. Fills `job.report` as it goes."""
    global _running
    job.report.num_processes, job.report.threads = job.world_size, torch.get_num_threads()
    running = Running(job, tracker or StepTracker())
    failure: BaseException | None = None
    try:
        _running = running
        with running.applied:
            try:
                return running.call(function, args, kwargs)
            except BaseException as error:
                failure = error
                raise
            finally:
                if job.group is not None:
                    running.regroup(job.group, failure)
    except Cancelled:
        if failure is None:
            raise
        raise failure from failure.__cause__  # an undo that found a worker dead is not the cause
    finally:
        _running = failure = None
