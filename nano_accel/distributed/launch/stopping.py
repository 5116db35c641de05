"""Cancellation: raises in a worker's function when the caller asks, at a point that is safe."""

from __future__ import annotations

import contextlib
import inspect
import os
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from nano_accel.distributed.comm.transport import Cancelled, Transport
from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.distributed.ddp.transfer.messages import Overdue, Stop
from nano_accel.engine import execute
from nano_accel.system import usercode

# Ignored by default and used by almost nothing, so the function keeps the usual signals.
_SIGNAL = signal.SIGURG
_RETRY_SECONDS, _PATIENCE_SECONDS = 0.002, 0.4
_COMM = os.path.dirname(inspect.getfile(Transport)) + os.sep
_OPTIMIZER_FILE = inspect.getfile(Optimizer)


class Stopper:
    def __init__(self, control: Channel, transport: Transport) -> None:
        self._control, self._transport = control, transport
        self._wanted: Stop | None = None
        self._asked_at = 0.0
        self._running: int | None = None
        self._finished = -1
        # Some modules, such as torch._dynamo, can't be imported again after that.
        self.has_cut_an_import = False
        signal.signal(_SIGNAL, self._on_signal)
        threading.Thread(target=self._listen, name="nano_accel stop", daemon=True).start()

    @contextlib.contextmanager
    def during(self, number: int) -> Iterator[None]:
        self._running = number
        try:
            yield
        finally:
            self.dismiss()

    @staticmethod
    def stoppable(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function`. Outside this frame passes are applied and undone, and must finish."""
        return function(*args, **kwargs)

    def dismiss(self) -> None:
        """The function has ended, and what follows is never stopped."""
        if self._running is not None:
            self._finished = self._running
            self._running = None

    def _listen(self) -> None:
        main = threading.main_thread().ident
        assert main is not None
        with contextlib.suppress(EOFError):
            while True:
                stop = self._control.receive()
                self._asked_at, self._wanted = time.monotonic(), stop
                while self._wanted is not None and stop.number > self._finished:
                    signal.pthread_kill(main, _SIGNAL)
                    time.sleep(_RETRY_SECONDS)

    def _on_signal(self, number: int, frame: types.FrameType | None) -> None:
        stop, transport = self._wanted, self._transport
        if stop is None or stop.number != self._running:
            return
        if stop.interrupt:
            # Best is the next collective, which raises it on all the ranks at the same place.
            transport.interrupts_received = stop.interrupt
            if transport.interrupts_raised >= stop.interrupt:
                self._wanted = None
                return
            if time.monotonic() - self._asked_at < _PATIENCE_SECONDS:
                return
        if self._may_stop(stop, frame):
            self._wanted = None
            transport.interrupts_raised = max(transport.interrupts_raised, stop.interrupt)
            transport.closed = True
            files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
            self.has_cut_an_import |= any(file.startswith("<frozen importlib") for file in files)
            raise KeyboardInterrupt if stop.interrupt else Cancelled

    def _may_stop(self, stop: Stop, frame: types.FrameType | None) -> bool:
        stack = []
        while frame is not None:
            stack.append(frame.f_code)
            frame = frame.f_back
        if not stack or self._transport.shields:
            return False
        files = [code.co_filename for code in stack]
        waited = time.monotonic() - self._asked_at
        if _OPTIMIZER_FILE in files and stop.interrupt < self._transport.interrupts_raised + 2:
            # Half a step is worse than a delay, until Ctrl-C comes again. A closure has no bound.
            running = execute.current()
            if running is None or not running.tracker.has_closure:
                return False
            if waited < 3 * _PATIENCE_SECONDS:
                return False
        if files[0].startswith(_COMM) and stack[0].co_name == "sleep":
            return True
        if self.stoppable.__code__ not in stack or Channel.send.__code__ in stack:
            return False
        if any(file.startswith(_COMM) for file in files):
            return False  # a signal from another worker might be lost
        if not stop.interrupt and sys.exception() is not None:
            return False  # it is on its way out already, perhaps saving a checkpoint
        nearest = next(
            f for f in files if f.startswith(usercode.PACKAGE) or usercode.is_user_file(f)
        )
        ours = nearest.startswith(usercode.PACKAGE) and nearest != __file__
        return not ours or waited > 1.5 * _PATIENCE_SECONDS


@contextlib.contextmanager
def waits_timed(transport: Transport, calls: Channel, timeout: float | None) -> Iterator[None]:
    """Tells the caller of waits that outlast `timeout`. A thread sees those inside gloo too."""
    if timeout is None:
        yield
        return
    ended = threading.Event()

    def watch(limit: float) -> None:
        while not ended.wait(min(max(limit / 4, 0.01), 0.25)):
            since = transport.waiting_since
            if since is not None and (seconds := time.monotonic() - since) > limit:
                calls.send(Overdue(seconds))

    thread = threading.Thread(target=watch, args=[timeout], name="nano_accel timeout", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
