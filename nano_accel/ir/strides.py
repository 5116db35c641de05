"""How a tensor's dimensions lie in memory."""

from __future__ import annotations

import functools
import itertools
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


def broadcast_strides(shape: Sizes, strides: Sizes, rank: int) -> Sizes:
    """For a tensor that is broadcast to so many dimensions."""
    own = (step * (size > 1) for size, step in zip(shape, strides, strict=True))
    return *[0] * (rank - len(shape)), *own


def order_of(strides: Sequence[int]) -> Sizes:
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


@functools.lru_cache(maxsize=1024)
def is_dense(shape: Sizes, strides: Sizes) -> bool:
    """Whether its values have no gaps between them, and none is there twice."""
    return are_alike(shape, strides, dense_strides(shape, order_of(strides)))


def are_alike(shape: Sizes, first: Sizes, second: Sizes) -> bool:
    """Whether these two sets of strides put each value in the same place."""
    return all(n == 1 or a == b for n, a, b in zip(shape, first, second, strict=True))


def are_tiles(shape: Sizes, strides: Sizes, offsets: Sequence[int]) -> bool:
    """Whether the views at these offsets are dense together."""
    steps = {later - earlier for earlier, later in itertools.pairwise(sorted(offsets))}
    return len(steps) == 1 and is_dense((len(offsets), *shape), (*steps, *strides))
