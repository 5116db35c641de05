"""A socket to every other worker, for short notes and for hearing of a death."""

from __future__ import annotations

import collections
import select
import socket
import struct
from collections.abc import Iterable
from typing import NamedTuple

# A frame's call, its stage, and its length.
_HEADER = struct.Struct("<QII")
_LAST_STAGE = 2**32 - 1
SILENCE_SECONDS = 12


class _Frame(NamedTuple):
    moment: tuple[int, int]
    data: bytes


def watch(end: socket.socket, seconds: int = SILENCE_SECONDS) -> socket.socket:
    """Has the kernel close a TCP socket whose other host has gone silent, as one without power
    does. The kernel also answers for a process that is busy or stopped, so that is no death."""
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_NODELAY": 1,
        "TCP_KEEPIDLE": 2,
        "TCP_KEEPINTVL": 1,
        "TCP_KEEPCNT": seconds - 2,
        "TCP_USER_TIMEOUT": seconds * 1000,
    }
    for name, value in options.items():
        if hasattr(socket, name):
            end.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return end


class TcpTransport:
    """Notes arrive in order, each marked with its sender's moment: a call, and a stage within it.

    A note from an earlier moment is dropped, and one from a later moment shows that its sender
    will send no more for this one. So workers find each other again after any failure.
    """

    def __init__(self, ends: dict[int, socket.socket]) -> None:
        self.count, self.moment = len(ends), (0, 0)
        # For each worker that is gone, how that came to be known.
        self.lost: dict[int, str] = {}
        # How long a wait for a note may last, and whether it starts by spinning.
        self.timeout: float | None = None
        self.spins = False
        self._ends = ends
        self._ranks = {end.fileno(): rank for rank, end in ends.items()}
        self._unsent = {rank: bytearray() for rank in ends}
        self._unread = {rank: bytearray() for rank in ends}
        self._frames = {rank: collections.deque[_Frame]() for rank in ends}
        self._poll = select.poll()
        for end in ends.values():
            end.setblocking(False)
            self._poll.register(end, select.POLLIN)

    def next_call(self) -> None:
        self.moment = self.moment[0] + 1, 0

    def next_stage(self) -> None:
        self.moment = self.moment[0], self.moment[1] + 1

    def leave(self, farewell: str) -> None:
        """Tells everyone, once, that this worker has left the call."""
        if self.moment[1] != _LAST_STAGE:
            self.moment = self.moment[0], _LAST_STAGE
            self.send(self._ends, farewell.encode(errors="replace"))

    def farewell_of(self, rank: int) -> str | None:
        last = self.moment[0], _LAST_STAGE
        return next((f.data.decode() for f in self._frames[rank] if f.moment == last), None)

    def send(self, ranks: Iterable[int], data: bytes) -> None:
        frame = _HEADER.pack(*self.moment, len(data)) + data
        for rank in ranks:
            if rank not in self.lost:
                self._unsent[rank] += frame
                self._move(rank, select.POLLOUT)

    def has_note(self, rank: int) -> bool:
        """Whether the note is here, and ours is on its way: it must not wait for our next round."""
        frames = self._current(rank)
        return bool(frames) and frames[0].moment == self.moment and not self._unsent[rank]

    def has_left(self, rank: int) -> bool:
        frames = self._current(rank)
        return frames[0].moment > self.moment if frames else rank in self.lost

    def anyone_has_left(self) -> bool:
        return any(map(self.has_left, self._ends))

    def has_deaths(self) -> bool:
        """Whether a worker has gone in this call without a farewell."""
        return any(self.farewell_of(rank) is None for rank in self.lost)

    def take(self, rank: int) -> bytes:
        return self._frames[rank].popleft().data

    def sleep(self, seconds: float) -> list[tuple[int, int]]:
        """Changes nothing, because a signal handler may raise here."""
        return self._poll.poll(seconds * 1000)

    def listen(self, seconds: float) -> None:
        """Takes in what has come, waiting for at most so long if nothing has."""
        for descriptor, event in self.sleep(seconds):
            self._move(self._ranks[descriptor], event)

    def close(self) -> None:
        for rank in self._ends:
            self._lose(rank, "this worker has closed the connection")

    def _current(self, rank: int) -> collections.deque[_Frame]:
        frames = self._frames[rank]
        while frames and frames[0].moment < self.moment:
            frames.popleft()
        return frames

    def _move(self, rank: int, event: int) -> None:
        try:
            if event & ~select.POLLOUT:
                self._read(rank)
            if self._unsent[rank]:
                self._write(rank)
        except (ConnectionError, EOFError):
            self._lose(rank, "its process has ended")
        except OSError:
            self._lose(rank, f"its host has not answered for {SILENCE_SECONDS} s")
        except BaseException:  # Ctrl-C between a system call and its bookkeeping
            self._lose(rank, "a message to it was interrupted")
            raise

    def _write(self, rank: int) -> None:
        end, unsent = self._ends[rank], self._unsent[rank]
        try:
            del unsent[: end.send(unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # what it sent before it went is still to be read
            unsent.clear()
        self._poll.modify(end, select.POLLIN | (select.POLLOUT if unsent else 0))

    def _read(self, rank: int) -> None:
        data, unread = self._ends[rank].recv(1 << 17), self._unread[rank]
        if not data:
            raise EOFError
        unread += data
        while len(unread) >= _HEADER.size:
            call, stage, length = _HEADER.unpack_from(unread)
            if len(unread) < (end := _HEADER.size + length):
                break
            self._frames[rank].append(_Frame((call, stage), bytes(unread[_HEADER.size : end])))
            del unread[:end]

    def _lose(self, rank: int, how: str) -> None:
        if rank not in self.lost:
            self.lost[rank] = how
            self._unsent[rank].clear()
            self._poll.unregister(self._ends[rank])
            self._ends[rank].close()
