"""Has an optimizer step only this worker's shard of an embedding table."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nano_accel.distributed.split.embeddings import guard, obstacles
from nano_accel.distributed.split.embeddings.lookup import sparse_rows
from nano_accel.distributed.split.embeddings.owners import Owners
from nano_accel.distributed.split.embeddings.shards import ShardedStorage, Table, untouched_zeros
from nano_accel.system import torch_private


@contextlib.contextmanager
def sharded_step(owners: Owners, optimizer: Optimizer, has_closure: bool) -> Iterator[None]:
    tables = {id(table.weight): table for table in owners.tables if table.is_split}
    places = [
        (tables[id(parameter)], group, place)
        for group in optimizer.param_groups
        for place, parameter in enumerate(group["params"])
        if id(parameter) in tables
    ]
    for table, group, _ in places:
        grad = table.weight.grad
        why = obstacles.in_optimizer(optimizer, group, grad is not None and grad.is_sparse)
        if why or has_closure or torch_private.has_step_hooks(optimizer):
            owners.unshard([table], why or "the optimizer's step has a closure or a global hook")
    places = [place for place in places if place[0].weight.grad is not None]
    owners.agree_to_write((table for table, *_ in places), f"{type(optimizer).__name__}.step")
    # A subclass would keep the fused kernels from a table that is replicated again.
    guard.unmark(storage for storage in owners.storages.values() if not storage.table.is_split)
    with contextlib.ExitStack() as stack:
        for table, group, place in places:
            if table.is_split:
                stack.enter_context(_shard_as_parameter(owners, table, optimizer, group, place))
        yield


@contextlib.contextmanager
def _shard_as_parameter(
    owners: Owners, table: Table, optimizer: Optimizer, group: dict[str, Any], place: int
) -> Iterator[None]:
    """The optimizer gets an ordinary parameter that is a view of this worker's shard."""
    weight, state = table.weight, optimizer.state[table.weight]
    views = {
        key: _storage_of(owners, table, state, key).shard
        for key, value in list(state.items())
        if isinstance(value, Tensor) and value.shape == table.shape
    }
    with torch_private.unobserved():
        shard = nn.Parameter(weight.detach()[table.start : table.stop])
        assert weight.grad is not None
        grad = shard.grad = _shard_of(table, weight.grad)
        storage, version = owners.find(weight.grad), torch_private.version(grad)
    if storage and (group.get("foreach") or group.get("nesterov")):
        storage.record_write()  # such a step may write to the gradient
    optimizer.state[shard], group["params"][place] = {**state, **views}, shard
    owners.job.sharded.add(id(shard))
    try:
        if storage and storage.touched is not None:
            with table.idle.declared(grad, storage.touched):
                yield
        else:
            table.idle.forget()
            yield
    finally:
        if storage and torch_private.version(grad) != version:  # a pass has written to it
            storage.record_write()
        owners.job.sharded.discard(id(shard))
        group["params"][place] = weight
        for key, value in optimizer.state.pop(shard).items():
            if not (isinstance(value, Tensor) and value.shape == shard.shape):
                state[key] = value
            elif value is not views.get(key):
                _new(owners, table, state, key, value.dtype).take_over(value)
        if not state:
            del optimizer.state[weight]


def _shard_of(table: Table, grad: Tensor) -> Tensor:
    if not grad.is_sparse:
        return grad.detach()[table.start : table.stop]
    grad = grad.coalesce()
    ids = grad.indices()[0]
    mine, shape = table.owns(ids), (table.stop - table.start, table.shape[1])
    return sparse_rows(ids[mine] - table.start, grad.values()[mine], shape)


def _storage_of(owners: Owners, table: Table, state: dict[str, Any], key: str) -> ShardedStorage:
    """State that was made or loaded whole, inside the function, is sharded now."""
    value = state[key]
    with torch_private.unobserved():
        storage = owners.find(value)
        if storage is not None and storage.table is table and storage.is_all(value):
            return storage
    storage = _new(owners, table, state, key, value.dtype)
    storage.shard.copy_(value.detach()[table.start : table.stop])
    return storage


def _new(
    owners: Owners, table: Table, state: dict[str, Any], key: str, dtype: torch.dtype
) -> ShardedStorage:
    storage = owners.add(table, untouched_zeros(table, dtype))
    table.idle.forget()
    state[key] = guard.mark(storage.tensor.detach(), storage)
    return storage
