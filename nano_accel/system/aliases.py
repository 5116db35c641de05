"""The memory that tensors cover. They may share it, as the gradients of a sum's terms do."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence

from torch import Tensor

_address, _size = Tensor.data_ptr, operator.attrgetter("nbytes")


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last, gaps included."""
    return 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two share memory. They must have no gaps."""
    starts = [*map(_address, tensors)]
    ends = sorted(map(operator.add, starts, map(_size, tensors)))
    return any(map(operator.gt, ends, sorted(starts)[1:]))


@contextlib.contextmanager
def apart(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Gives a copy of each that overlaps another, and writes it back. They must have no gaps."""
    end, copied, found = 0, [], list(tensors)
    for start, place in sorted((tensor.data_ptr(), place) for place, tensor in enumerate(tensors)):
        if start < end:
            copied.append(place)
            found[place] = tensors[place].clone()
        else:
            end = start + tensors[place].nbytes
    yield found
    for place in copied:
        tensors[place].copy_(found[place])
