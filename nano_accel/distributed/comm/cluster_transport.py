"""The transport for ranks with no common parent: barriers on sockets, tensors in shared memory."""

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

# A record's header: how many interrupts its sender has received, or -1 while it is shielded.
_INTERRUPTS = struct.Struct("<i")
_SPIN_SECONDS, _TICK = 0.005, 0.25
# A rank that has raised waits this long for the others, before it shows its exception anyway.
_UNWINDING_SECONDS = 20.0


class HostSlots:
    """Two shared-memory slots for each rank of one host, for odd and for even rounds."""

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
    """A transport among `members`: all the ranks, or those of one host.

    Both kinds share one `TcpTransport`. Two ranks of a host go through their rounds in the same
    order, so their payloads can't be mixed up.
    """

    def __init__(
        self, tcp: TcpTransport, members: list[int], own: int, shared: HostSlots | None
    ) -> None:
        self.rank, self.size = members.index(own), len(members)
        self.tcp, self._shared = tcp, shared
        self._others = [rank for rank in members if rank != own]
        self._is_world = len(self._others) == tcp.count
        super().reset()

    def reset(self) -> None:
        super().reset()
        if self._is_world:
            self.tcp.next_call()

    def slots(self, dtype: torch.dtype) -> list[Tensor]:
        if self._shared is None:
            return [torch.empty(0, dtype=dtype)] * self.size
        return self._shared.slots(dtype, self.rounds)

    def barrier(self, payload: bytes) -> list[bytes]:
        own = _INTERRUPTS.pack(-1 if self.shields else self.interrupts_received)
        records = self._gather_records(own + payload, self.tcp.timeout)
        received = [_INTERRUPTS.unpack_from(record)[0] for record in records]
        if max(received) > self.interrupts_raised and min(received) >= 0:
            self.interrupts_raised = max(received)
            raise KeyboardInterrupt
        return [record[_INTERRUPTS.size :] for record in records]

    def is_aborting(self) -> bool:
        self.tcp.poll(0)
        return super().is_aborting() or self.tcp.anyone_has_left()

    def leave(self) -> None:
        self.tcp.leave("")

    def regroup(self) -> bool:
        self.tcp.next_stage()
        self.closed, self.rounds = False, 0
        seconds = self.tcp.timeout
        if sys.exception() is not None:
            seconds = min(seconds or _UNWINDING_SECONDS, _UNWINDING_SECONDS)
        try:
            self._gather_records(b"", seconds)
        except (Cancelled, WorkerError):
            self.broken = True
        return not self.broken

    def _gather_records(self, record: bytes, seconds: float | None) -> list[bytes]:
        if self.closed or self.broken:
            raise Cancelled
        with self._closed_on_error(), self.waiting():
            self.tcp.send(self._others, record)
            self._wait(seconds)
            records = [self.tcp.take(rank) for rank in self._others]
            self.rounds += 1
        records.insert(self.rank, record)
        return records

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.closed = True
            raise

    def _wait(self, seconds: float | None) -> None:
        tcp, absent, since = self.tcp, self._others, time.monotonic()
        while absent := [rank for rank in absent if not tcp.has_payload(rank)]:
            if self.closed or any(map(tcp.has_left, absent)) or tcp.has_deaths():
                raise Cancelled
            waited = time.monotonic() - since
            if seconds is not None and waited > seconds:
                self.broken = True
                raise WorkerError(
                    f"Worker {absent[0]} has kept the others waiting for more than {seconds:g} s."
                    "\nIf it is only slow, raise `timeout`."
                )
            tcp.poll(0 if tcp.spins and waited < _SPIN_SECONDS else _TICK)
