"""Remembers between Adam's steps where a table's averages are zero, so that they aren't read."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from nano_accel import native_library, torch_private

# By the address of the gradient, for the length of a step.
_offered: dict[int, IdleRows] = {}


class IdleRows:
    """Our Adam flags each block of values that it finds idle, and trusts the flag from then on.

    So only an owner that sees every write to the averages, through `.data` too, may keep one.
    """

    def __init__(self, rows: int, width: int) -> None:
        self._width = width
        # Without the library nothing reads the flags, so any size does.
        self._block = native_library.call("adam_block_size") if native_library.loaded() else 1 << 16
        blocks = math.ceil(rows * width / self._block)
        self.flags = torch.zeros(blocks, dtype=torch.uint8, device="cpu")
        # The averages as our last step left them, and what this step's tensors must be.
        self._left: list[tuple[int, int]] = []
        self._expected: list[tuple[int, int]] = []

    def forget(self) -> None:
        self._left = []

    @contextlib.contextmanager
    def offered(self, gradient: Tensor, rows: list[Tensor]) -> Iterator[None]:
        """Around a step whose gradient is zero but for `rows`."""
        for each in rows:
            starts = each * self._width
            for offset in {*range(0, self._width, self._block), self._width - 1}:
                self.flags.index_fill_(0, (starts + offset) // self._block, 0)
        self._expected, self._left = [*_seal(gradient), *self._left], []
        _offered[gradient.data_ptr()] = self
        try:
            yield
        finally:
            _offered.pop(gradient.data_ptr(), None)

    def stepped(self, mean: Tensor, square: Tensor) -> None:
        self._left = _seal(mean, square)


def take(gradient: Tensor, mean: Tensor, square: Tensor) -> IdleRows | None:
    """What was offered for this step. It has no flag set if anything has changed since."""
    idle = _offered.pop(gradient.data_ptr(), None) if _offered else None
    if idle is not None and idle._expected != _seal(gradient, mean, square):
        idle.flags.zero_()
    return idle


def _seal(*tensors: Tensor) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), torch_private.version(tensor)) for tensor in tensors]
