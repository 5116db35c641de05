"""Pickles a call and its results, preserving the identity of objects.

Pickle numbers every object that it writes, and unpickling numbers them alike. Those two memos
are the identity table: a worker's results refer to the caller's own objects by number.
"""

from __future__ import annotations

import functools
import io
import os
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nano_accel.distributed.ddp.transfer import native_state, pickle_code, pickle_data, progress
from nano_accel.distributed.ddp.transfer.pickle_code import Globals, Overlay
from nano_accel.distributed.ddp.transfer.spans import Incoming, Outgoing
from nano_accel.system import object_graph, torch_private

Table = dict[int, Any]
Reducer = Callable[[Any], Any]

_CACHED_FUNCTION = type(functools.cache(len))


def singletons() -> dict[str, Any]:
    """Objects of which each process has its own. `from random import shuffle` holds one."""
    found = {
        "stdout": sys.stdout,
        "stderr": sys.stderr,
        "first stdout": sys.__stdout__,
        "first stderr": sys.__stderr__,
        "environment": os.environ,
        "torch generator": torch.default_generator,
        "python generator": random.shuffle.__self__,  # type: ignore[attr-defined]
    }
    if "numpy" in sys.modules:
        found["numpy generator"] = sys.modules["numpy"].random.get_state.__self__
    return found


class Pickler(cloudpickle.Pickler):
    """Writes the call. Without `outgoing`, tensors and arrays are inside the pickle."""

    overlays = True

    def __init__(self, outgoing: Outgoing | None, received: Incoming | None = None) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self._code = pickle_code.CodeReducer(self.overlays)
        self._data = pickle_data.DataReducer(outgoing, received)
        self._singletons = {id(value): name for name, value in reversed(singletons().items())}
        # The object being written, which is the culprit if pickling fails.
        self.latest: Any = None
        # Instances that choose their own state, and so may send copies of their attributes.
        self.self_pickling: list[Any] = []

    def table(self) -> Table:
        entries = self.memo.copy().values()
        return {n: v.namespace if type(v) is Globals else v for n, v in entries}

    def reducer_override(self, value: Any) -> Any:
        self.latest, kind = value, type(value)
        if id(value) in self._singletons:
            return _singleton, (self._singletons[id(value)],)
        if kind is types.FunctionType:
            return self._code.function(value)
        if issubclass(kind, type):
            return self._code.cls(value, super().reducer_override(value))
        if issubclass(kind, torch.Tensor):
            return self._data.tensor(value)
        if kind is torch.UntypedStorage:
            return self._data.storage(value)
        if "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].ndarray):
            return self._data.array(value)
        if isinstance(value, dict) and id(getattr(value, "__dict__", None)) == id(value):
            return _own_attributes, (kind,), None, None, iter(dict.items(value))
        reducer, chooses_state = _rules_for(kind)  # type: ignore[arg-type]
        reduced = reducer(value) if reducer else NotImplemented
        if reduced is NotImplemented and chooses_state:
            self.self_pickling.append(value)
        return reduced


class ReturnPickler(Pickler):
    """Writes a worker's reply. `numbers` maps the id of each object that it was sent.

    `replaced` has the ids of the extension objects that go back as new ones.
    """

    overlays = False

    def __init__(
        self,
        numbers: dict[int, int],
        outgoing: Outgoing | None = None,
        received: Incoming | None = None,
        replaced: Container[int] = (),
    ) -> None:
        self._numbers, self._replaced = numbers, replaced
        super().__init__(outgoing, received)

    def persistent_id(self, value: Any) -> int | None:
        return None if id(value) in self._replaced else self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._replaced:
            return native_state.reduce(value)
        return super().reducer_override(value)


class Unpickler(pickle.Unpickler):
    """Reads either kind of pickle. A reply needs the `table` of its call."""

    def __init__(self, data: bytes, incoming: Incoming | None, table: Table | None = None) -> None:
        super().__init__(io.BytesIO(data))
        self.overlay, self.incoming, self._table = Overlay(), incoming, table or {}

    def load(self) -> Any:
        with torch_private.unpickling():
            return super().load()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.overlay if found is Overlay else self.incoming if found is Incoming else found

    def persistent_load(self, number: int) -> Any:
        return self._table[number]

    def numbers(self) -> dict[int, int]:
        entries = self.memo.copy().items()
        return {id(value): n for n, value in entries if type(value) not in object_graph.ATOMS}

    def arrivals(self) -> Iterator[Any]:
        """The objects that are copies of the sender's, and not this process's own."""
        own = {*map(id, (self.overlay, self.incoming, *self.overlay.namespaces))}
        own.update(map(id, singletons().values()))
        for value in self.memo.copy().values():
            if type(value) not in object_graph.ATOMS and id(value) not in own:
                own.add(id(value))
                yield value


def dumps(value: Any, numbers: dict[int, int]) -> bytes:
    """Pickles a small reply, with its tensors inline."""
    pickler = ReturnPickler(numbers)
    pickler.dump(value)
    return pickler.file.getvalue()


@functools.lru_cache(maxsize=256)
def _rules_for(kind: type) -> tuple[Reducer | None, bool]:
    """Our reducer for a type, and whether the type has its own idea of its instances' state."""
    rules: list[tuple[Any, Reducer | None]] = [
        (types.CodeType, pickle_code.code),
        (types.CellType, pickle_code.cell),
        (types.ModuleType, pickle_code.module),
        (_CACHED_FUNCTION, pickle_code.cached_function),
        (functools.cached_property, pickle_code.cached_property),
        ((nn.Module, Optimizer, DataLoader), pickle_data.holder),
        (weakref.ref, _weak_reference),
        (BaseException, _exception),
        ((io.BytesIO, io.StringIO), None),
        (io.IOBase, _refuse),
    ]
    reducer = next(
        (rule for kinds, rule in rules if issubclass(kind, kinds)), progress.reducer(kind)
    )
    methods = (getattr(kind, n) for n in ("__reduce_ex__", "__reduce__", "__getstate__"))
    chooses_state = any(isinstance(method, types.FunctionType) for method in methods)
    native_iterator = isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType)
    if native_iterator and not issubclass(kind, io.IOBase):
        reducer = _refuse  # a worker would advance its copy, and the caller's would start over
    return reducer, chooses_state


def _refuse(value: Any) -> Any:
    raise pickle.PicklingError(f"cannot send {type(value).__name__!r} objects")


def _own_attributes(kind: Any) -> Any:
    """A dict whose items are also its attributes, by `self.__dict__ = self`."""
    value = dict.__new__(kind)
    object.__setattr__(value, "__dict__", value)
    return value


def _singleton(name: str) -> Any:
    return singletons()[name]


def _weak_reference(reference: weakref.ref[Any]) -> Any:
    target = reference()
    if type(reference) is not weakref.ref:
        return NotImplemented
    return weakref.ref, (set() if target is None else target,)


def _exception(error: BaseException) -> Any:
    """Pickle calls the class with `args`, which fails if its constructor takes anything else."""
    if type(error).__reduce__ is not BaseException.__reduce__:
        return NotImplemented
    return _build_exception, (type(error), error.args), dict(vars(error))


def _build_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    base: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    error: BaseException = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error
