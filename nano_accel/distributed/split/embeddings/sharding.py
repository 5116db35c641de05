"""Shards embedding tables for the length of a `with` block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nano_accel.distributed.split.embeddings import guard, shard_step
from nano_accel.distributed.split.embeddings.owners import SCATTERED, Owners
from nano_accel.distributed.split.embeddings.row_gradients import RowGradientSync
from nano_accel.distributed.split.embeddings.shards import Table, fills_its_storage
from nano_accel.engine.job import Job
from nano_accel.hooks.chain import Order
from nano_accel.system import torch_private
from nano_accel.system.patching import patched


@contextlib.contextmanager
def split(job: Job, tables: list[Table]) -> Iterator[None]:
    owners = Owners(job, tables)
    group = owners.group
    job.hooks.backward.add(Order.EMBEDDINGS, RowGradientSync(owners).backward)
    job.hooks.steps.add(Order.EMBEDDINGS, functools.partial(shard_step.sharded_step, owners))
    job.scattered.add(SCATTERED)
    try:
        with patched(group, "answer", owners.serve), guard.guarding(owners):
            _scatter(owners)
            yield
    finally:
        job.sharded.difference_update(id(table.weight) for table in tables)
        storages = [storage for storage in owners.storages.values() if storage.table.is_split]
        for storage in storages:
            if job.parts is not None and not job.recast:  # casting back makes other tensors
                job.parts[storage.number] = storage.by_rank()
            else:
                group.all_gather(storage.by_rank(), f"making {storage.table.name} whole")
        job.scattered.discard(SCATTERED)
        job.gathered.discard(SCATTERED)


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
            if storage := owners.find(tensor):
                guard.mark(tensor, storage)
