"""The caller's handle on one worker process: its channels, its log, and how it is killed."""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import socket
import time
from typing import Any

import psutil

from nano_accel.distributed.comm import memfd
from nano_accel.distributed.ddp.transfer import channel
from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.distributed.launch import processes
from nano_accel.system import usercode

EXIT_SECONDS = 1.0
# Makes a worker write its stack into its log. Hardly any program has a use for this one.
STACK_SIGNAL = signal.SIGVTALRM


class Member:
    _stopped_at = math.inf

    def __init__(
        self, rank: int, starter: str, environment: dict[str, str], entry: str = "worker"
    ) -> None:
        """`entry` is the module, in this package, whose `main` the worker runs."""
        self.rank = rank
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.log = memfd.create()
            ours.callback(os.close, self.log)
            pairs = [socket.socketpair() for _ in range(3)]
            own = [ours.enter_context(channel.own(pair[0])) for pair in pairs]
            ends = [theirs.enter_context(channel.own(pair[1])) for pair in pairs]
            self.calls, self.control = Channel(own[1]), Channel(own[2])
            self.process = processes.STARTERS[starter](entry, ends, environment, self.log)
            self.descriptors = ours.pop_all()
        self._killed = False

    def send(self, message: Any, descriptors: list[int]) -> None:
        with contextlib.suppress(ConnectionError):  # reading its reply will show that it is dead
            self.calls.send_with(message, descriptors)

    def hang_up(self) -> None:
        """Frees this process from a send or a receive. A signal handler may call it."""
        with contextlib.suppress(OSError):
            self.calls.end.shutdown(socket.SHUT_RDWR)

    def seconds_stopped(self) -> float:
        """For how long a signal or a debugger has been seen to hold the worker. Negative if not."""
        try:
            process = psutil.Process(self.process.pid)
            held = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            held = held and process.ppid() == os.getpid()
        except (psutil.Error, ValueError):
            held = False
        self._stopped_at = min(self._stopped_at, time.monotonic()) if held else math.inf
        return time.monotonic() - self._stopped_at

    def stack(self) -> str:
        """Where the worker is. It answers even while native code holds the GIL."""
        start = size = os.fstat(self.log).st_size
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, STACK_SIGNAL)
        for _ in range(25):
            time.sleep(0.02)
            before, size = size, os.fstat(self.log).st_size
            if start < size == before:
                break
        text = os.pread(self.log, size - start, start).decode(errors="replace")
        os.ftruncate(self.log, start)
        os.lseek(self.log, start, os.SEEK_SET)
        return self._as_stack(text)

    def _as_stack(self, text: str) -> str:
        lines = [line for line in text.splitlines()[1:] if usercode.PACKAGE not in line]
        if not text:
            return f"Worker {self.rank} does not answer: it is stopped, or stuck in the kernel."
        return "\n".join([f"Worker {self.rank}, most recent call first:", *lines])

    def kill(self) -> None:
        """Ends the worker and its loader processes."""
        if not self._killed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            if self.process.status() is None:  # it may not have its own group yet
                os.kill(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._killed = True

    def exit_message(self) -> str:
        """Says how a worker whose channel has closed exited, with the end of its log."""
        deadline = time.monotonic() + EXIT_SECONDS
        while self.process.status() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        self.kill()
        status = self.process.status() or 0
        names = {each.value: each.name for each in signal.Signals}
        how = f"was killed by {names.get(-status, f'signal {-status}')}"
        if status >= 0:
            how = f"exited with status {status}"
        elif status == -signal.SIGKILL:
            how += ", which is also how the system ends a process when memory runs out"
        log = os.pread(self.log, 1 << 20, 0).decode(errors="replace").strip()[-4000:]
        return f"Worker {self.rank} {how}." + (f" Its last output:\n{log}" if log else "")


def readable(members: list[Member], seconds: float) -> list[Member]:
    poll = select.poll()
    for member in members:
        poll.register(member.calls.end, select.POLLIN)
    ready = dict(poll.poll(seconds * 1000))
    return [member for member in members if member.calls.end.fileno() in ready]
