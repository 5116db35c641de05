"""What our ways to convolve NHWC images have in common."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nano_accel.kernels import native, totals


class Windows(NamedTuple):
    """As `ConvShape` in csrc/api.h. `rows` and `columns` are the output's."""

    images: int
    height: int
    width: int
    inputs: int
    out: int
    rows: int
    columns: int
    size: int
    stride: int
    padding: int
    bf16: bool

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, stride: int, padding: int) -> Windows:
        (images, inputs, height, width), (out, _, size, _) = x.shape, weight.shape
        rows, columns = ((side + 2 * padding - size) // stride + 1 for side in (height, width))
        sides = images, height, width, inputs, out, rows, columns
        return cls(*sides, size, stride, padding, native.is_bf16(x))


class Method(Protocol):
    """A module. `backward` gives the gradients of `x` and `weight`, at least those `wanted`."""

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, w: Windows
    ) -> None: ...

    def backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], w: Windows
    ) -> tuple[Tensor | None, Tensor | None]: ...


def by_tap(weight: Tensor) -> Tensor:
    """The filters as [size][size][in][out]."""
    return weight.float().permute(2, 3, 1, 0).contiguous()


def from_taps(sums: Tensor) -> Tensor:
    """The weight's gradient, from each thread's part of it `by_tap`."""
    return sums.sum(0).permute(3, 2, 0, 1).clone(memory_format=torch.contiguous_format)


def plain_backward(x: Tensor, weight: Tensor, grad: Tensor, wanted: Any, w: Windows) -> Any:
    groups = w.inputs // weight.shape[1]
    shape = [w.out], [w.stride] * 2, [w.padding] * 2, [1, 1], False, [0, 0], groups
    return torch.ops.aten.convolution_backward(grad, x, weight.to(x.dtype), *shape, wanted)


class Convolution(torch.autograd.Function):
    """The result has the dtype of `x`, also where the weights are float32."""

    @staticmethod
    def forward(
        ctx: Any, method: Method, steps: tuple[int, int], x: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.method, ctx.windows = method, (w := Windows.of(x, weight, *steps))
        y = native.new_image(x, w.images, w.out, w.rows, w.columns)
        method.forward(x, weight, native.as_floats(bias), y, w)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), w, wanted = ctx.saved_tensors, ctx.windows, ctx.needs_input_grad[2:]
        if not native.can_take(grad):
            return None, None, *plain_backward(x, weight, grad, wanted, w)
        grad = native.as_image(grad)
        grad_x, grad_weight = ctx.method.backward(native.as_image(x), weight, grad, wanted[:2], w)
        if grad_weight is not None and not weight.is_contiguous():
            grad_weight = native.as_image(grad_weight)
        grad_bias = totals.by_channel(grad) if wanted[2] else None
        return None, None, grad_x, grad_weight, grad_bias
