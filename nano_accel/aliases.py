"""Changes tensors in place that may share memory, as the gradients of a sum's terms do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor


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
