"""Asks the installed PyTorch whether `interpolate` reads the same pixels in either layout.

It has a kernel for each, and with some scales they round a pixel's place differently.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.ops import layouts
from nano_accel.system import torch_private


def ignores_layout(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    """For these arguments of `interpolate`. False if they are wrong, too."""
    shape = 1, *(min(size, layouts.CHANNELS) for size in input.shape[1:2]), *input.shape[2:]
    try:
        named = tuple((name, _frozen(value)) for name, value in kwargs.items())
        return _agree(shape, input.dtype, tuple(map(_frozen, args)), named)
    except Exception:
        return False


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item()
    return tuple(map(_frozen, value)) if isinstance(value, (list, tuple)) else value


@functools.lru_cache(maxsize=1024)
def _agree(shape: tuple[int, ...], dtype: torch.dtype, args: Any, named: Any) -> bool:
    with torch_private.unobserved():
        # Neighbours differ, and no random number is drawn.
        x = torch.arange(math.prod(shape), device="cpu").sin().to(dtype).view(shape)
        both = x, x.movedim(1, -1).contiguous().movedim(-1, 1)
        first, second = (F.interpolate(each, *args, **dict(named)) for each in both)
        return torch.allclose(first, second, rtol=0, atol=max(1e-4, 4 * torch.finfo(dtype).eps))
