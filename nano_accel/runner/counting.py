"""Finds how many samples a batch has. A `DataLoader` knows; of other batches only shapes tell."""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from nano_accel.runner import batches
from nano_accel.system import random_state

# For a loader with `persistent_workers`, the twin whose processes count.
_persistent: weakref.WeakKeyDictionary[Any, DataLoader[Any]] = weakref.WeakKeyDictionary()


class _Drawn(NamedTuple):
    """The count travels with its batch, which may come from any process and in any order."""

    batch: Any
    samples: int | None


def start(loader: Any) -> Iterator[Any]:
    """As `iter(loader)`, but each item is for `unpack`."""
    if not _must_be_asked(loader):
        return iter(loader)
    if not loader.persistent_workers:
        return iter(_counting_twin(loader))
    if loader not in _persistent:
        _persistent[loader] = _counting_twin(loader)
        if _live_iterators(loader):  # its own processes are running, and would draw no seed
            with random_state.kept(loader):
                iter(_persistent[loader])
    return iter(_persistent[loader])


def unpack(item: Any) -> tuple[Any, int]:
    """The loader's batch, and its number of samples."""
    batch, drawn = item if isinstance(item, _Drawn) else (item, None)
    shapes = batches.shapes(batch)
    if drawn is None:
        return batch, _from_shapes(shapes)
    lengths = {shape[0] for shape in shapes}
    if len(lengths) == 1 and min(lengths) < drawn and not any(drawn in each for each in shapes):
        return batch, min(lengths)  # its `collate_fn` has dropped some
    return batch, drawn


def _from_shapes(shapes: list[tuple[int, ...]]) -> int:
    """The first tensor's length, unless only its second axis is one that all the others have."""
    if not shapes:
        return 1
    shared = (size for size in shapes[0][:2] if all(size in other[:2] for other in shapes))
    return next(shared, shapes[0][0])


def _counting_twin(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The loader itself stays as it is, for hooks and later loops that read it."""
    twin = copy.copy(loader)
    vars(twin).update(
        dict.fromkeys(_live_iterators(loader)), collate_fn=_Collate(loader.collate_fn)
    )
    if loader.batch_sampler is None or _fetches_whole_batches(loader.dataset):
        vars(twin)["dataset"] = _Dataset(loader.dataset)
    return twin


def _live_iterators(loader: DataLoader[Any]) -> list[str]:
    """The attribute in which it keeps its persistent processes, once they are running."""
    others = "dataset", "sampler", "batch_sampler", "collate_fn"
    own = ((name, each) for name, each in vars(loader).items() if name not in others)
    return [name for name, each in own if isinstance(each, Iterator)]


def _must_be_asked(loader: Any) -> bool:
    if not isinstance(loader, DataLoader):
        return False
    # A subclass's own way to iterate would not expect a count with each batch.
    ways = (name for name, each in vars(DataLoader).items() if "iter" in name and callable(each))
    if any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in ways):
        return False
    if loader.batch_sampler is None:  # its sampler may still give lists of indices
        return not isinstance(loader.dataset, IterableDataset)
    # PyTorch's own puts the samples along the first axis of every tensor.
    return loader.collate_fn is not default_collate


def _fetches_whole_batches(dataset: Any) -> bool:
    """What such a dataset gives for a list of indices need not be a list of samples."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None)) and not isinstance(dataset, IterableDataset)


@dataclasses.dataclass
class _Collate:
    collate: Callable[[Any], Any]

    def __call__(self, fetched: Any) -> _Drawn:
        fetched, count = fetched if isinstance(fetched, _Drawn) else (fetched, len(fetched))
        return _Drawn(self.collate(fetched), count)


class _Dataset:
    """Counts the indices. A `worker_init_fn` reaches the dataset's attributes through it."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["__wrapped__"] = dataset

    def __getitem__(self, index: Any) -> _Drawn:
        is_list = isinstance(index, (list, range)) or getattr(index, "ndim", 0) == 1
        return _Drawn(self.__wrapped__[index], len(index) if is_list else None)

    def __getitems__(self, indices: Any) -> _Drawn:
        return _Drawn(self.__wrapped__.__getitems__(indices), len(indices))

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _Dataset, (self.__wrapped__,)
