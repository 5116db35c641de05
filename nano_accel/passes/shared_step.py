"""ZeRO-1: each rank updates its shard of the large parameters, then all-gathers."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn, optim

from nano_accel.distributed.comm.shm_group import SharedMemoryGroup
from nano_accel.distributed.split import zero
from nano_accel.engine.job import Job
from nano_accel.hooks.chain import Order
from nano_accel.passes import fused, trial
from nano_accel.passes.interface import Automatic
from nano_accel.system import aliases, torch_private

# These update each weight from its own gradient and state alone.
_ELEMENTWISE = (
    *(optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad, optim.RMSprop),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta),
)
# Below these, sharding and all-gathering cost more than the step.
_SMALLEST_BYTES, _LEAST_TOTAL_BYTES = 128 << 10, 4 << 20


class SharedStep(Automatic):
    """Gradients are still averaged whole, so only the state needs care: see `zero_state`."""

    name = "shared_step"

    def skip_reason(self, job: Job) -> str | None:
        if job.group is None:
            is_alone = job.config.num_processes == 1
            return "there is one process" if is_alone else "the caller steps, on all the cores"
        if not isinstance(job.group, SharedMemoryGroup):
            return "the workers have no memory in common to keep the state in"
        if job.config.passes:
            return "an added pass may need to see the whole step"
        known = {id(parameter) for parameter in job.parameters()} - job.sharded
        if job.optimizers and not any(type(o) in _ELEMENTWISE for o in job.optimizers):
            names = ", ".join(dict.fromkeys(type(o).__name__ for o in job.optimizers))
            return f"a step of {names} can't be sharded"
        if job.optimizers and not any(_large(optimizer, known) for optimizer in job.optimizers):
            return "the optimizer has too little state to gain from it"
        return None

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        with contextlib.ExitStack() as undo:
            job.hooks.steps.add(Order.ZERO, _Steps(job, undo).step)
            yield f"each worker steps 1/{job.world_size} of the large parameters"


class _Steps:
    def __init__(self, job: Job, undo: contextlib.ExitStack) -> None:
        self._job, self._undo = job, undo
        self._known = {id(parameter): parameter for parameter in job.parameters()}
        self._views = zero.views_of_state([o for o in job.optimizers if type(o) in _ELEMENTWISE])
        self._steppers: weakref.WeakKeyDictionary[optim.Optimizer, zero.ShardedOptimizer]
        self._steppers = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def step(self, optimizer: optim.Optimizer, has_closure: bool) -> Iterator[None]:
        """The plain step follows, and is shown no gradient for what has been stepped here."""
        hidden = [(p, p.grad) for p in self._step_large(optimizer, has_closure)]
        for parameter, _ in hidden:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, grad in hidden:
                if parameter.grad is None:
                    parameter.grad = grad

    def _step_large(self, optimizer: optim.Optimizer, has_closure: bool) -> list[Tensor]:
        group, stepper = self._job.group, self._steppers.get(optimizer)
        assert isinstance(group, SharedMemoryGroup)
        large = [] if group.alone else _large(optimizer, self._known.keys() - self._job.sharded)
        if not large:
            if stepper is not None:
                stepper.pool.unpool()
            return []
        if stepper is None:
            stepper = zero.ShardedOptimizer(
                group, self._kernels, fused.is_our_adam, self._views, self._job.scattered
            )
            self._steppers[optimizer] = stepper
            self._undo.callback(weakref.finalize(optimizer, stepper.pool.unpool))
        # A closure or a hook would read or replace the gradients in the middle of the step.
        hooked = torch_private.has_step_hooks(optimizer)
        return stepper.step(optimizer, large, not (has_closure or hooked))

    def _kernels(self, twin: optim.Optimizer) -> contextlib.AbstractContextManager[None]:
        is_on = fused.Fused.name in self._job.report.applied
        return fused.fusing(twin, False) if is_on else contextlib.nullcontext()


def _large(optimizer: optim.Optimizer, known: set[int]) -> list[zero.LargeParameter]:
    """The parameters worth sharing. Every worker finds the same, whatever its gradients."""
    found = [
        zero.LargeParameter(parameter, settings)
        for settings in (optimizer.param_groups if type(optimizer) in _ELEMENTWISE else ())
        if not settings.get("differentiable")
        and (type(optimizer) is not optim.SGD or settings["momentum"])
        for parameter in settings["params"]
        if type(parameter) is nn.Parameter and id(parameter) in known
        if trial.is_dense(parameter) and parameter.nbytes >= _SMALLEST_BYTES
        if parameter.requires_grad and parameter.dtype in (torch.float32, torch.float64)
    ]
    found = [each for each in found if each.parameter.dtype == found[0].parameter.dtype]
    distinct = not aliases.overlap([each.parameter for each in found])
    total = sum(each.parameter.nbytes for each in found)
    return found if distinct and total >= _LEAST_TOTAL_BYTES else []
