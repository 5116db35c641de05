"""Indexes a `TensorDataset` once for a batch, instead of once for each sample."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from nano_accel import torch_private
from nano_accel.hooks.loaders import Proceed
from nano_accel.job import Job
from nano_accel.passes.base import Automatic


class BatchedLoader(Automatic):
    """The sampler is left alone, so the order and the random state are plain's."""

    name = "loader"

    def skip_reason(self, job: Job) -> str | None:
        reasons = [obstacle(loader) for loader in job.loaders]
        return reasons[0] if reasons and all(reasons) else None

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        job.hooks.loaders.append(_start_epoch)
        yield "tensor datasets are indexed once a batch"


def _start_epoch(proceed: Proceed, loader: DataLoader[Any]) -> Iterator[Any]:
    iterator = proceed(loader)
    if obstacle(loader) is None:
        torch_private.replace_fetch(iterator, lambda old: functools.partial(_fetch, old, loader))
    return iterator


def obstacle(loader: DataLoader[Any]) -> str | None:
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    plain = getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__
    if not plain or hasattr(dataset, "__getitems__"):
        return f"{type(dataset).__name__} is not a plain TensorDataset"
    assert isinstance(dataset, TensorDataset)
    if not all(type(t) is Tensor and t.layout is torch.strided for t in dataset.tensors):
        return "the dataset's tensors are not plain and dense"
    if loader.collate_fn is not default_collate or loader.batch_sampler is None:
        return "the loader has its own collate_fn, or does not batch"
    return "the loader has its own worker processes" if loader.num_workers else None


def _fetch(plain: Callable[[Any], Any], loader: DataLoader[Any], indices: Any) -> Any:
    dataset: Any = loader.dataset
    try:
        rows = indices
        while type(dataset) is Subset:
            rows, dataset = [dataset.indices[row] for row in rows], dataset.dataset
        chosen = torch.as_tensor(rows)
        return [tensor.index_select(0, chosen).contiguous() for tensor in dataset.tensors]
    except (IndexError, RuntimeError, TypeError, ValueError):
        # Negative or unusual indices: the plain way handles them, or raises the plain error.
        return plain(indices)
