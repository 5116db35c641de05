"""3x3 convolutions of stride 1 with a quarter of the multiplications. winograd.c has the method."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from nano_accel.kernels import native

_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
_CACHE_FLOATS, _GAP = 1 << 17, 16
# Each thread sums the transformed filters' gradient by itself.
_MOST_FLOATS = 1 << 25


def fits(weight: Tensor) -> bool:
    out, inputs, *size = weight.shape
    roomy = 36 * out * inputs * torch.get_num_threads() <= _MOST_FLOATS
    return size == [3, 3] and roomy and out % native.CHANNELS == inputs % native.CHANNELS == 0


class Convolution(torch.autograd.Function):
    """Computes in float32, also where `x` and the result are bf16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return _convolve(x, weight, None if bias is None else bias.float().contiguous(), padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted, padding = ctx.needs_input_grad[:3], ctx.padding
        if not native.can_take(grad):
            shape = [len(weight)], [1, 1], [padding] * 2, [1, 1], False, [0, 0], 1
            plain = torch.ops.aten.convolution_backward
            return *plain(grad, x, weight.to(x.dtype), *shape, wanted), None
        grad = native.as_image(grad)
        turned = weight.flip(2, 3).transpose(0, 1)
        return (
            _convolve(grad, turned, None, 2 - padding) if wanted[0] else None,
            _correlate(native.as_image(x), grad, padding) if wanted[1] else None,
            grad.permute(0, 2, 3, 1).flatten(0, 2).sum(0) if wanted[2] else None,
            None,
        )


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    out, grown = len(weight), 2 * padding - 2
    panels = weight.unflatten(0, (-1, native.CHANNELS)).permute(3, 4, 0, 2, 1)
    filters = _product(_filter_transform(), panels.float().reshape(9, -1))
    y = native.new_image(x, len(x), out, x.shape[2] + grown, x.shape[3] + grown)
    native.call("winograd", "convolve", x, filters, bias, y, *_sizes(x, out, padding))
    return y


def _correlate(x: Tensor, grad: Tensor, padding: int) -> Tensor:
    inputs, out = x.shape[1], grad.shape[1]
    sums = x.new_empty(torch.get_num_threads(), 36, inputs * out, dtype=torch.float32)
    native.call("winograd", "correlate", x, grad, sums, *_sizes(x, out, padding))
    taps = _product(_filter_transform().t().repeat(1, len(sums)), sums.flatten(0, 1))
    return taps.view(3, 3, inputs, out).permute(3, 2, 0, 1).contiguous()


def _sizes(x: Tensor, out: int, padding: int) -> tuple[Any, ...]:
    count, inputs, height, width = x.shape
    block = min(max(_CACHE_FLOATS // (36 * (inputs + out)) // 12 * 12, 36), 72)
    floats = torch.get_num_threads() * 36 * (block * (inputs + out) + 2 * _GAP)
    scratch = x.new_empty(floats, dtype=torch.float32)
    return count, height, width, inputs, out, padding, x.dtype is torch.bfloat16, block, scratch


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Autocast leaves a product with `out` in float32."""
    return torch.mm(left, right, out=right.new_empty(len(left), right.shape[1]))


@functools.cache
def _filter_transform() -> Tensor:
    """Takes a filter's 9 taps to its values at the 36 pairs of points."""
    points = torch.tensor(_POINTS, dtype=torch.float64, device="cpu")
    spans = (points[:, None] - points).fill_diagonal_(1).prod(1, keepdim=True)
    finite = torch.vander(points, 3, increasing=True) / spans
    rows = torch.cat([finite, finite.new_tensor([[0, 0, 1]])])
    return torch.kron(rows, rows).float()
