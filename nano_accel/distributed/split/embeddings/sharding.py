"""Splits tables for the length of a `with` block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nano_accel.distributed.split.embeddings import guard, shard_step
from nano_accel.distributed.split.embeddings.owners import Owners
from nano_accel.distributed.split.embeddings.row_gradients import Delivery
from nano_accel.distributed.split.embeddings.shards import Table, fills_its_storage
from nano_accel.engine.job import Job
from nano_accel.hooks.chain import Order
from nano_accel.system import torch_private
from nano_accel.system.patching import patched

_SCATTERED = "a split table"


@contextlib.contextmanager
def split(job: Job, tables: list[Table]) -> Iterator[None]:
    owners = Owners(job, tables)
    group = owners.group
    job.hooks.backward.add(Order.EMBEDDINGS, Delivery(owners).backward)
    job.hooks.steps.add(Order.EMBEDDINGS, functools.partial(shard_step.stepping, owners))
    job.scattered.add(_SCATTERED)
    try:
        with patched(group, "answer", owners.answer), guard.guarding(owners):
            _scatter(owners)
            yield
    finally:
        job.sharded.difference_update(id(table.weight) for table in tables)
        spreads = [spread for spread in owners.spreads.values() if spread.table.is_split]
        for spread in spreads:
            if job.parts is not None and not job.recast:  # casting back makes other tensors
                job.parts[spread.number] = spread.by_rank()
            else:
                group.all_gather(spread.by_rank(), f"making {spread.table.name} whole")
        job.scattered.discard(_SCATTERED)


def _scatter(owners: Owners) -> None:
    tensors = guard.every_tensor()
    with torch_private.unobserved():
        for table in owners.tables:
            weight = table.weight
            owners.job.sharded.add(id(weight))
            states = (optimizer.state.get(weight, {}) for optimizer in owners.job.optimizers)
            held: list[Any] = [weight, weight.grad, *(v for s in states for v in s.values())]
            for tensor in held:
                fits = tensor is weight or (type(tensor) is Tensor and tensor.shape == table.shape)
                if fits and fills_its_storage(tensor) and not owners.find(tensor):
                    guard.mark(tensor, owners.add(table, tensor))
        for tensor in tensors:
            if spread := owners.find(tensor):
                guard.mark(tensor, spread)
