"""Runs a model as in the plain call where that has measured faster."""

from __future__ import annotations

import dataclasses
import time
import weakref
from typing import Any

import torch
from torch import nn

from nano_accel.autotune import magnitude
from nano_accel.autotune.trial import IN_TURN, PLAIN, Trial
from nano_accel.engine.job import Job
from nano_accel.hooks import backward
from nano_accel.hooks.calls import Args, Kwargs, Proceed, kind_of
from nano_accel.hooks.chain import Order

# Where no backward pass ends a step, so many calls do.
_MOST_CALLS = 256
# A decorated function may be a single step, so trials outlive the accelerated call.
_trials: weakref.WeakKeyDictionary[nn.Module, dict[Any, Trial]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Step:
    """A model's calls from one backward pass to the next, and that pass. Or else one call."""

    is_plain: bool
    notes: dict[Any, Any]
    # The report's seconds in our kernels, and in tuning, when it began.
    in_kernels: float
    tuning: float
    calls: int = 0
    seconds: float = 0.0


class BackOff:
    """One thread's."""

    def __init__(self, job: Job) -> None:
        self._job, self._calls = job, job.hooks.calls
        self._open: dict[Trial, _Step] = {}

    def call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if not self._calls.is_optional or self._calls.is_in_backward:
            return proceed(module, args, kwargs)
        trial = self._trial(module, kind_of(module, args, kwargs))
        step = self._open.get(trial) or self._begin(trial, module)
        started = time.perf_counter()
        if step.is_plain:
            self._job.hooks.settle()  # nothing would see a lazy output read
            output = self._calls.passed(module, args, kwargs)
        else:
            output = proceed(module, args, kwargs)
        if trial.choice == PLAIN:
            self._calls.on_plain(module, "that measured faster on its own steps")
        elif trial.choice == IN_TURN and (step.is_plain or self._calls.worked):
            self._calls.worked, self._open[trial] = True, step
            step.calls, step.seconds = step.calls + 1, step.seconds + time.perf_counter() - started
            if not torch.is_grad_enabled() or step.calls >= _MOST_CALLS:
                self._end(trial, 0.0)
            elif Order.BACK_OFF not in self._job.hooks.backward:
                self._job.hooks.backward.add(Order.BACK_OFF, self._backward)
        return output

    def _backward(self, proceed: backward.Proceed, request: backward.Request) -> Any:
        if not self._open or self._calls.inside or self._calls.passing:
            return proceed(request)
        started = time.perf_counter()
        result = proceed(request)
        for trial in [*self._open]:
            self._end(trial, time.perf_counter() - started)
        return result

    def _trial(self, module: nn.Module, kind: tuple[int, ...]) -> Trial:
        own, rough = _trials.setdefault(module, {}), (*kind[:2], magnitude(sum(kind[2:])))
        if rough not in own:
            weights = sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))
            mode = ("training" if rough[1] else "inference") + " in eval()" * (not rough[0])
            name = f"{type(module).__name__:.60} of {weights} weights"
            own[rough] = Trial(f"{name} on {rough[2]} values, {mode}")
        return own[rough]

    def _begin(self, trial: Trial, module: nn.Module) -> _Step:
        """The notes have the count of steps, so that a checkpoint carries it."""
        job = self._job
        notes = job.notes_on(module)
        if notes.get(trial.key, trial.steps) != trial.steps:
            trial.restart(notes[trial.key])
        is_plain = trial.is_plain(job.tuner)
        return _Step(is_plain, notes, job.report.in_kernels, job.report.spent["tuning"])

    def _end(self, trial: Trial, in_backward: float) -> None:
        step, report = self._open.pop(trial), self._job.report
        if timed := self._job.hooks.timed:
            timed("other", int)  # brings the report's times up to date
        seconds = step.seconds + in_backward - (report.spent["tuning"] - step.tuning)
        in_kernels = report.in_kernels - step.in_kernels
        trial.add(step.is_plain, seconds / step.calls, in_kernels / step.calls)
        step.notes[trial.key] = trial.steps
