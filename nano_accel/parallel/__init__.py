"""How the workers share a call's work: the two data modes."""

from __future__ import annotations

from nano_accel import report
from nano_accel.job import Job
from nano_accel.parallel.mode import Sharing
from nano_accel.parallel.split import Split
from nano_accel.parallel.whole import WholeBatches


def for_job(job: Job) -> Sharing | None:
    if job.group is None:
        return None
    return WholeBatches(job) if job.mode == report.WHOLE_BATCHES else Split(job)
