"""Requests to the workers that own a sharded table's rows, and the code that serves them.

A worker serves in whatever collective it is waiting in, so one may look rows up or save the model
alone. No row changes until all have agreed to change it, so no reply is ahead of its requester.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.distributed.split.embeddings.shards import ShardedStorage, Table
from nano_accel.engine.job import Job
from nano_accel.errors import NanoAccelError
from nano_accel.system import torch_private, usercode

SCATTERED = "a split table"
_PIECE_BYTES = 8 << 20


class _Request(NamedTuple):
    kind: str
    # The number of a `ShardedStorage`; for "write" and "unshard", the indices of some tables.
    target: Any
    detail: Any


class Owners:
    """This worker's access to the sharded tables, as a requester and as an owner."""

    def __init__(self, job: Job, tables: list[Table]) -> None:
        assert job.group is not None
        self.job, self.group, self.tables = job, job.group, tables
        # All the workers add and remove these together, so the numbers agree.
        self.storages: dict[int, ShardedStorage] = {}
        self._by_address: dict[int, ShardedStorage] = {}
        self._numbers = itertools.count()
        self._wanted = torch.empty(0, dtype=torch.long)
        self._home = os.getpid(), threading.get_ident()

    def add(self, table: Table, tensor: Tensor) -> ShardedStorage:
        storage = ShardedStorage(next(self._numbers), table, tensor)
        storage.drop_others(0, len(tensor))
        self.storages[storage.number] = self._by_address[storage.tensor.data_ptr()] = storage
        return storage

    def remove(self, storage: ShardedStorage) -> None:
        del self.storages[storage.number], self._by_address[storage.tensor.data_ptr()]

    def find(self, tensor: Tensor) -> ShardedStorage | None:
        """The storage that `tensor` is a view of, if its table is still sharded."""
        try:
            storage = self._by_address.get(tensor.untyped_storage().data_ptr())
        except RuntimeError:  # sparse tensors and many subclasses have no storage
            return None
        return storage if storage is not None and storage.table.is_split else None

    def rows(self, storage: ShardedStorage, ids: Tensor) -> Tensor:
        """A copy of the rows with these numbers, which must be in order."""
        edges = torch.searchsorted(ids, torch.tensor(storage.table.bounds))
        self._wanted = ids
        return self._request("rows", storage.number, edges.diff().tolist())

    def reduce(self, storage: ShardedStorage, order: float | None) -> Tensor:
        """The norm of that order, or for None the sum."""
        return self._request("reduce", storage.number, order)

    @contextlib.contextmanager
    def gathered_rows(self, storage: ShardedStorage, start: int, stop: int) -> Iterator[None]:
        """Inside, these rows hold their owners' values here too."""
        storage.table.whole_reads += stop - start == len(storage.tensor)
        try:
            self._request("range", storage.number, (start, stop))
            yield
        finally:
            if storage.table.is_split:
                with torch_private.unobserved():
                    storage.drop_others(start, stop)

    def agree_to_write(self, tables: Iterable[Table], what: str) -> None:
        """Waits until every worker is about to make this change. Otherwise it unshards."""
        indices = self._indices(tables)
        while indices and not self._request("write", indices, what):
            pass

    def unshard(self, tables: Iterable[Table], why: str) -> None:
        """Replicates these tables on every worker, for the rest of the call."""
        if indices := self._indices(tables):
            line = usercode.current_line()
            self._request("unshard", indices, f"{why} ({line[-500:]})" if line else why)

    def unshard_collectively(self, table: Table, why: str) -> None:
        """`unshard`, where all the workers are known to do it together."""
        if table.is_split:
            for storage in self.storages.values():
                if storage.table is table:
                    self.group.all_gather(storage.by_rank(), f"making {table.name} whole")
            table.unsharded_because = why
            if not any(each.is_split for each in self.tables):
                self.job.gathered.add(SCATTERED)

    def all_gather(self, own: Tensor, lengths: Sequence[int], purpose: str) -> list[Tensor]:
        """Every worker's tensor, given their lengths."""
        parts = [own.new_empty(length, *own.shape[1:]) for length in lengths]
        parts[self.group.rank] = own.contiguous()
        if any(lengths):
            self.group.all_gather(parts, purpose)
        return parts

    def serve(self, requests: list[_Request | None]) -> Any:
        """Runs on all the workers at once. Gives the reply to this one's request."""
        mine, result = requests[self.group.rank], None
        asked = [request for request in requests if request is not None]
        with torch_private.unobserved(), torch.no_grad():
            for number in dict.fromkeys(q.target for q in asked if q.kind == "rows"):
                counts = [q.detail if q and q[:2] == ("rows", number) else None for q in requests]
                rows = self._send_rows(self.storages[number], counts)
                result = result if rows is None else rows
            for request in dict.fromkeys(q for q in asked if q.kind != "rows"):
                if request.kind == "reduce":
                    total = self._reduce_shards(self.storages[request.target], request.detail)
                    result = total if request == mine else result
                elif request.kind == "range":
                    start, stop = request.detail
                    self._send_range(self.storages[request.target], start, stop, request == mine)
                elif request.kind == "unshard":
                    for index in request.target:
                        self.unshard_collectively(self.tables[index], request.detail)
            if any(request.kind != "write" for request in asked):
                return result  # the others may yet come to the same write
            if len(set(requests)) > 1:
                for request in asked:
                    for index in request.target:
                        why = f"only some workers changed it, with {request.detail}"
                        self.unshard_collectively(self.tables[index], why)
            return True

    def _indices(self, tables: Iterable[Table]) -> tuple[int, ...]:
        return tuple(sorted({self.tables.index(table) for table in tables if table.is_split}))

    def _request(self, kind: str, target: Any, detail: Any) -> Any:
        if (os.getpid(), threading.get_ident()) != self._home:
            raise NanoAccelError(
                "A table that shard_embeddings has split was used from another thread or process, "
                "which can't reach the other workers' rows.\nGive that one a copy, such as "
                "`copy.deepcopy(model)`, or leave the table out of shard_embeddings."
            )
        return self.group.ask(_Request(kind, target, detail))

    def _send_rows(self, storage: ShardedStorage, asked: list[list[int] | None]) -> Tensor | None:
        """`asked[a][o]` is how many rows worker `a` wants of owner `o`."""
        rank, size = self.group.rank, self.group.size
        purpose = f"looking up rows of {storage.table.name}"
        counts = [each or [0] * size for each in asked]
        wanted = list(self._wanted[: sum(counts[rank])].split(counts[rank]))
        own_rows = storage.tensor.index_select(0, wanted[rank])
        wanted[rank] = wanted[rank][:0]
        counts = [[n * (a != o) for o, n in enumerate(each)] for a, each in enumerate(counts)]
        ids = self.all_gather(torch.cat(wanted), [sum(each) for each in counts], purpose)
        for_me = torch.cat([part.split(n)[rank] for part, n in zip(ids, counts, strict=True)])
        given = list(zip(*counts, strict=True))
        rows = self.all_gather(storage.tensor.index_select(0, for_me), [*map(sum, given)], purpose)
        if asked[rank] is None:
            return None
        mine = [part.split(n)[rank] for part, n in zip(rows, given, strict=True)]
        mine[rank] = own_rows
        return torch.cat(mine)

    def _reduce_shards(self, storage: ShardedStorage, order: float | None) -> Tensor:
        def reduce(values: Tensor, order: float | None) -> Tensor:
            return values.sum() if order is None else torch.linalg.vector_norm(values, order)

        own = reduce(storage.shard, order).item() if len(storage.shard) else None
        each = self.group.barrier(f"adding up {storage.table.name}", own)
        values = torch.tensor([value for value in each if value is not None], dtype=torch.float64)
        return reduce(values, order or None).to(storage.tensor.dtype)  # order 0 counts

    def _send_range(self, storage: ShardedStorage, start: int, stop: int, receives: bool) -> None:
        """In pieces, so that those who only send never hold more than their own rows."""
        edges = [min(max(edge, start), stop) for edge in storage.table.bounds]
        held = [storage.tensor[low:high] for low, high in itertools.pairwise(edges)]
        step = max(1, _PIECE_BYTES // storage.tensor[0].nbytes)
        for first in range(0, max(map(len, held)), step):
            parts = [rows[first : first + step] for rows in held]
            if not receives:
                rank = self.group.rank
                parts = [p if r == rank else torch.empty_like(p) for r, p in enumerate(parts)]
            self.group.all_gather(parts, f"reading {storage.table.name}")
