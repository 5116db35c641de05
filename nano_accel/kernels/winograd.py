"""3x3 convolutions of stride 1 with a quarter of the multiplications, always in float32.

winograd.c has the method.
"""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel.kernels import native
from nano_accel.kernels.windows import Windows

# The tiles that a thread takes at once, and GAP as in winograd.c.
_BLOCK, _GAP = 36, 16
# Each thread sums the transformed filters' gradient by itself.
_MOST_FLOATS = 1 << 25


def fits(w: Windows) -> bool:
    roomy = 36 * w.out * w.inputs * torch.get_num_threads() <= _MOST_FLOATS
    return (w.size, w.stride) == (3, 1) and w.padding <= 2 and min(w.height, w.width) >= 4 and roomy


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: Windows) -> None:
    tensors = x, _filters(weight, w, False), bias, y, None, None
    native.call("winograd", "convolve", *tensors, *_sizes(x, w.out, w.padding))


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: Windows
) -> tuple[Tensor | None, Tensor | None]:
    filters = grad_x = sums = grad_weight = None
    if wanted[0]:
        filters, grad_x = _filters(weight, w, True), native.new_image(x, *x.shape)
    if wanted[1]:
        sums = native.floats(torch.get_num_threads(), 36, w.inputs * w.out + _GAP)
    tensors = grad, filters, None, grad_x, x if wanted[1] else None, sums
    native.call("winograd", "convolve", *tensors, *_sizes(grad, w.inputs, 2 - w.padding))
    if sums is not None:
        grad_weight = native.new_image(sums, *weight.shape)
        native.call("winograd", "finish", sums, grad_weight, w.inputs, w.out)
    return grad_x, grad_weight


def _filters(weight: Tensor, w: Windows, turned: bool) -> Tensor:
    taps, filters = native.as_image(weight.float()), native.floats(36, w.inputs * w.out + _GAP)
    native.call("winograd", "prepare", taps, filters, w.inputs, w.out, turned)
    return filters


def _sizes(x: Tensor, out: int, padding: int) -> tuple[Tensor | int, ...]:
    count, inputs, height, width = x.shape
    room = (36 * (_BLOCK + 1) + 2) * (inputs + out) + 72 * _GAP
    scratch = native.floats(torch.get_num_threads(), room)
    return count, height, width, inputs, out, padding, native.is_bf16(x), _BLOCK, scratch, room
