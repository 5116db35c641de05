"""Sends the gradients of looked-up rows to the rows' owners, before `backward` returns."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel import report
from nano_accel.distributed.split.embeddings import guard
from nano_accel.distributed.split.embeddings.lookup import sparse_rows
from nano_accel.distributed.split.embeddings.owners import Owners
from nano_accel.distributed.split.embeddings.shards import ShardedStorage, Table, untouched_zeros
from nano_accel.hooks.backward import Proceed, Request
from nano_accel.system import torch_private

_MAX_TOUCHES = 64


class _Summary(NamedTuple):
    """What one worker has for one table."""

    lookups: int
    rows: int
    rows_of_others: int
    dense: bool
    # Whether the gradient so far is an ordinary tensor, or else a sharded one.
    has_plain: bool
    has_sharded: bool


class RowGradientSync:
    """A table's gradient is the mean over the workers, like any other parameter's."""

    def __init__(self, owners: Owners) -> None:
        self._owners, self._group, self._join = owners, owners.group, owners.job.join
        self._latest: dict[Table, ShardedStorage] = {}
        self._running = False

    def backward(self, proceed: Proceed, request: Request) -> Any:
        owners = self._owners
        ours = [table for table in owners.tables if id(table.weight) in owners.job.sharded]
        if self._running or not ours:
            return proceed(request)
        leaves = set(map(id, request.leaves())) if request.accumulates else set()
        in_graph = [table for table in ours if id(table.weight) in leaves]
        if self._group.alone:
            owners.unshard(in_graph, "backward reached it under `local()`")
            return proceed(request)
        if request.create_graph:
            owners.unshard(in_graph, "backward reached it with create_graph=True")
        # With whole batches, another worker may have used a table that this one has not.
        always = owners.job.mode == report.WHOLE_BATCHES
        if in_graph or (always and request.accumulates):
            self._group.barrier("backward")  # one that lags may still ask to unshard a table
        owners.job.sharded.difference_update(id(t.weight) for t in ours if not t.is_split)
        tables = [table for table in ours if table.is_split]
        if not (tables and request.accumulates):
            return proceed(request)
        self._running = True
        try:
            for table in tables:
                table.pending = []
            result = proceed(request)
            if always or any(table.pending for table in tables):
                with torch_private.unobserved(), torch.no_grad():
                    self._sync(tables)
            return result
        finally:
            self._running = False
            for table in tables:
                table.pending = None

    def _sync(self, tables: list[Table]) -> None:
        owners = self._owners
        summaries, ids, values = zip(*map(self._local_gradient, tables), strict=True)
        in_use = [number for number, storage in owners.storages.items() if storage.aliases]
        gathered = self._group.all_gather_object(
            (summaries, in_use), "the gradients of split tables"
        )
        used = {number for _, numbers in gathered for number in numbers}
        for storage in [*owners.storages.values()]:
            if storage.number in used:
                if self._latest.get(storage.table) is storage and storage.table.weight.grad is None:
                    del self._latest[storage.table]  # the loop has kept the last gradient
            elif self._latest.get(storage.table) is not storage:
                owners.remove(storage)
        for place, table in enumerate(tables):
            each = [entry[0][place] for entry in gathered]
            if not any(summary.lookups for summary in each):
                continue
            dense = any(summary.dense or summary.has_sharded for summary in each)
            if dense and table.is_split and not any(summary.has_plain for summary in each):
                self._to_owners(table, each, ids[place], values[place])
            else:
                self._to_all(table, each, ids[place], values[place], dense)

    def _local_gradient(self, table: Table) -> tuple[_Summary, Tensor, Tensor]:
        pending = table.pending if table.pending and not self._join.is_joined else []
        ids = torch.cat([torch.empty(0, dtype=torch.long), *(each[0] for each in pending)])
        values = torch.cat([table.weight.new_empty(0, table.shape[1]), *(e[1] for e in pending)])
        grad, dense = table.weight.grad, not all(each[2] for each in pending)
        sharded = grad is not None and self._owners.find(grad) is not None
        others = len(ids) - int(table.owns(ids).sum())
        plain = grad is not None and not sharded
        return _Summary(len(pending), len(ids), others, dense, plain, sharded), ids, values

    def _to_owners(
        self, table: Table, summaries: list[_Summary], ids: Tensor, values: Tensor
    ) -> None:
        others = (~table.owns(ids)).nonzero()[:, 0]
        lengths = [summary.rows_of_others for summary in summaries]
        parts = self._all_gather_rows(table, ids[others], values.index_select(0, others), lengths)
        parts[self._group.rank] = ids, values
        grad = table.weight.grad
        storage = self._zeros(table) if grad is None else self._owners.find(grad)
        assert storage is not None
        for ids, values in parts:
            mine = table.owns(ids).nonzero()[:, 0]
            rows = ids[mine] - table.start
            storage.shard.index_add_(
                0, rows, values.index_select(0, mine).div_(self._join.active(self._group))
            )
            known = storage.touched is not None and len(storage.touched) < _MAX_TOUCHES
            storage.touched = [*(storage.touched or ()), rows] if known else None

    def _to_all(
        self, table: Table, summaries: list[_Summary], ids: Tensor, values: Tensor, dense: bool
    ) -> None:
        """A sparse gradient is as small as the batch, so every worker gets all of it."""
        if any(summary.has_sharded for summary in summaries):
            self._owners.unshard_collectively(table, "only some workers replaced its gradient")
        parts = self._all_gather_rows(table, ids, values, [summary.rows for summary in summaries])
        ids, values = (torch.cat(each) for each in zip(*parts, strict=True))
        new = sparse_rows(ids, values / self._join.active(self._group), table.shape).coalesce()
        grad = table.weight.grad
        if grad is not None and not grad.is_sparse:
            grad.add_(new)
        else:
            new = new if grad is None else grad + new
            table.weight.grad = new.to_dense() if dense else new

    def _all_gather_rows(
        self, table: Table, ids: Tensor, values: Tensor, lengths: list[int]
    ) -> list[tuple[Tensor, Tensor]]:
        purpose = f"the gradient of {table.name}"
        both = (self._owners.all_gather(tensor, lengths, purpose) for tensor in (ids, values))
        return list(zip(*both, strict=True))

    def _zeros(self, table: Table) -> ShardedStorage:
        """A new gradient. In the last one's memory, only the rows that it touched need clearing."""
        storage = self._latest.get(table)
        if storage is None:
            storage = self._owners.add(table, untouched_zeros(table, table.weight.dtype))
        elif storage.touched is None:
            storage.shard.zero_()
        elif storage.touched:
            storage.shard.index_fill_(0, torch.cat(storage.touched), 0)
        storage.touched, self._latest[table] = [], storage
        table.weight.grad = guard.mark(storage.tensor.detach(), storage)
        return storage
