"""The caller's handle on one Ray actor."""

from __future__ import annotations

import contextlib
import math
import select
import socket
import time
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from nano_accel.distributed.comm.tcp_transport import enable_keepalive
from nano_accel.distributed.ddp.transfer import channel
from nano_accel.distributed.launch.cluster import ray_placement, remote
from nano_accel.distributed.launch.cluster.ray_actor import Endpoint
from nano_accel.distributed.launch.cluster.ray_placement import ray
from nano_accel.distributed.launch.member import EXIT_SECONDS, Member
from nano_accel.errors import WorkerError

# Shorter than the keepalive between workers, so that the caller is first to know of a lost node.
_KEEPALIVE_SECONDS = 7
_ENDED, _SILENT = "has ended", f"is lost: its node has not answered for {_KEEPALIVE_SECONDS} s"


class Placed(NamedTuple):
    """An actor that has been told to serve."""

    actor: Any
    serving: Any
    endpoint: Endpoint
    cpus: int


class RayMember(Member):
    """Only the first member of each host has `digests`, which hashes a call's arena by chunk."""

    def __init__(
        self, rank: int, placed: Placed, secret: str, digests: Callable[..., list[bytes]] | None
    ) -> None:
        self.rank, self._placed, self._digests = rank, placed, digests
        self._session, self._output = ray_placement.session(), b""
        self._status: str | None = None
        with contextlib.ExitStack() as stack:
            ends, address = [], (placed.endpoint.address, placed.endpoint.port)
            for _ in range(3):
                end = stack.enter_context(socket.create_connection(address, 2 * _KEEPALIVE_SECONDS))
                ends.append(channel.own(enable_keepalive(end, _KEEPALIVE_SECONDS)))
                end.sendall(secret.encode())
            self.descriptors = stack.pop_all()
        self._lifeline = ends[0]
        self.calls: remote.CallerEnd = remote.CallerEnd(ends[1])
        self.control: remote.CallerEnd = remote.CallerEnd(ends[2])
        # It has no process id: on this host that would name some other process.
        self.process: Any = types.SimpleNamespace(status=self._listen)

    def send(self, message: Any, descriptors: list[int]) -> None:
        sent, returned, *_ = descriptors
        call = message._replace(threads=min(message.threads, self._placed.cpus))
        try:
            self.calls.send_call(call, sent, returned, self._digests and self._digests(call, sent))
        except (ConnectionError, EOFError):
            # The host's other workers would read a partial arena, so the call goes no further.
            raise WorkerError(f"The call could not be sent. {self.exit_message()}") from None

    def seconds_stopped(self) -> float:
        """That can't be seen from another host, so `timeout` is what ends such a wait."""
        return -math.inf

    def stack(self) -> str:
        with contextlib.suppress(OSError):
            self._lifeline.send(b"?")
        self._listen(EXIT_SECONDS)
        time.sleep(0.1)  # it is written a few bytes at a time
        self._listen()
        output, self._output = self._output, b""
        return self._as_stack(output.decode(errors="replace"))

    def kill(self) -> None:
        if self._session == ray_placement.session():
            ray.kill(self._placed.actor)
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        self._listen(EXIT_SECONDS)

    def exit_message(self) -> str:
        # Each socket times out by its own clock, so the lifeline may be seconds behind.
        is_silent = self.calls.is_silent or self.control.is_silent
        how = _SILENT if is_silent else self._listen(EXIT_SECONDS) or _ENDED
        reason = self._output.decode(errors="replace").strip() or self._known_to_ray()
        self.kill()
        text = f"Worker {self.rank}, a Ray actor on {self._placed.endpoint.address}, {how}."
        return f"{text}\n{reason[-4000:]}" if reason else text

    def has_failed(self) -> bool:
        """An actor whose `serve` has raised lives on, so its sockets may never say so."""
        return bool(self._listen() or ray.wait([self._placed.serving], timeout=0)[0])

    def _known_to_ray(self) -> str:
        try:
            if self._session == ray_placement.session():
                ray.get(self._placed.serving, timeout=EXIT_SECONDS)
        except ray.exceptions.GetTimeoutError:
            pass
        except ray.exceptions.RayError as error:
            return f"Ray says: {error}"
        return ""

    def _listen(self, seconds: float = 0.0) -> str | None:
        """Reads the lifeline. None while the actor lives."""
        if self._lifeline.fileno() < 0:
            return self._status or _ENDED
        poll = select.poll()
        poll.register(self._lifeline, select.POLLIN)
        while self._status is None and poll.poll(seconds * 1000):
            seconds = 0.0
            try:
                more = self._lifeline.recv(1 << 16)
                self._output, self._status = self._output + more, None if more else _ENDED
            except OSError as error:
                self._status = _SILENT if remote.means_silence(error) else _ENDED
        return self._status
