"""What the caller and a worker say to each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nano_accel import generators
from nano_accel.job import Job
from nano_accel.launch.context import Place, Settings
from nano_accel.launch.spans import Patch, Span


class Start(NamedTuple):
    """Who a new worker is."""

    rank: int
    cores: tuple[int, ...]
    spin: bool
    gloo: bool


class Call(NamedTuple):
    """One call. `pickled` holds a `Work`, whose tensors and arrays are in the arena."""

    number: int
    place: Place
    threads: int
    pickled: bytes
    spans: list[Span]


class Work(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    # Only the fields of a `Job` that the caller chooses.
    job: dict[str, Any]
    settings: Settings
    generators: generators.States
    output: Any

    @staticmethod
    def fields_of(job: Job) -> dict[str, Any]:
        return {n: getattr(job, n) for n in ("config", "modules", "optimizers", "loaders", "notes")}


class Stop(NamedTuple):
    """Asks a worker to leave a call by raising `reason`."""

    number: int
    reason: type[BaseException]


class Failure(NamedTuple):
    pickled: bytes
    summary: str
    traceback: str
    # It was stopped, or waited for a worker that had left: the cause is elsewhere.
    cancelled: bool


class Results(NamedTuple):
    """Worker 0's changes, return value and notes, pickled in that order."""

    pickled: bytes
    spans: list[Span]
    patches: list[Patch]
    # Why the return value is missing, and the changes that had to be left out.
    refusal: str | None
    left_out: list[str]


class Done(NamedTuple):
    """A worker's last message in a call."""

    failure: Failure | None
    results: Results | None
    # How often `KeyboardInterrupt` was raised in the function.
    interrupts: int
    files_written: set[str]
    user_modules: dict[str, str]
