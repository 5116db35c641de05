"""3x3 convolutions of stride 1 with a quarter of the multiplications, always in float32.

csrc/conv/winograd.c has the method. Where it gives up, PyTorch's convolution runs.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel import native_library
from nano_accel.kernels import native
from nano_accel.kernels.windows import Windows, plain_backward

# Each thread sums the transformed filters' gradient by itself.
_MOST_FLOATS = 1 << 25


def fits(w: Windows) -> bool:
    roomy = 36 * w.out * w.inputs * torch.get_num_threads() <= _MOST_FLOATS
    return (w.size, w.stride) == (3, 1) and w.padding <= 2 and min(w.height, w.width) >= 4 and roomy


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: Windows) -> None:
    taps = weight.float().contiguous()
    if not native_library.call("winograd_forward", x, taps, bias, y, w):
        y.copy_(F.conv2d(x.float(), taps, bias, padding=w.padding))


def backward(
    x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: Windows
) -> tuple[Tensor | None, Tensor | None]:
    taps = weight.float().contiguous()
    grad_x = native.new_image(x, *x.shape) if wanted[0] else None
    grad_weight = native.floats(*weight.shape) if wanted[1] else None
    if native_library.call("winograd_backward", x, taps, grad, grad_x, grad_weight, w):
        return grad_x, grad_weight
    return plain_backward(x, weight, grad, (*wanted, False), w)[:2]
