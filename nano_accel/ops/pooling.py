"""Implementations of `max_pool2d` and `avg_pool2d` on NHWC images."""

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
)
from nano_accel.ops.convolution import by_side, is_dense_nhwc
from nano_accel.ops.convolution_algorithms import ConvShape, Side
from nano_accel.system import autograd, native_library

_FEWEST_VALUES = 1 << 17
_MOST_TAPS = 256  # a maximum's place in its window is one byte


def candidates(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Candidates | None:
    s = _shape(input, kernel_size, stride, padding, ceil_mode)
    if s is None or return_indices or by_side(dilation, 1) != (1, 1):
        return None
    implementations: dict[str, Implementation] = {
        "PyTorch": functools.partial(F.max_pool2d, **_window(s), ceil_mode=ceil_mode),
        "ours": lambda x: _MaxPool.apply(x, s, ceil_mode),
    }
    return Candidates(_key("max", s, input), (input,), implementations, {"ours"})


def average_candidates(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Candidates | None:
    """For `avg_pool2d`, where every window has the same divisor."""
    s = _shape(input, kernel_size, stride, padding, ceil_mode)
    if s is None or divisor_override is not None or type(count_include_pad) is not bool:
        return None
    for side in (s.y, s.x):
        if max(side.padding, side.overhang) > side.padding * count_include_pad:
            return None
    implementations: dict[str, Implementation] = {
        "PyTorch": functools.partial(F.avg_pool2d, **_window(s)),
        "ours": lambda x: _AveragePool.apply(x, s),
    }
    return Candidates(_key("average", s, input), (input,), implementations, {"ours"})


def _shape(x: Tensor, size: Any, stride: Any, padding: Any, ceil_mode: Any) -> ConvShape | None:
    if x.numel() < _FEWEST_VALUES or not (are_plain(x) and is_dense_nhwc(x)):
        return None
    taps, zeros = by_side(size, 1), by_side(padding, 0)
    strides = taps if stride is None or stride in ((), []) else by_side(stride, 1)
    # An image that is NCHW too might get an NCHW result.
    if not (taps and zeros and strides) or type(ceil_mode) is not bool or x.is_contiguous():
        return None
    sides = []
    for length, n, step, zero in zip(x.shape[2:], taps, strides, zeros, strict=True):
        if n > length or 2 * zero > n:
            return None
        # With `ceil_mode` the last window may stick out, but must begin in the image.
        after = min(zero + step - 1, n - 1) if ceil_mode else zero
        sides.append(Side.of(length, n, step, 1, zero, after))
    s = ConvShape(len(x), x.shape[1], x.shape[1], sides[0], sides[1], layouts.is_bf16(x))
    return s if 1 < s.taps <= _MOST_TAPS else None


def _window(s: ConvShape) -> dict[str, Any]:
    y, x = s.y, s.x
    return {
        "kernel_size": (y.taps, x.taps),
        "stride": (y.stride, x.stride),
        "padding": (y.padding, x.padding),
    }


def _key(kind: str, s: ConvShape, x: Tensor) -> str:
    window = f"{s.y.taps}x{s.x.taps} by {s.y.stride}x{s.x.stride}"
    channels = magnitude(min(s.in_channels, layouts.CHANNELS))
    return f"{kind} pool {window} on {magnitude(x.numel())} in runs of {channels} {x.dtype}"


class _MaxPool(autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, s: ConvShape, ceil_mode: bool) -> Tensor:
        y = layouts.new_image(x, *s.output)
        winners = torch.empty_like(y, dtype=torch.uint8)
        ctx.save_for_backward(x, winners)
        ctx.shape, ctx.ceil_mode = s, ceil_mode
        native_library.call("max_pool_forward", x, y, winners, s)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x, winners), s = ctx.saved_tensors, ctx.shape
        if not layouts.can_take(grad):
            options = *_window(s).values(), (1, 1), ctx.ceil_mode
            _, places = torch.ops.aten.max_pool2d_with_indices(x.detach(), *options)
            plain = torch.ops.aten.max_pool2d_with_indices_backward
            return plain(grad, x, *options, places), None, None
        grad_x = layouts.new_image(x, *s.input)
        native_library.call("max_pool_backward", layouts.as_image(grad), winners, grad_x, s)
        return grad_x, None, None


class _AveragePool(autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, s: ConvShape) -> Tensor:
        y = layouts.new_image(x, *s.output)
        ctx.save_for_backward(x)
        ctx.shape = s
        native_library.call("average_pool_forward", x, y, s)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,), s = ctx.saved_tensors, ctx.shape
        if not layouts.can_take(grad):
            options = *_window(s).values(), False, True, None
            return torch.ops.aten.avg_pool2d_backward(grad, x, *options), None
        grad_x = layouts.new_image(x, *s.input)
        native_library.call("average_pool_backward", layouts.as_image(grad), grad_x, s)
        return grad_x, None


OPERATORS = [
    Operator(
        "pooling",
        F.max_pool2d,
        candidates,
        "max pooling runs in the faster of PyTorch's kernel and ours",
    ),
]
