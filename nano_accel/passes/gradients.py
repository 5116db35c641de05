"""Makes clipping and zeroing the gradients cheap."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from nano_accel.engine.job import Job
from nano_accel.hooks import patches, seats
from nano_accel.ops import clip
from nano_accel.passes.interface import Automatic
from nano_accel.system import native_library, torch_private

_AS_IT_IS = contextlib.nullcontext()


class Gradients(Automatic):
    name = "gradients"

    def skip_reason(self, job: Job) -> str | None:
        if job.sharded:
            return "a table's gradient is in shards"
        return native_library.why_missing()

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        job.hooks.on_clip = functools.partial(job.report.count, self.name)
        with contextlib.ExitStack() as stack:
            for patch in _PATCHES:
                stack.enter_context(patch.held())
            stack.enter_context(job.reporting_use(self.name, "no gradients were clipped by norm"))
            yield "clipping by norm takes one pass, and a second only if it must scale"


def _on_clip() -> Callable[[], None] | None:
    """None unless this thread's call has the pass, and nothing watches PyTorch's operators."""
    if torch.compiler.is_dynamo_compiling() or (hooks := seats.local.seat.hooks) is None:
        return None
    return None if torch_private.is_observed() or torch_private.is_profiled() else hooks.on_clip


def _total_norm(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def total_norm(tensors: Any, norm_type: float = 2.0, *others: Any, **options: Any) -> Any:
        note = _on_clip() if type(tensors) is list and norm_type == 2 else None
        if note and (norm := clip.total_norm(tensors)) is not None:
            note()
            return norm
        return plain(tensors, norm_type, *others, **options)

    return total_norm


def _clip_with_norm(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def scale(
        parameters: Any, max_norm: float, total_norm: Any, *others: Any, **options: Any
    ) -> Any:
        if type(parameters) is list and _on_clip():
            grads = [grad for each in parameters if (grad := each.grad) is not None]
            if clip.scale(grads, float(max_norm), total_norm):
                return None
        return plain(parameters, max_norm, total_norm, *others, **options)

    return scale


def _zero_grad(plain: Callable[..., None]) -> Callable[..., None]:
    """PyTorch's spends most of a small model's time on the profiler and on `torch.compile`."""

    @functools.wraps(plain)
    def zero_grad(optimizer: Optimizer, set_to_none: bool = True) -> None:
        hooks = None if torch.compiler.is_dynamo_compiling() else seats.local.seat.hooks
        is_in_plan = hooks is not None and hooks.on_clip and hooks.plans and hooks.plans.step
        if not (set_to_none and (is_in_plan or _on_clip())):
            return plain(optimizer, set_to_none)
        with torch_private.without_modes() if is_in_plan else _AS_IT_IS:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.grad = None
        if hooks is not None and hooks.plans and not is_in_plan:
            hooks.plans.zeroed(optimizer)
        return None

    return zero_grad


_PATCHES = [
    patches.shared(torch_private.TOTAL_NORM, _total_norm),
    patches.shared(torch_private.CLIP_WITH_NORM, _clip_with_norm),
    patches.shared("optim.Optimizer.zero_grad", _zero_grad),
]
