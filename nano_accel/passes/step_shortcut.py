"""Steps an optimizer past PyTorch's wrappers, which take longer than a small model's step."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import optim

from nano_accel.engine.job import Job
from nano_accel.hooks import patches, seats
from nano_accel.hooks.chain import Order
from nano_accel.ops import adam, momentum
from nano_accel.ops.step_table import Group
from nano_accel.system import torch_private
from nano_accel.system.patching import Shared, patched

# Each steps a group, or gives False. The third argument is PyTorch's way to make missing state.
OURS: dict[type, Callable[..., bool]] = {
    **dict.fromkeys((optim.AdamW, optim.Adam), adam.step_group),
    optim.SGD: momentum.step_sgd,
    optim.RMSprop: momentum.step_rmsprop,
}
# The last has work only in an optimizer's first step.
_SKIPPABLE = {Order.TIMING, Order.FUSED_STEP, Order.CAST}


def is_chosen(group: Group) -> bool:
    """Whether the user has asked for one of PyTorch's kernels."""
    return group.get("fused") is False or group.get("foreach") is not None


class Shortcut:
    """For steps that nothing else is to see. `name` is the pass's, for the report."""

    def __init__(self, job: Job, name: str) -> None:
        # By their ids, the optimizers that have had an ordinary step, all of it in our kernels.
        self.fitting: dict[int, weakref.ref[optim.Optimizer]] = {}
        self._report, self._hooks, self._name = job.report, job.hooks, name
        self._count_step = job.count_step

    def step(self, optimizer: optim.Optimizer, plain: Callable[..., Any]) -> Any:
        hooks, known = self._hooks, self.fitting.get(id(optimizer))
        is_usual = known is not None and known() is optimizer and hooks.steps.has_only(_SKIPPABLE)
        is_usual = is_usual and not ((hooks.plans and hooks.plans.step) or hooks.steps.is_running)
        if not is_usual or _is_watched(optimizer):
            return plain(optimizer)
        groups = optimizer.param_groups
        done = (
            hooks.timed("optimizer", _step_groups, optimizer)
            if hooks.timed
            else _step_groups(optimizer)
        )
        if done < len(groups):
            del self.fitting[id(optimizer)]
            with patched(optimizer, "param_groups", groups[done:]):
                return plain(optimizer)
        if hooks.timed:
            self._count_step(optimizer)
        self._report.count(self._name)
        return None


def _is_watched(optimizer: optim.Optimizer) -> bool:
    is_hooked = torch_private.has_own_step_hooks(optimizer) or "found_inf" in vars(optimizer)
    if is_hooked or not torch_private.has_one_global_step_hook() or torch_private.is_profiled():
        return True
    return bool(torch_private.is_observed() or torch_private.dynamo_callback())


def _step_groups(optimizer: optim.Optimizer) -> int:
    """Gives how many of them it has stepped."""
    with torch_private.without_modes():  # there are only ours
        for done, group in enumerate(optimizer.param_groups):
            if is_chosen(group) or not OURS[type(optimizer)](optimizer, group, None):
                return done
    return len(optimizer.param_groups)


class _StepAttribute:
    """The class still gives the plain `step`, and so does `__func__`, which schedulers keep."""

    def __init__(self, plain: Callable[..., Any]) -> None:
        self._plain = plain

    def __get__(self, optimizer: Any, kind: Any = None) -> Any:
        if type(optimizer) not in OURS or seats.local.seat.hooks is None:
            return self._plain.__get__(optimizer, kind)
        return _BoundStep(self._plain, optimizer)


class _BoundStep:
    def __init__(self, plain: Callable[..., Any], optimizer: optim.Optimizer) -> None:
        self.__func__, self.__self__ = plain, optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hooks = seats.local.seat.hooks
        if args or kwargs or hooks is None or hooks.steps.shortcut is None:
            return self.__func__(self.__self__, *args, **kwargs)
        return hooks.steps.shortcut(self.__self__, self.__func__)


def _patch(kind: type[optim.Optimizer]) -> contextlib.AbstractContextManager[None]:
    """A class gets its hooks first, or its first optimizer would replace the patch with them."""
    torch_private.step_function(kind, with_hooks=True)
    return patches.wrap(f"optim.{kind.__name__}.step", _StepAttribute)


PATCHES = [Shared(functools.partial(_patch, kind)) for kind in OURS]
