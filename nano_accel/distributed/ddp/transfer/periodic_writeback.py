"""Writes the training back now and then, so that a worker's death loses little of it.

A forked copy of the worker undoes the passes and reads the objects. The worker itself keeps its
hooks, graphs and iterators, and so its results.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import time
import warnings
from collections.abc import Callable
from typing import NoReturn

import torch

from nano_accel.distributed.comm import memfd
from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.shm_group import SharedMemoryGroup
from nano_accel.distributed.comm.shm_transport import ShmTransport
from nano_accel.distributed.ddp.transfer.arena import Arena
from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.distributed.ddp.transfer.messages import Results, Saved, Saving
from nano_accel.distributed.ddp.whole_batches import WholeBatches
from nano_accel.engine import execute
from nano_accel.system import random_state

# The promise is 60 s. The rest is for the copying, and for a step that is slower than the last.
SECONDS = 45.0
# A copy that takes this long is stuck, perhaps on a lock that another thread held at the fork.
_STUCK_SECONDS = 120.0


class Saver:
    """`read` fills an arena with this worker's share. `spare` is the transport for the copies."""

    def __init__(
        self,
        group: Group,
        scattered: set[str],
        spare: ShmTransport | None,
        calls: Channel,
        read: Callable[[Arena], Results | None],
        seconds: float,
    ) -> None:
        self._group, self._spare, self._calls = group, spare, calls
        self._scattered, self._read, self._seconds = scattered, read, seconds
        self._saved_at = self._rested_at = time.monotonic()

    def consider(self, step: int) -> None:
        """Between two steps: saves, if the next such moment might be too late."""
        group, now = self._group, time.monotonic()
        due = group.rank == 0 and 2 * now - self._rested_at >= self._saved_at + self._seconds
        self._rested_at = now
        if self._scattered and group.alone:
            return
        if self._scattered:
            due = group.barrier("the end of a step", due)[0]
        if not due:
            return
        self._saved_at = now
        with group.shielded():
            problem = self._save(step)
        self._rested_at = time.monotonic()
        if problem and (running := execute.current()) is not None:
            running.job.warn(
                f"The training so far could not be copied to the caller: {problem}.\n"
                "It goes on, but if a worker dies, more than a minute of it may be lost."
            )

    def _save(self, step: int) -> str | None:
        """Gives what went wrong, if anything did."""
        spare = self._spare if self._scattered else None
        if spare is not None:
            spare.clear()
            self._group.barrier("writing the training back")
        elif self._scattered:
            return f"{', '.join(sorted(self._scattered))} keeps parts of it on other hosts"
        if self._group.rank == 0:
            self._calls.send(Saving(True))
        try:
            with contextlib.closing(Arena()) as arena:
                answer = self._in_copy(arena, spare)
                if not isinstance(answer, str):
                    self._calls.send_with(
                        Saved(self._group.transport.rounds, step, answer), [arena.descriptor]
                    )
                    return None
        except OSError as error:
            answer = str(error)
        finally:
            if self._group.rank == 0:
                self._calls.send(Saving(False))
        if spare is not None:
            spare.abandon()  # the other copies may be waiting for this one
        return None if self._group.transport.is_aborting() else answer

    def _in_copy(self, arena: Arena, spare: ShmTransport | None) -> Results | str | None:
        """What `read` gave in the copy, or a complaint."""
        states = random_state.get()  # Python's is seeded anew in a child
        with open(memfd.create(), "r+b") as answer, contextlib.ExitStack() as stack:
            ended, alive = os.pipe()
            stack.callback(os.close, ended)
            try:
                with warnings.catch_warnings(action="ignore"):  # about forking with threads
                    pid = os.fork()
                if pid == 0:
                    self._be_copy(arena, spare, states, answer.fileno())
            finally:
                os.close(alive)
            try:
                if not self._wait(ended):
                    return "the process that copies it got stuck"
            finally:
                # The function may have chosen to ignore SIGCHLD, which reaps the child.
                with contextlib.suppress(ProcessLookupError, ChildProcessError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
            try:
                answer.seek(0)
                return pickle.load(answer)
            except (EOFError, pickle.UnpicklingError):
                return "the process that copies it died"

    def _wait(self, ended: int) -> bool:
        poll, deadline = select.poll(), time.monotonic() + _STUCK_SECONDS
        poll.register(ended, select.POLLIN)
        while not poll.poll(50):
            if self._group.transport.is_aborting() or time.monotonic() > deadline:
                return False
        return True

    def _be_copy(
        self, arena: Arena, spare: ShmTransport | None, states: random_state.States, answer: int
    ) -> NoReturn:
        try:
            try:
                result = self._undo_and_read(arena, spare, states)
            except BaseException as error:
                result = f"{type(error).__name__}: {error}"
            with open(answer, "wb", closefd=False) as file:
                pickle.dump(result, file)
        finally:
            os._exit(0)

    def _undo_and_read(
        self, arena: Arena, spare: ShmTransport | None, states: random_state.States
    ) -> Results | str | None:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        torch.set_num_threads(1)  # OpenMP's threads have stayed behind
        random_state.put(states)
        group, running = self._group, execute.current()
        assert running is not None and running.data_parallel is not None
        if spare is None:
            group.transport.broken = True
        else:
            # The passes hold this very object. Gloo's threads have stayed behind too.
            twin = SharedMemoryGroup(spare)
            group.__class__ = type(twin)
            vars(group).update(vars(twin))  # what passes have set on it stays, for them to undo
        assert isinstance(running.data_parallel, WholeBatches)
        running.data_parallel.gradients.forget()
        running.job.parts = None if spare is None else {}
        running.applied.close()
        if self._scattered:
            return f"{', '.join(sorted(self._scattered))} could not make it whole"
        return self._read(arena)
