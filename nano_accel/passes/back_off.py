"""Runs a model as in the plain call where that has measured faster."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

from torch import nn

from nano_accel.autotune.trial import Trial
from nano_accel.engine import trials
from nano_accel.engine.job import Job
from nano_accel.hooks.calls import Args, Kwargs, Proceed
from nano_accel.hooks.chain import Order

# A model that spends this share of its time in our kernels is not tried without them.
_LEAST_IN_KERNELS = 0.5
# The smaller share is enough where they take so many seconds a call, and a trial is costly.
_LEAST_IN_LONG_KERNELS, _LONG_SECONDS = 0.25, 0.05


class AgainstPlain(Trial):
    usual, rival = "accelerated", "plain"
    margins = MappingProxyType({3: None, 5: 1.3, 9: 1.15, 15: 1.0})
    # Plain's first step makes oneDNN's primitives and takes new memory, so a second one follows it.
    rivals_steps = 3, 4, 6, 8, 10, 12, 14

    def is_worth_trying(self) -> bool:
        ours = self.times[False]
        is_long = self.in_kernels >= _LONG_SECONDS * len(ours)
        least = _LEAST_IN_LONG_KERNELS if is_long else _LEAST_IN_KERNELS
        return self.in_kernels < least * sum(ours)


class BackOff:
    """One thread's."""

    def __init__(self, job: Job, order: Order) -> None:
        self._job, self._calls = job, job.hooks.calls
        setting = ", in bf16" * (order is Order.BACK_OFF_TO_FLOAT32)
        self._trials = trials.Trials(job, AgainstPlain, order, setting)

    def call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        calls = self._calls
        is_needed = not calls.is_optional or calls.keeps_autocast(module)
        if is_needed or calls.is_in_backward or Order.SPLIT in calls.functions:
            return proceed(module, args, kwargs)
        trial = self._trials.of(module, args, kwargs)
        output = self._trials.call(trial, (proceed, self._plain), module, args, kwargs)
        if trial.choice == trial.rival:
            calls.on_plain(module, "that measured faster on its own steps")
        return output

    def _plain(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        self._job.hooks.settle()  # nothing would see a lazy output read
        return self._calls.passed(module, args, kwargs)


def gains(job: Job) -> dict[str, float]:
    """For each model that has been timed both ways, on its most costly kind of call."""
    found = {}
    for module in job.modules:
        timed = [t for t in trials.had_by(module) if isinstance(t, AgainstPlain) and t.lead()]
        if trial := max(timed, key=lambda each: min(each.times[True]), default=None):
            found[type(module).__name__] = trial.lead() or 1.0
    return found
