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
# They hand a number to their operators as it is, forward and backward.
_ARITHMETIC = {
    *(side + name for side in ("", "r", "i") for name in ("add", "sub", "mul", "div", "truediv")),
    *("clamp", "clamp_min", "clamp_max", "clip"),
}
NUMBERS, LARGEST = (float, int), 1e38


class Branch(NamedTuple):
    """Comes before the items of a sequence, or the bounds of a slice."""

    kind: type
    length: int


def flattened(values: Iterable[Any]) -> list[Any]:
    flat: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is slice:
            flat += Branch(kind, 3), value.start, value.stop, value.step
        elif kind in _SEQUENCES:
            flat.append(Branch(kind, len(value)))
            flat += flattened(value)
        else:
            flat.append(value)
    return flat


def is_constant(value: Any) -> bool:
    """Whether it can't change, and equals only what would give the same result."""
    return isinstance(value, (Branch, *_CONSTANTS))


def changing_numbers(function: Any, flat: list[Any], names: tuple[str, ...]) -> list[int]:
    """The places of the numbers that a plan may take anew in each step, from the smallest up."""
    tensors = [each for each in flat if isinstance(each, torch.Tensor)]
    if getattr(function, "__name__", "").strip("_") not in _ARITHMETIC or {*names} - {"min", "max"}:
        return []
    if len(tensors) != 1 or tensors[0].dtype is not torch.float32:
        return []
    reals = ((n, x) for n, x in enumerate(flat) if isinstance(x, NUMBERS) and type(x) is not bool)
    places = [place for place, x in reals if -LARGEST < x < LARGEST]
    return (
        sorted(places, key=flat.__getitem__)
        if len({flat[n] for n in places}) == len(places)
        else []
    )


def rebuilt(flat: Iterable[Any], names: tuple[str, ...]) -> tuple[list[Any], dict[str, Any]]:
    """The last of the arguments have those names."""
    items = iter(flat)
    values = [_next(first, items) for first in items]
    count = len(values) - len(names)
    return values[:count], dict(zip(names, values[count:], strict=True))


def _next(first: Any, items: Iterator[Any]) -> Any:
    if type(first) is not Branch:
        return first
    parts = [_next(next(items), items) for _ in range(first.length)]
    return slice(*parts) if first.kind is slice else first.kind(parts)
