"""The rendezvous: ranks find each other through a `TCPStore`, connect, and form a `Group`."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import secrets
import socket
import time
from typing import Any

import torch.distributed as dist

from nano_accel.distributed.comm import cluster_transport, memfd
from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.hierarchical_group import HierarchicalGroup
from nano_accel.distributed.comm.inter_host import InterHostGroup
from nano_accel.distributed.comm.shm_group import SharedMemoryGroup
from nano_accel.distributed.comm.tcp_transport import TcpTransport, enable_keepalive
from nano_accel.distributed.ddp.transfer import channel
from nano_accel.distributed.launch.cluster import addresses
from nano_accel.distributed.launch.cluster.variables import RankInfo
from nano_accel.errors import WorkerError
from nano_accel.system import cpus

# For a rank to start, which may include pulling an image; and for each step once all are there.
RENDEZVOUS_SECONDS, _STEP_SECONDS = 1800.0, 25.0
_POLL_SECONDS = 0.02


class Connection:
    """This rank's sockets to all the others, and the memory that the ranks of its host share."""

    def __init__(self, rank_info: RankInfo, store: Any, seconds: float) -> None:
        self.rank, self.size = rank_info.rank, rank_info.size
        self._groups: dict[str | None, Group] = {}
        try:
            self._session = self._rendezvous(store, seconds)
            self._store = dist.PrefixStore(f"nano_accel/{self._session}", store)
            host_info = addresses.host(), addresses.towards([rank_info.address]), cpus.allowed()
            self.hosts, known, self.masks = zip(*self._publish("host", host_info), strict=True)
            self.host_ranks = self._ranks_on(self.hosts[self.rank])
            # The rendezvous may be at a loopback address for the ranks on its own host.
            self._address = addresses.towards([rank_info.address, *known])
            with contextlib.ExitStack() as on_failure:
                sockets = self._connect_peers(on_failure)
                shared, self.ledger, self.arena = self._share(sockets)
                on_failure.pop_all()
        except (OSError, dist.DistError) as error:
            raise WorkerError(
                f"Rank {self.rank} could not connect to the others: {error}\nCheck that they are "
                "running, and that the hosts can reach each other on every TCP port."
            ) from error
        self.tcp, self._memory = TcpTransport(sockets), cluster_transport.HostSlots(shared)
        os.close(shared)

    def group(self, backend: str | None) -> Group:
        """With a backend named, it carries all the tensors: each rank counts as a host."""
        if backend not in self._groups:
            self._groups[backend] = self._group(backend)
        return self._groups[backend]

    def close(self) -> None:
        self.tcp.close()
        os.close(self.ledger)
        os.close(self.arena)

    def _group(self, backend: str | None) -> Group:
        everyone = list(range(self.size))
        if backend is None and self.host_ranks == everyone:
            return SharedMemoryGroup(
                cluster_transport.ClusterTransport(self.tcp, everyone, self.rank, self._memory)
            )
        own = [self.rank] if backend else self.host_ranks
        hosts = [[r] for r in everyone] if backend else list(map(self._ranks_on, self._names()))
        interface = addresses.interface(self._address)
        store = dist.PrefixStore(str(backend), self._store)
        inter_host = InterHostGroup(
            backend or "gloo", store, hosts.index(own), len(hosts), interface
        )
        intra_host = cluster_transport.ClusterTransport(self.tcp, own, self.rank, self._memory)
        return HierarchicalGroup(
            cluster_transport.ClusterTransport(self.tcp, everyone, self.rank, None),
            intra_host,
            hosts,
            inter_host,
        )

    def _names(self) -> list[str]:
        return list(dict.fromkeys(self.hosts))

    def _ranks_on(self, host: str) -> list[int]:
        return [rank for rank, other in enumerate(self.hosts) if other == host]

    def _rendezvous(self, store: Any, seconds: float) -> str:
        """Waits for every rank, and gives a session id that they all know.

        The store may hold the keys of ranks that torchrun has since restarted, so each rank
        accepts only a reply to its own fresh nonce.
        """
        store, own = dist.PrefixStore("nano_accel", store), secrets.token_hex(16)
        deadline, missing = time.monotonic() + seconds, list(range(1, self.size))
        store.set(f"asks/{self.rank}", own)
        while time.monotonic() < deadline:
            if self.rank == 0:
                missing = [rank for rank in missing if not store.check([f"{own}/heard/{rank}"])]
                if not missing:
                    store.set(f"{own}/complete", "")
                    return own
                for rank in missing:
                    if store.check([f"asks/{rank}"]):
                        store.set(f"answer/{store.get(f'asks/{rank}').decode()}", own)
            elif store.check([f"answer/{own}"]):
                session: str = store.get(f"answer/{own}").decode()
                store.set(f"{session}/heard/{self.rank}", "")
                if store.check([f"{session}/complete"]):
                    return session
            time.sleep(_POLL_SECONDS)
        absent = [r for r in range(self.size) if not store.check([f"asks/{r}"])]
        raise WorkerError(
            f"Rank {self.rank} waited {seconds:g} s for ranks {absent or missing} of {self.size}."
            "\nEvery rank must be started, and make the same accelerated calls. For a call that "
            "one rank makes alone, give num_processes=1."
        )

    def _publish(self, topic: str, value: Any) -> list[Any]:
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(value))
        self._store.wait(keys, datetime.timedelta(seconds=_STEP_SECONDS))
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def _connect_peers(self, on_failure: contextlib.ExitStack) -> dict[int, socket.socket]:
        """Each rank connects to the lower ones, and listens only until the higher have come."""
        sockets: dict[int, socket.socket] = {}
        with contextlib.ExitStack() as stack:
            tcp_listener = stack.enter_context(addresses.listen(self._address))
            unix_listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            name = f"\0nano_accel-{secrets.token_hex(16)}"
            if len(self.host_ranks) > 1:
                unix_listener.bind(name)
                unix_listener.listen(socket.SOMAXCONN)
            endpoints = self._publish("endpoint", (name, tcp_listener.getsockname()[:2]))
            for rank, (name, address) in enumerate(endpoints[: self.rank]):
                if rank in self.host_ranks:
                    sockets[rank] = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                    sockets[rank].connect(name)
                else:
                    end = socket.create_connection(tuple(address), _STEP_SECONDS)
                    sockets[rank] = on_failure.enter_context(end)
                sockets[rank].sendall(f"{self._session}{self.rank:08}".encode())
            for rank in range(self.rank + 1, self.size):
                end = accept(
                    unix_listener if rank in self.host_ranks else tcp_listener, self._session
                )
                sockets[int(on_failure.enter_context(end).recv(8, socket.MSG_WAITALL))] = end
        return {
            rank: channel.own(end if rank in self.host_ranks else enable_keepalive(end))
            for rank, end in sockets.items()
        }

    def _share(self, sockets: dict[int, socket.socket]) -> list[int]:
        """The host's slots, its ledger of saved files, and its copy of what a caller sends."""
        first, *others = self.host_ranks
        if self.rank != first:
            descriptors = socket.recv_fds(sockets[first], 1, 3)[1]
            if not descriptors:
                raise ConnectionError(f"rank {first} has ended")
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            return descriptors
        descriptors = [
            cluster_transport.HostSlots.create(len(self.host_ranks)),
            memfd.create(),
            memfd.create(),
        ]
        for rank in others:
            socket.send_fds(sockets[rank], [b"."], descriptors)
        return descriptors


def store_at(rank_info: RankInfo, seconds: float) -> Any:
    """The rendezvous store, which `init_process_group` can use too, before or after."""
    serves = rank_info.rank == 0 and not rank_info.store_is_running
    deadline = time.monotonic() + seconds
    try:
        # PyTorch would retry by itself, but deaf to Ctrl-C, and with a stack trace each time.
        while not serves and not _is_reachable(rank_info, last_try=time.monotonic() > deadline):
            time.sleep(10 * _POLL_SECONDS)
        timeout = datetime.timedelta(seconds=RENDEZVOUS_SECONDS)
        return dist.TCPStore(
            rank_info.address,
            rank_info.port,
            None,
            serves,
            timeout,
            wait_for_workers=False,
            multi_tenant=True,
        )
    except (OSError, dist.DistError) as error:
        raise WorkerError(
            f"Rank {rank_info.rank} could not {'open' if serves else 'reach'} the rendezvous at "
            f"{rank_info.address}, port {rank_info.port}: {error}\n"
            "MASTER_ADDR must name rank 0's host, and MASTER_PORT a free port there."
        ) from error


def _is_reachable(rank_info: RankInfo, last_try: bool) -> bool:
    try:
        socket.create_connection((rank_info.address, rank_info.port), 2).close()
    except OSError:
        if last_try:
            raise
        return False
    return True


def accept(listener: socket.socket, secret: str, seconds: float = _STEP_SECONDS) -> socket.socket:
    """The next client that sends `secret`. A health probe or a port scan is disconnected."""
    deadline = time.monotonic() + seconds
    while True:
        listener.settimeout(max(deadline - time.monotonic(), 0.001))
        end, received = listener.accept()[0], b""
        end.settimeout(_STEP_SECONDS / 5)
        with contextlib.suppress(OSError):
            while len(received) < len(secret) and (more := end.recv(len(secret) - len(received))):
                received += more
        if secrets.compare_digest(received, secret.encode()):
            return channel.own(end)
        end.close()
