"""Gives a call's flags to the threads that it starts, and to any that calls one of its models."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator

from torch import nn

from nano_accel.engine.job import Job
from nano_accel.hooks import seats
from nano_accel.system import torch_private


@dataclasses.dataclass
class _Follower:
    job: Job
    thread: threading.Thread
    seat: seats.Seat


class _AtThreadsEnd:
    """Takes our modes off a thread as Python lets go of it.

    Otherwise PyTorch frees them later, and asks for the GIL then. On Windows it holds the loader's
    lock meanwhile, which deadlocks with a thread that is starting another.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __del__(self) -> None:
        if threading.get_ident() == self._thread:
            for mode in torch_private.function_modes():
                if isinstance(mode, torch_private.FunctionMode):
                    torch_private.remove_function_mode(mode)


_local = threading.local()


class Followers:
    """Each has a job of its own, since passes keep state. An ended thread's goes to the next."""

    def __init__(self, job: Job, apply: Callable[[Job], contextlib.ExitStack]) -> None:
        self._job, self._apply = job, apply
        self._all: list[_Follower] = []
        self._undo, self._lock, self._is_open = contextlib.ExitStack(), threading.Lock(), False

    @contextlib.contextmanager
    def admitted(self) -> Iterator[None]:
        self._job.hooks.leader, self._is_open = self._follow, True
        with self._undo, seats.leading(self._follow):
            try:
                yield
            finally:
                with self._lock:
                    self._is_open = False
                    for follower in self._all:
                        follower.seat.hooks = None

    def report(self) -> None:
        for follower in self._all:
            self._job.report.include(follower.job.report)
            self._job.dtypes |= follower.job.dtypes
            self._job.notes.update(follower.job.notes)

    def _follow(self, module: nn.Module | None) -> None:
        if not (seats.was_started_under(self._follow) or self._job.has(module)):
            return
        with self._lock:
            if not self._is_open:
                return
            if not hasattr(_local, "at_end"):
                _local.at_end = _AtThreadsEnd()
            ended = next((each for each in self._all if not each.thread.is_alive()), None)
            if ended is None:
                job = self._new_job()
            else:
                self._all.remove(ended)
                job = ended.job
                for resume in job.on_thread:
                    resume()
            self._all.append(_Follower(job, threading.current_thread(), seats.take(job.hooks)))

    def _new_job(self) -> Job:
        # An added pass is applied once, by the call itself. The workers serve its thread alone.
        config = dataclasses.replace(self._job.config, passes=(), num_processes=1)
        job = Job(config, notes=self._job.notes)
        self._undo.enter_context(self._apply(job))
        job.hooks.leader, job.hooks.follows = self._follow, True
        return job
