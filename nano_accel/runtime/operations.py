"""What tracing finds: the calls of our kernels and of ATen's operators, on buffers."""

from __future__ import annotations

import array
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nano_accel.ir.strides import Sizes, is_dense

NEVER = 1 << 62


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """A storage. Its times count the operations before them, and one that was given has -1."""

    nbytes: int
    born: int
    died: int = NEVER
    # It begins so many bytes after the first value of the tensor in that slot of a run's memory.
    slot: int = -1
    offset: int = 0


class Span(NamedTuple):
    """A tensor in a buffer. The offset counts bytes."""

    buffer: Buffer
    offset: int
    shape: Sizes = ()
    strides: Sizes = ()
    dtype: torch.dtype = torch.uint8

    @property
    def is_whole(self) -> bool:
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        return nbytes == self.buffer.nbytes and is_dense(self.shape, self.strides)


class Count:
    """Stands for an integer that may differ in a later run, such as a kernel's result.

    Python would have taken the same path for any value from `low` to `high`.
    """

    def __init__(self, value: int, slot: int) -> None:
        self.value, self.slot, self.low, self.high = value, slot, -NEVER, NEVER

    def __lt__(self, bound: float) -> bool:
        if self.value < (least := math.ceil(bound)):
            self.high = min(self.high, least - 1)
        else:
            self.low = max(self.low, least)
        return self.value < least

    def __le__(self, bound: float) -> bool:
        return self < math.floor(bound) + 1

    def __gt__(self, bound: float) -> bool:
        return not self <= bound

    def __ge__(self, bound: float) -> bool:
        return not self < bound

    def __eq__(self, other: Any) -> bool:
        return bool(self.__index__() == other)

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> int:
        self.low = self.high = self.value
        return self.value

    def __hash__(self) -> int:
        return hash(self.__index__())


@dataclasses.dataclass(slots=True)
class Operation:
    name: str
    # A kernel's values are flat: a `Span` for a pointer, a list of them for a table of pointers.
    kernel: str | None = None
    values: list[Span | list[Span] | Count | array.array[Any] | float | None] | None = None
    count: Count | None = None
    # Of a sum: the buffers whose memory its result may take.
    terms: Sequence[Buffer] = ()
    # Or else an operator computes it, with a `Span` for each tensor. An allocation has neither.
    function: Callable[..., Any] | None = None
    arguments: Any = None
    # For each tensor that it gives: a new one's span, the place among its operands, or None.
    results: list[Span | int | None] = dataclasses.field(default_factory=list)
    container: Callable[..., Any] | None = None
    # What it gives if that is no tensor. Any other answer ends a replay.
    answer: Any = None
