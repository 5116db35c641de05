"""Implementations of `max_pool2d` on NHWC images."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.autotune import magnitude
from nano_accel.ops import layouts
from nano_accel.ops.candidates import (
    Candidates,
    Implementation,
    Operator,
    are_plain,
    needs_convolution,
    square,
)
from nano_accel.system import native_library

_FEWEST_VALUES = 1 << 17
_WIDEST = 16  # a fastest's place in its window is one byte


def candidates(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Candidates | None:
    if input.numel() < _FEWEST_VALUES or not (are_plain(input) and layouts.is_image(input)):
        return None
    size, step, margin = square(kernel_size), square(stride), square(padding)
    if stride is None or stride in ((), []):
        step = size
    if ceil_mode or return_indices or square(dilation) != 1:
        return None
    if size is None or step is None or margin is None:
        return None
    if not (1 < size <= min(_WIDEST, *input.shape[2:]) and step > 0 and 2 * margin <= size):
        return None
    implementations: dict[str, Implementation] = {
        "PyTorch": functools.partial(F.max_pool2d, kernel_size=size, stride=step, padding=margin),
        "ours": lambda x: _Pool.apply(x, (size, step, margin)),
    }
    key = f"max pool {size} by {step} on {magnitude(input.numel())} {input.dtype}"
    return Candidates(key, (input,), implementations, {"ours"})


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: tuple[int, int, int]) -> Tensor:
        size, step, margin = window
        count, channels, *sides = x.shape
        pooled = [(side + 2 * margin - size) // step + 1 for side in sides]
        y = layouts.new_image(x, count, channels, *pooled)
        winners = torch.empty_like(y, dtype=torch.uint8)
        ctx.save_for_backward(x, winners)
        ctx.window = window
        ctx.shape = count, *sides, channels, channels, *pooled, *window, layouts.is_bf16(x)
        native_library.call("max_pool_forward", x, y, winners, ctx.shape)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, winners = ctx.saved_tensors
        if not layouts.can_take(grad):
            _, places = F.max_pool2d(x.detach(), *ctx.window, return_indices=True)
            plain = torch.ops.aten.max_pool2d_with_indices_backward
            return plain(grad, x, *([n, n] for n in ctx.window), (1, 1), False, places), None
        grad_x = layouts.new_image(x, *x.shape)
        native_library.call("max_pool_backward", layouts.as_image(grad), winners, grad_x, ctx.shape)
        return grad_x, None


OPERATORS = [
    Operator(
        "pooling",
        F.max_pool2d,
        candidates,
        "max pooling runs in the faster of PyTorch's kernel and ours",
        skip_reason=needs_convolution,
    ),
]
