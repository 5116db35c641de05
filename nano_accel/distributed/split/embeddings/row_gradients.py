"""Takes the gradients of looked-up rows to the rows' owners, before `backward` returns."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel import report
from nano_accel.distributed.split.embeddings import guard
from nano_accel.distributed.split.embeddings.lookup import sparse_rows
from nano_accel.distributed.split.embeddings.owners import Owners
from nano_accel.distributed.split.embeddings.shards import Spread, Table, untouched_zeros
from nano_accel.hooks.backward import Proceed, Request
from nano_accel.system import torch_private

_MOST_TOUCHES = 64


class _Share(NamedTuple):
    """What one worker has for one table."""

    lookups: int
    rows: int
    rows_of_others: int
    dense: bool
    # Whether the gradient so far is an ordinary tensor, or else a spread one.
    has_plain: bool
    has_spread: bool


class Delivery:
    """A table's gradient is the mean over the workers, like any other parameter's."""

    def __init__(self, owners: Owners) -> None:
        self._owners, self._group, self._join = owners, owners.group, owners.job.join
        self._latest: dict[Table, Spread] = {}
        self._running = False

    def backward(self, proceed: Proceed, request: Request) -> Any:
        owners = self._owners
        ours = [table for table in owners.tables if id(table.weight) in owners.job.sharded]
        if self._running or not ours:
            return proceed(request)
        leaves = set(map(id, request.leaves())) if request.accumulates else set()
        reached = [table for table in ours if id(table.weight) in leaves]
        if self._group.alone:
            owners.join(reached, "backward reached it under `local()`")
            return proceed(request)
        if request.create_graph:
            owners.join(reached, "backward reached it with create_graph=True")
        # With whole batches, another worker may have used a table that this one has not.
        always = owners.job.mode == report.WHOLE_BATCHES
        if reached or (always and request.accumulates):
            self._group.barrier("backward")  # one that lags may still ask to make a table whole
        owners.job.sharded.difference_update(id(t.weight) for t in ours if not t.is_split)
        tables = [table for table in ours if table.is_split]
        if not (tables and request.accumulates):
            return proceed(request)
        self._running = True
        try:
            for table in tables:
                table.owed = []
            result = proceed(request)
            if always or any(table.owed for table in tables):
                with torch_private.unobserved(), torch.no_grad():
                    self._deliver(tables)
            return result
        finally:
            self._running = False
            for table in tables:
                table.owed = None

    def _deliver(self, tables: list[Table]) -> None:
        owners = self._owners
        shares, ids, values = zip(*map(self._share, tables), strict=True)
        in_use = [number for number, spread in owners.spreads.items() if spread.aliases]
        notes = self._group.all_gather_object((shares, in_use), "the gradients of split tables")
        used = {number for _, numbers in notes for number in numbers}
        for spread in [*owners.spreads.values()]:
            if spread.number in used:
                if self._latest.get(spread.table) is spread and spread.table.weight.grad is None:
                    del self._latest[spread.table]  # the loop has kept the last gradient
            elif self._latest.get(spread.table) is not spread:
                owners.remove(spread)
        for place, table in enumerate(tables):
            each = [note[0][place] for note in notes]
            if not any(share.lookups for share in each):
                continue
            dense = any(share.dense or share.has_spread for share in each)
            if dense and table.is_split and not any(share.has_plain for share in each):
                self._to_owners(table, each, ids[place], values[place])
            else:
                self._to_all(table, each, ids[place], values[place], dense)

    def _share(self, table: Table) -> tuple[_Share, Tensor, Tensor]:
        owed = table.owed if table.owed and not self._join.is_joined else []
        ids = torch.cat([torch.empty(0, dtype=torch.long), *(each[0] for each in owed)])
        values = torch.cat([table.weight.new_empty(0, table.shape[1]), *(e[1] for e in owed)])
        grad, dense = table.weight.grad, not all(each[2] for each in owed)
        spread = grad is not None and self._owners.find(grad) is not None
        others = len(ids) - int(table.owns(ids).sum())
        plain = grad is not None and not spread
        return _Share(len(owed), len(ids), others, dense, plain, spread), ids, values

    def _to_owners(self, table: Table, shares: list[_Share], ids: Tensor, values: Tensor) -> None:
        others = (~table.owns(ids)).nonzero()[:, 0]
        lengths = [share.rows_of_others for share in shares]
        parts = self._exchange(table, ids[others], values.index_select(0, others), lengths)
        parts[self._group.rank] = ids, values
        grad = table.weight.grad
        spread = self._zeros(table) if grad is None else self._owners.find(grad)
        assert spread is not None
        for ids, values in parts:
            mine = table.owns(ids).nonzero()[:, 0]
            rows = ids[mine] - table.start
            spread.own.index_add_(
                0, rows, values.index_select(0, mine).div_(self._join.active(self._group))
            )
            known = spread.touched is not None and len(spread.touched) < _MOST_TOUCHES
            spread.touched = [*(spread.touched or ()), rows] if known else None

    def _to_all(
        self, table: Table, shares: list[_Share], ids: Tensor, values: Tensor, dense: bool
    ) -> None:
        """A sparse gradient is as small as the batch, so every worker gets all of it."""
        if any(share.has_spread for share in shares):
            self._owners.make_whole(table, "only some workers replaced its gradient")
        parts = self._exchange(table, ids, values, [share.rows for share in shares])
        ids, values = (torch.cat(each) for each in zip(*parts, strict=True))
        new = sparse_rows(ids, values / self._join.active(self._group), table.shape).coalesce()
        grad = table.weight.grad
        if grad is not None and not grad.is_sparse:
            grad.add_(new)
        else:
            new = new if grad is None else grad + new
            table.weight.grad = new.to_dense() if dense else new

    def _exchange(
        self, table: Table, ids: Tensor, values: Tensor, lengths: list[int]
    ) -> list[tuple[Tensor, Tensor]]:
        purpose = f"the gradient of {table.name}"
        both = (self._owners.gather(tensor, lengths, purpose) for tensor in (ids, values))
        return list(zip(*both, strict=True))

    def _zeros(self, table: Table) -> Spread:
        """A new gradient. In the last one's memory, only the rows that it touched need clearing."""
        spread = self._latest.get(table)
        if spread is None:
            spread = self._owners.add(table, untouched_zeros(table, table.weight.dtype))
        elif spread.touched is None:
            spread.own.zero_()
        elif spread.touched:
            spread.own.index_fill_(0, torch.cat(spread.touched), 0)
        spread.touched, self._latest[table] = [], spread
        table.weight.grad = guard.mark(spread.tensor.detach(), spread)
        return spread
