"""The interface of a pass."""

from __future__ import annotations

import abc
import contextlib

from nano_accel.job import Job


class Pass(abc.ABC):
    """One change to a job, in force for the length of the call."""

    name: str

    def skip_reason(self, job: Job) -> str | None:
        """Why this pass does not apply, for the report. None if it does."""
        return None

    @abc.abstractmethod
    def apply(self, job: Job) -> contextlib.AbstractContextManager[str]:
        """Makes the change in place, yields what it did for the report, and undoes it."""
