"""Our own float32 step for Adam and AdamW, behind the signature of PyTorch's fused one."""

from __future__ import annotations

import array
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nano_accel import aliases, native_library, torch_private
from nano_accel.comm.board import SLOT_BYTES
from nano_accel.comm.shm import SharedMemoryGroup
from nano_accel.kernels import idle_rows

_SETTINGS = "lr", "beta1", "beta2", "eps", "weight_decay"
_OPTIONS = "amsgrad", "maximize"

# A parameter, its gradient, its two averages and its step count.
Row = tuple[Tensor, ...]


def step(decoupled: bool, *lists: list[Tensor], **given: Any) -> bool:
    """Takes tensors of one dtype and layout, as PyTorch's does. False if it leaves them to that."""
    weights, gradients, means, squares, _, steps = lists
    is_usual = has_usual_options(given) and all(
        value is None for name, value in given.items() if name not in (*_SETTINGS, *_OPTIONS)
    )
    if not is_usual or any(each.dtype is not torch.float32 for each in (weights[0], *steps)):
        return False
    if aliases.overlap(weights):  # threads would step one value at once
        return False
    idle = [*map(idle_rows.take, gradients, means, squares)]
    table = _table(zip(weights, gradients, means, squares, steps, strict=True), idle)
    settings = (float(given[name]) for name in _SETTINGS)
    native_library.call("adam_step", table, len(weights), (*settings, decoupled))
    torch.autograd.graph.increment_version([*weights, *means, *squares])
    for known, mean, square in zip(idle, means, squares, strict=True):
        if known:
            known.stepped(mean, square)
    return True


def has_usual_options(settings: dict[str, Any]) -> bool:
    return not any(map(settings.get, _OPTIONS))


def step_together(
    group: SharedMemoryGroup, purpose: str, settings: dict[str, Any], rows: list[Row]
) -> None:
    """Each worker steps its share of a parameter group, and sends the weights that have changed.

    The averages are in memory that all the workers map.
    """
    table, done = _table(rows, itertools.repeat(None)), False
    progress = array.array("i", [0, 0] * torch.get_num_threads())
    numbers = settings["lr"], *settings["betas"], settings["eps"], settings["weight_decay"]
    given = table, len(rows), (*map(float, numbers), bool(settings["decoupled_weight_decay"]))
    share = group.rank, group.size, progress
    torch_private.foreach.add_([row[-1] for row in rows], 1)
    while not done:
        slots = group.board.slots(torch.uint8)
        native_library.call("adam_step_shard", *given, *share, slots[group.rank], SLOT_BYTES)
        done = all(group.meet(purpose, min(progress[::2]) == len(rows)))
        for slot in (*slots[group.rank + 1 :], *slots[: group.rank]):
            native_library.call("adam_receive_shard", table, slot, SLOT_BYTES)


def _table(rows: Iterable[Row], idle: Iterable[idle_rows.IdleRows | None]) -> array.array[int]:
    """An array of csrc/api.h's `AdamTensors`."""
    table = array.array("q")
    for row, known in zip(rows, idle, strict=False):
        flags = known.flags.data_ptr() if known else 0
        table.extend((*map(Tensor.data_ptr, row), row[0].numel(), flags))
    return table
