"""Our own float32 step for Adam and AdamW, behind the signature of PyTorch's fused one."""

from __future__ import annotations

import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nano_accel.kernels import native

_SETTINGS = "lr", "beta1", "beta2", "eps", "weight_decay"
_OPTIONS = "amsgrad", "maximize"


def step(fused: Callable[..., None], decoupled: bool, *lists: list[Tensor], **given: Any) -> None:
    """Takes tensors of one dtype and layout, as `fused` does, which it calls for rare options."""
    weights, gradients, means, squares, _, steps = lists
    is_usual = not any(map(given.get, _OPTIONS)) and all(
        value is None for name, value in given.items() if name not in (*_SETTINGS, *_OPTIONS)
    )
    if not is_usual or any(each.dtype is not torch.float32 for each in (weights[0], *steps)):
        return fused(*lists, **given)
    table = array.array("q")
    for own in zip(weights, gradients, means, squares, steps, strict=True):
        table.extend((*map(Tensor.data_ptr, own), own[0].numel()))
    settings = (float(given[name]) for name in _SETTINGS)
    native.call("adam", "step", table.buffer_info()[0], len(weights), *settings, decoupled)
    torch.autograd.graph.increment_version([*weights, *means, *squares])
