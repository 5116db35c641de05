"""The memory that a family of processes holds, with no page counted twice."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import psutil


def held_by(pids: Iterable[int]) -> int:
    """Bytes held by these processes and their descendants.

    A shared page is divided among those that map it. Library files count once, in full, because
    dividing them would give a share to the other contenders.
    """
    own, files = 0, 0
    for pid in _families(pids):
        with contextlib.suppress(OSError, KeyError):  # it has just ended
            shares = _sizes(pid, "smaps_rollup")
            own += shares["Pss_Anon"] + shares["Pss_Shmem"]
            files = max(files, _sizes(pid, "status")["RssFile"])
    return own + files


def own_peak() -> int:
    """The most bytes that this process has held since `forget_peak`. Polling could miss that."""
    return _sizes(os.getpid(), "status")["VmHWM"]


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _families(pids: Iterable[int]) -> set[int]:
    found = set()
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    return found


def _sizes(pid: int, table: str) -> dict[str, int]:
    rows = (line.split() for line in Path(f"/proc/{pid}/{table}").read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[-1] == "kB"}
