"""Our own float32 steps for SGD and RMSprop.

Each gives False if it leaves the group to PyTorch, as for the first step, which makes the state.
"""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from nano_accel.ops import step_table
from nano_accel.ops.step_table import EXP_AVG, EXP_AVG_SQ, STEP, Group
from nano_accel.system import native_library

_MOMENTUM = {EXP_AVG: "momentum_buffer"}
_SQUARES = {EXP_AVG_SQ: "square_avg", STEP: "step"}


def step_sgd(optimizer: Optimizer, group: Group, gather: Any) -> bool:
    options = (
        group["lr"],
        group["momentum"],
        group["dampening"],
        group["weight_decay"],
        group["nesterov"],
    )
    return _step("sgd_step", optimizer, group, options, {})


def step_rmsprop(optimizer: Optimizer, group: Group, gather: Any) -> bool:
    options = group["lr"], group["momentum"], group["alpha"], group["eps"], group["weight_decay"]
    return _step("rmsprop_step", optimizer, group, options, _SQUARES)


def _step(
    kernel: str, optimizer: Optimizer, group: Group, options: tuple[Any, ...], names: dict[int, str]
) -> bool:
    if not step_table.are_usual(group, options):
        return False
    table = step_table.of_group(optimizer, group, names | _MOMENTUM if options[1] else names)
    if table is None:
        return False
    native_library.call(kernel, table.words, table.rows, options)
    table.count_writes(group)
    return True
