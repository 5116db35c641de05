"""Convolutions of any size and stride, as our own matrix products: csrc/conv/im2col.c."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel import native_library
from nano_accel.kernels import native, windows
from nano_accel.kernels.windows import Windows

# Each thread sums the filters' gradient, and an image's, by itself.
_MOST_FLOATS = 1 << 25


def fits(w: Windows) -> bool:
    own = max(w.size**2 * w.out, w.height * w.width) * w.inputs
    return own * torch.get_num_threads() <= _MOST_FLOATS


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: Windows) -> None:
    filters = native.as_image(weight), native.is_bf16(weight)
    native_library.call("im2col_forward", x, *filters, bias, y, w)


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: Windows
) -> tuple[Tensor | None, Tensor | None]:
    grad_x = grad_weight = None
    if wanted[0]:
        grad_x = native.new_image(x, *x.shape)
        filters = native.as_image(weight), native.is_bf16(weight)
        native_library.call("im2col_backward_input", grad, *filters, grad_x, w)
    if wanted[1]:
        sums = native.floats(torch.get_num_threads(), w.size, w.size, w.inputs, w.out)
        native_library.call("im2col_backward_weight", x, grad, sums, w)
        grad_weight = windows.from_taps(sums)
    return grad_x, grad_weight
