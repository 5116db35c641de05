"""The table of target and actual sparsities."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    target: float
    actual: float


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A row for each sparsified parameter. `target` and `actual` are over all of them."""

    rows: tuple[Row, ...]

    @property
    def target(self) -> float:
        return self._mean([row.target for row in self.rows])

    @property
    def actual(self) -> float:
        return self._mean([row.actual for row in self.rows])

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        rows = [*self.rows, Row("all", (), self.target, self.actual)]
        cells = [("parameter", "shape", "target", "actual")]
        cells += [(n, "x".join(map(str, s)), f"{t:.2%}", f"{a:.2%}") for n, s, t, a in rows]
        first, second = (max(len(line[column]) for line in cells) for column in (0, 1))
        return "\n".join(f"{n:{first}}  {s:>{second}}  {t:>7}  {a:>7}" for n, s, t, a in cells)

    def _mean(self, values: list[float]) -> float:
        sizes = [math.prod(row.shape) for row in self.rows]
        return sum(v * size for v, size in zip(values, sizes, strict=True)) / (sum(sizes) or 1)
