"""Has each worker load only its share of an expensive dataset."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nano_accel import report, torch_private
from nano_accel.hooks.loaders import Proceed
from nano_accel.job import Job
from nano_accel.parallel.loading import SharedLoader
from nano_accel.passes import loader as batched
from nano_accel.passes.base import Automatic


class SharedLoading(Automatic):
    name = "shared_loading"

    def skip_reason(self, job: Job) -> str | None:
        if job.mode != report.SPLIT or job.group is None:
            return "each process loads only its own batches"
        reasons = [_obstacle(loader) for loader in job.loaders]
        return reasons[0] if reasons and all(reasons) else None

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        known: weakref.WeakKeyDictionary[DataLoader[Any], SharedLoader]
        known = weakref.WeakKeyDictionary()

        def start_epoch(proceed: Proceed, loader: DataLoader[Any]) -> Iterator[Any]:
            iterator, group = proceed(loader), job.group
            assert group is not None
            if not (group.alone or job.hooks.calls.inside or _obstacle(loader)):
                fetch = known.setdefault(loader, SharedLoader(group)).fetch
                torch_private.replace_fetch(
                    iterator, lambda plain: functools.partial(fetch, plain, loader)
                )
            return iterator

        job.hooks.loaders.append(start_epoch)
        yield "workers share the loading where it is slow, draws nothing and changes nothing"


def _obstacle(loader: DataLoader[Any]) -> str | None:
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return "the loader reads a stream, or does not batch"
    if batched.obstacle(loader) is None:
        return "a TensorDataset is quicker to index than to exchange"
    return "the loader has its own worker processes" if loader.num_workers else None
