"""A channel to a worker on another host. A file's contents go in place of its descriptor."""

from __future__ import annotations

import codecs
import hashlib
import os
import socket
import sys
import threading
from collections.abc import Sequence
from typing import Any

from nano_accel.distributed.comm import memfd
from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.distributed.ddp.transfer.context import ImportContext
from nano_accel.distributed.ddp.transfer.messages import Call, Done
from nano_accel.distributed.ddp.transfer.relay import Text

_CHUNK = 1 << 20
_NATIVE_OUTPUT_SECONDS = 0.05
# These describe a machine or a Ray process, so a worker keeps its own.
_OWN_VARIABLES = (
    *("RAY_", "GLOO_", "CCL_", "OMP_", "MKL_", "OPENBLAS_", "LD_", "PYTHON", "KUBERNETES_"),
    *("HOME=", "HOSTNAME=", "PATH=", "TMPDIR=", "USER="),
)


def digests(descriptor: int, size: int) -> list[bytes]:
    """One for each chunk, to tell which a host has already."""
    chunks = (os.pread(descriptor, _CHUNK, start) for start in range(0, size, _CHUNK))
    return [hashlib.sha256(chunk).digest() for chunk in chunks]


def means_silence(error: OSError) -> bool:
    """A host that lives answers for a process that has ended, with a reset."""
    return not isinstance(error, ConnectionError)


class _Remote(Channel):
    """A host that has gone silent raises as a process that has ended does, and sets `is_silent`."""

    is_silent = False

    def send(self, message: Any) -> None:
        try:
            super().send(message)
        except OSError as error:
            self.is_silent |= means_silence(error)
            raise ConnectionError from error

    def receive(self) -> Any:
        try:
            return super().receive()
        except OSError as error:
            self.is_silent |= means_silence(error)
            raise EOFError from error

    def _send_file(self, descriptor: int, chunks: Sequence[int] | None = None) -> None:
        size = os.fstat(descriptor).st_size
        chunks = range(-(-size // _CHUNK)) if chunks is None else chunks
        _Remote.send(self, (size, chunks))
        for chunk in chunks:
            _Remote.send(self, os.pread(descriptor, _CHUNK, chunk * _CHUNK))

    def _receive_file(self, descriptor: int) -> None:
        size, chunks = _Remote.receive(self)
        if size > os.fstat(descriptor).st_size:
            memfd.resize(descriptor, size)
        for chunk in chunks:
            os.pwrite(descriptor, _Remote.receive(self), chunk * _CHUNK)


class CallerEnd(_Remote):
    def __init__(self, end: socket.socket) -> None:
        super().__init__(end)
        self._held: list[bytes] = []
        self._returned = -1

    def send_call(
        self, call: Call, sent: int, returned: int, chunk_digests: list[bytes] | None
    ) -> None:
        """The first worker of each host is given `chunk_digests`, and takes the arena for all."""
        self._returned = returned
        self.send(call)
        self.send(chunk_digests is not None)
        if chunk_digests is not None:
            new = [n for n, digest in enumerate(chunk_digests) if self._held[n : n + 1] != [digest]]
            self._send_file(sent, new)
            self._held = chunk_digests
            self.receive()  # it is complete, so the host's other workers may be sent the call

    def receive(self) -> Any:
        message = super().receive()
        if isinstance(message, Done) and message.results is not None:
            self._receive_file(self._returned)
        return message

    def receive_descriptors(self) -> list[int]:
        descriptor = memfd.create()
        try:
            self._receive_file(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return [descriptor]


class WorkerEnd(_Remote):
    """`arena` is the host's copy of the caller's, and `ledger` its list of saved files."""

    def __init__(self, end: socket.socket, rank: int, arena: int, ledger: int) -> None:
        super().__init__(end)
        self._ledger = ledger
        self._rank, self._arena, self._returned = rank, arena, memfd.create()
        self._environment, self._path = dict(os.environ), list(sys.path)
        self._native: _NativeOutput | None = None

    def receive(self) -> Any:
        call: Call = super().receive()
        return call._replace(import_context=self._adapted(call.import_context))

    def receive_descriptors(self) -> list[int]:
        if super().receive():
            self._receive_file(self._arena)
            os.ftruncate(self._ledger, 0)
            self.send(None)
        self._native = _NativeOutput(self) if self._rank == 0 else None
        streams = self._native.files.values() if self._native else ()
        return [os.dup(descriptor) for descriptor in (self._arena, self._returned, *streams)]

    def send(self, message: Any) -> None:
        if isinstance(message, Done) and self._native is not None:
            self._native.close()
        super().send(message)
        if isinstance(message, Done) and message.results is not None:
            self._send_file(self._returned)
            os.ftruncate(self._returned, 0)

    def send_descriptors(self, descriptors: Sequence[int]) -> None:
        (arena,) = descriptors
        self._send_file(arena)

    def _adapted(self, import_context: ImportContext) -> ImportContext:
        def describes_machine(name: str) -> bool:
            return f"{name}=".startswith(_OWN_VARIABLES)

        theirs = {n: v for n, v in import_context.environment.items() if not describes_machine(n)}
        folder = import_context.folder
        return import_context._replace(
            environment={**self._environment, **theirs},
            folder=folder if folder and os.path.isdir(folder) else None,
            path=list(dict.fromkeys([*import_context.path, *self._path])),
        )


class _NativeOutput:
    """Passes on what native code and child processes print. A pipe could fill under the GIL."""

    def __init__(self, calls: Channel) -> None:
        self.files = {"stdout": memfd.create(), "stderr": memfd.create()}
        self._calls, self._ended = calls, threading.Event()
        self._thread = threading.Thread(target=self._follow, name="nano_accel output", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._ended.set()
        self._thread.join()
        for descriptor in self.files.values():
            os.close(descriptor)

    def _follow(self) -> None:
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self.files}
        offsets, is_last = dict.fromkeys(self.files, 0), False
        while not is_last:
            is_last = self._ended.wait(_NATIVE_OUTPUT_SECONDS)
            for name, descriptor in self.files.items():
                while data := os.pread(descriptor, _CHUNK, offsets[name]):
                    offsets[name] += len(data)
                    self._calls.send(Text(name, decoders[name].decode(data)))
                    self._calls.send(Text(name, ""))
