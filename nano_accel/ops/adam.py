"""Our own float32 step for Adam and AdamW, behind the signature of PyTorch's fused one."""

from __future__ import annotations

import array
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from nano_accel.system import aliases, native_library, torch_private

_SETTINGS = "lr", "beta1", "beta2", "eps", "weight_decay"
_OPTIONS = "amsgrad", "maximize"

# A parameter, its gradient, `exp_avg`, `exp_avg_sq` and its step count.
Row = tuple[Tensor, ...]

# By the address of the gradient, for the length of a step.
_declared: dict[int, IdleRows] = {}


def step(decoupled: bool, *lists: list[Tensor], **given: Any) -> bool:
    """Takes tensors of one dtype and layout, as PyTorch's does. False if it leaves them to that."""
    weights, gradients, exp_avgs, exp_avg_sqs, _, steps = lists
    is_usual = has_usual_options(given) and all(
        value is None for name, value in given.items() if name not in (*_SETTINGS, *_OPTIONS)
    )
    if not is_usual or any(each.dtype is not torch.float32 for each in (weights[0], *steps)):
        return False
    if aliases.overlap(weights):  # threads would step one value at once
        return False
    idle = [*map(_take, gradients, exp_avgs, exp_avg_sqs)]
    table = _table(zip(weights, gradients, exp_avgs, exp_avg_sqs, steps, strict=True), idle)
    settings = (float(given[name]) for name in _SETTINGS)
    native_library.call("adam_step", table, len(weights), (*settings, decoupled))
    torch.autograd.graph.increment_version([*weights, *exp_avgs, *exp_avg_sqs])
    for known, exp_avg, exp_avg_sq in zip(idle, exp_avgs, exp_avg_sqs, strict=True):
        if known:
            known.stepped(exp_avg, exp_avg_sq)
    return True


def has_usual_options(settings: dict[str, Any]) -> bool:
    return not any(map(settings.get, _OPTIONS))


class Shard:
    """One of `count` equal parts of a parameter group's step, as in ZeRO-1.

    The weights that change pass from shard to shard in buffers.
    """

    def __init__(self, settings: dict[str, Any], rows: list[Row], index: int, count: int) -> None:
        self._table, self._rows = _table(rows, itertools.repeat(None)), len(rows)
        self._progress = array.array("i", [0, 0] * torch.get_num_threads())
        numbers = settings["lr"], *settings["betas"], settings["eps"], settings["weight_decay"]
        self._given = (*map(float, numbers), bool(settings["decoupled_weight_decay"])), index, count
        torch_private.foreach.add_([row[-1] for row in rows], 1)

    def step(self, buffer: Tensor) -> bool:
        """Goes on until `buffer` is full of new weights. True once the shard is done."""
        given = self._table, self._rows, *self._given, self._progress
        native_library.call("adam_step_shard", *given, buffer, buffer.nbytes)
        return min(self._progress[::2]) == self._rows

    def receive(self, buffer: Tensor) -> None:
        """Takes in the weights that another shard's `step` has put there."""
        native_library.call("adam_receive_shard", self._table, buffer, buffer.nbytes)


def _table(rows: Iterable[Row], idle: Iterable[IdleRows | None]) -> array.array[int]:
    """An array of csrc/api/optim.h's `AdamTensors`."""
    table = array.array("q")
    for row, known in zip(rows, idle, strict=False):
        flags = known.flags.data_ptr() if known else 0
        table.extend((*map(Tensor.data_ptr, row), row[0].numel(), flags))
    return table


class IdleRows:
    """Remembers between steps where a table's moments are zero, so that they aren't read.

    Our Adam flags each block of values that it finds idle, and trusts the flag from then on.
    So only an owner that sees every write to the moments, through `.data` too, may keep one.
    """

    def __init__(self, rows: int, width: int) -> None:
        self._width = width
        # Without the library nothing reads the flags, so any size does.
        self._block = native_library.call("adam_block_size") if native_library.loaded() else 1 << 16
        blocks = math.ceil(rows * width / self._block)
        self.flags = torch.zeros(blocks, dtype=torch.uint8, device="cpu")
        # The moments as our last step left them, and what this step's tensors must be.
        self._left: list[tuple[int, int]] = []
        self._expected: list[tuple[int, int]] = []

    def forget(self) -> None:
        self._left = []

    @contextlib.contextmanager
    def declared(self, gradient: Tensor, rows: list[Tensor]) -> Iterator[None]:
        """Around a step whose gradient is zero but for `rows`."""
        for each in rows:
            starts = each * self._width
            for offset in {*range(0, self._width, self._block), self._width - 1}:
                self.flags.index_fill_(0, (starts + offset) // self._block, 0)
        self._expected, self._left = [*_seal(gradient), *self._left], []
        _declared[gradient.data_ptr()] = self
        try:
            yield
        finally:
            _declared.pop(gradient.data_ptr(), None)

    def stepped(self, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
        self._left = _seal(exp_avg, exp_avg_sq)


def _take(gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> IdleRows | None:
    """What was declared for this step. It has no flag set if anything has changed since."""
    idle = _declared.pop(gradient.data_ptr(), None) if _declared else None
    if idle is not None and idle._expected != _seal(gradient, exp_avg, exp_avg_sq):
        idle.flags.zero_()
    return idle


def _seal(*tensors: Tensor) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), torch_private.version(tensor)) for tensor in tensors]
