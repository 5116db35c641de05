"""Runs a call in warm worker processes, and brings its results back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nano_accel.job import Job


def run(job: Job, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    raise NotImplementedError


def shutdown() -> None:
    raise NotImplementedError
