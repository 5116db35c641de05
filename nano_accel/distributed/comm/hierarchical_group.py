"""Hierarchical collectives: shared memory inside each host, and gloo or oneCCL between hosts."""

from __future__ import annotations

import datetime
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.comm import tensor_bytes
from nano_accel.distributed.comm.cluster_transport import ClusterTransport
from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.comm.inter_host import InterHostGroup
from nano_accel.distributed.comm.shm_group import SharedMemoryGroup
from nano_accel.distributed.comm.transport import Cancelled
from nano_accel.errors import WorkerError

# Up to this much data for all its receivers, a tensor is sent inline, as a barrier's payload.
_INLINE_BYTES = 64 << 10
_POLL_INTERVAL = datetime.timedelta(seconds=0.1)
# A rank that has left may have done its part first, so the collective gets this long to end.
_GRACE_SECONDS = 5.0


class HierarchicalGroup(Group):
    """The first rank of each host is its leader, so a tensor crosses each network link once.

    Every collective starts with a barrier of all the ranks: a mismatch inside gloo would abort
    the process, and a wait there could not be cancelled.
    """

    overlaps = True

    def __init__(
        self,
        transport: ClusterTransport,
        intra_host: ClusterTransport,
        hosts: list[list[int]],
        inter_host: InterHostGroup,
    ) -> None:
        self._tcp, self._hosts, self._inter_host = transport.tcp, hosts, inter_host
        self._own = next(ranks for ranks in hosts if transport.rank in ranks)
        self._intra_host = SharedMemoryGroup(intra_host) if intra_host.size > 1 else None
        self._is_leader = intra_host.rank == 0
        self._checked_at: tuple[int, int] | None = None
        self.name = inter_host.backend
        if len(hosts) < transport.size:
            self.name = f"shared memory, and {inter_host.backend} between {len(hosts)} hosts"
        super().__init__(transport)

    def start_all_reduce(
        self, tensors: Sequence[Tensor], purpose: str, scale: float = 1.0
    ) -> Callable[[], None]:
        """An asynchronous `all_reduce`, of copies. Gives a function that waits and copies back.

        All the ranks call that function in the same order, or none does.
        """
        started = []
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            chosen = [tensor.detach() for tensor in tensors if tensor.dtype == dtype]
            self._check_sizes(purpose, chosen)
            self._ensure_connected()
            total = torch.cat([tensor.reshape(-1) for tensor in chosen])
            if self._intra_host is not None:
                with self.transport.waiting():
                    self._intra_host.all_reduce([total], purpose)
            started.append(
                (chosen, total, self._inter_host.all_reduce(total) if self._is_leader else None)
            )

        def finish() -> None:
            for chosen, total, work in started:
                if work is not None:
                    self._wait(work)
                self._broadcast_in_host(total, purpose)
                _copy_out(total, chosen, scale)

        return finish

    def _all_reduce(self, tensors: list[Tensor], purpose: str, scale: float) -> None:
        if not self._fits_inline(tensors):
            self.start_all_reduce(tensors, purpose, scale)()
            return
        total, *others = self._all_gather_inline(torch.cat(tensors), tensors, purpose)
        for other in others:
            total += other
        _copy_out(total, tensors, scale)

    def _all_gather(self, parts: list[Tensor], purpose: str) -> None:
        if self._fits_inline([max(parts, key=len)]):
            for rank, sent in enumerate(self._all_gather_inline(parts[self.rank], parts, purpose)):
                if rank != self.rank:
                    parts[rank].copy_(sent)
            return
        self._check_sizes(purpose, parts)
        self._ensure_connected()
        if self._intra_host is not None:
            with self.transport.waiting():
                self._intra_host.all_gather([parts[rank] for rank in self._own], purpose)
        bundles = []
        for host, ranks in enumerate(self._hosts):
            pieces = [parts[rank] for rank in ranks if len(parts[rank])]
            if pieces:
                data = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
                work = (
                    self._inter_host.broadcast(data.view(torch.uint8), host)
                    if self._is_leader
                    else None
                )
                bundles.append((ranks, pieces, data, work))
        for ranks, pieces, data, work in bundles:
            if work is not None:
                self._wait(work)
            if ranks != self._own:
                self._broadcast_in_host(data, purpose)
                if len(pieces) > 1:
                    _copy_out(data, pieces)

    def _fits_inline(self, tensors: list[Tensor]) -> bool:
        return sum(tensor.nbytes for tensor in tensors) * (self.size - 1) <= _INLINE_BYTES

    def _all_gather_inline(self, own: Tensor, agreed: list[Tensor], purpose: str) -> list[Tensor]:
        amount = f"{sum(map(len, agreed))} of {own.dtype}"
        data = bytearray(tensor_bytes.as_bytes(own))
        payloads = self.barrier(f"{purpose} ({amount})", data)
        return [
            torch.frombuffer(payload, dtype=own.dtype) if payload else own[:0]
            for payload in payloads
        ]

    def _broadcast_in_host(self, data: Tensor, purpose: str) -> None:
        """Broadcasts what the leader has received to the other ranks of its host."""
        if self._intra_host is not None:
            with self.transport.waiting():
                self._intra_host.all_gather(
                    [data, *[data[:0]] * (self._intra_host.size - 1)], purpose
                )

    def _ensure_connected(self) -> None:
        """Reconnects the leaders if a failure has left a collective that only some hosts began."""
        generation = self._tcp.generation
        if self._checked_at != generation:
            counts = self.barrier("checking the network", self._inter_host.started)
            leader_counts = {counts[ranks[0]] for ranks in self._hosts}
            if self._is_leader and (None in leader_counts or len(leader_counts) > 1):
                self._inter_host.connect(f"{generation[0]}.{generation[1]}")
            if self._intra_host is not None:
                self._intra_host.reset()
            self._checked_at = generation

    def _wait(self, work: Any) -> None:
        tcp, since, left_at = self._tcp, time.monotonic(), None
        with self.transport.waiting():
            while not self._has_ended(work):
                tcp.poll(0)
                now = time.monotonic()
                if left_at is None and tcp.anyone_has_left():
                    left_at = now
                overdue = left_at is not None and now - left_at > _GRACE_SECONDS
                if self.transport.closed or overdue or tcp.has_deaths():
                    self._abort()
                    raise Cancelled
                if tcp.timeout is not None and now - since > tcp.timeout:
                    self._abort()
                    raise WorkerError(
                        f"A collective between the hosts has taken more than {tcp.timeout:g} s."
                        "\nIf the network is only slow, raise `timeout`."
                    )

    def _has_ended(self, work: Any) -> bool:
        try:
            work.wait(_POLL_INTERVAL)
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            work.wait()
        except RuntimeError as error:
            self._abort()
            self._tcp.poll(1.0)  # a death closes gloo's sockets and ours at about one time
            if self._tcp.lost:
                raise Cancelled from error
            raise WorkerError(f"A collective between the hosts has failed: {error}") from error
        return True

    def _abort(self) -> None:
        self._inter_host.started, self.transport.closed = None, True


def _copy_out(flat: Tensor, tensors: Sequence[Tensor], scale: float = 1.0) -> None:
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        if scale == 1:
            tensor.copy_(part.view(tensor.shape))
        else:
            torch.mul(part.view(tensor.shape), scale, out=tensor)
