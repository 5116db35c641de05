"""Trains in float64 or float32 by casting the model, and in bf16 or float16 by autocast.

"int16" and "auto" leave the tensors alone, and let each operator multiply in a coarse arithmetic.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

from nano_accel.config.flags import Config
from nano_accel.engine.job import Job
from nano_accel.ops import arithmetic
from nano_accel.passes.autocast import Autocast
from nano_accel.passes.casting import cast
from nano_accel.passes.interface import Pass
from nano_accel.system import cpus


class Precision(Pass):
    name = "precision"

    def is_requested(self, config: Config) -> bool:
        return config.precision is not None

    def skip_reason(self, job: Job) -> str | None:
        if job.config.precision is None:
            return "not asked for"
        if job.config.precision == "auto" and not arithmetic.fast_here():
            return "this CPU multiplies neither bf16 nor int16 faster than float32"
        if isinstance(job.config.precision, str) and _has_own_precision(job.parameters()):
            return "the model has a precision of its own"
        return None

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        dtype = job.config.precision
        if not isinstance(dtype, torch.dtype):
            job.hooks.arithmetics = arithmetic.fast_here() if dtype == "auto" else _int16(job)
            names = " or ".join(job.hooks.arithmetics)
            yield f"large products run in {names} where that is faster, on float32 tensors"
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
        with (
            cast(job, torch.float32) if is_double else contextlib.nullcontext(),
            Autocast(job, dtype).attached(),
        ):
            yield f"{name} autocast in each model call, with float32 weights and outputs"


def _int16(job: Job) -> tuple[str, ...]:
    if arithmetic.INT16 not in arithmetic.fast_here():
        job.warn(
            "Here int16 is no faster than float32: that takes our native library, and AVX2 or "
            'VNNI. Leave `precision` out, or use precision="auto".'
        )
    return (arithmetic.INT16,)


def _has_own_precision(parameters: Iterable[torch.Tensor]) -> bool:
    dtypes = {p.dtype for p in parameters if p.is_floating_point()}
    return bool(dtypes) and torch.float32 not in dtypes
