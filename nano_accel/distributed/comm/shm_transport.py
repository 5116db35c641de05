"""The shared-memory transport for one host: a slot for each rank, and a pipe to signal on."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import select
import struct
import time
from typing import NamedTuple

import torch
from torch import Tensor

from nano_accel.distributed.comm import memfd
from nano_accel.distributed.comm.transport import PAYLOAD_BYTES, Cancelled, Transport

SLOT_BYTES = 2 << 20  # small enough to stay in cache between its writer and its readers
_SPIN_SECONDS = 0.005
# A payload's length, and how many interrupts its sender has received: -1 while it is shielded.
_HEADER = struct.Struct("Ii")
# A signal is one byte. Its two low bits count the rounds that its sender has completed. It has
# reached the next, or with _LEFT never will. Rank 0's arrival stands for that of all the others.
# _REGROUPED marks the rounds after `regroup`.
_LEFT, _REGROUPED, _BROKEN = 4, 8, 16


class ShmHandles(NamedTuple):
    """A transport's shared file and pipes. The caller makes them, and sends them to its workers."""

    shared: int
    pipes: list[tuple[int, int]]

    @classmethod
    def create(cls, size: int) -> ShmHandles:
        shared = memfd.create()
        memfd.resize(shared, 2 * size * (PAYLOAD_BYTES + SLOT_BYTES))
        pipes = [os.pipe() for _ in range(size)]
        for inbox, _ in pipes:
            os.set_blocking(inbox, False)
        return cls(shared, pipes)

    def descriptors(self) -> list[int]:
        return [self.shared, *(end for pipe in self.pipes for end in pipe)]

    @classmethod
    def from_descriptors(cls, descriptors: list[int]) -> ShmHandles:
        return cls(descriptors[0], list(zip(descriptors[1::2], descriptors[2::2], strict=True)))

    def clear(self) -> None:
        """Drops the signals that the last call left. No worker may be running."""
        for inbox, _ in self.pipes:
            with contextlib.suppress(BlockingIOError):
                os.read(inbox, 1 << 16)

    def abandon(self) -> None:
        """Cancels every rank's barriers, because one of them is dead."""
        _signal([outbox for _, outbox in self.pipes], _BROKEN)


class ShmTransport(Transport):
    """In each round every rank fills its slot, waits at a barrier, and reads the others' slots.

    The slots are double-buffered, by odd and even rounds. No rank can be two rounds ahead, so one
    barrier a round is enough. The pipes are also the memory fence that ARM needs.

    The barrier is centralised, at 2(N-1) writes: rank 0 gathers the arrivals and releases the
    others. Only leaving is told to all, since rank 0 may be in the user's code and not forward it.
    """

    def __init__(self, handles: ShmHandles, rank: int, spin: bool) -> None:
        self.rank, self.size = rank, len(handles.pipes)
        self._inbox, self.abandon = handles.pipes[rank][0], handles.abandon
        self._outboxes = [pipe[1] for other, pipe in enumerate(handles.pipes) if other != rank]
        self._partners = self._outboxes[:1] if rank else self._outboxes
        # Of two ranks, each one's arrival is the other's release, which spares them a hop.
        self._releases = rank == 0 and self.size > 2
        self._poll = select.poll()
        self._poll.register(self._inbox, select.POLLIN)
        self._spin = _SPIN_SECONDS if spin else 0.0
        self._memory = mmap.mmap(handles.shared, 0)
        self._slots: dict[torch.dtype, list[list[Tensor]]] = {}
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._stage = 0
        # By signal, how many have come; and by stage, the first round that some rank will miss.
        self._arrived = [0] * _BROKEN
        self._missed = {0: math.inf, _REGROUPED: math.inf}

    def clear(self) -> None:
        """`reset`, dropping the signals that have come. No other rank may be using it."""
        self._receive_signals()
        self.reset()

    def leave(self) -> None:
        _signal(self._outboxes, self._stage + _LEFT + self.rounds % 4)
        if not self._stage:
            _signal(self._outboxes, _REGROUPED + _LEFT)

    def regroup(self) -> bool:
        _signal(self._outboxes, _LEFT + self.rounds % 4)
        self._stage, self.rounds, self.closed = _REGROUPED, 0, False
        try:
            self._round()  # with no payload: others may still be reading the slots
        except Cancelled:
            return False
        return True

    def is_aborting(self) -> bool:
        self._receive_signals()
        return super().is_aborting() or self._missed[self._stage] < math.inf

    def slots(self, dtype: torch.dtype) -> list[Tensor]:
        if dtype not in self._slots:
            with torch.inference_mode(False):
                raw = torch.frombuffer(self._memory, dtype=torch.uint8).view(2, self.size, -1)
                self._slots[dtype] = [list(half[:, PAYLOAD_BYTES:].view(dtype)) for half in raw]
        return self._slots[dtype][self.rounds % 2]

    def barrier(self, payload: bytes) -> list[bytes]:
        self._check()
        half = self.rounds % 2
        starts = [(half * self.size + r) * (PAYLOAD_BYTES + SLOT_BYTES) for r in range(self.size)]
        record = (
            _HEADER.pack(len(payload), -1 if self.shields else self.interrupts_received) + payload
        )
        assert len(record) <= PAYLOAD_BYTES
        self._memory[starts[self.rank] : starts[self.rank] + len(record)] = record
        self._round()
        payloads, received = [], []
        for start in starts:
            length, interrupts = _HEADER.unpack_from(self._memory, start)
            payloads.append(self._memory[start + _HEADER.size : start + _HEADER.size + length])
            received.append(interrupts)
        if max(received) > self.interrupts_raised and min(received) >= 0:
            self.interrupts_raised = max(received)
            raise KeyboardInterrupt
        return payloads

    def sleep(self, spin_until: float) -> None:
        while time.monotonic() < spin_until:
            if self._poll.poll(0):
                return
        self._poll.poll()

    def _round(self) -> None:
        own = self._stage + self.rounds % 4
        if not self._releases:
            _signal(self._partners, own)
        self.waiting_since = started = time.monotonic()
        try:
            while True:
                self._receive_signals()
                self._check()
                if self._arrived[own] == len(self._partners):
                    break
                self.sleep(started + self._spin)
        finally:
            self.waiting_since = None
        if self._releases:
            _signal(self._partners, own)
        self._arrived[own] = 0
        self.rounds += 1

    def _check(self) -> None:
        if self.closed or self.broken or self.rounds >= self._missed[self._stage]:
            raise Cancelled

    def _receive_signals(self) -> None:
        for signal in os.read(self._inbox, 4096) if self._poll.poll(0) else b"":
            if signal == _BROKEN:
                self.broken = True
            elif signal & _LEFT:
                stage = signal & _REGROUPED
                # Its count is within one of ours. In a stage that we have yet to reach, it is 0.
                before = (self.rounds if stage == self._stage else 0) - 1
                self._missed[stage] = min(self._missed[stage], before + (signal - before) % 4)
            else:
                self._arrived[signal] += 1


def _signal(outboxes: list[int], signal: int) -> None:
    for outbox in outboxes:
        os.write(outbox, bytes([signal]))
