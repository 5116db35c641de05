"""Applies the passes in order, calls the function, and undoes them."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from nano_accel.config.flags import Config
from nano_accel.distributed import modes
from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.transport import Cancelled
from nano_accel.distributed.split.ranks import Ranks
from nano_accel.distributed.split.split_calls import SplitCalls
from nano_accel.engine.followers import Followers
from nano_accel.engine.job import Job
from nano_accel.engine.step_tracker import StepTracker
from nano_accel.hooks import Hooks, seats
from nano_accel.passes import registry
from nano_accel.passes.interface import Pass
from nano_accel.report import SPLIT, ModelCalls, Report
from nano_accel.system import interrupts


class Running:
    """A call, in one thread."""

    def __init__(self, job: Job, tracker: StepTracker | None = None) -> None:
        self.job, self.tracker = job, tracker or StepTracker()
        self.data_parallel = modes.for_job(job)
        # In a block, every model that is called is taken to be on all the ranks.
        self.is_block = False
        # The user's own passes are applied again for each new object, and ours only by `setup`.
        self.applied, self._added = contextlib.ExitStack(), contextlib.ExitStack()

    def shielded(self) -> contextlib.AbstractContextManager[None]:
        group = self.job.group
        return contextlib.nullcontext() if group is None else group.shielded()

    def apply(self) -> None:
        job = self.job
        job.hooks, job.on_model, job.on_thread = Hooks(), [], []
        job.hooks.owner, job.hooks.on_use = self, self._take_in
        job.hooks.calls.on_plain = functools.partial(_report_plain, job.report)
        job.hooks.steps.hoists_closures = job.group is None
        job.report.mode, job.report.applied, job.report.skipped = job.mode, {}, {}
        if self.data_parallel is not None:
            self.tracker.attach(job.hooks)
            self.applied.enter_context(self.data_parallel.attached())
        if job.mode == SPLIT:
            self.applied.enter_context(SplitCalls(job, job.team or self._ranks()).attached())
        passes = registry.in_order(job.config)
        self._apply([each for each in passes if each not in job.config.passes], self.applied)
        self.applied.push(self._added)
        self._apply_added()

    def _ranks(self) -> Ranks:
        job, enter = self.job, self.applied.enter_context
        assert job.group is not None
        ranks = Ranks(job.group, enter(share_job(job.config.for_a_share(), job)))
        return enter(contextlib.closing(ranks))

    def _apply(self, passes: Iterable[Pass], stack: contextlib.ExitStack) -> None:
        report = self.job.report
        for each in passes:
            reason = registry.skip_reason(each, self.job)
            report.applied.pop(each.name, None)
            report.skipped.pop(each.name, None)
            if reason is None:
                report.applied[each.name] = stack.enter_context(each.apply(self.job)) or "on"
            else:
                report.skipped[each.name] = reason

    def _apply_added(self) -> None:
        config = self.job.config
        self._added.close()
        if config.passes:
            self._apply([p for p in registry.in_order(config) if p in config.passes], self._added)

    def _take_in(self, new: Any) -> None:
        job = self.job
        if isinstance(new, nn.Module):
            job.dtypes.update(each.dtype for each in itertools.islice(new.parameters(), 1))
        if job.has(new):
            return
        if job.group is None:
            interrupts.held(self._add_here, [new], False)
        elif isinstance(new, nn.Module) and self.is_block and not job.group.alone:
            held = [*new.parameters(), *new.buffers()]
            assert self.data_parallel is not None
            self.data_parallel.adopt([each for each in held if not nn.parameter.is_lazy(each)])
            interrupts.held(self._add_here, [new], False)
        elif isinstance(new, nn.Module):
            # The workers' job is what they all have, and only `setup` says that they all have it.
            interrupts.held(self._announce, [new], False)

    def _add_here(self, objects: list[Any], is_early: bool) -> None:
        if [each for each in objects if self.job.add(each)]:
            self._announce(objects, is_early)
            self._apply_added()

    def _announce(self, objects: list[Any], is_early: bool) -> None:
        for model in (each for each in objects if isinstance(each, nn.Module)):
            for listener in self.job.on_model:
                listener(model, is_early)

    def add_objects(self, objects: list[Any]) -> None:
        """Adds objects that the function made, before their first use."""
        job = self.job
        if job.group is None:
            return interrupts.held(self._add_here, objects, True)
        parameters = {id(parameter) for parameter in job.parameters()}
        if not [each for each in objects if job.add(each)]:
            return None
        if job.scattered and not job.group.alone:
            # A worker that has failed would miss the passes' collectives.
            job.group.barrier("setup()")
        return interrupts.held(self._apply_again, parameters)

    def _apply_again(self, parameters: set[int]) -> None:
        job = self.job
        assert self.data_parallel is not None
        with self.shielded():
            self.applied.close()
            if self.data_parallel.mode != job.mode:
                self.data_parallel = modes.for_job(job)
            assert self.data_parallel is not None
            self.data_parallel.adopt([p for p in job.parameters() if id(p) not in parameters])
            self.start()

    def start(self) -> None:
        self.apply()
        self.applied.enter_context(self.job.hooks.installed())

    def finish(self) -> None:
        # A closed transport: the function has caught a Ctrl-C that hit each worker somewhere else.
        if self.data_parallel is not None and not self.data_parallel.group.transport.closed:
            self.data_parallel.finish()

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
                if self.job.scattered - self.job.gathered and len(set(steps)) > 1:
                    self.job.scattered.add("a step that only some workers made")
        if not together and tracker.in_step:
            self.job.scattered.add("a step that was cut short")


def _report_plain(report: Report, module: nn.Module, reason: str) -> None:
    calls = report.models.setdefault(type(module).__name__, ModelCalls())
    calls.whole += 1
    calls.reason = f"it ran as in the plain call where {reason}"


# A worker has one call at a time.
_in_worker: Running | None = None


def here() -> Running | None:
    """The call that this thread has made, or follows."""
    hooks = seats.local.seat.hooks
    return hooks and hooks.owner


def current() -> Running | None:
    """The same, but a worker's other threads get the worker's call."""
    return here() or _in_worker


@contextlib.contextmanager
def in_force(job: Job) -> Iterator[None]:
    """The passes of a call that runs in this process alone, in its thread and in its followers."""
    job.report.num_processes = job.config.num_processes
    job.report.threads = job.report.threads or torch.get_num_threads()
    running = Running(job)
    followers = Followers(job, _following)
    with contextlib.ExitStack() as stack:
        stack.callback(followers.report)
        stack.push(running.applied)
        running.start()
        stack.enter_context(followers.admitted())
        yield


@contextlib.contextmanager
def share_job(config: Config, caller: Job | None = None) -> Iterator[Job]:
    """A job with its passes applied, in which a worker computes its rows of the shared calls."""
    job = Job(config)
    job.is_a_share = True
    if caller is not None:
        own = caller.report
        job.report = Report(operators=own.operators, uses=own.uses, failed=own.failed)
        job.tuner, job.warned = caller.tuner, caller.warned
    with _following(job):
        yield job


def _following(job: Job) -> contextlib.ExitStack:
    running = Running(job)
    with running.applied:
        running.apply()
        running.applied.push(job.hooks.steps.close)
        return running.applied.pop_all()


def run(
    job: Job,
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    tracker: StepTracker | None = None,
) -> Any:
    """The whole of one call, in the caller or in a worker. Fills `job.report` as it goes."""
    with in_force(job) if job.group is None else on_every_rank(job, tracker):
        return interrupts.released(function, *args, **kwargs)


@contextlib.contextmanager
def on_every_rank(
    job: Job, tracker: StepTracker | None = None, is_block: bool = False
) -> Iterator[None]:
    """The passes of a call that all the ranks of `job.group` make."""
    global _in_worker
    assert job.group is not None
    job.report.num_processes, job.report.threads = job.world_size, torch.get_num_threads()
    running = Running(job, tracker)
    running.is_block, failure = is_block, None
    try:
        _in_worker = running
        with running.applied:
            try:
                with running.shielded():
                    running.start()
                yield
                running.finish()
            except BaseException as error:
                failure = error
                raise
            finally:
                running.regroup(job.group, failure)
    except Cancelled:
        if failure is None:
            raise
        raise failure from failure.__cause__  # an undo that found a worker dead is not the cause
    finally:
        _in_worker = failure = None
