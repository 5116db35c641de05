"""`embedding` and `embedding_bag` on a sharded table.

The distinct rows of a batch are fetched into a small table, and PyTorch's own function runs on
that. So every mode and option of it behaves as in the plain call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel.distributed.split.embeddings.owners import Owners
from nano_accel.distributed.split.embeddings.shards import ShardedStorage, Table
from nano_accel.errors import NanoAccelError
from nano_accel.system import autograd, torch_private

FUNCTIONS = torch.nn.functional.embedding, torch.nn.functional.embedding_bag


class BagIndexError(IndexError, RuntimeError):
    """`embedding_bag` raises one or the other, depending on its kernel."""


def is_ordinary(table: Table, ids: Tensor, weight: Tensor, options: dict[str, Any]) -> bool:
    if weight is not table.weight or options.get("max_norm") is not None:
        return False
    if not isinstance(ids, Tensor) or ids.is_nested or torch_private.in_functional_transform():
        return False
    return ids.dtype in (torch.int64, torch.int32)


def run(
    owners: Owners, storage: ShardedStorage, function: Any, ids: Tensor, options: dict[str, Any]
) -> Tensor:
    table, count = storage.table, len(storage.tensor)
    distinct, places = torch.unique(ids, return_inverse=True)
    for end in distinct[[0, -1]].tolist() if len(distinct) else ():
        if not 0 <= end < count:
            kind = IndexError if function is FUNCTIONS[0] else BagIndexError
            raise kind(f"index out of range in self: {table.name} has {count} rows, and got {end}")
    padding = options.get("padding_idx")
    if padding is not None:
        found = (distinct == padding % count).nonzero()
        options = {**options, "padding_idx": int(found) if len(found) else None}
    rows = _Rows.apply(table.weight, owners, storage, distinct.long())
    return function(places.to(ids.dtype), rows, **options)


class _Rows(autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, owners: Owners, storage: ShardedStorage, ids: Tensor
    ) -> Tensor:
        ctx.table, ctx.ids = storage.table, ids
        return owners.rows(storage, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, ids, sparse = ctx.table, ctx.ids, grad.is_sparse
        if sparse:  # it names exactly the rows that the optimizer is to touch
            grad = grad.coalesce()
            ids, grad = ids[grad.indices()[0]], grad.values()
        if table.pending is not None:
            table.pending.append((ids, grad, sparse))
            return None, None, None, None
        if table.is_split:
            raise NanoAccelError(
                f"backward reached {table.name}, which shard_embeddings has split, from another "
                "thread.\nCall it in the function's own thread, or leave the table whole."
            )
        if sparse:
            return sparse_rows(ids, grad, table.shape), None, None, None
        return grad.new_zeros(table.shape).index_add_(0, ids, grad), None, None, None


def sparse_rows(ids: Tensor, values: Tensor, shape: Any) -> Tensor:
    return torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=False)
