"""The interface of a pass."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Sequence

from nano_accel.config.flags import Config
from nano_accel.engine.job import Job


class Pass(abc.ABC):
    """One change to a job, in force for the length of the call. docs/passes.md has an example.

    >>> class Frozen(Pass):
    ...     name = "frozen"
    ...     @contextmanager
    ...     def apply(self, job): ...  # change in place, yield, undo
    """

    name: str
    # The names of the passes that are applied before this one, if they are applied at all.
    after: Sequence[str] = ()
    # The names of the passes that can't be applied together with this one.
    conflicts: Sequence[str] = ()

    def is_requested(self, config: Config) -> bool:
        """Whether the user asked for it. Only a built-in pass can be there without that."""
        return True

    def check(self, config: Config) -> None:  # noqa: B027 (most passes take any flags)
        """Raises `ConfigError` for flags that it can't work with, when the decorator is applied."""

    def skip_reason(self, job: Job) -> str | None:
        """Why this pass does not apply, for the report. None if it does."""
        return None

    @abc.abstractmethod
    def apply(self, job: Job) -> contextlib.AbstractContextManager[str | None]:
        """Makes the change in place, may yield what it did for the report, and undoes it."""


class Automatic(Pass):
    """A pass without a flag. It gives way to a requested pass that it conflicts with."""

    def is_requested(self, config: Config) -> bool:
        return False
