"""Trains in float64 or float32 by casting the model, and in bf16 or float16 by autocast."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from nano_accel.autotune import magnitude
from nano_accel.config.flags import Config
from nano_accel.engine.job import Job
from nano_accel.hooks.calls import Args, Kwargs, Proceed, may_run_again
from nano_accel.hooks.chain import Chain, Order
from nano_accel.passes import dry_run
from nano_accel.passes.casting import cast
from nano_accel.passes.interface import Pass
from nano_accel.system import cpus, pytree, torch_private
from nano_accel.system.patching import patched

# "auto" gives up float32's digits only for at least this gain.
_LEAST_GAIN = 1.05


class Precision(Pass):
    name = "precision"

    def is_requested(self, config: Config) -> bool:
        return config.precision is not None

    def skip_reason(self, job: Job) -> str | None:
        if job.config.precision is None:
            return "not asked for"
        if job.config.precision == "auto":
            if not cpus.has_native(torch.bfloat16):
                return "this CPU has no native bf16"
            if _has_own_precision(job.parameters()):
                return "the model has a precision of its own"
        return None

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        dtype = job.config.precision
        if not isinstance(dtype, torch.dtype):
            job.hooks.calls.models.add(Order.AUTOCAST, _Faster(job).call)
            yield "each kind of model call runs in the faster of float32 and bf16"
            return
        name = str(dtype).removeprefix("torch.")
        if dtype in (torch.float64, torch.float32):
            with cast(job, dtype):
                yield f"the model and its inputs are {name}"
            return
        if not cpus.has_native(dtype):
            job.warn(
                f"This CPU has no native {name}, so training will be slower than in float32. "
                'Leave `precision` out for speed, or use precision="auto".'
            )
        # Autocast passes over float64, so such a model is float32 for the length of the call.
        is_double = any(parameter.dtype is torch.float64 for parameter in job.parameters())
        with cast(job, torch.float32) if is_double else contextlib.nullcontext():
            job.hooks.calls.models.add(Order.AUTOCAST, functools.partial(_lowered, job, dtype))
            yield f"{name} autocast in each model call, with float32 weights and outputs"


def _has_own_precision(parameters: Iterable[torch.Tensor]) -> bool:
    return any(p.is_floating_point() and p.dtype != torch.float32 for p in parameters)


def _lowered(
    job: Job, dtype: torch.dtype, proceed: Proceed, module: Any, args: Args, kwargs: Kwargs
) -> Any:
    if may_run_again():
        job.warn(
            "A model is called from inside `checkpoint` or the like, which repeats the call out "
            "of autocast's reach, so it runs in float32. Checkpoint inside `forward` instead."
        )
        return proceed(module, args, kwargs)
    # For each call: around the whole loop, autocast would keep using its first copy of the weights.
    with torch.autocast("cpu", dtype=dtype):
        output = proceed(module, args, kwargs)
    return pytree.map_tensors(lambda t: t.float() if t.dtype is dtype else t, output, objects=True)


class _Faster:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._keys: weakref.WeakKeyDictionary[nn.Module, dict[Any, str]]
        self._keys = weakref.WeakKeyDictionary()

    def call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        job, inputs = self._job, pytree.tensors((args, kwargs))
        learns = torch.is_grad_enabled()
        kind = (learns, *(magnitude(tensor.numel()) for tensor in inputs))
        keys = self._keys.setdefault(module, {})
        if may_run_again() or torch.is_autocast_enabled("cpu") or torch_private.is_observed():
            return proceed(module, args, kwargs)
        if kind not in keys:
            is_lazy = any(map(nn.parameter.is_lazy, module.parameters()))
            if is_lazy or _has_own_precision(module.parameters()):
                return proceed(module, args, kwargs)
            mode = "training" if learns else "inference"
            keys[kind] = f"precision for {dry_run.described(module, inputs)}, {mode}"
        implementations: dict[str, dry_run.Implementation] = {
            "bf16": functools.partial(_lowered, job, torch.bfloat16, proceed, module),
            "float32": functools.partial(proceed, module),
        }
        # A split table's lookups need all the workers, so such a model gets no dry run.
        measure = functools.partial(self._measure, module, args, kwargs, implementations)
        chosen = (
            "bf16" if job.sharded else job.tuner.choose(keys[kind], [*implementations], measure)
        )
        return implementations[chosen](args, kwargs)

    def _measure(self, module: nn.Module, args: Args, kwargs: Kwargs, implementations: Any) -> str:
        calls = self._job.hooks.calls
        # Alone: what follows this worker's rows, or all-gathers statistics, must not see it.
        with patched(calls, "functions", Chain()), patched(calls, "inside", True):
            try:
                seconds = dry_run.times(module, args, kwargs, implementations)
            except Exception:  # such as `numpy()` on a bf16 tensor; or the call itself will raise
                return "float32"
        return "bf16" if seconds["bf16"] * _LEAST_GAIN < seconds["float32"] else "float32"
