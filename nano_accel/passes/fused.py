"""Steps Adam, AdamW, SGD and Adagrad with fused kernels: one pass over each tensor."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from nano_accel.engine.job import Job
from nano_accel.hooks import patches
from nano_accel.hooks.chain import Order
from nano_accel.ops import adam
from nano_accel.passes.interface import Automatic, weight_count
from nano_accel.system import native_library, torch_private

_FUSABLE = (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad)
# SGD's plain step is so short that on smaller tensors the checks here cost more than they gain.
_SMALLEST_FOR_SGD = 1 << 12
# For fewer weights than this our own Adam is not worth building.
_FEWEST_FOR_OURS = 1 << 18


class Fused(Automatic):
    """The flag is set only during a step, so no state dict or copy ever holds it."""

    name = "fused"

    def skip_reason(self, job: Job) -> str | None:
        if not job.optimizers or any(type(o) in _FUSABLE for o in job.optimizers):
            return None
        names = ", ".join(dict.fromkeys(type(o).__name__ for o in job.optimizers))
        return f"PyTorch has no fused kernel for {names}"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        job.hooks.steps.add(Order.FUSED_STEP, fusing)
        names = dict.fromkeys(type(o).__name__ for o in job.optimizers if type(o) in _FUSABLE)
        with _our_steps(job):
            yield f"fused steps for {', '.join(names) or 'optimizers made in the function'}"


@contextlib.contextmanager
def _our_steps(job: Job) -> Iterator[None]:
    has_adam = not job.optimizers or any(isinstance(o, optim.Adam) for o in job.optimizers)
    # For all the job's steps or none: a weight must round alike whole and in ZeRO-1 shards.
    ours = has_adam and weight_count(job) >= _FEWEST_FOR_OURS and native_library.loaded()
    with contextlib.ExitStack() as stack:
        stack.callback(_Flagged.clear)  # Ctrl-C may have come between a step's hooks
        for name in torch_private.FUSED_STEPS:
            step = _adam_step if ours and name in torch_private.FUSED_ADAMS else _fused_step
            bound = functools.partial(functools.partial, step, name)
            stack.enter_context(patches.wrap(name, bound))
        yield


def is_our_adam(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    """Whether a step with this group's settings would end in our kernel, given fitting tensors."""
    steps = (getattr(torch, name) for name in torch_private.FUSED_ADAMS)
    return (
        all(getattr(step, "func", None) is _adam_step for step in steps)
        and type(optimizer) in (optim.Adam, optim.AdamW)
        and not any(each.get("fused") for each in optimizer.param_groups)
        and adam.has_usual_options(group)
        and _can_fuse(optimizer, group | {"params": []})
    )


def _adam_step(name: str, fused: Any, *lists: Any, **settings: Any) -> None:
    is_checked = _Flagged.thread == threading.get_ident()
    if not (is_checked and adam.step(torch_private.FUSED_ADAMS[name], *lists, **settings)):
        _fused_step(name, fused, *lists, **settings)


def _fused_step(name: str, fused: Any, *lists: Any, **settings: Any) -> None:
    """The plain step bumps versions, so that a backward through stale weights raises."""
    fused(*lists, **settings)
    if _Flagged.thread == threading.get_ident():  # or else the user has fused it
        weights, _, *states = lists
        torch.autograd.graph.increment_version(itertools.chain(weights, *states))


def fusing(
    optimizer: optim.Optimizer, has_closure: bool
) -> contextlib.AbstractContextManager[None]:
    # A closure or a step hook may replace gradients after the checks below have looked at them.
    unchecked = has_closure or torch_private.has_own_step_hooks(optimizer)
    chosen = any(group.get("fused") for group in optimizer.param_groups)
    fusable = type(optimizer) in _FUSABLE and not (unchecked or chosen)
    if not fusable or torch_private.is_observed():
        return contextlib.nullcontext()
    return _Flagged([group for group in optimizer.param_groups if _can_fuse(optimizer, group)])


class _Flagged:
    """A class, because a tiny model would notice the cost of a generator."""

    # The thread that is in a step whose fused groups have all been checked, and those groups.
    thread: int | None = None
    groups: Sequence[dict[str, Any]] = ()

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups

    def __enter__(self) -> None:
        _Flagged.clear()
        _Flagged.thread, _Flagged.groups = threading.get_ident(), self._groups
        for group in self._groups:
            group["fused"] = True

    def __exit__(self, *error: object) -> None:
        _Flagged.clear()

    @staticmethod
    def clear() -> None:
        for group in _Flagged.groups:
            group["fused"] = None
        _Flagged.thread, _Flagged.groups = None, ()


def _can_fuse(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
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
            if name != "step" and not _is_like(tensor, parameter):
                return False
    return True


def _is_like(tensor: Any, parameter: Tensor) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if tensor.dtype != parameter.dtype or tensor.shape != parameter.shape or not tensor.is_cpu:
        return False
    layout = torch.contiguous_format if parameter.is_contiguous() else torch.channels_last
    return tensor.is_contiguous(memory_format=layout)
