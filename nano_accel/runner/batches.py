"""What the runner needs to know of a batch, and of what `step` gives for it."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel import ConfigError

_MAX_DEPTH = 4
_SAMPLED_VALUES = 256


class Outcome(NamedTuple):
    samples: float
    metrics: dict[str, float]


def outcome(result: Any, samples: float) -> tuple[Any, Outcome]:
    """The loss as `step` gave it, and all its values as numbers."""
    named = result if isinstance(result, Mapping) else {"loss": result}
    metrics = {name: _number(name, value) for name, value in named.items() if value is not None}
    if not metrics:
        raise ConfigError('step gave nothing.\nReturn the mean loss, or {"loss": ..., ...}.')
    return named.get("loss"), Outcome(metrics.pop("num_samples", samples), metrics)


def means(outcomes: Iterable[Outcome]) -> dict[str, float]:
    """Weighted by sample count."""
    sums: dict[str, float] = {}
    counts: dict[str, float] = {}
    for samples, metrics in outcomes:
        for name, value in metrics.items() if samples else ():
            sums[name] = sums.get(name, 0.0) + value * samples
            counts[name] = counts.get(name, 0) + samples
    return {name: total / counts[name] for name, total in sums.items()}


def checksum(batch: Any) -> int:
    """A checksum of some of the batch's values, which is the same in every process."""
    dense = (a for a in _arrays(batch) if isinstance(a, Tensor) and a.layout is torch.strided)
    flat = (tensor.reshape(-1) for tensor in dense if not tensor.is_nested)
    thinned = [values[:: len(values) // _SAMPLED_VALUES | 1].tolist() for values in flat]
    return zlib.crc32(repr(thinned).encode())


def shapes(batch: Any) -> list[tuple[int, ...]]:
    """Of its tensors, arrays and lists. A nested tensor has only a length."""

    def shape(array: Any) -> tuple[int, ...]:
        if getattr(array, "is_nested", False):
            return (array.size(0),)
        return tuple(array.shape) if hasattr(array, "shape") else (len(array),)

    return [shape(array) for array in _arrays(batch)]


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise ConfigError(
            f"step gave a {type(value).__name__}{shape} as {name!r}, where one number belongs.\n"
            'Return means over the batch: the loss, or {"loss": ..., "accuracy": ...}.'
        ) from None


def _arrays(node: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors, arrays and lists of strings or numbers."""
    if hasattr(node, "ndim"):
        yield from [node] if node.ndim else []
    elif depth < _MAX_DEPTH:
        parts: Iterable[Any]
        if isinstance(node, (list, tuple)):
            if node and all(isinstance(item, (str, bytes, int, float)) for item in node):
                yield node
                return
            parts = node
        else:
            parts = (node if isinstance(node, Mapping) else getattr(node, "__dict__", {})).values()
        for part in parts:
            yield from _arrays(part, depth + 1)
