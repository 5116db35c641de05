"""Our own float32 step for Adam and AdamW."""

from __future__ import annotations

import array
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nano_accel.ops import step_table
from nano_accel.ops.step_table import (
    EXP_AVG,
    EXP_AVG_SQ,
    IDLE_FLAGS,
    MASK,
    STEP,
    WORDS,
    Group,
    Table,
)
from nano_accel.system import native_library, torch_private

_STATE = {EXP_AVG: "exp_avg", EXP_AVG_SQ: "exp_avg_sq", STEP: "step"}

# A parameter, its gradient, `exp_avg`, `exp_avg_sq` and its step count.
Row = tuple[Tensor, ...]

# By the address of the gradient, for the length of a step.
_declared: dict[int, IdleRows] = {}
# By the id of the parameter, likewise.
_masks: dict[int, Tensor] = {}


def step_group(optimizer: Optimizer, group: Group, gather: Callable[..., Any] | None) -> bool:
    """False if it leaves the group to PyTorch. `gather` is what makes the optimizer's state."""
    if not step_table.are_usual(group, options := _options(group)):
        return False
    if (table := step_table.of_group(optimizer, group, _STATE)) is None:
        states = (optimizer.state.get(each) for each in group["params"] if each.grad is not None)
        if gather is None or all(states):
            return False
        gather(optimizer, {**group}, *([] for _ in range(6)))
        if (table := step_table.of_group(optimizer, group, _STATE)) is None:
            return False
    if not (_declared or _masks):
        native_library.call("adam_step", table.words, table.rows, options)
        table.count_writes(group)
        return True
    grads, weights, *moments = map(table.column, range(4))
    idle = [*map(_take, grads, *moments)]
    _step(table, options, idle, [*map(_take_mask, weights)])
    table.count_writes(group)
    for known, *stepped in zip(idle, *moments, strict=True):
        if known:
            known.stepped(*stepped)
    return True


def step(rows: list[Row], settings: Group, masks: Sequence[Tensor | None] = ()) -> None:
    """It advances the step counts too. Where a mask is false, weights and moments end as 0."""
    _step(step_table.of_rows(rows), _options(settings), (), masks)


def _step(
    table: Table,
    options: tuple[Any, ...],
    idle: Sequence[IdleRows | None],
    masks: Sequence[Tensor | None],
) -> None:
    words = table.words[:]  # the table serves the next step too
    for row, known in enumerate(idle):
        words[row * WORDS + IDLE_FLAGS] = 0 if known is None else known.flags.data_ptr()
    for row, mask in enumerate(masks):
        words[row * WORDS + MASK] = 0 if mask is None else mask.data_ptr()
    native_library.call("adam_step", words, table.rows, options)


def offer_mask(parameter: Tensor, mask: Tensor) -> None:
    """Lets the coming step skip what is pruned. Call `withdraw_mask` after it."""
    _masks[id(parameter)] = mask


def withdraw_mask(parameter: Tensor) -> bool:
    """Whether our kernel has used the offered mask, and so has left every pruned value 0."""
    return _masks.pop(id(parameter), None) is None


def _take_mask(weight: Tensor) -> Tensor | None:
    mask = _masks.get(id(weight))
    if mask is None or mask.dtype is not torch.bool or not mask.is_cpu:
        return None
    is_alike = (mask.shape, mask.stride()) == (weight.shape, weight.stride())
    return _masks.pop(id(weight)) if is_alike else None


def has_usual_options(settings: Group) -> bool:
    return step_table.are_usual(settings, _options(settings))


def _options(settings: Group) -> tuple[Any, ...]:
    """As `AdamOptions` in csrc/api/optim.h."""
    decay = settings["weight_decay"], settings["decoupled_weight_decay"]
    return settings["lr"], *settings["betas"], settings["eps"], *decay


class Shard:
    """One of `count` equal parts of a parameter group's step, as in ZeRO-1.

    The weights that change pass from shard to shard in buffers.
    """

    def __init__(self, settings: dict[str, Any], rows: list[Row], index: int, count: int) -> None:
        self._table, self._rows = step_table.of_rows(rows).words, len(rows)
        self._progress = array.array("i", [0, 0] * torch.get_num_threads())
        self._given = _options(settings), index, count
        torch_private.foreach.add_([row[-1] for row in rows], 1)

    def step(self, buffer: Tensor) -> bool:
        """Goes on until `buffer` is full of new weights. True once the shard is done."""
        given = self._table, self._rows, *self._given, self._progress
        native_library.call("adam_step_shard", *given, buffer, buffer.nbytes)
        return min(self._progress[::2]) == self._rows

    def receive(self, buffer: Tensor) -> None:
        """Takes in the weights that another shard's `step` has put there."""
        native_library.call("adam_receive_shard", self._table, buffer, buffer.nbytes)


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
