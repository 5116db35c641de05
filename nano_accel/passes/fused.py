"""Steps Adam, AdamW, SGD, RMSprop and Adagrad with fused kernels: one pass over each tensor."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from nano_accel.engine.job import Job
from nano_accel.hooks import patches, seats
from nano_accel.hooks.chain import Order
from nano_accel.ops import adam, step_table
from nano_accel.ops.step_table import Group
from nano_accel.passes import step_shortcut
from nano_accel.passes.interface import Automatic
from nano_accel.passes.step_shortcut import OURS
from nano_accel.system import native_library, torch_private

_ADAMS = optim.Adam, optim.AdamW
_PYTORCHS = (*_ADAMS, optim.SGD, optim.Adagrad)
# SGD's plain step is so short that on smaller tensors the checks here cost more than they gain.
_SMALLEST_FOR_SGD = 1 << 12


class Fused(Automatic):
    """Our own kernels, or PyTorch's `fused` flag. That is set only during a step."""

    name = "fused"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        fused: dict[str, None] = {}
        others: dict[str, None] = {}

        def step(optimizer: optim.Optimizer, has_closure: bool) -> _Step:
            own, name = fusing(optimizer, has_closure), type(optimizer).__name__
            if own.ours or own.flagged:
                job.report.count(self.name)
            if len(own.ours) == len(optimizer.param_groups):
                shortcut.fitting[id(optimizer)] = weakref.ref(optimizer)
            (fused if own.ours or own.flagged else others)[name] = None
            return own

        def why_not() -> str:
            return (
                f"no fused kernel fits the {', '.join(others)} step"
                if others
                else "no step was made"
            )

        job.hooks.steps.add(Order.FUSED_STEP, step)
        shortcut = step_shortcut.Shortcut(job, self.name)
        job.hooks.steps.shortcut = shortcut.step
        with contextlib.ExitStack() as stack:
            for patch in _PATCHES:
                stack.enter_context(patch.held())
            stack.enter_context(job.reporting_use(self.name, why_not))
            try:
                yield "fused steps"
            finally:
                _local.step.__exit__()  # Ctrl-C may have come between a step's hooks
                job.report.applied[self.name] = f"fused steps for {', '.join(fused)}"


def fusing(optimizer: optim.Optimizer, has_closure: bool) -> _Step:
    if torch_private.is_observed() or torch_private.dynamo_callback():
        return _Step((), ())
    groups = optimizer.param_groups
    if ours := [id(group) for group in groups if _suits_ours(optimizer, group)]:
        return _Step(ours, ())
    # A closure or a step hook may replace gradients after the checks below have looked at them.
    unchecked = has_closure or torch_private.has_own_step_hooks(optimizer)
    if type(optimizer) not in _PYTORCHS or unchecked or any(each.get("fused") for each in groups):
        return _Step((), ())
    return _Step((), [group for group in groups if _can_fuse(optimizer, group)])


def is_our_adam(optimizer: optim.Optimizer, group: Group) -> bool:
    """Whether a step with this group's settings would end in our kernel, given fitting tensors."""
    hooks = seats.local.seat.hooks
    is_on = hooks is not None and Order.FUSED_STEP in hooks.steps
    is_adam = type(optimizer) in _ADAMS and adam.has_usual_options(group)
    return is_on and is_adam and _suits_ours(optimizer, group)


def _suits_ours(optimizer: optim.Optimizer, group: Group) -> bool:
    if type(optimizer) not in OURS or step_shortcut.is_chosen(group) or not native_library.loaded():
        return False
    is_float32 = not group["params"] or group["params"][0].dtype is torch.float32
    return is_float32 and step_table.are_usual(group, [group["lr"]])


class _Step:
    """The ids of the groups that our kernels may take, and the groups that fit PyTorch's.

    A class, because a tiny model would notice the cost of a generator.
    """

    def __init__(self, ours: Sequence[int], flagged: Sequence[Group]) -> None:
        self.ours, self.flagged = ours, flagged

    def __enter__(self) -> None:
        _local.step.__exit__()
        _local.step = self
        for group in self.flagged:
            group["fused"] = True

    def __exit__(self, *error: object) -> None:
        for group in self.flagged:
            group["fused"] = None
        self.ours = self.flagged = ()


class _Local(threading.local):
    step = _Step((), ())


_local = _Local()


def _step_when_gathered(gather: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch gathers a group's tensors just before it steps them. We step, and give it none."""

    @functools.wraps(gather)
    def step_or_gather(optimizer: optim.Optimizer, group: Group, *lists: Any) -> Any:
        is_ours = id(group) in _local.step.ours and getattr(optimizer, "found_inf", None) is None
        if is_ours:
            hooks = seats.local.seat.hooks
            # A step that runs by a plan must see the writes.
            is_in_plan = hooks is not None and hooks.plans and hooks.plans.step
            with contextlib.nullcontext() if is_in_plan else torch_private.without_modes():
                if OURS[type(optimizer)](optimizer, group, gather):
                    return False
        return gather(optimizer, group, *lists)

    return step_or_gather


def _bumping_versions(fused: Callable[..., None]) -> Callable[..., None]:
    """As the plain step does, so that a backward through stale weights raises."""

    def step(*lists: Any, **settings: Any) -> None:
        fused(*lists, **settings)
        if _local.step.flagged:  # or else the user has fused it
            weights, _, *states = lists
            torch.autograd.graph.increment_version(itertools.chain(weights, *states))

    return step


_PATCHES = [
    *step_shortcut.PATCHES,
    *(patches.shared(name, _step_when_gathered) for name in torch_private.STEP_GATHERS),
    *(patches.shared(name, _bumping_versions) for name in torch_private.FUSED_STEPS),
]


def _can_fuse(optimizer: optim.Optimizer, group: Group) -> bool:
    if group.get("fused", False) is not None or group.get("foreach") is not None:
        return False  # the user has chosen
    is_sgd = type(optimizer) is optim.SGD
    if is_sgd and max(map(Tensor.numel, group["params"]), default=0) < _SMALLEST_FOR_SGD:
        return False
    if group.get("differentiable") or group.get("capturable"):
        return False
    if any(isinstance(value, Tensor) for value in (*group.values(), *group.get("betas", ()))):
        return False
    if len(set(map(id, group["params"]))) < len(group["params"]):
        return False  # the plain step counts and moves such a parameter once for each mention
    stateless = is_sgd and not group["momentum"]
    for parameter in group["params"]:
        if parameter.grad is None:
            continue
        # The plain step makes the state, so that it has the plain types.
        state = optimizer.state.get(parameter, {})
        if not (state or stateless) or parameter.dtype not in (torch.float32, torch.float64):
            return False
        # The kernels walk raw memory, and are silently wrong if the layouts differ.
        for name, tensor in (("", parameter), ("", parameter.grad), *state.items()):
            if name != "step" and not step_table.is_like(tensor, parameter):
                return False
    return True
