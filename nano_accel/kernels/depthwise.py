"""Convolutions in which each channel has a filter of its own, always in float32."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel import native_library
from nano_accel.kernels import native, windows
from nano_accel.kernels.windows import Windows


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: Windows) -> None:
    native_library.call("depthwise_forward", x, windows.by_tap(weight), bias, y, w)


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: Windows
) -> tuple[Tensor | None, Tensor | None]:
    grad_x = native.new_image(x, *x.shape)
    sums = native.floats(torch.get_num_threads(), w.size, w.size, 1, w.inputs)
    native_library.call("depthwise_backward", x, windows.by_tap(weight), grad, grad_x, sums, w)
    return grad_x, windows.from_taps(sums)
