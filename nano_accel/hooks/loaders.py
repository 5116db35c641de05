"""Intercepts the start of a `DataLoader`'s epoch, also for loaders that the function makes."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from nano_accel.hooks import patches
from nano_accel.hooks.chain import Chain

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


def wrapped(wrappers: Chain[Wrapper]) -> contextlib.AbstractContextManager[None]:
    owner = os.getpid(), threading.get_ident()

    def wrap(plain: Proceed) -> Proceed:
        def start(loader: DataLoader[Any]) -> Iterator[Any]:
            return (run if (os.getpid(), threading.get_ident()) == owner else plain)(loader)

        run = wrappers.around(plain)
        return start if wrappers else plain

    return patches.wrap("utils.data.DataLoader.__iter__", wrap)
