"""Round-robin sharding of a loader: rank r takes batches r, r + N, r + 2N and so on."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nano_accel.distributed.comm.group import Group
from nano_accel.distributed.split.same_batches import portable
from nano_accel.engine.job import Join
from nano_accel.hooks.loaders import Epoch, Proceed

# For each round: how many ranks have a batch of their own, and a function that loads this rank's.
Rounds = Iterator[tuple[int, Any]]


def start_epoch(
    group: Group, join: Join, proceed: Proceed, loader: DataLoader[Any], flush: Callable[[], None]
) -> Iterator[Any]:
    """`flush` averages deferred gradients, which must not mix rounds of different sizes."""
    field = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, field)
    if isinstance(loader.dataset, IterableDataset) or not hasattr(sampler, "__len__"):
        rounds = _from_stream(group, proceed(loader) if group.rank == 0 else iter(()))
    else:
        order = group.broadcast_object(
            list(sampler) if group.rank == 0 else None, "starting a loader"
        )
        own = order[group.rank :: group.size]
        own += order[: len(own) * group.size < len(order)]  # a padding batch for an uneven end
        twin = copy.copy(loader)
        vars(twin).update({field: own, "persistent_workers": False})
        rounds = _from_indices(group, len(order), proceed(twin))
    return Epoch(_own_batches(group, join, rounds, flush), loader)


def _from_indices(group: Group, count: int, batches: Iterator[Any]) -> Rounds:
    for start in range(0, count, group.size):
        yield min(group.size, count - start), batches.__next__


def _from_stream(group: Group, batches: Iterator[Any]) -> Rounds:
    """Only rank 0 reads a stream, so each sample is seen once however it shuffles."""
    while True:
        read = portable(list(itertools.islice(batches, group.size)))
        read = group.broadcast_object(read, "reading a batch")
        if not read:
            return
        yield len(read), functools.partial(read.__getitem__, group.rank % len(read))


def _own_batches(
    group: Group, join: Join, rounds: Rounds, flush: Callable[[], None]
) -> Iterator[Any]:
    for active, load in rounds:
        if active == group.size:
            yield load()
        else:
            flush()
            yield from _uneven_end(group, join, active, load, flush)


def _uneven_end(
    group: Group, join: Join, active: int, load: Any, flush: Callable[[], None]
) -> Iterator[Any]:
    """Uneven inputs, as under DDP's `join`: a rank without a batch waits.

    Only if the others run a collective, as training does and evaluation doesn't, does it run the
    loop once more, on a padding batch that has no weight.
    """

    def any_rank_needs(needed: bool) -> bool:
        return any(group.barrier("the uneven end of a loader", needed))

    join.joined, join.is_joined = group.size - active, group.rank >= active
    try:
        if join.is_joined:
            if any_rank_needs(False):
                yield load()
                flush()
            return
        wake = group.before_next = functools.partial(any_rank_needs, True)
        try:
            yield load()
        except GeneratorExit:  # the loop was left, perhaps by an exception: no time to wait
            if group.before_next is wake:
                group.before_next = functools.partial(any_rank_needs, False)
            raise
        flush()
        if group.before_next is wake:
            group.before_next = None
            any_rank_needs(False)
    finally:
        join.joined, join.is_joined = 0, False
