"""Loads a share of each batch's samples in each worker, and gathers them before `collate_fn`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from nano_accel.comm.group import Group
from nano_accel.errors import DivergenceError
from nano_accel.parallel import fingerprint, purity, samples

# A batch that loads quicker than this is not worth a look.
LEAST_SECONDS = 0.004
_PURPOSE = "loading a batch"
# A loop that keeps changing the dataset makes watching it too slow.
_MOST_CHANGES = 3


class SharedLoader:
    """One loader's batches: two are timed, one is watched, and then they may be shared.

    Each way gives plain's batch, so the clock never decides a result.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._way: Callable[..., Any] | None = self._time
        self._slow_batches = self._changes = 0
        self._watch: purity.Watch | None = None
        self._roots: tuple[Any, ...] = ()

    def fetch(self, plain: Callable[[Any], Any], loader: DataLoader[Any], indices: Any) -> Any:
        if self._way is None or self._group.alone:
            return plain(indices)
        return self._way(plain, loader, indices)

    def _time(self, plain: Callable[[Any], Any], loader: DataLoader[Any], indices: Any) -> Any:
        rounds, start = self._group.board.rounds, time.perf_counter()
        batch = plain(indices)
        is_slow = time.perf_counter() - start > LEAST_SECONDS
        self._slow_batches += 1
        if not self._all(is_slow and rounds == self._group.board.rounds):
            self._way = None
        elif self._slow_batches == 2:
            self._way = self._try
        return batch

    def _try(self, plain: Callable[[Any], Any], loader: DataLoader[Any], indices: Any) -> Any:
        self._way, watch = None, self._fresh_watch(loader)
        if watch is None:
            self._all(False)
            return plain(indices)
        arrays, start = watch.mark_of_large_arrays(), time.perf_counter()
        loaded = load(loader.dataset, indices)
        gain = (time.perf_counter() - start) * (1 - 1 / self._group.size)
        start = time.perf_counter()
        try:
            is_pure = not (watch.has_drawn() or watch.has_changed())
            samples.unpack(samples.pack(loaded))
        except Exception:
            is_pure = False
        pays = gain > 2 * (time.perf_counter() - start)
        batch = loader.collate_fn(loaded)
        is_pure = is_pure and not (watch.has_changed() or watch.lends_to(batch))
        if self._all(pays and is_pure and arrays == watch.mark_of_large_arrays()):
            self._way = self._share
        return batch

    def _share(self, plain: Callable[[Any], Any], loader: DataLoader[Any], indices: Any) -> Any:
        group, watch = self._group, self._fresh_watch(loader)
        if type(indices) is not list or len(indices) < group.size:
            return plain(indices)
        own, packed = [], None
        if watch is not None:
            start, end = (len(indices) * (group.rank + n) // group.size for n in (0, 1))
            try:
                with group.local():
                    own = load(loader.dataset, indices[start:end])
                if type(own) is list and len(own) == end - start:
                    packed = None if watch.has_drawn() or watch.has_changed() else samples.pack(own)
            except Exception:  # the plain way raises it again, on every worker
                packed = None
        intact = watch is None or packed is not None or watch.undo()
        parts = group.gather_objects((fingerprint.of_tree(indices), packed, intact), _PURPOSE)
        if not all(intact for _, _, intact in parts):
            raise DivergenceError(
                f"{type(loader.dataset).__name__} wrote to a large tensor while each worker was "
                'loading its own samples.\nPass disable=["shared_loading"].'
            )
        if len({mark for mark, _, _ in parts}) > 1 or any(part is None for _, part, _ in parts):
            self._way = None
            return plain(indices)
        each = (own if r == group.rank else samples.unpack(p) for r, (_, p, _) in enumerate(parts))
        return loader.collate_fn([sample for part in each for sample in part])

    def _fresh_watch(self, loader: DataLoader[Any]) -> purity.Watch | None:
        watch = self._watch
        if watch is not None and self._roots[0] is loader.dataset and not watch.has_changed():
            self._changes = 0
            watch.start()
            return watch
        self._changes += 1
        self._roots, self._watch = (loader.dataset, loader.collate_fn), None
        try:
            self._watch = purity.Watch(*self._roots) if self._changes <= _MOST_CHANGES else None
        except purity.Unwatchable:
            return None
        return self._watch

    def _all(self, vote: bool) -> bool:
        return all(self._group.meet(_PURPOSE, vote))


def load(dataset: Any, indices: Any) -> Any:
    """As a `DataLoader` does."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]
