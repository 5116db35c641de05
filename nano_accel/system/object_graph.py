"""Walks a call's object graph: its arguments, closures and named globals, and what they hold."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import struct
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from nano_accel.system import usercode

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_OPAQUE = (Tensor, types.ModuleType, logging.Logger, types.CodeType, types.FrameType)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)


def walk(
    roots: Iterable[tuple[str, Any]], enter: Callable[[Any], bool]
) -> Iterator[tuple[str, Any]]:
    """Each object once, nearest first, with its path. `enter` says whether to look inside one."""
    queue = collections.deque(roots)
    seen: dict[int, Any] = {}
    while queue:
        path, node = queue.popleft()
        if type(node) in ATOMS or id(node) in seen:
            continue
        seen[id(node)] = node
        yield path, node
        if enter(node):
            queue.extend(children(path[-300:], node))


def children(path: str, node: Any) -> Iterator[tuple[str, Any]]:
    # Our hooks on a module lead to the workers' group, which is no part of the user's state.
    if isinstance(node, _OPAQUE) or str(type(node).__module__).startswith("nano_accel."):
        return
    if isinstance(node, types.FunctionType):
        yield from _of_function(node)
    elif isinstance(node, types.CellType):
        with contextlib.suppress(ValueError):
            yield path, node.cell_contents
    elif isinstance(node, types.MethodType):
        yield from ((f"{path}.__self__", node.__self__), (path, node.__func__))
    elif isinstance(node, (staticmethod, classmethod)):
        yield path, node.__func__
    elif isinstance(node, property):
        yield path, node.fget
    elif type(node) is getattr(sys.modules.get("numpy.random"), "Generator", None):
        yield f"{path}.bit_generator", node.bit_generator
    elif isinstance(node, functools.partial):
        yield from (
            (f"{path}.{part}", getattr(node, part)) for part in ("func", "args", "keywords")
        )
    elif isinstance(node, type):
        if usercode.is_user_class(node):
            yield from ((f"{node.__name__}.{k}", v) for k, v in class_attributes(node).items())
            yield from ((base.__name__, base) for base in node.__bases__)
    else:
        if isinstance(node, dict):
            yield from ((f"{path}[{k!r}]", v) for k, v in node.items() if type(v) not in ATOMS)
        elif isinstance(node, _SEQUENCES):
            yield from ((f"{path}[{i}]", v) for i, v in enumerate(node) if type(v) not in ATOMS)
        yield from ((f"{path}.{name}", value) for name, value in attributes(node).items())
        yield path, type(node)


def attributes(node: Any) -> dict[str, Any]:
    """An instance's own attributes, from its `__dict__` and its slots."""
    slots = _slots(type(node))  # type: ignore[arg-type]
    found = dict(object.__getattribute__(node, "__dict__")) if type(node).__dictoffset__ else {}
    for name, slot in slots:
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(node)
    return found


def class_attributes(cls: type) -> dict[str, Any]:
    """A class's methods and data, less what Python itself puts there."""
    return {
        name: value
        for name, value in vars(cls).items()
        if _is_method(value)
        or not (name.startswith(("__", "_abc_")) or isinstance(value, types.MemberDescriptorType))
    }


def _is_method(value: Any) -> bool:
    is_wrapped = isinstance(value, (staticmethod, classmethod))
    return isinstance(value.__func__ if is_wrapped else value, types.FunctionType)


def has_native_state(cls: type) -> bool:
    """Whether its instances hold more than their attributes, as those of a class in C may."""
    pointers = len(_slots(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return cls.__basicsize__ > object.__basicsize__ + pointers * struct.calcsize("P")


@functools.lru_cache(maxsize=512)
def _slots(cls: type) -> list[tuple[str, Any]]:
    return [
        (name, value)
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, value in vars(base).items()
        if isinstance(value, types.MemberDescriptorType)
    ]


def _of_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    if not usercode.is_user_namespace(function.__globals__):
        yield function.__name__, vars(function).get("__wrapped__")
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield f"closure variable {name!r}", cell
    yield f"the defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__)
    for namespace, names in usercode.named_globals(function):
        yield from ((f"global {name!r}", namespace[name]) for name in names if name in namespace)
