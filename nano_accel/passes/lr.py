"""Scales the learning rate for the larger global batch of whole-batch mode."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.optim import Optimizer

from nano_accel import report
from nano_accel.config.flags import Config
from nano_accel.engine.job import Job
from nano_accel.hooks.chain import Order
from nano_accel.passes.interface import Pass

WARM_UP_STEPS = 1000


class AutoLR(Pass):
    """The rate is scaled only during a step, so the loop and its scheduler never see that."""

    name = "auto_lr"

    def is_requested(self, config: Config) -> bool:
        return config.auto_lr is True

    def skip_reason(self, job: Job) -> str | None:
        if job.mode != report.WHOLE_BATCHES:
            return "the batch is as large as in the plain call"
        return None if job.config.scales_lr else "not asked for"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        @contextlib.contextmanager
        def scaling(optimizer: Optimizer, has_closure: bool) -> Iterator[None]:
            notes = job.notes_on(optimizer)
            step = notes.get("steps", 0)
            notes["steps"] = step + 1
            factor = 1 + (job.world_size - 1) * min(step, WARM_UP_STEPS) / WARM_UP_STEPS
            rates = [(g, g["lr"]) for g in optimizer.param_groups if g.get("lr") is not None]
            for group, rate in rates:
                group["lr"] = rate * factor
            try:
                yield
            finally:
                for group, rate in rates:
                    group["lr"] = rate

        job.hooks.steps.add(Order.LEARNING_RATE, scaling)
        yield f"the learning rate rises to {job.world_size}x over {WARM_UP_STEPS} steps"
