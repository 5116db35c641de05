"""Exchanges tensors through shared memory inside each host, and over the network between them."""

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
from nano_accel.distributed.comm.inter_host import Network
from nano_accel.distributed.comm.shm_group import SharedMemoryGroup
from nano_accel.distributed.comm.transport import Cancelled
from nano_accel.errors import WorkerError

# Up to this much data for all its readers, a tensor rides on the round that announces it.
_IN_NOTES_BYTES = 64 << 10
_LOOK_UP_EVERY = datetime.timedelta(seconds=0.1)
# A worker that has left may have done its part first, so the operation gets this long to end.
_GRACE_SECONDS = 5.0


class HierarchicalGroup(Group):
    """The first worker of each host speaks for it, so a tensor crosses each link once.

    Every operation starts with a round of all the workers: a mismatch inside gloo would abort
    the process, and a wait there could not be cancelled.
    """

    overlaps = True

    def __init__(
        self,
        transport: ClusterTransport,
        inside: ClusterTransport,
        hosts: list[list[int]],
        network: Network,
    ) -> None:
        self._links, self._hosts, self._network = transport.links, hosts, network
        self._own = next(ranks for ranks in hosts if transport.rank in ranks)
        self._inside = SharedMemoryGroup(inside) if inside.size > 1 else None
        self._speaks = inside.rank == 0
        self._checked_at: tuple[int, int] | None = None
        self.name = network.backend
        if len(hosts) < transport.size:
            self.name = f"shared memory, and {network.backend} between {len(hosts)} hosts"
        super().__init__(transport)

    def start_all_reduce(
        self, tensors: Sequence[Tensor], purpose: str, scale: float = 1.0
    ) -> Callable[[], None]:
        """`all_reduce`, of copies, while the caller goes on. What it gives writes the results back.

        All the workers call that in the same order, or none does.
        """
        started = []
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            chosen = [tensor.detach() for tensor in tensors if tensor.dtype == dtype]
            self._agree(purpose, chosen)
            self._prepare()
            total = torch.cat([tensor.reshape(-1) for tensor in chosen])
            if self._inside is not None:
                with self.transport.waiting():
                    self._inside.all_reduce([total], purpose)
            started.append(
                (chosen, total, self._network.all_reduce(total) if self._speaks else None)
            )

        def finish() -> None:
            for chosen, total, work in started:
                if work is not None:
                    self._wait(work)
                self._pass_on(total, purpose)
                _copy_out(total, chosen, scale)

        return finish

    def _all_reduce(self, tensors: list[Tensor], purpose: str, scale: float) -> None:
        if not self._fits_in_notes(tensors):
            self.start_all_reduce(tensors, purpose, scale)()
            return
        total, *others = self._swap_in_notes(torch.cat(tensors), tensors, purpose)
        for other in others:
            total += other
        _copy_out(total, tensors, scale)

    def _all_gather(self, parts: list[Tensor], purpose: str) -> None:
        if self._fits_in_notes([max(parts, key=len)]):
            for rank, sent in enumerate(self._swap_in_notes(parts[self.rank], parts, purpose)):
                if rank != self.rank:
                    parts[rank].copy_(sent)
            return
        self._agree(purpose, parts)
        self._prepare()
        if self._inside is not None:
            with self.transport.waiting():
                self._inside.all_gather([parts[rank] for rank in self._own], purpose)
        bundles = []
        for host, ranks in enumerate(self._hosts):
            pieces = [parts[rank] for rank in ranks if len(parts[rank])]
            if pieces:
                data = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
                work = (
                    self._network.broadcast(data.view(torch.uint8), host) if self._speaks else None
                )
                bundles.append((ranks, pieces, data, work))
        for ranks, pieces, data, work in bundles:
            if work is not None:
                self._wait(work)
            if ranks != self._own:
                self._pass_on(data, purpose)
                if len(pieces) > 1:
                    _copy_out(data, pieces)

    def _fits_in_notes(self, tensors: list[Tensor]) -> bool:
        return sum(tensor.nbytes for tensor in tensors) * (self.size - 1) <= _IN_NOTES_BYTES

    def _swap_in_notes(self, own: Tensor, agreed: list[Tensor], purpose: str) -> list[Tensor]:
        amount = f"{sum(map(len, agreed))} of {own.dtype}"
        data = bytearray(tensor_bytes.as_bytes(own))
        notes = self.barrier(f"{purpose} ({amount})", data)
        return [torch.frombuffer(note, dtype=own.dtype) if note else own[:0] for note in notes]

    def _pass_on(self, data: Tensor, purpose: str) -> None:
        """Gives the host's other workers what the first has received."""
        if self._inside is not None:
            with self.transport.waiting():
                self._inside.all_gather([data, *[data[:0]] * (self._inside.size - 1)], purpose)

    def _prepare(self) -> None:
        """A failure may have left an operation that only some hosts began. Then connect anew."""
        moment = self._links.moment
        if self._checked_at != moment:
            counts = self.barrier("checking the network", self._network.started)
            spoken = {counts[ranks[0]] for ranks in self._hosts}
            if self._speaks and (None in spoken or len(spoken) > 1):
                self._network.connect(f"{moment[0]}.{moment[1]}")
            if self._inside is not None:
                self._inside.reset()
            self._checked_at = moment

    def _wait(self, work: Any) -> None:
        links, since, left_at = self._links, time.monotonic(), None
        with self.transport.waiting():
            while not self._has_ended(work):
                links.listen(0)
                now = time.monotonic()
                if left_at is None and links.anyone_has_left():
                    left_at = now
                overdue = left_at is not None and now - left_at > _GRACE_SECONDS
                if self.transport.closed or overdue or links.has_deaths():
                    self._give_up()
                    raise Cancelled
                if links.timeout is not None and now - since > links.timeout:
                    self._give_up()
                    raise WorkerError(
                        f"An exchange between the hosts has taken more than {links.timeout:g} s."
                        "\nIf the network is only slow, raise `timeout`."
                    )

    def _has_ended(self, work: Any) -> bool:
        try:
            work.wait(_LOOK_UP_EVERY)
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            work.wait()
        except RuntimeError as error:
            self._give_up()
            self._links.listen(1.0)  # a death closes gloo's sockets and ours at about one time
            if self._links.lost:
                raise Cancelled from error
            raise WorkerError(f"An exchange between the hosts has failed: {error}") from error
        return True

    def _give_up(self) -> None:
        self._network.started, self.transport.closed = None, True


def _copy_out(flat: Tensor, tensors: Sequence[Tensor], scale: float = 1.0) -> None:
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        if scale == 1:
            tensor.copy_(part.view(tensor.shape))
        else:
            torch.mul(part.view(tensor.shape), scale, out=tensor)
