"""Length-prefixed pickled messages, and file descriptors, over one end of a socket pair."""

from __future__ import annotations

import os
import pickle
import socket
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import Any

_LENGTH = struct.Struct("Q")
_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def own(end: socket.socket) -> socket.socket:
    """Keeps `end` from child processes, in which it would hide the death of this one."""
    end.set_inheritable(False)
    end.settimeout(None)
    _open.add(end)
    return end


def _close_all() -> None:
    for end in list(_open):
        end.close()


os.register_at_fork(after_in_child=_close_all)


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.end = own(end)
        self._sending = threading.RLock()

    def send(self, message: Any) -> None:
        self.send_pickled(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def send_pickled(self, data: bytes) -> None:
        with self._sending:
            self.end.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """The next message. Raises `EOFError` once the other side has gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def send_descriptors(self, descriptors: Sequence[int]) -> None:
        self.send(len(descriptors))
        for descriptor in descriptors:
            socket.send_fds(self.end, [b"."], [descriptor])

    def send_with(self, message: Any, descriptors: Sequence[int]) -> None:
        with self._sending:  # no other thread's printing may come between the two
            self.send(message)
            self.send_descriptors(descriptors)

    def receive_descriptors(self) -> list[int]:
        descriptors = []
        for _ in range(self.receive()):
            received = socket.recv_fds(self.end, 1, 1)[1]
            if not received:
                raise EOFError
            os.set_inheritable(received[0], False)
            descriptors += received
        return descriptors

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            try:
                count = self.end.recv_into(rest)
            except ConnectionError:
                count = 0
            if count == 0:
                raise EOFError
            rest = rest[count:]
        return data
