"""Connects the ranks that have met at PyTorch's store, and gives them a `Group`."""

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
from nano_accel.distributed.comm.inter_host import Network
from nano_accel.distributed.comm.shm_group import SharedMemoryGroup
from nano_accel.distributed.comm.tcp_transport import TcpTransport, watch
from nano_accel.distributed.ddp.transfer import channel
from nano_accel.distributed.launch.cluster import addresses
from nano_accel.distributed.launch.cluster.variables import Seat
from nano_accel.errors import WorkerError
from nano_accel.system import cpus

# For a rank to start, which may include pulling an image; and for each step once all are there.
ARRIVAL_SECONDS, _STEP_SECONDS = 1800.0, 25.0
_ASK_EVERY = 0.02


class Connection:
    """This rank's links to all the others, and the memory that it shares with its neighbours."""

    def __init__(self, seat: Seat, store: Any, seconds: float) -> None:
        self.rank, self.size = seat.rank, seat.size
        self._groups: dict[str | None, Group] = {}
        try:
            self._session = self._gather(store, seconds)
            self._store = dist.PrefixStore(f"nano_accel/{self._session}", store)
            card = addresses.host(), addresses.towards([seat.address]), cpus.allowed()
            self.hosts, known, self.masks = zip(*self._publish("card", card), strict=True)
            self.neighbours = self._ranks_on(self.hosts[self.rank])
            # The rendezvous may be at a loopback address for the ranks on its own host.
            self._address = addresses.towards([seat.address, *known])
            with contextlib.ExitStack() as on_failure:
                ends = self._link(on_failure)
                shared, self.ledger, self.arena = self._share(ends)
                on_failure.pop_all()
        except (OSError, dist.DistError) as error:
            raise WorkerError(
                f"Rank {self.rank} could not connect to the others: {error}\nCheck that they are "
                "running, and that the hosts can reach each other on every TCP port."
            ) from error
        self.links, self._memory = TcpTransport(ends), cluster_transport.Memory(shared)
        os.close(shared)

    def group(self, backend: str | None) -> Group:
        """With a backend named, it carries all the tensors: each rank counts as a host."""
        if backend not in self._groups:
            self._groups[backend] = self._group(backend)
        return self._groups[backend]

    def close(self) -> None:
        self.links.close()
        os.close(self.ledger)
        os.close(self.arena)

    def _group(self, backend: str | None) -> Group:
        everyone = list(range(self.size))
        if backend is None and self.neighbours == everyone:
            return SharedMemoryGroup(
                cluster_transport.ClusterTransport(self.links, everyone, self.rank, self._memory)
            )
        own = [self.rank] if backend else self.neighbours
        hosts = [[r] for r in everyone] if backend else list(map(self._ranks_on, self._names()))
        interface = addresses.interface(self._address)
        store = dist.PrefixStore(str(backend), self._store)
        network = Network(backend or "gloo", store, hosts.index(own), len(hosts), interface)
        inside = cluster_transport.ClusterTransport(self.links, own, self.rank, self._memory)
        return HierarchicalGroup(
            cluster_transport.ClusterTransport(self.links, everyone, self.rank, None),
            inside,
            hosts,
            network,
        )

    def _names(self) -> list[str]:
        return list(dict.fromkeys(self.hosts))

    def _ranks_on(self, host: str) -> list[int]:
        return [rank for rank, other in enumerate(self.hosts) if other == host]

    def _gather(self, store: Any, seconds: float) -> str:
        """Waits for every rank, and gives a name that they all know.

        The store may hold the keys of ranks that torchrun has since restarted, so each rank
        believes only an answer to a question that is new.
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
            time.sleep(_ASK_EVERY)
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

    def _link(self, on_failure: contextlib.ExitStack) -> dict[int, socket.socket]:
        """Each rank calls the lower ones. The doors are open only until all have come."""
        ends: dict[int, socket.socket] = {}
        with contextlib.ExitStack() as stack:
            far = stack.enter_context(addresses.listen(self._address))
            near = stack.enter_context(socket.socket(socket.AF_UNIX))
            name = f"\0nano_accel-{secrets.token_hex(16)}"
            if len(self.neighbours) > 1:
                near.bind(name)
                near.listen(socket.SOMAXCONN)
            doors = self._publish("door", (name, far.getsockname()[:2]))
            for rank, (name, address) in enumerate(doors[: self.rank]):
                if rank in self.neighbours:
                    ends[rank] = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                    ends[rank].connect(name)
                else:
                    end = socket.create_connection(tuple(address), _STEP_SECONDS)
                    ends[rank] = on_failure.enter_context(end)
                ends[rank].sendall(f"{self._session}{self.rank:08}".encode())
            for rank in range(self.rank + 1, self.size):
                end = accept(near if rank in self.neighbours else far, self._session)
                ends[int(on_failure.enter_context(end).recv(8, socket.MSG_WAITALL))] = end
        return {
            rank: channel.own(end if rank in self.neighbours else watch(end))
            for rank, end in ends.items()
        }

    def _share(self, ends: dict[int, socket.socket]) -> list[int]:
        """The host's slots, its ledger of saved files, and its copy of what a caller sends."""
        first, *others = self.neighbours
        if self.rank != first:
            descriptors = socket.recv_fds(ends[first], 1, 3)[1]
            if not descriptors:
                raise ConnectionError(f"rank {first} has ended")
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            return descriptors
        descriptors = [
            cluster_transport.Memory.create(len(self.neighbours)),
            memfd.create(),
            memfd.create(),
        ]
        for rank in others:
            socket.send_fds(ends[rank], [b"."], descriptors)
        return descriptors


def store_at(seat: Seat, seconds: float) -> Any:
    """The rendezvous, which `init_process_group` can use too, before or after."""
    serves = seat.rank == 0 and not seat.store_is_running
    deadline = time.monotonic() + seconds
    try:
        # PyTorch would retry by itself, but deaf to Ctrl-C, and with a stack trace each time.
        while not serves and not _answers(seat, last_try=time.monotonic() > deadline):
            time.sleep(10 * _ASK_EVERY)
        timeout = datetime.timedelta(seconds=ARRIVAL_SECONDS)
        return dist.TCPStore(
            seat.address,
            seat.port,
            None,
            serves,
            timeout,
            wait_for_workers=False,
            multi_tenant=True,
        )
    except (OSError, dist.DistError) as error:
        raise WorkerError(
            f"Rank {seat.rank} could not {'open' if serves else 'reach'} the rendezvous at "
            f"{seat.address}, port {seat.port}: {error}\nMASTER_ADDR must name rank 0's host, and "
            "MASTER_PORT a free port there."
        ) from error


def _answers(seat: Seat, last_try: bool) -> bool:
    try:
        socket.create_connection((seat.address, seat.port), 2).close()
    except OSError:
        if last_try:
            raise
        return False
    return True


def accept(door: socket.socket, secret: str, seconds: float = _STEP_SECONDS) -> socket.socket:
    """The next visitor who knows `secret`. A health probe or a port scan is turned away."""
    deadline = time.monotonic() + seconds
    while True:
        door.settimeout(max(deadline - time.monotonic(), 0.001))
        end, said = door.accept()[0], b""
        end.settimeout(_STEP_SECONDS / 5)
        with contextlib.suppress(OSError):
            while len(said) < len(secret) and (more := end.recv(len(secret) - len(said))):
                said += more
        if secrets.compare_digest(said, secret.encode()):
            return channel.own(end)
        end.close()
