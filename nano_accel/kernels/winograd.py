"""3x3 convolutions of stride 1 with a quarter of the multiplications, always in float32.

winograd.c has the method. Where it gives up, PyTorch's convolution runs.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.kernels import native
from nano_accel.kernels.windows import Windows, plain_backward

# The tiles that a thread takes at once, and GAP as in winograd.c.
_BLOCK, _GAP = 36, 16
# Each thread sums the transformed filters' gradient by itself.
_MOST_FLOATS = 1 << 25


def fits(w: Windows) -> bool:
    roomy = 36 * w.out * w.inputs * torch.get_num_threads() <= _MOST_FLOATS
    return (w.size, w.stride) == (3, 1) and w.padding <= 2 and min(w.height, w.width) >= 4 and roomy


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: Windows) -> None:
    taps = weight.float().contiguous()
    tensors = x, _filters(taps, w, False), bias, y, None, None, taps
    if not native.call("winograd", "convolve", *tensors, False, *_sizes(x, w.out, w.padding)):
        y.copy_(F.conv2d(x.float(), taps, bias, padding=w.padding))


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: Windows
) -> tuple[Tensor | None, Tensor | None]:
    taps = weight.float().contiguous()
    filters = grad_x = sums = grad_weight = None
    if wanted[0]:
        filters, grad_x = _filters(taps, w, True), native.new_image(x, *x.shape)
    if wanted[1]:
        sums = native.floats(torch.get_num_threads(), 36, w.inputs * w.out + _GAP)
    tensors = grad, filters, None, grad_x, x if wanted[1] else None, sums, taps
    sizes = _sizes(grad, w.inputs, 2 - w.padding)
    is_done = native.call("winograd", "convolve", *tensors, True, *sizes)
    if is_done and sums is not None:
        grad_weight = native.floats(*weight.shape)
        shape = w.images, w.height, w.width, w.inputs, w.out, w.padding, w.bf16
        is_done = native.call("winograd", "finish", sums, grad_weight, x, grad, *shape)
    if is_done:
        return grad_x, grad_weight
    return plain_backward(x, weight, grad, (*wanted, False), w)[:2]


def _filters(taps: Tensor, w: Windows, backward: bool) -> Tensor:
    filters = native.floats(36, w.inputs * w.out + _GAP)
    native.call("winograd", "prepare", taps, filters, w.inputs, w.out, backward)
    return filters


def _sizes(x: Tensor, out: int, padding: int) -> tuple[Tensor | int, ...]:
    count, inputs, height, width = x.shape
    room = (36 * (_BLOCK + 1) + 2) * (inputs + out) + 72 * _GAP
    scratch = native.floats(torch.get_num_threads(), room)
    return count, height, width, inputs, out, padding, native.is_bf16(x), _BLOCK, scratch, room
