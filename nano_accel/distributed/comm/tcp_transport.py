"""The TCP transport: a socket to every other rank, for short payloads and to detect a death."""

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
KEEPALIVE_SECONDS = 12


class _Frame(NamedTuple):
    generation: tuple[int, int]
    data: bytes


def enable_keepalive(end: socket.socket, seconds: int = KEEPALIVE_SECONDS) -> socket.socket:
    """Turns on TCP keepalive, a heartbeat that closes the socket if the peer's host goes silent.

    The peer's kernel answers for a process that is busy or stopped, so that is no death.
    """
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
    """Payloads arrive in order, each tagged with its sender's generation: (call, stage in it).

    One from an earlier generation is dropped, and one from a later generation shows that its sender
    will send no more for this one. So the ranks resynchronise after any failure.
    """

    def __init__(self, sockets: dict[int, socket.socket]) -> None:
        self.count, self.generation = len(sockets), (0, 0)
        # For each rank that is gone, how that was detected.
        self.lost: dict[int, str] = {}
        # How long a wait for a payload may last, and whether it starts by spinning.
        self.timeout: float | None = None
        self.spins = False
        self._sockets = sockets
        self._ranks = {end.fileno(): rank for rank, end in sockets.items()}
        self._unsent = {rank: bytearray() for rank in sockets}
        self._unread = {rank: bytearray() for rank in sockets}
        self._frames = {rank: collections.deque[_Frame]() for rank in sockets}
        self._poller = select.poll()
        for end in sockets.values():
            end.setblocking(False)
            self._poller.register(end, select.POLLIN)

    def next_call(self) -> None:
        self.generation = self.generation[0] + 1, 0

    def next_stage(self) -> None:
        self.generation = self.generation[0], self.generation[1] + 1

    def leave(self, reason: str) -> None:
        """Tells all the ranks, once, that this one has left the call, and why."""
        if self.generation[1] != _LAST_STAGE:
            self.generation = self.generation[0], _LAST_STAGE
            self.send(self._sockets, reason.encode(errors="replace"))

    def leave_reason(self, rank: int) -> str | None:
        last = self.generation[0], _LAST_STAGE
        return next((f.data.decode() for f in self._frames[rank] if f.generation == last), None)

    def send(self, ranks: Iterable[int], data: bytes) -> None:
        frame = _HEADER.pack(*self.generation, len(data)) + data
        for rank in ranks:
            if rank not in self.lost:
                self._unsent[rank] += frame
                self._progress(rank, select.POLLOUT)

    def has_payload(self, rank: int) -> bool:
        """Whether its payload is here, and ours is sent: ours must not wait for our next round."""
        frames = self._current(rank)
        return bool(frames) and frames[0].generation == self.generation and not self._unsent[rank]

    def has_left(self, rank: int) -> bool:
        frames = self._current(rank)
        return frames[0].generation > self.generation if frames else rank in self.lost

    def anyone_has_left(self) -> bool:
        return any(map(self.has_left, self._sockets))

    def has_deaths(self) -> bool:
        """Whether a rank has gone in this call without calling `leave`."""
        return any(self.leave_reason(rank) is None for rank in self.lost)

    def take(self, rank: int) -> bytes:
        return self._frames[rank].popleft().data

    def sleep(self, seconds: float) -> list[tuple[int, int]]:
        """Changes nothing, because a signal handler may raise here."""
        return self._poller.poll(seconds * 1000)

    def poll(self, seconds: float) -> None:
        """Sends and receives what it can, waiting at most `seconds` for a socket to be ready."""
        for descriptor, event in self.sleep(seconds):
            self._progress(self._ranks[descriptor], event)

    def close(self) -> None:
        for rank in self._sockets:
            self._mark_lost(rank, "this worker has closed the connection")

    def _current(self, rank: int) -> collections.deque[_Frame]:
        frames = self._frames[rank]
        while frames and frames[0].generation < self.generation:
            frames.popleft()
        return frames

    def _progress(self, rank: int, event: int) -> None:
        try:
            if event & ~select.POLLOUT:
                self._read(rank)
            if self._unsent[rank]:
                self._write(rank)
        except (ConnectionError, EOFError):
            self._mark_lost(rank, "its process has ended")
        except OSError:
            self._mark_lost(rank, f"its host has not answered for {KEEPALIVE_SECONDS} s")
        except BaseException:  # Ctrl-C between a system call and its bookkeeping
            self._mark_lost(rank, "a message to it was interrupted")
            raise

    def _write(self, rank: int) -> None:
        end, unsent = self._sockets[rank], self._unsent[rank]
        try:
            del unsent[: end.send(unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # what it sent before it went is still to be read
            unsent.clear()
        self._poller.modify(end, select.POLLIN | (select.POLLOUT if unsent else 0))

    def _read(self, rank: int) -> None:
        data, unread = self._sockets[rank].recv(1 << 17), self._unread[rank]
        if not data:
            raise EOFError
        unread += data
        while len(unread) >= _HEADER.size:
            call, stage, length = _HEADER.unpack_from(unread)
            if len(unread) < (end := _HEADER.size + length):
                break
            self._frames[rank].append(_Frame((call, stage), bytes(unread[_HEADER.size : end])))
            del unread[:end]

    def _mark_lost(self, rank: int, how: str) -> None:
        if rank not in self.lost:
            self.lost[rank] = how
            self._unsent[rank].clear()
            self._poller.unregister(self._sockets[rank])
            self._sockets[rank].close()
