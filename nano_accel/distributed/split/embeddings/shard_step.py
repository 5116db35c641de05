"""Has an optimizer step only this worker's rows of a split table."""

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
from nano_accel.distributed.split.embeddings.shards import Spread, Table, untouched_zeros
from nano_accel.system import torch_private


@contextlib.contextmanager
def stepping(owners: Owners, optimizer: Optimizer, has_closure: bool) -> Iterator[None]:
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
        if why or has_closure or torch_private.has_global_step_hooks(1):
            owners.join([table], why or "the optimizer's step has a closure or a global hook")
    places = [place for place in places if place[0].weight.grad is not None]
    owners.agree_to_write((table for table, *_ in places), f"{type(optimizer).__name__}.step")
    # A subclass would keep the fused kernels from a table that is whole again.
    guard.unmark(spread for spread in owners.spreads.values() if not spread.table.is_split)
    with contextlib.ExitStack() as stack:
        for table, group, place in places:
            if table.is_split:
                stack.enter_context(_standing_in(owners, table, optimizer, group, place))
        yield


@contextlib.contextmanager
def _standing_in(
    owners: Owners, table: Table, optimizer: Optimizer, group: dict[str, Any], place: int
) -> Iterator[None]:
    """The optimizer gets an ordinary parameter that is a view of the own rows."""
    weight, state = table.weight, optimizer.state[table.weight]
    views = {
        key: _spread_of(owners, table, state, key).own
        for key, value in list(state.items())
        if isinstance(value, Tensor) and value.shape == table.shape
    }
    with torch_private.unobserved():
        stand_in = nn.Parameter(weight.detach()[table.start : table.stop])
        assert weight.grad is not None
        grad = stand_in.grad = _own_rows(table, weight.grad)
        spread, version = owners.find(weight.grad), torch_private.version(grad)
    if spread and (group.get("foreach") or group.get("nesterov")):
        spread.note_write()  # such a step may write to the gradient
    optimizer.state[stand_in], group["params"][place] = {**state, **views}, stand_in
    owners.job.sharded.add(id(stand_in))
    try:
        if spread and spread.touched is not None:
            with table.idle.declared(grad, spread.touched):
                yield
        else:
            table.idle.forget()
            yield
    finally:
        if spread and torch_private.version(grad) != version:  # a pass has written to it
            spread.note_write()
        owners.job.sharded.discard(id(stand_in))
        group["params"][place] = weight
        for key, value in optimizer.state.pop(stand_in).items():
            if not (isinstance(value, Tensor) and value.shape == stand_in.shape):
                state[key] = value
            elif value is not views.get(key):
                _new(owners, table, state, key, value.dtype).take_over(value)
        if not state:
            del optimizer.state[weight]


def _own_rows(table: Table, grad: Tensor) -> Tensor:
    if not grad.is_sparse:
        return grad.detach()[table.start : table.stop]
    grad = grad.coalesce()
    ids = grad.indices()[0]
    mine, shape = table.owns(ids), (table.stop - table.start, table.shape[1])
    return sparse_rows(ids[mine] - table.start, grad.values()[mine], shape)


def _spread_of(owners: Owners, table: Table, state: dict[str, Any], key: str) -> Spread:
    """State that was made or loaded whole, inside the function, is split now."""
    value = state[key]
    with torch_private.unobserved():
        spread = owners.find(value)
        if spread is not None and spread.table is table and spread.is_all(value):
            return spread
    spread = _new(owners, table, state, key, value.dtype)
    spread.own.copy_(value.detach()[table.start : table.stop])
    return spread


def _new(
    owners: Owners, table: Table, state: dict[str, Any], key: str, dtype: torch.dtype
) -> Spread:
    spread = owners.add(table, untouched_zeros(table, dtype))
    table.idle.forget()
    state[key] = guard.mark(spread.tensor.detach(), spread)
    return spread
