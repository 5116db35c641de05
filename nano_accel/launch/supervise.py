"""Follows a call from the caller's side until every worker has answered or is gone."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
import types
from collections.abc import Iterator

from nano_accel.errors import DivergenceError, WorkerError
from nano_accel.launch import output, pickling
from nano_accel.launch.messages import Done, Failure, Stop
from nano_accel.launch.pool import Member, Pool, readable

_TICK = 0.05
# Seconds after the first failure. Until the first of these, the others may still reach the same
# exception, and so end exactly where the plain call would.
_STOP_AFTER, _KILL_OTHERS_AFTER, _KILL_MAIN_AFTER = 0.8, 1.5, 30.0
_INTERRUPTS_TO_KILL = 3


class RemoteTraceback(Exception):
    """The cause of an exception from a worker: its traceback there."""


@contextlib.contextmanager
def interrupts_held() -> Iterator[list[BaseException]]:
    """What Ctrl-C would raise is put in a list, so that no message or write-back is cut short."""
    held: list[BaseException] = []
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield held
        return

    def hold(number: int, frame: types.FrameType | None) -> None:
        try:
            previous(number, frame)
        except BaseException as error:
            held.append(error.with_traceback(None))

    signal.signal(signal.SIGINT, hold)
    try:
        yield held
    finally:
        signal.signal(signal.SIGINT, previous)


class Supervisor:
    def __init__(self, pool: Pool, table: pickling.Table, interrupts: list[BaseException]) -> None:
        self._pool, self._table, self._interrupts = pool, table, interrupts
        self._running = list(pool.members)
        # In the order of their arrival.
        self.answers: dict[int, Done] = {}
        self._death: str | None = None
        self._output_error: Exception | None = None
        self._trouble_at = math.inf
        self._stopped = False
        self._forwarded = 0
        self._trusted: list[int] | None = None
        self.intact = True

    def wait(self) -> None:
        while self._running:
            ready = readable(self._running, _TICK)
            for member in ready:
                self._hear(member)
            for member in [] if ready else list(self._running):
                # A child of the worker may be keeping its channel open.
                if member.process.status() is not None and not readable([member], 0):
                    self._bury(member)
            self._escalate()

    def _hear(self, member: Member) -> None:
        try:
            message = member.calls.receive()
        except EOFError:
            self._bury(member)
            return
        if isinstance(message, Done):
            self.answers[member.rank] = message
            self._running.remove(member)
            self._pool.note_imports(message.user_modules)
            if message.failure is not None:
                self._note_trouble()
        elif self._output_error is None:
            try:
                output.show(message, self._table)
            except Exception as error:  # such as a closed pipe, which would end the plain call too
                self._output_error = error
                self._stop()

    def _bury(self, member: Member) -> None:
        self._running.remove(member)
        self._death = self._death or member.obituary()
        self.intact = False
        self._stop()

    def _note_trouble(self) -> None:
        self._trouble_at = min(self._trouble_at, time.monotonic())
        if self._pool.kind.gloo:  # an exchange may have been left half done
            self.intact = False

    def _stop(self, interrupt: int = 0) -> None:
        if not interrupt:
            self._note_trouble()
            self._stopped = True
        for member in self._running:
            with contextlib.suppress(ConnectionError):
                member.control.send(Stop(self._pool.calls_made, interrupt))

    def _escalate(self) -> None:
        if len(self._interrupts) > self._forwarded:
            self._forwarded = len(self._interrupts)
            self._stop(self._forwarded)
        waited = time.monotonic() - self._trouble_at
        if waited > _STOP_AFTER and not (self._stopped or self._interrupts):
            self._stop()
        main, *others = self._pool.members
        if waited > _KILL_OTHERS_AFTER and self._running:
            # Only the end of its peers frees a worker that waits inside gloo.
            self._kill([m for m in others if m in self._running or self._pool.kind.gloo])
        # Worker 0 holds the training so far. After Ctrl-C it may take as long as plain code would.
        overdue = waited > _KILL_MAIN_AFTER and not self._interrupts
        if main in self._running and (overdue or self._forwarded >= _INTERRUPTS_TO_KILL):
            self._kill(self._pool.members)

    def _kill(self, members: list[Member]) -> None:
        for member in members:
            self.intact = False
            if self._trusted is None:  # a later failure may be only the result of this
                self._trusted = list(self.answers)
            member.kill()
            if member in self._running:
                self._running.remove(member)

    def error(self) -> BaseException | None:
        """What the call raises. Ask after the write-back, during which Ctrl-C may have come."""
        error = self._cause()
        kept = 0 in self.answers and self.answers[0].results is not None
        if error is not None and self._death is not None and kept:
            error.add_note("Your objects hold worker 0's training up to that moment.")
        elif error is not None and not kept:
            error.add_note("Your objects are as they were before the call.")
        return error

    def _cause(self) -> BaseException | None:
        main = self.answers.get(0)
        if self._interrupts:
            # As in the plain call, a function may catch the interrupt and return.
            caught = main and not main.failure and main.interrupts == len(self._interrupts)
            return None if caught else self._interrupts[0]
        if self._output_error is not None:
            return self._output_error
        if self._death is not None:
            return WorkerError(self._death)
        ranks = sorted(self.answers if self._trusted is None else self._trusted)
        failures = [(rank, f) for rank in ranks if (f := self.answers[rank].failure) is not None]
        for rank, failure in failures:
            if not failure.cancelled:
                return self._rebuilt(rank, failure)
        if not failures:
            return None
        rank, failure = failures[0]
        left = next((r for r, answer in self.answers.items() if answer.failure is None), "?")
        error = DivergenceError(
            f"Worker {left} returned from the function while worker {rank} was waiting for it.\n"
            "Every worker must make the same model calls and the same exchanges."
        )
        return _with_traceback(error, rank, failure)

    def _rebuilt(self, rank: int, failure: Failure) -> BaseException:
        try:
            error = pickling.Unpickler(failure.pickled, None, self._table).load()
        except Exception:
            error = WorkerError(f"Worker {rank} raised {failure.summary}")
        return _with_traceback(error, rank, failure)


def _with_traceback(error: BaseException, rank: int, failure: Failure) -> BaseException:
    error.__cause__ = RemoteTraceback(f"in worker {rank}\n\n{failure.traceback.rstrip()}")
    return error
