"""Tells whether other programs took this process's cores while it was timing something.

Linux counts, for each thread, how long it has run and how long it has waited for a core. Time that
our own workers and loaders ran on the same cores explains as much waiting, and is not held against
a measurement: they will be there in training too.
"""

from __future__ import annotations

import collections
import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from nano_accel.system import cpus

# The share of the time that a thread may have waited.
_TOLERATED = 0.2


class _Times(NamedTuple):
    ran: float
    waited: float


class Watch:
    """Starts when it is made. `workers` are the ids of the call's processes on this host."""

    def __init__(self, workers: Collection[int] = ()) -> None:
        self._workers = {os.getpid(), *workers}
        self._relatives = self._times_of_relatives()
        self._own, self._started = _thread_times(os.getpid()), time.perf_counter()

    def was_busy(self) -> bool:
        seconds, own = time.perf_counter() - self._started, _thread_times(os.getpid())
        if torch.get_num_threads() > len(cpus.allowed()):
            return False  # our threads wait for each other
        waited = max((each.waited for each in _since(self._own, own)), default=0)
        explained = sum(each.ran for each in _since(self._relatives, self._times_of_relatives()))
        return waited - explained > _TOLERATED * seconds

    def _times_of_relatives(self) -> dict[str, _Times]:
        """Of the other workers and everyone's descendants, if they may run on our cores."""
        if not cpus.CAN_PIN:
            return {}
        children, relatives = collections.defaultdict(list), list(self._workers)
        for process in psutil.process_iter(["ppid"]):
            children[process.info["ppid"]].append(process.pid)
        for pid in relatives:
            relatives += children.pop(pid, ())
        found, cores = {}, set(cpus.allowed())
        for pid in set(relatives) - {os.getpid()}:
            with contextlib.suppress(OSError):  # it has ended
                if cores & os.sched_getaffinity(pid):
                    found.update(_thread_times(pid))
        return found


def _thread_times(pid: int) -> dict[str, _Times]:
    """Empty where the kernel does not say."""
    found = {}
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError, ValueError):
            ran, waited, _ = map(int, (thread / "schedstat").read_text().split())
            found[thread.name] = _Times(ran / 1e9, waited / 1e9)
    return found


def _since(before: dict[str, _Times], now: dict[str, _Times]) -> list[_Times]:
    pairs = ((times, before.get(thread, _Times(0, 0))) for thread, times in now.items())
    return [_Times(new.ran - old.ran, new.waited - old.waited) for new, old in pairs]
