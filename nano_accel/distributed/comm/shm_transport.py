"""Where the workers of one host meet: a slot of shared memory each, and a pipe to signal on."""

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
from nano_accel.distributed.comm.transport import NOTE_BYTES, Cancelled, Transport

SLOT_BYTES = 2 << 20  # small enough to stay in cache between its writer and its readers
_SPIN_SECONDS = 0.005
# A note's length, and how many interrupts its writer has heard of: -1 while it is shielded.
_HEADER = struct.Struct("Ii")
# A signal is one byte. Its two low bits count the rounds that its sender has completed. It has
# reached the next, or with _LEFT never will. _REGROUPED marks the rounds after `regroup`.
_LEFT, _REGROUPED, _BROKEN = 4, 8, 16


class Wiring(NamedTuple):
    """The descriptors behind a transport. The caller makes them, and its workers inherit them."""

    shared: int
    pipes: list[tuple[int, int]]

    @classmethod
    def create(cls, size: int) -> Wiring:
        shared = memfd.create()
        memfd.resize(shared, 2 * size * (NOTE_BYTES + SLOT_BYTES))
        pipes = [os.pipe() for _ in range(size)]
        for inbox, _ in pipes:
            os.set_blocking(inbox, False)
        return cls(shared, pipes)

    def descriptors(self) -> list[int]:
        return [self.shared, *(end for pipe in self.pipes for end in pipe)]

    @classmethod
    def from_descriptors(cls, descriptors: list[int]) -> Wiring:
        return cls(descriptors[0], list(zip(descriptors[1::2], descriptors[2::2], strict=True)))

    def clear(self) -> None:
        """Drops the signals that the last call left. No worker may be running."""
        for inbox, _ in self.pipes:
            with contextlib.suppress(BlockingIOError):
                os.read(inbox, 1 << 16)

    def abandon(self) -> None:
        """Cancels every worker's rounds, because one of them is dead."""
        for _, outbox in self.pipes:
            os.write(outbox, bytes([_BROKEN]))


class ShmTransport(Transport):
    """Workers advance in rounds: each fills its slot, all meet, and each reads the others'.

    Odd and even rounds use different slots. Nobody can be two rounds ahead, so one meeting
    a round is enough. The pipes are also the memory fence that ARM needs.
    """

    def __init__(self, wiring: Wiring, rank: int, spin: bool) -> None:
        self.rank, self.size = rank, len(wiring.pipes)
        self._inbox, self.abandon = wiring.pipes[rank][0], wiring.abandon
        self._outboxes = [pipe[1] for other, pipe in enumerate(wiring.pipes) if other != rank]
        self._poll = select.poll()
        self._poll.register(self._inbox, select.POLLIN)
        self._spin = _SPIN_SECONDS if spin else 0.0
        self._memory = mmap.mmap(wiring.shared, 0)
        self._slots: dict[torch.dtype, list[list[Tensor]]] = {}
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._stage = 0
        # By signal, how many have come; and by stage, the first round that some worker will miss.
        self._arrived = [0] * _BROKEN
        self._missed = {0: math.inf, _REGROUPED: math.inf}

    def clear(self) -> None:
        """`reset`, dropping the signals that have come. No other worker may be using it."""
        self._listen()
        self.reset()

    def leave(self) -> None:
        self._signal(self._stage + _LEFT + self.rounds % 4)
        if not self._stage:
            self._signal(_REGROUPED + _LEFT)

    def regroup(self) -> bool:
        self._signal(_LEFT + self.rounds % 4)
        self._stage, self.rounds, self.closed = _REGROUPED, 0, False
        try:
            self._round()  # with no note: others may still be reading the slots
        except Cancelled:
            return False
        return True

    def is_troubled(self) -> bool:
        self._listen()
        return super().is_troubled() or self._missed[self._stage] < math.inf

    def slots(self, dtype: torch.dtype) -> list[Tensor]:
        if dtype not in self._slots:
            with torch.inference_mode(False):
                raw = torch.frombuffer(self._memory, dtype=torch.uint8).view(2, self.size, -1)
                self._slots[dtype] = [list(half[:, NOTE_BYTES:].view(dtype)) for half in raw]
        return self._slots[dtype][self.rounds % 2]

    def barrier(self, note: bytes) -> list[bytes]:
        self._check()
        half = self.rounds % 2
        starts = [(half * self.size + r) * (NOTE_BYTES + SLOT_BYTES) for r in range(self.size)]
        record = _HEADER.pack(len(note), -1 if self.shields else self.interrupts_heard) + note
        assert len(record) <= NOTE_BYTES
        self._memory[starts[self.rank] : starts[self.rank] + len(record)] = record
        self._round()
        notes, heard = [], []
        for start in starts:
            length, interrupts = _HEADER.unpack_from(self._memory, start)
            notes.append(self._memory[start + _HEADER.size : start + _HEADER.size + length])
            heard.append(interrupts)
        if max(heard) > self.interrupts_raised and min(heard) >= 0:
            self.interrupts_raised = max(heard)
            raise KeyboardInterrupt
        return notes

    def sleep(self, spin_until: float) -> None:
        while time.monotonic() < spin_until:
            if self._poll.poll(0):
                return
        self._poll.poll()

    def _round(self) -> None:
        own = self._stage + self.rounds % 4
        self._signal(own)
        self.waiting_since = started = time.monotonic()
        try:
            while True:
                self._listen()
                self._check()
                if self._arrived[own] == self.size - 1:
                    break
                self.sleep(started + self._spin)
        finally:
            self.waiting_since = None
        self._arrived[own] = 0
        self.rounds += 1

    def _check(self) -> None:
        if self.closed or self.broken or self.rounds >= self._missed[self._stage]:
            raise Cancelled

    def _signal(self, signal: int) -> None:
        for outbox in self._outboxes:
            os.write(outbox, bytes([signal]))

    def _listen(self) -> None:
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
