"""Lets the other passes choose by measuring. Without it they take PyTorch's own kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from nano_accel.job import Job
from nano_accel.passes.base import Automatic


class Tuning(Automatic):
    name = "tuning"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        with job.tuner.measuring(job.group) as at_once:
            try:
                yield "choices are measured once, and cached" + (
                    "" if at_once else "; the workers share no cache, so new ones hold next call"
                )
            finally:
                job.report.tuned.update(job.tuner.answers)
