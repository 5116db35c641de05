"""Intercepts the start of a `DataLoader`'s epoch, also for loaders that the function makes."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from nano_accel.patching import patched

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


@contextlib.contextmanager
def wrapped(wrappers: Sequence[Wrapper]) -> Iterator[None]:
    plain: Proceed = DataLoader.__iter__
    owner = os.getpid(), threading.get_ident()
    run = plain
    for wrapper in reversed(wrappers):
        run = functools.partial(wrapper, run)

    def start(loader: DataLoader[Any]) -> Iterator[Any]:
        return (run if (os.getpid(), threading.get_ident()) == owner else plain)(loader)

    with patched(DataLoader, "__iter__", start if wrappers else plain):
        yield
