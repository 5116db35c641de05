"""A worker's entry point. It ties the worker's life to the caller's before importing torch."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import json
import os
import signal
import socket
import sys
import threading


def _die_with_caller(lifeline: socket.socket) -> None:
    """Nothing is ever sent on the lifeline, so any event on it is the caller's end closing."""

    def watch() -> None:
        with contextlib.suppress(OSError):
            lifeline.recv(1)
        os.killpg(os.getpid(), signal.SIGKILL)

    lifeline.setblocking(True)
    if not hasattr(fcntl, "F_SETSIG"):
        threading.Thread(target=watch, name="nano_accel lifeline", daemon=True).start()
        return
    # On Linux the kernel sends the signal, which works while native code holds the GIL.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    with contextlib.suppress(BlockingIOError):  # the caller may have died already
        lifeline.recv(1, socket.MSG_DONTWAIT)
        watch()


def main(entry: str, ends: list[socket.socket], path: list[str]) -> None:
    if os.getsid(0) != os.getpid():
        os.setsid()
    _die_with_caller(ends[0])
    sys.path[:] = path
    importlib.import_module(f"nano_accel.distributed.launch.{entry}").main(*ends)


if __name__ == "__main__":
    _entry, _descriptors, _path = json.loads(sys.argv[1])
    main(_entry, [socket.socket(fileno=descriptor) for descriptor in _descriptors], _path)
elif __name__ == "__spawned__":
    main(*globals()["arguments"])
