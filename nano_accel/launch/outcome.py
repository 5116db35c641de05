"""What a call came to: which error it raises, and which state the caller's objects get."""

from __future__ import annotations

from nano_accel.errors import DivergenceError, WorkerError
from nano_accel.launch import pickling
from nano_accel.launch.arena import Arena
from nano_accel.launch.messages import Done, Failure, Results, Saved


class RemoteTraceback(Exception):
    """The cause of an exception from a worker: its traceback there."""


class Outcome:
    def __init__(self, table: pickling.Table) -> None:
        self.table = table
        self.interrupts: list[BaseException] = []
        self.answers: dict[int, Done] = {}
        self.failures: dict[int, Failure] = {}
        # A worker's death, or a wait that outlasted `timeout`.
        self.loss: str | None = None
        self.output_error: Exception | None = None
        self._saved: tuple[Saved, Arena] | None = None

    def keep(self, saved: Saved, arena: Arena) -> None:
        """Each periodic write-back is complete, so it replaces the last."""
        self.close()
        self._saved = saved, arena

    def close(self) -> None:
        if self._saved is not None:
            self._saved[1].close()
            self._saved = None

    def best(self, returned: Arena) -> tuple[Results, Arena] | None:
        """The latest whole state, and where its memory is."""
        if (final := self._final()) is not None:
            return final, returned
        return None if self._saved is None else (self._saved[0].results, self._saved[1])

    def error(self) -> BaseException | None:
        """What the call raises. Ask after the write-back, during which Ctrl-C may have come."""
        error = self._cause()
        if error is not None and self._final() is None:
            error.add_note(self._held())
        elif error is None and (self.loss is not None or self._final() is None):
            return WorkerError(f"{self.loss or 'Worker 0 sent no results.'}\n{self._held()}")
        return error

    def _final(self) -> Results | None:
        return self.answers[0].results if 0 in self.answers else None

    def _held(self) -> str:
        if self._final() is not None:
            step = self.answers[0].step
            return f"Your objects hold step {step} of this call, the last that worker 0 completed."
        if self._saved is not None:
            step = self._saved[0].step
            return f"Your objects hold step {step} of this call, the last that was written back."
        return "Your objects hold step 0: they are as they were before the call."

    def _cause(self) -> BaseException | None:
        main = self.answers.get(0)
        if self.interrupts:
            # As in the plain call, a function may catch the interrupt and return.
            caught = main and not main.failure and main.interrupts == len(self.interrupts)
            if not caught:
                return self.interrupts[0]
        if self.output_error is not None or self.loss is not None:
            return self.output_error
        failures = sorted(self.failures.items())
        for rank, failure in failures:
            if not failure.cancelled and not (self.interrupts and rank):
                return self._rebuilt(rank, failure)
        if not failures or self.interrupts:
            return None
        rank, failure = failures[0]
        left = next((r for r in self.answers if r not in self.failures), "?")
        error = DivergenceError(
            f"Worker {left} returned from the function while worker {rank} was waiting for it.\n"
            "Every worker must make the same model calls and the same exchanges."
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
