"""Which rows of a tensor matter. A row is a vector along the last dimension."""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch import Tensor


class LiveRows:
    """Kernels that are given one compute only these rows, and store zeros in the others."""

    def __init__(self, flags: Tensor, count: int) -> None:
        # One bool for each row, in row-major order.
        self.flags, self.count = flags, count
        # Set once the other rows have been filled in after all.
        self.is_outdated = False

    @functools.cached_property
    def index(self) -> Tensor:
        return self.flags.nonzero().view(-1)


class Listed(NamedTuple):
    """The first `count` entries of `index` are rows, in rising order."""

    index: Tensor  # type: ignore[assignment]
    count: int  # type: ignore[assignment]


Rows = LiveRows | Listed


def current(rows: LiveRows | None) -> LiveRows | None:
    return None if rows is None or rows.is_outdated else rows
