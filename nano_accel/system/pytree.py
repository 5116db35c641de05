"""Pytrees: finds and replaces the tensors in nested batches, arguments and outputs."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from collections import UserDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

_NOT_RECORDS = (type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module, enum.Enum)
_MAX_DEPTH = 12


def map_leaves(change: Callable[[Any], Any], tree: Any, *, objects: bool = False) -> Any:
    """`tree` with each leaf changed. A branch in which nothing changes stays the same object.

    Branches are tuples, lists, dicts and dataclasses; with `objects`, ordinary instances too.
    """
    return _visit(change, tree, objects, 0)


def map_tensors(change: Callable[[Tensor], Any], tree: Any, *, objects: bool = False) -> Any:
    if isinstance(tree, Tensor):
        return change(tree)
    return map_leaves(lambda x: change(x) if isinstance(x, Tensor) else x, tree, objects=objects)


def leaves(tree: Any, *, objects: bool = False) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, tree, objects=objects)
    return found


def tensors(tree: Any, *, objects: bool = False) -> list[Tensor]:
    return [leaf for leaf in leaves(tree, objects=objects) if isinstance(leaf, Tensor)]


def operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors given to a torch function. Quicker than `tensors`: it runs for every op."""
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += operands(tuple(value), {})
    return found


def _visit(change: Callable[[Any], Any], node: Any, objects: bool, depth: int) -> Any:
    """Not a closure: one that calls itself is a cycle, and would hold tensors until collected."""
    parts = None if isinstance(node, Tensor) or depth > _MAX_DEPTH else _parts(node, objects)
    if parts is None:
        return change(node)
    new = {key: _visit(change, part, objects, depth + 1) for key, part in parts.items()}
    return node if all(new[key] is parts[key] for key in parts) else _rebuild(node, new)


def _parts(node: Any, objects: bool) -> dict[Any, Any] | None:
    if isinstance(node, (tuple, list)):
        return dict(enumerate(node))
    if isinstance(node, (dict, UserDict)):
        return dict(node.items())
    if isinstance(node, _NOT_RECORDS):
        return None
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return dict(vars(node)) if objects and hasattr(node, "__dict__") else None


def _rebuild(node: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(node, tuple):
        values = list(parts.values())
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    # A UserDict's own copy method keeps its items apart from the original's.
    rebuilt = copy.copy(node)
    for key, part in parts.items():
        if isinstance(node, (list, dict, UserDict)):
            rebuilt[key] = part
        else:
            object.__setattr__(rebuilt, key, part)
    return rebuilt
