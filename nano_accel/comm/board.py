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

from nano_accel.comm import memory

SLOT_BYTES = 2 << 20  # small enough to stay in cache between its writer and its readers
NOTE_BYTES = 8 << 10
_SPIN_SECONDS = 0.005
# A note's length, and how many interrupts its writer has heard of.
_HEADER = struct.Struct("II")
# A signal is 0 or 1, the half of a round that a worker has reached, or this more if it never will.
_LEFT = 2


class Cancelled(BaseException):
    """Another worker has failed or left, so this one stops waiting for it."""


class Wiring(NamedTuple):
    """The descriptors behind a board. The caller makes them, and its workers inherit them."""

    shared: int
    pipes: list[tuple[int, int]]

    @classmethod
    def create(cls, size: int) -> Wiring:
        shared = memory.create()
        memory.resize(shared, 2 * size * (NOTE_BYTES + SLOT_BYTES))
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


class Board:
    """Workers advance in rounds: each fills its slot, all meet, and each reads the others'.

    Odd and even rounds use different slots. Nobody can be two rounds ahead, so one meeting
    a round is enough. The pipes are also the memory fence that ARM needs.
    """

    def __init__(self, wiring: Wiring, rank: int, spin: bool) -> None:
        self.rank, self.size = rank, len(wiring.pipes)
        self._inbox = wiring.pipes[rank][0]
        self._outboxes = [pipe[1] for other, pipe in enumerate(wiring.pipes) if other != rank]
        self._poll = select.poll()
        self._poll.register(self._inbox, select.POLLIN)
        self._spin = _SPIN_SECONDS if spin else 0.0
        self._memory = mmap.mmap(wiring.shared, 0)
        self._slots: dict[torch.dtype, list[list[Tensor]]] = {}
        self.reset()

    def reset(self) -> None:
        self.rounds = 0
        self._arrived = [0, 0]
        self._last_round = math.inf
        # Ctrl-C is raised in every worker in the same round, so a handler can carry on.
        self.interrupts_heard = self.interrupts_raised = 0

    def leave(self) -> None:
        """Lets the others finish the rounds that this worker took part in, and cancels the next."""
        for outbox in self._outboxes:
            os.write(outbox, bytes([_LEFT + self.rounds % 2]))

    def close(self) -> None:
        """Cancels this worker's later rounds, once it may be out of step with the others."""
        self._last_round = -1

    def slots(self, dtype: torch.dtype) -> list[Tensor]:
        """Every worker's slot for the coming round."""
        if dtype not in self._slots:
            with torch.inference_mode(False):
                raw = torch.frombuffer(self._memory, dtype=torch.uint8).view(2, self.size, -1)
                self._slots[dtype] = [list(half[:, NOTE_BYTES:].view(dtype)) for half in raw]
        return self._slots[dtype][self.rounds % 2]

    def meet(self, note: bytes) -> list[bytes]:
        """Ends a round: waits for all the workers, and gives each one's short note."""
        if self.rounds > self._last_round:
            raise Cancelled
        half = self.rounds % 2
        starts = [(half * self.size + r) * (NOTE_BYTES + SLOT_BYTES) for r in range(self.size)]
        record = _HEADER.pack(len(note), self.interrupts_heard) + note
        assert len(record) <= NOTE_BYTES
        self._memory[starts[self.rank] : starts[self.rank] + len(record)] = record
        for outbox in self._outboxes:
            os.write(outbox, bytes([half]))
        self.wait(half)
        self.rounds += 1
        notes = []
        for start in starts:
            length, interrupts = _HEADER.unpack_from(self._memory, start)
            if interrupts > self.interrupts_raised:
                self.interrupts_raised = interrupts
                raise KeyboardInterrupt
            notes.append(self._memory[start + _HEADER.size : start + _HEADER.size + length])
        return notes

    def wait(self, half: int) -> None:
        """The second part of `meet`. A signal handler may raise while this runs."""
        sleep_at = time.monotonic() + self._spin
        while self._arrived[half] < self.size - 1:
            if self.rounds > self._last_round:
                raise Cancelled
            if self._poll.poll(0 if time.monotonic() < sleep_at else None):
                for signal in os.read(self._inbox, 4096):
                    if signal >= _LEFT:
                        missed = self.rounds + (signal - _LEFT != half)
                        self._last_round = min(self._last_round, missed - 1)
                    else:
                        self._arrived[signal] += 1
        self._arrived[half] = 0
