"""The outcome of a call: which error it raises, and which state the caller's objects get."""

from __future__ import annotations

import dataclasses

from nano_accel.distributed.ddp.transfer import pickling
from nano_accel.distributed.ddp.transfer.arena import Arena
from nano_accel.distributed.ddp.transfer.messages import Done, Failure, Results, Saved
from nano_accel.errors import DivergenceError, WorkerError


class RemoteTraceback(Exception):
    """The cause of an exception from a worker: its traceback there."""


@dataclasses.dataclass
class State:
    """One write-back, as it comes in: worker 0's results, and an arena for each sender."""

    step: int = 0
    results: Results | None = None
    arenas: dict[int, Arena] = dataclasses.field(default_factory=dict)

    def is_complete(self, workers: int) -> bool:
        if self.results is None:
            return False
        return not self.results.in_parts or self.arenas.keys() >= set(range(1, workers))

    def close(self) -> None:
        while self.arenas:
            self.arenas.popitem()[1].close()


class Outcome:
    def __init__(self, table: pickling.Table, workers: int) -> None:
        self.table, self._workers = table, workers
        self.interrupts: list[BaseException] = []
        self.replies: dict[int, Done] = {}
        self.failures: dict[int, Failure] = {}
        # A worker's death, or a wait that outlasted `timeout`.
        self.loss: str | None = None
        # Raised in the caller itself, by a signal handler or by showing worker 0's output.
        self.own_error: BaseException | None = None
        self._last, self._periodic = State(), State()
        self._coming: dict[int, State] = {}

    def record_done(self, rank: int, done: Done) -> None:
        self.replies[rank] = done
        if rank == 0:
            self._last.step, self._last.results = done.step, done.results

    def keep(self, rank: int, saved: Saved, arena: Arena) -> None:
        """A periodic write-back replaces the one before, once all of it has come."""
        state = self._last
        if saved.moment is not None:
            state = self._coming.setdefault(saved.moment, State(saved.step))
        state.arenas[rank], state.results = arena, saved.results or state.results
        if saved.moment is not None and state.is_complete(self._workers):
            self._periodic.close()
            self._periodic = self._coming.pop(saved.moment)
        if len(self._coming) > 2:  # some worker's part of the oldest is not going to come
            self._coming.pop(min(self._coming)).close()

    def close(self) -> None:
        for state in (self._last, self._periodic, *self._coming.values()):
            state.close()

    def best(self) -> State | None:
        """The latest complete state."""
        return next((s for s in (self._last, self._periodic) if s.is_complete(self._workers)), None)

    def error(self) -> BaseException | None:
        """What the call raises. Ask after the write-back, during which Ctrl-C may have come."""
        error, ended = self._cause(), self.best() is self._last
        if error is not None and not ended:
            error.add_note(self._held())
        elif error is None and (self.loss is not None or not ended):
            cause = self.loss or "The workers could not make the objects whole."
            return WorkerError(f"{cause}\n{self._held()}")
        return error

    def _held(self) -> str:
        best = self.best()
        if best is None:
            return "Your objects hold step 0: they are as they were before the call."
        what = "worker 0 completed" if best is self._last else "was written back"
        return f"Your objects hold step {best.step} of this call, the last that {what}."

    def _cause(self) -> BaseException | None:
        main = self.replies.get(0)
        if self.interrupts:
            # As in the plain call, a function may catch the interrupt and return.
            caught = main and not main.failure and main.interrupts == len(self.interrupts)
            if not caught:
                return self.interrupts[0]
        if self.own_error is not None or self.loss is not None:
            return self.own_error
        failures = sorted(self.failures.items())
        for rank, failure in failures:
            if not failure.cancelled and not (self.interrupts and rank):
                return self._rebuilt(rank, failure)
        if not failures or self.interrupts:
            return None
        rank, failure = failures[0]
        left = next((r for r in self.replies if r not in self.failures), "?")
        error = DivergenceError(
            f"Worker {left} returned from the function while worker {rank} was waiting for it.\n"
            "Every worker must make the same model calls and run the same collectives."
        )
        return _with_traceback(error, rank, failure)

    def _rebuilt(self, rank: int, failure: Failure) -> BaseException:
        try:
            error = pickling.Unpickler(failure.pickled, None, self.table).load()
        except Exception:
            error = WorkerError(f"Worker {rank} raised {failure.summary}")
        return _with_traceback(error, rank, failure)


def _with_traceback(error: BaseException, rank: int, failure: Failure) -> BaseException:
    error.__cause__ = RemoteTraceback(f"in worker {rank}\n\n{failure.traceback.rstrip()}")
    return error
