"""How the workers share a call's work: the two data modes."""

from __future__ import annotations

from typing import Any

from nano_accel.job import Job


def for_job(job: Job) -> Any:
    return None
