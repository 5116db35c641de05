"""Convolutions in which each channel has a filter of its own, always in float32."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel.kernels import native, windows
from nano_accel.kernels.windows import Windows


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: Windows) -> None:
    native.call("depthwise", "convolve", x, windows.by_tap(weight), bias, y, *w)


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: Windows
) -> tuple[Tensor | None, Tensor | None]:
    threads, grad_x = torch.get_num_threads(), native.new_image(x, *x.shape)
    sums = native.floats(threads, w.size, w.size, 1, w.inputs).zero_()
    scratch = native.floats(threads, w.height, w.width, w.inputs)
    native.call("depthwise", "back", x, windows.by_tap(weight), grad, grad_x, sums, scratch, *w)
    return grad_x, windows.from_taps(sums)
