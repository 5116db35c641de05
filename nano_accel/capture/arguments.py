"""A torch function's arguments as a flat list, which can be compared and put together again."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

_SEQUENCES = tuple, list, torch.Size
_CONSTANTS = (
    *(numbers.Number, str, type(None), type(...)),
    *(torch.dtype, torch.device, torch.memory_format, torch.layout),
)


class _Branch(NamedTuple):
    """Comes before the items of a sequence, or the bounds of a slice."""

    kind: type
    length: int


def flattened(values: Iterable[Any]) -> list[Any]:
    flat: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is slice:
            flat += _Branch(kind, 3), value.start, value.stop, value.step
        elif kind in _SEQUENCES:
            flat.append(_Branch(kind, len(value)))
            flat += flattened(value)
        else:
            flat.append(value)
    return flat


def is_constant(value: Any) -> bool:
    """Whether it can't change, and equals only what would give the same result."""
    return isinstance(value, (_Branch, *_CONSTANTS))


def is_nested(flat: Iterable[Any]) -> bool:
    return _Branch in map(type, flat)


def rebuilt(flat: Iterable[Any], names: tuple[str, ...]) -> tuple[list[Any], dict[str, Any]]:
    """The last of the arguments have those names."""
    items = iter(flat)
    values = [_next(first, items) for first in items]
    count = len(values) - len(names)
    return values[:count], dict(zip(names, values[count:], strict=True))


def _next(first: Any, items: Iterator[Any]) -> Any:
    if type(first) is not _Branch:
        return first
    parts = [_next(next(items), items) for _ in range(first.length)]
    return slice(*parts) if first.kind is slice else first.kind(parts)
