"""Convolutions of images with a few channels, always in float32: csrc/conv/direct.c."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel import native_library
from nano_accel.kernels import native, windows
from nano_accel.kernels.windows import Windows

MOST_CHANNELS = 4


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: Windows) -> None:
    native_library.call("direct_forward", x, windows.by_tap(weight), bias, y, w)


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: Windows
) -> tuple[Tensor | None, Tensor | None]:
    grad_x = (
        windows.plain_backward(x, weight, grad, (True, False, False), w)[0] if wanted[0] else None
    )
    sums = native.floats(torch.get_num_threads(), w.size, w.size, w.inputs, w.out)
    native_library.call("direct_backward_weight", x, grad, sums, w)
    return grad_x, windows.from_taps(sums)
