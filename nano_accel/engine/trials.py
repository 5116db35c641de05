"""Gives each model a trial, and times the model's steps for it."""

from __future__ import annotations

import dataclasses
import time
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from nano_accel.autotune import magnitude
from nano_accel.autotune.trial import IN_TURN, Trial
from nano_accel.engine.job import Job
from nano_accel.hooks import backward
from nano_accel.hooks.calls import Args, Kwargs, Proceed, kind_of
from nano_accel.hooks.chain import Order

# Where no backward pass ends a step, so many calls do.
_MOST_CALLS = 256
# A decorated function may be a single step, so trials outlive the accelerated call.
_trials: weakref.WeakKeyDictionary[nn.Module, dict[Any, Trial]] = weakref.WeakKeyDictionary()


def had_by(module: nn.Module) -> Iterable[Trial]:
    return _trials.get(module, {}).values()


@dataclasses.dataclass
class _Step:
    """A model's calls from one backward pass to the next, and that pass. Or else one call."""

    is_rivals: bool
    notes: dict[Any, Any]
    # The report's seconds in our kernels, and in tuning, when it began.
    in_kernels: float
    tuning: float
    calls: int = 0
    seconds: float = 0.0


class Trials:
    """One thread's, of one kind. `setting` names whatever else their outcome depends on."""

    def __init__(self, job: Job, kind: type[Trial], order: Order, setting: str = "") -> None:
        self._job, self._calls = job, job.hooks.calls
        self._kind, self._order, self._setting = kind, order, setting
        self._open: dict[Trial, _Step] = {}

    def of(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Trial:
        is_training, learns, *sizes = kind_of(module, args, kwargs)
        size, own = magnitude(sum(sizes)), _trials.setdefault(module, {})
        if (key := (self._kind, self._setting, is_training, learns, size)) not in own:
            weights = sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))
            mode = ("training" if learns else "inference") + " in eval()" * (not is_training)
            name = f"{type(module).__name__:.60} of {weights} weights"
            own[key] = self._kind(f"{name} on {size} values, {mode}{self._setting}")
        return own[key]

    def call(
        self,
        trial: Trial,
        ways: tuple[Proceed, Proceed],
        module: nn.Module,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        """Takes the usual way or the rival. A step in which nothing was done does not count."""
        step = self._open.get(trial) or self._begin(trial, module)
        started = time.perf_counter()
        output = ways[step.is_rivals](module, args, kwargs)
        if trial.choice == IN_TURN and (step.is_rivals or self._calls.worked):
            self._calls.worked, self._open[trial] = True, step
            step.calls, step.seconds = step.calls + 1, step.seconds + time.perf_counter() - started
            if not torch.is_grad_enabled() or step.calls >= _MOST_CALLS:
                self._end(trial, 0.0)
            elif self._order not in self._job.hooks.backward:
                self._job.hooks.backward.add(self._order, self._backward)
        return output

    def _backward(self, proceed: backward.Proceed, request: backward.Request) -> Any:
        if not self._open or self._calls.inside or self._calls.passing:
            return proceed(request)
        started = time.perf_counter()
        result = proceed(request)
        for trial in [*self._open]:
            self._end(trial, time.perf_counter() - started)
        return result

    def _begin(self, trial: Trial, module: nn.Module) -> _Step:
        """The notes have the count of steps, so that a checkpoint carries it."""
        job = self._job
        notes = job.notes_on(module)
        if notes.get(trial.key, trial.steps) != trial.steps:
            trial.restart(notes[trial.key])
        is_rivals = trial.is_rivals_turn(job.tuner)
        return _Step(is_rivals, notes, job.report.in_kernels, job.report.spent["tuning"])

    def _end(self, trial: Trial, in_backward: float) -> None:
        step, report = self._open.pop(trial), self._job.report
        if timed := self._job.hooks.timed:
            timed("other", int)  # brings the report's times up to date
        seconds = step.seconds + in_backward - (report.spent["tuning"] - step.tuning)
        in_kernels = report.in_kernels - step.in_kernels
        trial.add(step.is_rivals, seconds / step.calls, in_kernels / step.calls)
        step.notes[trial.key] = trial.steps
