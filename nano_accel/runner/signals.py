"""Holds SIGTERM and Ctrl-C back until the step is over and a checkpoint is written."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import threading
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS = 0.05


class Signals:
    """Workers don't get the caller's signals, so it leaves them a file in `folder`.

    Without a folder there is nothing to save, and signals are left alone.
    """

    def __init__(self, folder: Path | None) -> None:
        self._stop_file = folder and folder / f".stop-{secrets.token_hex(8)}"
        self._holder: int | None = None
        self._polled_at = 0.0
        self.received: int | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For the caller and for each worker: some schedulers signal every process of a job."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if self._stop_file is None or not is_main_thread or self._holder == os.getpid():
            yield
            return
        stop_file, holder = self._stop_file, os.getpid()
        previous = {number: signal.getsignal(number) for number in _SIGNALS}
        previous = {n: old for n, old in previous.items() if old not in (None, signal.SIG_IGN)}
        seen: list[int] = []

        def hold(number: int, frame: types.FrameType | None) -> None:
            if os.getpid() != holder:  # forked, as a loader's processes are
                if number == signal.SIGTERM:
                    signal.signal(number, signal.SIG_DFL)
                    signal.raise_signal(number)
            elif seen and number == signal.SIGINT:  # the user will not wait
                _act(previous[signal.SIGINT], number, frame)
            else:
                seen.append(number)
                self.received = number
                with contextlib.suppress(OSError):
                    stop_file.parent.mkdir(parents=True, exist_ok=True)
                    stop_file.touch()

        outer, self._holder = self._holder, holder
        for number in previous:
            signal.signal(number, hold)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            self._holder = outer
            if outer is None:
                with contextlib.suppress(OSError):
                    stop_file.unlink()

    def pending(self) -> int | None:
        """The signal that this process got, or 0 if another did."""
        if self.received is not None or self._stop_file is None:
            return self.received
        if (now := time.monotonic()) - self._polled_at < _POLL_SECONDS:
            return None
        self._polled_at = now
        return 0 if self._stop_file.exists() else None


def deliver(number: int) -> None:
    """Does what the signal would have done."""
    _act(signal.getsignal(number), number, None)


def _act(handler: Any, number: int, frame: types.FrameType | None) -> None:
    if not callable(handler):
        raise SystemExit(128 + number)
    handler(number, frame)
