"""Where the batch lies in a tensor, and which of its rows each worker has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    """The dimension `dim` is a flattened (any, batch, inner)."""

    dim: int
    batch: int
    inner: int = 1

    def counts(self, size: int) -> list[int]:
        each, extra = divmod(self.batch, size)
        return [each + (rank < extra) for rank in range(size)]


class Rows(NamedTuple):
    """One worker's shard of any batch."""

    rank: int
    size: int

    def shape(self, whole: Sequence[int], layout: Layout) -> list[int]:
        shape = [*whole]
        shape[layout.dim] = shape[layout.dim] // layout.batch * self._span(layout)[1]
        return shape

    def place(self, whole: Tensor, layout: Layout) -> Tensor:
        """A view of them, in which their dimension is still three."""
        apart = whole.unflatten(layout.dim, (-1, layout.batch, layout.inner))
        return apart.narrow(layout.dim + 1, *self._span(layout))

    def take(self, whole: Tensor, layout: Layout | None) -> Tensor:
        """A view, where they are adjacent. Without a layout every worker has all of it."""
        if layout is None:
            return whole
        if whole.shape[layout.dim] == layout.batch * layout.inner:
            first, count = self._span(layout)
            return whole.narrow(layout.dim, first * layout.inner, count * layout.inner)
        return self.place(whole, layout).flatten(layout.dim, layout.dim + 2)

    def put(self, whole: Tensor, layout: Layout | None, own: Tensor | None) -> None:
        """For `own`, None stands for zeros."""
        assert layout is not None
        place = self.place(whole, layout)
        if own is None:
            place.zero_()
        else:
            place.copy_(own.detach().unflatten(layout.dim, place.shape[layout.dim :][:3]))

    def _span(self, layout: Layout) -> tuple[int, int]:
        each, extra = divmod(layout.batch, self.size)
        return self.rank * each + min(self.rank, extra), each + (self.rank < extra)
