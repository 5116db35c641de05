"""`conv3d` and `conv_transpose3d` on NDHWC volumes, by the algorithms for images.

Each plane of the result is a 2-D convolution of one slice, which has the planes under the filter
side by side in its channels. A few slices exist at a time, so they take little memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.ops import convolution, layouts
from nano_accel.ops.candidates import Candidates
from nano_accel.ops.convolution import Convolution, TransposedConvolution
from nano_accel.ops.convolution_algorithms import ConvShape, Gradients, Side
from nano_accel.system import native_library

# Of the slices that exist at a time. They stay in the last cache.
_MOST_FLOATS = 1 << 20
# Of their pixels. For fewer, packing the weight once more would cost too much.
_ENOUGH_PIXELS = 1 << 12
# Of the result's voxels on which the candidates are timed.
_TIMED_VOXELS = 1 << 14


class VolumeShape(NamedTuple):
    images: int
    in_channels: int
    out_channels: int
    z: Side
    y: Side
    x: Side
    bf16: bool = False
    groups: int = 1

    @property
    def sides(self) -> tuple[Side, ...]:
        return self.z, self.y, self.x

    @property
    def input(self) -> tuple[int, ...]:
        return self.images, self.in_channels, *(side.size for side in self.sides)

    @property
    def output(self) -> tuple[int, ...]:
        return self.images, self.out_channels, *(side.out_size for side in self.sides)

    def of_slices(self, count: int) -> ConvShape:
        channels = self.in_channels * self.z.taps, self.out_channels
        return ConvShape(count, *channels, self.y, self.x, self.bf16)

    @property
    def most_slices(self) -> int:
        """That exist at a time. With one tap they are the volumes' own planes, and cost nothing."""
        count = self.images * self.z.out_size
        floats = self.in_channels * self.z.taps * self.y.size * self.x.size
        enough = math.ceil(_ENOUGH_PIXELS / (self.y.out_size * self.x.out_size))
        return count if self.z.is_pointwise else min(max(_MOST_FLOATS // floats, enough), count)

    def chunks(self) -> Iterator[tuple[int, ConvShape]]:
        """The first slice of each, and its 2-D convolution. They are of about one size."""
        count = self.images * self.z.out_size
        step = math.ceil(count / math.ceil(count / self.most_slices))
        for first in range(0, count, step):
            yield first, self.of_slices(min(step, count - first))

    def slice_range(self, first: int, count: int) -> tuple[Any, ...]:
        """As `SliceRange` in csrc/api/conv.h."""
        return self.z, self.y.size * self.x.size * self.in_channels, first, count


class BySlices:
    """An algorithm for images, as one for float32 volumes."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, s: VolumeShape) -> Tensor:
        y, filters = None, _filters(weight)
        for first, own in s.chunks():
            part = self._inner.forward(_unfolded(x, s, first, own), filters, bias, own)
            if own.images == s.images * s.z.out_size:
                return _as_volumes(part, s.images)
            y = layouts.new_image(x, *s.output) if y is None else y
            _planes(y)[first : first + own.images].copy_(part)
        assert y is not None
        return y

    def transposed(
        self, grad: Tensor, weight: Tensor, bias: Tensor | None, s: VolumeShape
    ) -> Tensor:
        x, filters = layouts.new_image(grad, *s.input), _filters(weight)
        if bias is None:
            x.zero_()
        else:  # a row at a time, since a few channels would be slow to broadcast
            x.movedim(1, -1).flatten(3).copy_(bias.repeat(s.x.size))
        for first, own in s.chunks():
            planes = _planes(grad)[first : first + own.images]
            _fold(self._inner.transposed(planes, filters, None, own), x, s, first)
        return x

    def backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], s: VolumeShape
    ) -> Gradients:
        grad_x, total, filters = None, None, _filters(weight)
        for first, own in s.chunks():
            slices = _unfolded(x, s, first, own) if wanted[1] else layouts.new_image(x, *own.input)
            planes = _planes(grad)[first : first + own.images]
            of_slices, part = self._inner.backward(slices, filters, planes, wanted, own)
            if wanted[0] and s.z.is_pointwise:
                grad_x = _as_volumes(of_slices, s.images)
            elif wanted[0]:
                grad_x = torch.zeros_like(x) if grad_x is None else grad_x
                _fold(of_slices, grad_x, s, first)
            total = part if total is None else total.add_(part)
        return grad_x, None if total is None else total.view(weight.shape)


def _filters(weight: Tensor) -> Tensor:
    """It is new in each call, so it must not pass for a frozen weight, whose packing is kept."""
    return weight.detach().contiguous().flatten(1, 2).requires_grad_()


def _planes(volumes: Tensor) -> Tensor:
    return volumes.movedim(1, -1).flatten(0, 1).movedim(-1, 1)


def _as_volumes(planes: Tensor, images: int) -> Tensor:
    """Detached, because autograd forbids in-place changes to a view made in a function."""
    count, channels, *sides = planes.shape
    shape = images, channels, count // images, *sides
    return layouts.as_image(planes).as_strided(shape, layouts.nhwc_strides(shape)).detach()


def _unfolded(x: Tensor, s: VolumeShape, first: int, own: ConvShape) -> Tensor:
    if s.z.is_pointwise:
        return _planes(x)
    slices = layouts.new_image(x, *own.input)
    native_library.call("unfold_slices", x, slices, s.slice_range(first, own.images))
    return slices


def _fold(slices: Tensor, volumes: Tensor, s: VolumeShape, first: int) -> None:
    given = layouts.as_image(slices), volumes, s.slice_range(first, len(slices))
    native_library.call("fold_slices", *given)


def candidates(
    input: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any
) -> Candidates | None:
    """For a dense NDHWC input in float32, and a number for each side in settings that are valid.

    With an `output_padding` among them, the convolution is transposed.
    """
    windows = weight.shape[2:], settings["stride"], settings["dilation"], settings["padding"]
    channels, extra = (weight.shape[1], len(weight)), settings.get("output_padding")
    sizes = zip(input.shape[2:], *windows, extra or settings["padding"], strict=True)
    sides = (*((Side.transposed if extra else Side.of)(*each) for each in sizes),)
    s = VolumeShape(len(input), *channels, sides[0], sides[1], sides[2])
    algorithms = convolution.algorithms_for(s.of_slices(s.most_slices), bool(extra))
    if any(side.extra_padding for side in sides) or not algorithms:
        return None
    plain = functools.partial(F.conv_transpose3d if extra else F.conv3d, **settings)
    implementations = convolution.implementations_of(
        TransposedConvolution if extra else Convolution,
        {name: BySlices(each) for name, each in algorithms.items()},
        s,
        plain,
    )
    kind = f"{'transposed ' * bool(extra)}conv of {s.z.taps} planes by {s.z.stride},"
    key = convolution.key_of(kind, s.of_slices(s.images * s.z.out_size))

    def on_a_slab() -> Any:
        planes = max(_TIMED_VOXELS // (s.y.out_size * s.x.out_size), 2 * s.z.taps * s.z.dilation)
        images = max(planes // s.z.out_size, 1)
        slab = layouts.as_image(input[:images, :, : planes * (1 if extra else s.z.stride)])
        return candidates(slab, weight, bias, **settings)

    operands = input, weight, bias
    return Candidates(key, operands, implementations, algorithms, lowers=True, timed=on_a_slab)
