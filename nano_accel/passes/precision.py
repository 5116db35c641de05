"""Trains in float64 or float32 by casting the model, and in bf16 or float16 by autocast."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from nano_accel import cpus, trees
from nano_accel.config import Config
from nano_accel.hooks.calls import Args, Kwargs, Proceed, may_run_again
from nano_accel.job import Job
from nano_accel.passes.base import Pass
from nano_accel.passes.casting import cast
from nano_accel.passes.loss_scale import LossScale


class Precision(Pass):
    name = "precision"

    def is_requested(self, config: Config) -> bool:
        return config.precision is not None

    def skip_reason(self, job: Job) -> str | None:
        if job.config.precision is None:
            return "not asked for"
        return None if job.modules else "no model was found"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        dtype = job.config.precision
        assert dtype is not None
        name = str(dtype).removeprefix("torch.")
        if dtype in (torch.float64, torch.float32):
            with cast(job, dtype):
                yield f"the model and its inputs are {name}"
            return
        if not cpus.has_native(dtype):
            job.warn(
                f"This CPU has no native {name}, so training will be slower than in float32. "
                "Leave `precision` out for speed."
            )
        # Autocast passes over float64, so such a model is float32 for the length of the call.
        is_double = any(parameter.dtype is torch.float64 for parameter in job.parameters())
        with cast(job, torch.float32) if is_double else contextlib.nullcontext():
            job.hooks.calls.wrappers.append(functools.partial(_autocast, job))
            if dtype is torch.float16:
                scale = LossScale(job.notes_on(job.modules[0]))
                job.hooks.backward.insert(0, scale.backward)
                job.hooks.steps.append(scale.step)
            yield f"{name} autocast in each model call, with float32 weights and outputs"


def _autocast(job: Job, proceed: Proceed, module: Any, args: Args, kwargs: Kwargs) -> Any:
    if may_run_again():
        job.warn(
            "A model is called from inside `checkpoint` or the like, which repeats the call out "
            "of autocast's reach, so it runs in float32. Checkpoint inside `forward` instead."
        )
        return proceed(module, args, kwargs)
    dtype = job.config.precision
    # For each call: around the whole loop, autocast would keep using its first copy of the weights.
    with torch.autocast("cpu", dtype=dtype):
        output = proceed(module, args, kwargs)
    return trees.map_tensors(lambda t: t.float() if t.dtype is dtype else t, output, objects=True)
