"""Gives every worker the same batches of a loader."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.split import fingerprint, replicas
from nano_accel.errors import ConfigError
from nano_accel.hooks.loaders import Epoch, Proceed
from nano_accel.system import pytree


def start_epoch(group: Group, proceed: Proceed, loader: DataLoader[Any]) -> Iterator[Any]:
    part = loader.sampler.rank if isinstance(loader.sampler, DistributedSampler) else None
    gathered = group.barrier("starting a loader", (replicas.rng_checksum(), part))
    if len({part for _, part in gathered}) > 1:
        raise ConfigError(
            "A loader with a DistributedSampler gives each worker other batches, but this call "
            "splits each batch.\nGive the loader to `setup`, or remove the sampler."
        )
    replicas.align_generators(group, [checksum for checksum, _ in gathered])
    return Epoch(_same_batches(group, proceed(loader)), loader)


def portable(batch: Any) -> Any:
    """A view would be pickled with all the memory behind it."""
    return pytree.map_tensors(lambda tensor: tensor.clone(), batch)


def _same_batches(group: Group, batches: Iterator[Any]) -> Iterator[Any]:
    """Each worker loads for itself until two disagree. From then on worker 0 loads for all."""
    agreed = True
    while True:
        loads = agreed or group.rank == 0 or group.alone
        try:
            with contextlib.nullcontext() if agreed else group.local():
                batch = [next(batches)] if loads else []
        except StopIteration:
            batch = []
        if agreed and not group.alone:
            agreed = len(set(group.barrier("reading a batch", fingerprint.of_tree(batch)))) == 1
        if not agreed and not group.alone:
            batch = group.broadcast_object(portable(batch), "reading a batch")
            checksums = group.barrier("reading a batch", replicas.rng_checksum())
            replicas.align_generators(group, checksums)
        if not batch:
            return
        yield batch.pop()
