"""Measures whether the graph should hold images in bf16, where the call allows that rounding."""

from __future__ import annotations

import functools
import weakref

import torch
import torch.nn.functional as F
from torch import nn

from nano_accel.autotune import Tuner, timer
from nano_accel.graph.rules.low_precision import BF16_IMAGES
from nano_accel.system import cpus, torch_private

CHOICES = "float32 images", BF16_IMAGES
# Winograd and int16 need float32 images, and are about this much faster than oneDNN.
_LEAD = 1.3


class ImageDtype:
    def __init__(self, tuner: Tuner, is_asked_for: bool) -> None:
        self._tuner, self._is_asked_for = tuner, is_asked_for
        self._filters: weakref.WeakKeyDictionary[nn.Module, set[torch.dtype]] = (
            weakref.WeakKeyDictionary()
        )

    def passes(self, module: nn.Module) -> tuple[str, ...]:
        """What the rules must know for this call of it."""
        if (dtypes := self._filters.get(module)) is None:
            weights = (p for p in module.parameters() if not nn.parameter.is_lazy(p))
            dtypes = self._filters[module] = {p.dtype for p in weights if p.dim() == 4}
        may_round = self._is_asked_for or torch.is_autocast_enabled("cpu")
        if not (dtypes and (may_round or torch.bfloat16 in dtypes)):
            return ()
        if not cpus.has_native(torch.bfloat16):
            return ()
        return (self._tuner.choose("between convolutions", CHOICES, _measure),)


def _measure() -> str:
    steps = {}
    with torch_private.unobserved(), torch.autocast("cpu", enabled=False):
        for name, dtype in zip(CHOICES, (torch.float32, torch.bfloat16), strict=True):
            operands = (
                torch.ones(shape, dtype=dtype, device="cpu").to(memory_format=torch.channels_last)
                for shape in ((8, 128, 28, 28), (128, 128, 3, 3))
            )
            steps[name] = functools.partial(F.conv2d, *operands)
        return timer.fastest(steps, _LEAD)
