"""How a tensor's dimensions lie in memory."""

from __future__ import annotations

from collections.abc import Sequence

Sizes = tuple[int, ...]


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Sizes:
    """`order` has the dimensions from the outermost in memory to the innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def contiguous_strides(shape: Sequence[int]) -> Sizes:
    return dense_strides(shape, range(len(shape)))


def order_of(strides: Sequence[int]) -> Sizes:
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
