"""The stages of BatchNorm and GroupNorm in csrc/norm, for tensors whose channels lie last.

They are separate, so that synchronised BatchNorm can exchange the sums in between.
"""

from __future__ import annotations

import array
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.ir.strides import Sizes
from nano_accel.ops import layouts
from nano_accel.system import native_library

# As `Activation` in csrc/api/norm.h numbers them.
ACTIVATIONS = None, "relu", "open_clamp", "silu", "hardswish", "leaky"
_NO_PIXELS = None, 0, False


class Activation(NamedTuple):
    kind: int = 0
    low: float = 0.0
    high: float = 0.0
    follows_residual: bool = False


class Layer(NamedTuple):
    """A norm with what follows it. The residual has the shape of `x`."""

    x: Tensor
    coefficients: Tensor
    residual: Tensor | None = None
    activation: Activation = Activation()
    # Of PReLU, for each channel.
    slopes: Tensor | None = None


class Stages:
    """For inputs of one shape. `groups` is None for BatchNorm."""

    def __init__(self, shape: Sizes, groups: int | None = None) -> None:
        self.images, self.channels = shape[0] if groups else 1, shape[1]
        self.pixels = math.prod(shape) // self.images // self.channels
        self._sizes = self.images, self.pixels, self.channels
        self._group_size = self.channels // (groups or self.channels)
        self.order = 0, *range(2, len(shape)), 1
        self._shape, self._strides = shape, layouts.nhwc_strides(shape)

    def statistics(self, x: Tensor, running: Sequence[Any] = (None, None, 0.0)) -> Tensor:
        """Each image's means and variances. It updates the running ones, by their momentum."""
        found = layouts.floats(self.images, 2, self.channels)
        given = self._pixels(x), self._group_size, found, running
        native_library.call("norm_statistics", *given, self._sizes)
        return found

    def coefficients(self, mean: Any, variance: Any, weight: Any, bias: Any, eps: float) -> Tensor:
        """`mean` and `variance` are those of the first image, as `statistics` lays them out."""
        found = layouts.floats(3, self.images, self.channels)
        given = mean, variance, 2 * self.channels, weight, bias, float(eps)
        native_library.call("norm_coefficients", *given, found, self._sizes)
        return found

    def forward(self, layer: Layer, dtype: torch.dtype) -> Tensor:
        y = self._new(dtype)
        native_library.call("norm_forward", self._layer(layer), self._pixels(y), self._sizes)
        return y

    def gradient_sums(self, layer: Layer, grad: Tensor) -> tuple[Tensor, Layer, Tensor]:
        """The gradients of the scale, the shift and the slopes, and what to give `input_gradient`.

        The last is the residual's gradient too.
        """
        sums, before = layouts.floats(3, self.images, self.channels), None
        if layer.activation.follows_residual:
            before = self._new(grad.dtype)
        given = self._layer(layer), self._pixels(grad), self._pixels(before)
        native_library.call("norm_gradient_sums", *given, sums, self._sizes)
        return (sums, layer, grad) if before is None else (sums, Layer(*layer[:2]), before)

    def corrections(
        self, variance: Tensor, weight: Any, eps: float, sums: Sequence[Any] | Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the weight and the bias, and what flows through the statistics."""
        found = (
            layouts.floats(self.channels),
            layouts.floats(self.channels),
            layouts.floats(2, self.images, self.channels),
        )
        given = variance, 2 * self.channels, weight, float(eps), sums[0], sums[1]
        native_library.call("norm_corrections", *given, self._group_size, *found, self._sizes)
        return found

    def input_gradient(self, layer: Layer, grad: Tensor, corrections: Tensor | None) -> Tensor:
        found = self._new(layer.x.dtype)
        given = self._layer(layer), self._pixels(grad), corrections, self._pixels(found)
        native_library.call("norm_input_gradient", *given, self._sizes)
        return found

    def _new(self, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(self._shape, self._strides, dtype=dtype, device="cpu")

    def _layer(self, layer: Layer) -> tuple[Any, ...]:
        x, coefficients, residual, activation, slopes = layer
        return self._pixels(x), self._pixels(residual), coefficients, activation, slopes

    def _pixels(self, x: Tensor | None) -> tuple[Any, ...]:
        """As `Pixels`. Some channels of a wider image, as a `cat` has them, need no copy."""
        if x is None:
            return _NO_PIXELS
        stride = self.channels
        if x.stride() != self._strides:
            x = x.movedim(1, -1).reshape(-1, self.channels)
            x = x if x.stride(1) == 1 else x.contiguous()
            stride = x.stride(0)
        return x, stride, x.dtype is torch.bfloat16


def whole_batch_corrections(
    totals: Tensor, coefficients: Tensor, variance: Tensor, eps: float, count: int
) -> Tensor:
    """For a part of BatchNorm's `count` pixels, given the whole batch's affine gradients."""
    found = totals * (coefficients[1] / -count)
    found[0] *= (variance + eps).rsqrt_()
    return found


def merged(
    parts: Sequence[bytes], counts: Sequence[int], mean: Any, variance: Any, momentum: float
) -> Tensor:
    """The statistics of a batch whose parts have these statistics and numbers of pixels."""
    channels = len(parts[0]) // (2 * torch.float32.itemsize)
    found, running = layouts.floats(2, channels), (mean, variance, float(momentum))
    given = b"".join(parts), array.array("q", counts).tobytes(), len(parts)
    native_library.call("norm_merge_statistics", *given, found, running, channels)
    return found
