"""Supervises a call from the caller's side, until every worker has replied or is dead."""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import threading
import time
import types
from collections.abc import Callable, Iterator

from nano_accel.distributed.ddp.transfer import relay
from nano_accel.distributed.ddp.transfer.arena import Arena
from nano_accel.distributed.ddp.transfer.messages import (
    Done,
    Failure,
    Leaving,
    Overdue,
    Saved,
    Saving,
    Stop,
)
from nano_accel.distributed.launch.member import Member, readable
from nano_accel.distributed.launch.outcome import Outcome
from nano_accel.distributed.launch.pool import Pool

_TICK = 0.05
# Seconds after the first failure. Until the first of these, the others may still reach the same
# exception, and so end exactly where the plain call would. The last is for a worker that holds
# some of the training.
_STOP_AFTER, _KILL_AFTER, _KILL_NEEDED_AFTER = 0.8, 1.5, 30.0
_INTERRUPTS_TO_KILL = 3
# A handler of one of these may raise, as schedulers' and test runners' do.
_HELD = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2

_Handler = Callable[[int, types.FrameType | None], object]


class Supervisor:
    def __init__(self, pool: Pool, outcome: Outcome) -> None:
        self._pool, self._outcome, self._timeout = pool, outcome, pool.timeout
        self._running = list(pool.members)
        # The ranks that are out of the function, and whether each holds a shard of the training.
        self._left: dict[int, bool] = {}
        self._failed_at = math.inf
        # Waiting for a periodic write-back does not count towards `timeout`.
        self._saved_at = -math.inf
        self._stopped = False
        self._forwarded = 0
        self.intact = True

    @contextlib.contextmanager
    def interrupts_held(self) -> Iterator[None]:
        """Defers what signal handlers raise, so that no message or write-back is cut short."""
        with contextlib.ExitStack() as stack:
            for number in _HELD if threading.current_thread() is threading.main_thread() else ():
                if callable(previous := signal.getsignal(number)):
                    hold = functools.partial(self._hold, previous)
                    stack.callback(_restore, number, hold, previous)
                    signal.signal(number, hold)
            yield

    def _hold(self, previous: _Handler, number: int, frame: types.FrameType | None) -> None:
        outcome = self._outcome
        try:
            previous(number, frame)
        except BaseException as error:
            if number == signal.SIGINT:
                outcome.interrupts.append(error.with_traceback(None))
            elif outcome.own_error is None:
                outcome.own_error = error
        if len(outcome.interrupts) >= _INTERRUPTS_TO_KILL:
            for member in self._running:
                member.hang_up()  # a message to or from a frozen worker may be half sent

    def wait(self) -> None:
        while self._running:
            ready = readable(self._running, _TICK)
            for member in ready:
                try:
                    self._receive(member)
                except EOFError:
                    self._on_death(member)
            for member in list(self._running):
                # A child of the worker may be keeping its channel open.
                if member.process.status() is not None and not readable([member], 0):
                    self._on_death(member)
                elif self._timeout is not None and member.seconds_stopped() > self._timeout:
                    self._time_out(f"Worker {member.rank} has been stopped", member)
            self._escalate()

    def _receive(self, member: Member) -> None:
        message, outcome = member.calls.receive(), self._outcome
        if isinstance(message, Leaving):
            self._left[member.rank] = message.holds_a_shard
            self._record_failure(member, message.failure)
        elif isinstance(message, Done):
            outcome.record_done(member.rank, message)
            self._running.remove(member)
            self._pool.record_imports(message.user_modules)
            self._record_failure(member, message.failure)
        elif isinstance(message, Saving):
            self._saved_at = math.inf if message.has_begun else time.monotonic()
        elif isinstance(message, Saved):
            outcome.keep(member.rank, message, Arena(*member.calls.receive_descriptors()))
        elif isinstance(message, Overdue):
            seconds = min(message.seconds, time.monotonic() - self._saved_at)
            if seconds > (self._timeout or math.inf):
                self._time_out(f"Worker {member.rank} has waited for another")
        elif outcome.own_error is None:
            try:
                relay.show(message, outcome.table)
            except Exception as error:  # such as a closed pipe, which would end the plain call too
                outcome.own_error = error

    def _record_failure(self, member: Member, failure: Failure | None) -> None:
        if failure is not None:
            self._failed_at = min(self._failed_at, time.monotonic())
            if self.intact:  # otherwise it may be only the result of a worker's end
                self._outcome.failures.setdefault(member.rank, failure)

    def _on_death(self, member: Member) -> None:
        self._running.remove(member)
        forced = len(self._outcome.interrupts) >= _INTERRUPTS_TO_KILL
        if self._outcome.loss is None and not forced:
            self._outcome.loss = member.exit_message()
        self._kill([member])
        self._stop()

    def _time_out(self, what: str, frozen: Member | None = None) -> None:
        if self._failed_at == math.inf:
            self._outcome.loss = "\n".join(
                [
                    f"{what} for more than timeout={self._timeout:g} seconds.",
                    *(each.stack() for each in self._running),
                    "If that much waiting is normal, raise `timeout` or leave it out.",
                ]
            )
        self._kill([frozen] if frozen else [])
        if not self._stopped:
            self._stop()

    def _stop(self, interrupt: int = 0) -> None:
        if not interrupt:
            self._failed_at = min(self._failed_at, time.monotonic())
            self._stopped = True
        for member in self._running:
            with contextlib.suppress(ConnectionError):
                member.control.send(Stop(self._pool.calls_made, interrupt))

    def _escalate(self) -> None:
        interrupts, lost = len(self._outcome.interrupts), self._outcome.loss is not None
        if interrupts >= _INTERRUPTS_TO_KILL:
            self._kill(list(self._running))
        elif interrupts > self._forwarded:
            self._forwarded = interrupts
            self._stop(interrupts)
        if self._outcome.own_error is not None and not self._stopped:
            self._stop()
        waited = time.monotonic() - self._failed_at
        if waited > _STOP_AFTER and not (self._stopped or interrupts):
            self._stop()
        if waited < _KILL_AFTER or (waited < 2 * _KILL_AFTER and readable(self._running, 0)):
            return
        main, *others = self._pool.members
        late = waited > _KILL_NEEDED_AFTER
        inside = [member for member in self._running if member.rank not in self._left]
        if self.intact and any(self._left.values()) and not (late or lost):
            return
        if self._running and (late or not self.intact or (inside and self._pool.spec.backend)):
            self._kill(others)  # only the end of its peers frees a worker that waits inside gloo
        self._kill([member for member in inside if member is not main])
        # Worker 0 holds the training so far. After Ctrl-C it may take as long as plain code would.
        if main in inside and (lost or (late and not interrupts)):
            self._kill([main])

    def _kill(self, members: list[Member]) -> None:
        for member in members:
            if self.intact:
                self.intact = False
                self._pool.abandon()
            member.kill()
            if member in self._running:
                self._running.remove(member)


def _restore(number: int, hold: _Handler, previous: _Handler) -> None:
    if signal.getsignal(number) is hold:  # otherwise the user's handler has chosen another
        signal.signal(number, previous)
