"""A worker inside a Ray actor. Ray places it and ends it; the calls come over its own sockets."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import socket
import threading
from typing import Any, NamedTuple

import torch.distributed as dist

from nano_accel.distributed.comm.tcp_transport import enable_keepalive
from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.distributed.launch import pool
from nano_accel.distributed.launch.cluster import addresses, connect
from nano_accel.distributed.launch.cluster.remote import WorkerEnd
from nano_accel.distributed.launch.cluster.variables import RankInfo
from nano_accel.distributed.launch.member import STACK_SIGNAL
from nano_accel.distributed.launch.split.worker import Worker as SplitWorker
from nano_accel.distributed.launch.worker import Worker
from nano_accel.distributed.split.rows import Rows

# For the other actors to import torch, on a slow disk.
START_SECONDS = 120.0


class Endpoint(NamedTuple):
    host: str
    address: str
    port: int
    # Only worker 0 has the group's rendezvous.
    store_port: int


class Actor:
    """It has no threads of Ray's, so `serve` runs on the main one and can be interrupted."""

    def open(self, rank: int) -> Endpoint:
        import ray

        address = ray.util.get_node_ip_address()
        self._listener, port = addresses.listen(address), 0
        self._store: Any = None
        if rank == 0:
            listener = addresses.listen(address)  # by itself the store listens on every interface
            port = listener.getsockname()[1]
            self._store = dist.TCPStore(
                address, port, None, True, master_listen_fd=listener.detach()
            )
        return Endpoint(addresses.host(), address, self._listener.getsockname()[1], port)

    def serve(self, rank_info: RankInfo, secret: str, backend: str | None) -> None:
        """In whole-batch mode."""
        calls, control = self._accept(secret)
        store = self._store or connect.store_at(rank_info, START_SECONDS)
        connection = connect.Connection(rank_info, store, START_SECONDS)
        pool.forbid()
        multiprocessing.current_process().daemon = False  # or loaders could not start processes
        own = WorkerEnd(calls, rank_info.rank, connection.arena, connection.ledger)
        with contextlib.suppress(EOFError, ConnectionError):
            Worker(own, Channel(control), connection.group(backend), connection.ledger).serve()
        os._exit(0)

    def compute(self, rows: Rows, secret: str) -> None:
        """In split mode."""
        calls, _control = self._accept(secret)
        with contextlib.suppress(EOFError, ConnectionError):
            SplitWorker(Channel(calls), rows).serve()
        os._exit(0)

    def _accept(self, secret: str) -> tuple[socket.socket, socket.socket]:
        with self._listener:
            ends = [connect.accept(self._listener, secret, START_SECONDS) for _ in range(3)]
        lifeline, calls, control = ends
        calls.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _serve_lifeline(enable_keepalive(lifeline))
        return calls, control


def _serve_lifeline(lifeline: socket.socket) -> None:
    """The lifeline carries this worker's crash output, and its stack when a byte asks for it."""
    faulthandler.enable(lifeline, all_threads=False)
    faulthandler.register(STACK_SIGNAL, lifeline, all_threads=False)
    main = threading.get_ident()

    def listen() -> None:
        with contextlib.suppress(OSError):
            while lifeline.recv(1):
                signal.pthread_kill(main, STACK_SIGNAL)
        os._exit(1)

    threading.Thread(target=listen, name="nano_accel lifeline", daemon=True).start()
