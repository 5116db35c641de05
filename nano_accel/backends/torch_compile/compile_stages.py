"""Compiles a worker's share of a stage. It has none of the user's code, so it needs no guards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nano_accel.engine.job import Job
from nano_accel.hooks import patches
from nano_accel.system import torch_private

Program = Callable[..., list[Tensor]]

# Each new shape is a new stage, and takes seconds to compile.
_MOST_PROGRAMS = 8
# By a stage's key and its inputs' layouts. None where compiling has failed.
_programs: dict[Any, Program | None] = {}


def compiled(job: Job, key: int, run: Program, inputs: Sequence[Tensor]) -> Program | None:
    """None leaves the stage to the other passes."""
    kind = key, *((each.shape, each.stride()) for each in inputs)
    count = job.report.uses.get("compiling", 0)
    if kind not in _programs and count < _MOST_PROGRAMS:
        job.report.count("compiling")
        try:
            with patches.keep(torch_private.DISTRIBUTION_CHECKS):
                traced = torch_private.traced(run, inputs)
                _programs[kind] = torch_private.inductor(traced, [*inputs])
        except Exception as error:
            _programs[kind] = None
            job.warn(
                f"torch.compile failed on a shared call ({type(error).__name__}: {error!s:.200}), "
                "so it runs uncompiled. The result is the same."
            )
    if _programs.get(kind):
        job.report.count("compile")
    return _programs.get(kind)
