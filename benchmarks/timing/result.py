"""What is measured of one contender on one job."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Sequence

# A library job's runs with an empty tuning cache stand under the contender's name with this added.
COLD = "-cold"


@dataclasses.dataclass
class Result:
    seconds: list[float] = dataclasses.field(default_factory=list)  # of each timed call
    steps: int = 1  # in a call; a library job's whole run counts as one
    first_seconds: float | None = None  # of the call before them, which tunes or compiles
    peak_mb: float = 0
    difference: float | None = None  # of its losses from those of the first peer
    torch: str = ""
    warnings: list[str] = dataclasses.field(default_factory=list)  # nano_accel's
    gap: str | None = None  # why there are no figures

    @property
    def ms(self) -> float:
        """The mean step."""
        return statistics.fmean(self.seconds) / self.steps * 1e3

    @property
    def spread(self) -> float:
        """The calls' range, as a share of their mean."""
        return (max(self.seconds) - min(self.seconds)) / statistics.fmean(self.seconds)

    @property
    def first_call_adds(self) -> float | None:
        """In seconds."""
        return self.first_seconds and self.first_seconds - statistics.fmean(self.seconds)


Row = dict[str, Result]  # by contender
Rows = dict[str, Row]  # by job


def difference(values: Sequence[float], expected: Sequence[float]) -> float:
    """The largest one, as a share of the largest value that was expected."""
    if len(values) != len(expected):
        return math.inf
    return max(abs(a - b) for a, b in zip(values, expected, strict=True)) / max(map(abs, expected))
