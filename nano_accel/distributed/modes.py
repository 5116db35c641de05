"""Chooses the data-parallel mode of a call that every rank makes."""

from __future__ import annotations

from nano_accel import report
from nano_accel.distributed.ddp.whole_batches import WholeBatches
from nano_accel.distributed.split.data_parallel import DataParallel
from nano_accel.distributed.split.ranks import SameCalls
from nano_accel.engine.job import Job


def for_job(job: Job) -> DataParallel | None:
    if job.group is None:
        return None
    return WholeBatches(job) if job.mode == report.WHOLE_BATCHES else SameCalls(job)
