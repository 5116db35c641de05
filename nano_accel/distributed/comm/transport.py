"""The interface of a transport: the barrier and the buffers on which collectives are built."""

from __future__ import annotations

import abc
import contextlib
import time
from collections.abc import Iterator

import torch
from torch import Tensor

PAYLOAD_BYTES = 8 << 10


class Cancelled(BaseException):
    """Another rank has failed or left, so this one stops waiting for it."""


class Transport(abc.ABC):
    """Ranks advance in rounds. A round is one barrier, with a slot (a buffer) for each rank.

    A subclass blocks only in a method named `sleep` that changes nothing: that is the one frame
    of this package in which a signal handler may raise.
    """

    rank: int
    size: int

    def reset(self) -> None:
        self.rounds = 0
        # Ctrl-C is raised on every rank in the same round, so a handler can carry on.
        self.interrupts_received = self.interrupts_raised = 0
        # While this is above 0, Ctrl-C and requests to stop are held back.
        self.shields = 0
        # This rank may be out of sync with the others, so its rounds are cancelled.
        self.closed = False
        # A rank is dead, so every round is cancelled for the rest of the call.
        self.broken = False
        self.waiting_since: float | None = None

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for other ranks outside `barrier`, for `timeout` to see."""
        self.waiting_since = time.monotonic()
        try:
            yield
        finally:
            self.waiting_since = None

    def is_aborting(self) -> bool:
        """Whether the call is about to end, or to be interrupted."""
        return self.broken or self.interrupts_received > self.interrupts_raised

    @abc.abstractmethod
    def barrier(self, payload: bytes) -> list[bytes]:
        """Ends a round: waits for all the ranks, and gives each one's short payload."""

    @abc.abstractmethod
    def slots(self, dtype: torch.dtype) -> list[Tensor]:
        """Every rank's slot for the coming round."""

    @abc.abstractmethod
    def leave(self) -> None:
        """Lets the others finish the rounds that this rank took part in, and cancels the rest."""

    @abc.abstractmethod
    def regroup(self) -> bool:
        """Once in a call: waits for all the ranks, whatever round each was in, and starts over.

        False if one of them is dead or has left.
        """
