"""The `shared_step` pass."""

from __future__ import annotations

import contextlib

from nano_accel.config import Config
from nano_accel.errors import ConfigError
from nano_accel.job import Job
from nano_accel.passes.base import Pass


class SharedStep(Pass):
    name = "shared_step"

    def is_requested(self, config: Config) -> bool:
        return False

    def skip_reason(self, job: Job) -> str | None:
        return None if self.is_requested(job.config) else "not asked for"

    def apply(self, job: Job) -> contextlib.AbstractContextManager[str]:
        raise ConfigError("shared_step is not available in this version.\nLeave the flag out.")
