"""Where workers meet that no common parent has started: their notes go over sockets."""

from __future__ import annotations

import contextlib
import mmap
import struct
import sys
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from nano_accel.distributed.comm import memfd
from nano_accel.distributed.comm.shm_transport import SLOT_BYTES
from nano_accel.distributed.comm.tcp_transport import TcpTransport
from nano_accel.distributed.comm.transport import Cancelled, Transport
from nano_accel.errors import WorkerError

# How many interrupts a note's writer has heard of, or -1 while it is shielded from them.
_INTERRUPTS = struct.Struct("<i")
_SPIN_SECONDS, _TICK = 0.005, 0.25
# A worker that has raised waits this long for the others, before it shows its exception anyway.
_UNWINDING_SECONDS = 20.0


class Memory:
    """Two slots for each worker of one host, for odd and for even rounds."""

    def __init__(self, descriptor: int) -> None:
        self._mapping = mmap.mmap(descriptor, 0)
        self._slots: dict[torch.dtype, list[list[Tensor]]] = {}

    @staticmethod
    def create(workers: int) -> int:
        descriptor = memfd.create()
        memfd.resize(descriptor, 2 * workers * SLOT_BYTES)
        return descriptor

    def slots(self, dtype: torch.dtype, rounds: int) -> list[Tensor]:
        if dtype not in self._slots:
            with torch.inference_mode(False):
                raw = torch.frombuffer(self._mapping, dtype=torch.uint8).view(2, -1, SLOT_BYTES)
                self._slots[dtype] = [list(half.view(dtype)) for half in raw]
        return self._slots[dtype][rounds % 2]


class ClusterTransport(Transport):
    """The rounds of `members`: all the workers, or those of one host.

    Both kinds use the same links. Two neighbours go through their rounds in one order, so their
    notes can't be mixed up.
    """

    def __init__(
        self, links: TcpTransport, members: list[int], own: int, shared: Memory | None
    ) -> None:
        self.rank, self.size = members.index(own), len(members)
        self.links, self._shared = links, shared
        self._others = [rank for rank in members if rank != own]
        self._is_everyone = len(self._others) == links.count
        super().reset()

    def reset(self) -> None:
        super().reset()
        if self._is_everyone:
            self.links.next_call()

    def slots(self, dtype: torch.dtype) -> list[Tensor]:
        if self._shared is None:
            return [torch.empty(0, dtype=dtype)] * self.size
        return self._shared.slots(dtype, self.rounds)

    def barrier(self, note: bytes) -> list[bytes]:
        own = _INTERRUPTS.pack(-1 if self.shields else self.interrupts_heard)
        records = self._swap(own + note, self.links.timeout)
        heard = [_INTERRUPTS.unpack_from(record)[0] for record in records]
        if max(heard) > self.interrupts_raised and min(heard) >= 0:
            self.interrupts_raised = max(heard)
            raise KeyboardInterrupt
        return [record[_INTERRUPTS.size :] for record in records]

    def is_troubled(self) -> bool:
        self.links.listen(0)
        return super().is_troubled() or self.links.anyone_has_left()

    def leave(self) -> None:
        self.links.leave("")

    def regroup(self) -> bool:
        self.links.next_stage()
        self.closed, self.rounds = False, 0
        seconds = self.links.timeout
        if sys.exception() is not None:
            seconds = min(seconds or _UNWINDING_SECONDS, _UNWINDING_SECONDS)
        try:
            self._swap(b"", seconds)
        except (Cancelled, WorkerError):
            self.broken = True
        return not self.broken

    def _swap(self, record: bytes, seconds: float | None) -> list[bytes]:
        if self.closed or self.broken:
            raise Cancelled
        with self._in_step(), self.waiting():
            self.links.send(self._others, record)
            self._wait(seconds)
            records = [self.links.take(rank) for rank in self._others]
            self.rounds += 1
        records.insert(self.rank, record)
        return records

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.closed = True
            raise

    def _wait(self, seconds: float | None) -> None:
        links, absent, since = self.links, self._others, time.monotonic()
        while absent := [rank for rank in absent if not links.has_note(rank)]:
            if self.closed or any(map(links.has_left, absent)) or links.has_deaths():
                raise Cancelled
            waited = time.monotonic() - since
            if seconds is not None and waited > seconds:
                self.broken = True
                raise WorkerError(
                    f"Worker {absent[0]} has kept the others waiting for more than {seconds:g} s."
                    "\nIf it is only slow, raise `timeout`."
                )
            links.listen(0 if links.spins and waited < _SPIN_SECONDS else _TICK)
