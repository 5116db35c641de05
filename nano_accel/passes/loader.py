"""Indexes a `TensorDataset` once for a batch, and collates other datasets' arrays at once."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from nano_accel.engine.job import Job
from nano_accel.hooks.chain import Order
from nano_accel.hooks.loaders import Proceed
from nano_accel.passes import collate
from nano_accel.passes.interface import Automatic
from nano_accel.system import torch_private


class BatchedLoader(Automatic):
    """The sampler is left alone, so the order and the random state are plain's."""

    name = "loader"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        obstacles = (_obstacle(each) or _data_obstacle(each.dataset) for each in job.loaders)
        reasons = [next(filter(None, obstacles), "no DataLoader was read")]
        count = functools.partial(job.report.count, self.name)

        def start_epoch(proceed: Proceed, loader: DataLoader[Any]) -> Iterator[Any]:
            iterator = proceed(loader)
            if obstacle := _obstacle(loader):
                reasons[0] = obstacle
            elif (dataset := torch_private.batched_dataset(iterator)) is None:
                reasons[0] = "the dataset has no indices"
            elif obstacle := _data_obstacle(dataset):
                reasons[0] = f"{obstacle}, and no sample has a NumPy array"
                torch_private.replace_fetch(iterator, lambda old: _Collating(old, dataset, count))
            else:
                count()
                torch_private.replace_fetch(
                    iterator, lambda old: functools.partial(_fetch, old, dataset)
                )
            return iterator

        job.hooks.loaders.add(Order.BATCHED_LOADER, start_epoch)
        with job.reporting_use(self.name, lambda: reasons[0]):
            yield "tensor datasets are indexed, and arrays are collated, once a batch"


class _Collating:
    """Fetches one epoch's batches. If the first has no array, PyTorch fetches the others."""

    def __init__(
        self, plain: Callable[[Any], Any], dataset: Any, count: Callable[[], None]
    ) -> None:
        self._plain, self._dataset, self._count = plain, dataset, count
        self._has_arrays: bool | None = None

    def __call__(self, indices: Any) -> Any:
        if self._has_arrays is False or _is_observed() or torch_private.function_modes():
            return self._plain(indices)
        several = getattr(self._dataset, "__getitems__", None)
        batch = several(indices) if several else [self._dataset[index] for index in indices]
        if self._has_arrays is None:
            self._has_arrays = type(batch) is list and any(map(collate.has_arrays, batch[:1]))
            if self._has_arrays:
                self._count()
        return collate.collated(batch)


def _is_observed() -> bool:
    """Autocast applies to `stack`."""
    return torch.is_autocast_enabled("cpu") or torch_private.in_dispatch_mode()


def _obstacle(loader: DataLoader[Any]) -> str | None:
    if loader.collate_fn is not default_collate or loader.batch_sampler is None:
        return "the loader has its own collate_fn, or does not batch"
    if torch_private.has_own_iterator(loader):
        return "the loader has its own iterator"
    return "the loader has its own worker processes" if loader.num_workers else None


def _data_obstacle(dataset: Any) -> str | None:
    while type(dataset) is Subset and _is_pytorchs(dataset.__getitems__):
        dataset = dataset.dataset
    if (
        not isinstance(dataset, TensorDataset)
        or type(dataset).__getitem__ is not TensorDataset.__getitem__
        or not _is_pytorchs(TensorDataset.__getitem__)
        or hasattr(dataset, "__getitems__")
        or hasattr(type(dataset), "tensors")
        or type(getattr(dataset, "tensors", None)) not in (tuple, list)
    ):
        return f"{type(dataset).__name__} is not a plain TensorDataset"
    if not all(map(_stacks_like_index_select, dataset.tensors)):
        return "the dataset's tensors are not plain, dense and on the CPU"
    return None if torch_private.collates_by_stacking() else "default_collate_fn_map was changed"


def _is_pytorchs(method: Any) -> bool:
    """False once a dataset's method has been patched, even with `functools.wraps`."""
    return getattr(method, "__globals__", None) is vars(torch.utils.data.dataset)


def _stacks_like_index_select(tensor: Any) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or not tensor.is_cpu:
        return False
    if tensor.is_quantized or tensor.is_nested or tensor.requires_grad:
        return False
    # `index_select` checks no index against a scalar or an empty tensor.
    if not tensor.dim() or not tensor.numel() or any(getattr(tensor, "names", ())):
        return False
    # `stack` keeps channels-last, which only samples of four or five dimensions can have.
    strides = tensor.stride()[1:]
    return len(strides) < 4 or (tensor.is_contiguous() and [*strides] == sorted(strides)[::-1])


def _fetch(plain: Callable[[Any], Any], dataset: Any, indices: Any) -> Any:
    # Asked for each batch, since the loop may change the dataset.
    if not _is_observed() and _data_obstacle(dataset) is None:
        # For a negative or bad index, the plain way gives the batch, or raises the plain error.
        with contextlib.suppress(IndexError, RuntimeError, TypeError, ValueError, OverflowError):
            rows = _integers(indices)
            while type(dataset) is Subset:
                table, dataset = _sequence(dataset.indices), dataset.dataset
                rows = _integers(table[rows] if type(table) is Tensor else [table[r] for r in rows])
            chosen = torch.tensor(rows, dtype=torch.int64, device="cpu")
            return [tensor.index_select(0, chosen).contiguous() for tensor in dataset.tensors]
    return plain(indices)


def _sequence(indices: Any) -> Any:
    """Raises TypeError unless reading `indices` a second time gives the same."""
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    if type(indices) not in (list, tuple, range, Tensor, array):
        raise TypeError("not a plain sequence")
    return indices


def _integers(indices: Any) -> list[int]:
    """Raises TypeError unless each index picks one row: a bool, a byte or a list does not."""
    rows = list(_as_python(_sequence(indices)))
    if set(map(type, rows)) != {int}:
        rows = list(map(_as_python, rows))
        if set(map(type, rows)) != {int}:
            raise TypeError("not a row's number")
    return rows


def _as_python(index: Any) -> Any:
    if type(index) is Tensor:
        return index.tolist() if index.dtype in (torch.int64, torch.int32) else index
    signed = getattr(sys.modules.get("numpy"), "signedinteger", ())
    return int(index) if isinstance(index, signed) else index
