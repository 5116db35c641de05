"""The messages between the caller and a worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nano_accel.config.flags import Config
from nano_accel.distributed.ddp.transfer import relay
from nano_accel.distributed.ddp.transfer.context import ImportContext, Settings
from nano_accel.distributed.ddp.transfer.spans import Patch, Span
from nano_accel.system import random_state


class Start(NamedTuple):
    """A new worker's rank and settings."""

    rank: int
    cores: tuple[int, ...]
    spin: bool
    backend: str | None


class Call(NamedTuple):
    """One call. `pickled` holds a `Work`, whose tensors and arrays are in the arena."""

    number: int
    import_context: ImportContext
    threads: int
    pickled: bytes
    spans: list[Span]
    # Seconds between periodic write-backs.
    period: float


class Work(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    config: Config
    objects: list[Any]
    notes: dict[Any, dict[Any, Any]]
    settings: Settings
    generators: random_state.States
    output: relay.Setup


class Stop(NamedTuple):
    """Asks a worker to leave a call: for the nth Ctrl-C, or with 0 because of a failure."""

    number: int
    interrupt: int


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
    # Why the return value is missing, and a warning for each change that had to be left out.
    refusal: str | None
    left_out: list[str]
    # Some tensors are complete only with a `Saved` from each of the other workers.
    in_parts: bool


class Saving(NamedTuple):
    """Worker 0 has begun a periodic write-back, or ended it."""

    has_begun: bool


class Saved(NamedTuple):
    """A worker's part of a write-back. The descriptor of its arena follows.

    `moment` is the transport's round, or None at the end of the call.
    Only worker 0 has `results`; the others send parts.
    """

    moment: int | None
    step: int
    results: Results | None


class Overdue(NamedTuple):
    """This worker has waited for another for longer than `timeout`."""

    seconds: float


class Leaving(NamedTuple):
    """The function has ended. Undoing the passes waits for the others, so this goes ahead."""

    failure: Failure | None
    # The training state is sharded over the workers, so the end of any one would lose it.
    holds_a_shard: bool


class Done(NamedTuple):
    """A worker's last message in a call. Only worker 0 has results, and only complete ones."""

    failure: Failure | None
    results: Results | None
    step: int
    # How often `KeyboardInterrupt` was raised in the function.
    interrupts: int
    files_written: set[str]
    user_modules: dict[str, str]
    # The worker is not fit for another call.
    needs_restart: bool
