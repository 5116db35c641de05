"""Proxies for the caller's progress bars and TensorBoard writers, which can't be copied."""

from __future__ import annotations

import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import tqdm

from nano_accel.system import object_graph


class Proxy:
    """In worker 0, each method call is repeated on the caller's object, and gives None."""

    # forward(proxy, method, args, kwargs), set by the worker.
    forward: Callable[..., None]
    __slots__ = ("_methods", "_values")

    def __init__(self, methods: list[str], values: dict[str, Any]) -> None:
        self._methods, self._values = methods, values

    def __getattr__(self, name: str) -> Any:
        if name not in self._methods:
            try:
                return self._values[name]
            except KeyError:
                raise AttributeError(f"{name!r} is only available in the caller") from None
        if name == "get_logdir":
            return lambda: self._values["log_dir"]
        return lambda *args, **kwargs: Proxy.forward(self, name, args, kwargs)

    def __enter__(self) -> Proxy:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class TqdmProxy(Proxy):
    """The caller's `tqdm(loader)`. Every worker iterates, and worker 0 moves the bar."""

    __slots__ = ()

    def __len__(self) -> int:
        return self.total or len(self.iterable)

    def __iter__(self) -> Iterator[Any]:
        try:
            for item in self.iterable:
                yield item
                self.update()
        finally:
            self.close()


def reducer(kind: type) -> Callable[[Any], Any] | None:
    if issubclass(kind, tqdm.tqdm):
        return functools.partial(_reduce, TqdmProxy)
    if any(base.__name__ == "SummaryWriter" for base in kind.__mro__):
        return functools.partial(_reduce, Proxy)
    return None


def _reduce(proxy: type[Proxy], value: Any) -> Any:
    kind = type(value)
    methods = [name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))]
    values = {
        n: v for n, v in vars(value).items() if type(v) in object_graph.ATOMS or n == "iterable"
    }
    return proxy, (methods, values)


def use_text_bars() -> None:
    """A worker has no notebook to draw a widget in."""
    notebook = types.ModuleType("tqdm.notebook")
    vars(notebook).update(
        tqdm=tqdm.tqdm, tqdm_notebook=tqdm.tqdm, trange=tqdm.trange, tnrange=tqdm.trange
    )
    notebook.__file__ = tqdm.__file__
    sys.modules[notebook.__name__] = vars(tqdm)["notebook"] = notebook
    tqdm.tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker leaks
