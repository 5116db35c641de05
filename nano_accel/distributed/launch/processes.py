"""The ways to start a fresh interpreter that runs boot.py. Neither imports the user's script."""

from __future__ import annotations

import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nano_accel.distributed.ddp.transfer import context
from nano_accel.system import usercode

_BOOT = os.path.join(os.path.dirname(__file__), "boot.py")
_PACKAGE_PARENT = str(Path(usercode.PACKAGE).parent)


class Process(NamedTuple):
    pid: int
    # None while it runs; then its exit status, or minus the signal that ended it.
    status: Callable[[], int | None]
    wait: Callable[[], object]


def _path() -> list[str]:
    return [*(entry for entry in sys.path if isinstance(entry, str)), _PACKAGE_PARENT]


def _subprocess(
    entry: str, ends: list[socket.socket], environment: dict[str, str], log: int
) -> Process:
    descriptors = [end.fileno() for end in ends]
    flags = ["-P", *["-O"] * sys.flags.optimize, *["-B"] * sys.dont_write_bytecode]
    child = subprocess.Popen(
        [sys.executable, *flags, _BOOT, json.dumps([entry, descriptors, _path()])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=log,
        env=environment,
        pass_fds=descriptors,
        start_new_session=True,
    )
    return Process(child.pid, child.poll, child.wait)


def _spawn(entry: str, ends: list[socket.socket], environment: dict[str, str], log: int) -> Process:
    arguments = (_BOOT, {"arguments": (entry, ends, _path())}, "__spawned__")
    spawn = multiprocessing.get_context("spawn")
    child = spawn.Process(target=runpy.run_path, args=arguments, daemon=True)
    main, own_environment = sys.modules["__main__"], dict(os.environ)
    method = multiprocessing.get_start_method(allow_none=True)
    try:
        sys.modules["__main__"] = types.ModuleType("__main__")
        context.set_environment(environment)
        child.start()
    finally:
        sys.modules["__main__"] = main
        context.set_environment(own_environment)
        multiprocessing.set_start_method(method, force=True)  # starting a process fixes it
    assert child.pid is not None
    return Process(child.pid, lambda: child.exitcode, child.join)


STARTERS = {"subprocess": _subprocess, "spawn": _spawn}
