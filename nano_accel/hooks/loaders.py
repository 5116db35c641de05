"""Intercepts the start of a `DataLoader`'s epoch, also for loaders that the function makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from nano_accel.hooks import patches, seats

Proceed = Callable[[DataLoader[Any]], Iterator[Any]]
Wrapper = Callable[[Proceed, DataLoader[Any]], Iterator[Any]]


class Epoch:
    """An iterator over `batches` that, like a loader's own, knows its length."""

    def __init__(self, batches: Iterator[Any], loader: DataLoader[Any]) -> None:
        self._batches, self._loader = batches, loader

    def __iter__(self) -> Epoch:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def _wrap(plain: Proceed) -> Proceed:
    def start(loader: DataLoader[Any]) -> Iterator[Any]:
        hooks = seats.hooks()
        if hooks is None:
            return plain(loader)
        hooks.on_use(loader)
        return hooks.loaders.around(plain)(loader)

    return start


patch = patches.shared("utils.data.DataLoader.__iter__", _wrap)
