"""A small convolution, as one matmul with its input's patches (im2col)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from nano_accel.ir.nodes import View
from nano_accel.ir.strides import contiguous_strides
from nano_accel.ops.lowerings.builder import Builder, lowers, require, same
from nano_accel.ops.lowerings.products import multiply

# With more, copying the patches takes longer than PyTorch's overhead does.
_MOST_PATCH_VALUES, _MOST_TAPS = 1 << 18, 25


class _Geometry(NamedTuple):
    """Patches are (channels, taps, images, *pixels of the output)."""

    taps: tuple[int, ...]
    pixels: tuple[int, ...]
    stride: list[int]
    padding: list[int]
    dilation: list[int]

    @classmethod
    def of(cls, x: View, weight: View, y: View, *settings: Any) -> _Geometry:
        *spacings, is_transposed, _, groups = settings
        taps, pixels = weight.shape[2:], y.shape[2:]
        require(not is_transposed and groups == 1 and x.dtype is torch.float32)
        require(x.numel and y.numel and len(taps) < 3 and math.prod(taps) <= _MOST_TAPS)
        require(weight.numel // weight.shape[0] * y.numel // y.shape[1] <= _MOST_PATCH_VALUES)
        return cls(taps, pixels, *(own * (len(taps) // len(own)) for own in spacings))

    def padded(self, b: Builder, x: View) -> tuple[View, View]:
        """Zeros, and the part of them in which `x` belongs."""
        sides = zip(x.shape[2:], self.padding, strict=True)
        inner = whole = b.copy(b.new((*x.shape[:2], *(n + 2 * margin for n, margin in sides))), 0.0)
        for dim, margin in enumerate(self.padding, 2):
            inner = inner.narrowed(dim, margin, x.shape[dim])
        return whole, inner

    def windows(self, padded: View, patches: View) -> Iterator[tuple[View, View]]:
        """For each tap, the pixels that it reads, and their place among the patches."""
        for number, tap in enumerate(itertools.product(*map(range, self.taps))):
            window = padded
            for dim, at in enumerate(tap):
                start = at * self.dilation[dim]
                window = window.narrowed(dim + 2, start, self.pixels[dim], self.stride[dim])
            yield _channels_first(window), patches.selected(1, number)

    def new_patches(self, b: Builder, x: View) -> View:
        return b.new((x.shape[1], math.prod(self.taps), x.shape[0], *self.pixels))

    def patches(self, b: Builder, x: View) -> View:
        if any(self.padding):
            whole, inner = self.padded(b, x)
            b.copy(inner, x)
        patches = self.new_patches(b, x)
        for window, own in self.windows(whole if any(self.padding) else x, patches):
            b.copy(own, window)
        return _matrix(b, patches, 2)


def _channels_first(x: View) -> View:
    return x.strided(*((each[1], each[0], *each[2:]) for each in (x.shape, x.strides)))


def _matrix(b: Builder, x: View, leading: int) -> View:
    """Its rows are so many of the first dimensions."""
    x = x if x.is_contiguous else b.copy(b.new(x.shape), x)
    shape = math.prod(x.shape[:leading]), math.prod(x.shape[leading:])
    return x.strided(shape, contiguous_strides(shape))


def _product(b: Builder, result: View, leading: int, left: View, right: View) -> View:
    multiply(b, _matrix(b, result, leading), left, right)
    return result


@lowers("convolution")
def _convolution(b: Builder, x: View, weight: View, bias: View | None, *settings: Any) -> None:
    patches = _Geometry.of(x, weight, b.result, *settings).patches(b, x)
    y = _channels_first(b.result)
    product = _product(b, b.new(y.shape), 1, _matrix(b, weight, 1), patches)
    if bias is None:
        b.copy(y, product)
    else:
        b.map(y, lambda own, bias: own + bias, product, bias.unsqueezed(1, len(y.shape) - 1))


@lowers("convolution_backward")
def _backward(b: Builder, grad: View, x: View, weight: View, _: Any, *settings: Any) -> None:
    geometry, (of_x, of_weight, of_bias) = _Geometry.of(x, weight, grad, *settings[:-1]), b.results
    rows = _matrix(b, _channels_first(grad), 1)
    if of_bias:
        b.sum(of_bias, rows.shape, [1], same, rows)
    if of_weight:
        patches = _channels_first(geometry.patches(b, x))
        b.copy(of_weight, _product(b, b.new(weight.shape), 1, rows, patches))
    if of_x:
        filters = _channels_first(_matrix(b, weight, 1))
        patches = _product(b, geometry.new_patches(b, x), 2, filters, rows)
        whole, inner = geometry.padded(b, x)
        for window, own in geometry.windows(whole, patches):
            b.map(window, lambda total, own: total + own, window, own)
        b.copy(of_x, inner)
