"""Visits and moves the tensors of an optimizer's state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim

from nano_accel.errors import ConfigError

Visitor = Callable[[Tensor], Tensor | None]


def to(
    optimizer: optim.Optimizer,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Moves the state, as `model.to` moves the weights. Step counts keep their dtype.

    >>> model.to(torch.float64); optim.to(optimizer, dtype=torch.float64)
    """
    if isinstance(device, torch.dtype):
        device, dtype = None, device
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"dtype is {dtype!r}.\nAllowed: None, or one such as torch.float64.")

    def move(parameter: Tensor, name: str, tensor: Tensor) -> Tensor:
        # bfloat16 can't count past 256, and PyTorch reads such numbers on the CPU.
        if name == "step" or tensor.dim() == 0 < parameter.dim():
            return tensor
        moved = tensor.to(device, dtype if tensor.is_floating_point() else None)
        vars(moved).update(vars(tensor))
        return moved

    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            state[name] = visited(value, functools.partial(move, parameter, name))


def visited(value: Any, visitor: Visitor) -> Any:
    """`value`, with each tensor replaced by what `visitor` gives for it, if it gives anything."""
    if isinstance(value, Tensor):
        new = visitor(value)
        return value if new is None else new
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            value[key] = visited(value[key], visitor)
    return value
