"""Our algorithms for a convolution of NHWC images, each with its gradients. See csrc/conv."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.ops import frozen, layouts
from nano_accel.system import native_library

# Of the sums that im2col's threads keep by themselves: a weight gradient each, or an image's.
_MOST_FLOATS = 1 << 23
# The kernels keep a few pointers for each tap on the stack.
_MOST_TAPS = 1024
# For Winograd's method along a row. By the taps, the channels with which it gains and rounds well.
_NARROWEST_ROW_FILTER = {3: 32, 5: 64, 7: 64}
# With more, each thread's own gradient would pass 2 MB.
_MOST_ROW_FILTERS = 256 * 256
# Of the channels, with which a coarse GEMM gains more than im2col's copies cost.
_NARROWEST_TO_COPY = 64
# With fewer channels, rounding a plane costs more than its product in int16 saves.
_NARROWEST_TO_ROUND = 32
# Transformed filters are four times the weight. To read more costs nearly as much as to make them.
_MOST_KEPT_FILTERS = 128 * 192

Gradients = tuple[Tensor | None, Tensor | None]


class Side(NamedTuple):
    """As in csrc/api/conv.h."""

    size: int
    out_size: int
    taps: int
    stride: int
    dilation: int
    padding: int

    @classmethod
    def of(cls, size: int, taps: int, stride: int, dilation: int, before: int, after: int) -> Side:
        out_size = (size + before + after - dilation * (taps - 1) - 1) // stride + 1
        return cls(size, out_size, taps, stride, dilation, before)

    @classmethod
    def transposed(
        cls, out_size: int, taps: int, stride: int, dilation: int, padding: int, extra: int
    ) -> Side:
        """Of the convolution whose input's gradient is a transposed one of `out_size` pixels."""
        size = (out_size - 1) * stride - 2 * padding + dilation * (taps - 1) + 1 + extra
        return cls(size, out_size, taps, stride, dilation, padding)

    @property
    def is_pointwise(self) -> bool:
        return self == (self.size, self.size, 1, 1, self.dilation, 0)

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the image. Below 0, it leaves pixels unread."""
        reach = (self.out_size - 1) * self.stride + self.dilation * (self.taps - 1) + 1
        return reach - self.padding - self.size

    @property
    def extra_padding(self) -> int:
        """What the far end needs beyond `padding`. Below 0, `padding` there gives more windows."""
        extra = self.overhang - self.padding
        return 0 if -self.stride < extra <= 0 else extra


class ConvShape(NamedTuple):
    """As in csrc/api/conv.h."""

    images: int
    in_channels: int
    out_channels: int
    y: Side
    x: Side
    bf16: bool
    groups: int = 1

    @property
    def input(self) -> tuple[int, int, int, int]:
        return self.images, self.in_channels, self.y.size, self.x.size

    @property
    def output(self) -> tuple[int, int, int, int]:
        return self.images, self.out_channels, self.y.out_size, self.x.out_size

    @property
    def sides(self) -> tuple[Side, ...]:
        return self.y, self.x

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps

    @property
    def has_whole_vectors(self) -> bool:
        return self.in_channels % layouts.CHANNELS == self.out_channels % layouts.CHANNELS == 0


class Algorithm(Protocol):
    """Images are dense NHWC. `backward` gives the gradients of `x` and `weight` that are wanted.

    A weight that requires no gradient may be kept in packed form.
    """

    def fits(self, s: ConvShape) -> bool: ...

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, s: ConvShape) -> Tensor: ...

    def backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], s: ConvShape
    ) -> Gradients: ...


class Transposable(Algorithm, Protocol):
    def transposed(self, grad: Tensor, weight: Tensor, bias: Tensor | None, s: ConvShape) -> Tensor:
        """The input's gradient, plus a bias."""


def _packed(weight: Tensor, key: Hashable, pack: Callable[[Tensor | None], int]) -> Tensor | None:
    """What is kept of a frozen weight. `pack` gives its floats, and fills any tensor it gets."""
    if weight.requires_grad:
        return None
    size = pack(None)

    def make() -> Tensor:
        pack(form := layouts.floats(size))
        return form

    return frozen.kept(weight, (key, size), 4 * size, make)


def _as_pytorch_pads(x: Tensor, s: ConvShape) -> tuple[Tensor, list[int]]:
    """PyTorch's convolution pads both ends alike, so any other padding is copied in."""
    if not any(side.extra_padding for side in s.sides):
        return x, [side.padding for side in s.sides]
    return F.pad(x, (s.x.padding, max(s.x.overhang, 0), s.y.padding, max(s.y.overhang, 0))), [0, 0]


def plain_backward(x: Tensor, weight: Tensor, grad: Tensor, wanted: Any, s: ConvShape) -> Any:
    """PyTorch's gradients of `x`, `weight` and the bias, which can be differentiated again."""
    padded, padding = _as_pytorch_pads(x, s)
    steps = [side.stride for side in s.sides], padding, [side.dilation for side in s.sides]
    options = [s.out_channels], *steps, False, [0] * len(padding), s.groups, wanted
    grad_x, *rest = torch.ops.aten.convolution_backward(grad, padded, weight.to(x.dtype), *options)
    if padded is not x and grad_x is not None:
        grad_x = grad_x.narrow(2, s.y.padding, s.y.size).narrow(3, s.x.padding, s.x.size)
        grad_x = grad_x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return grad_x, *rest


class Winograd:
    """F(4x4, 3x3), with a quarter of the products, or for a row of 3, 5 or 7 taps about half.

    It computes in float32. Where it gives up, as on a NaN, PyTorch's kernel runs.
    """

    _INT16 = False

    @staticmethod
    def fits(s: ConvShape) -> bool:
        if not s.has_whole_vectors or s.y.stride != 1 or s.x.stride != 1:
            return False
        if s.y.taps == 1:
            return (
                s.x.taps in _NARROWEST_ROW_FILTER
                and s.y.size == s.y.out_size
                and s.x.out_size >= 8 * s.x.dilation  # or much of a tile would stick out
                and min(s.in_channels, s.out_channels) >= _NARROWEST_ROW_FILTER[s.x.taps]
                and s.in_channels * s.out_channels <= _MOST_ROW_FILTERS
                and not s.bf16
            )
        return all(
            (side.taps, side.dilation) == (3, 1)
            and max(side.padding, side.overhang) <= 2
            and side.size >= 3
            for side in (s.y, s.x)
        )

    @classmethod
    def forward(cls, x: Tensor, weight: Tensor, bias: Tensor | None, s: ConvShape) -> Tensor:
        y, (taps, filters) = layouts.new_image(x, *s.output), cls._forms(weight, s, False)
        if native_library.call("winograd_forward", x, taps, filters, bias, y, s, cls._INT16):
            return y
        padded, padding = _as_pytorch_pads(x.float(), s)
        return y.copy_(F.conv2d(padded, taps, bias, 1, padding, (s.y.dilation, s.x.dilation)))

    @classmethod
    def backward(
        cls, x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], s: ConvShape
    ) -> Gradients:
        grad_x = layouts.new_image(x, *s.input) if wanted[0] else None
        grad_weight = layouts.floats(*weight.shape) if wanted[1] else None
        given = *cls._forms(weight, s, True), grad, grad_x, grad_weight, s, cls._INT16
        if native_library.call("winograd_backward", x, *given):
            return grad_x, grad_weight
        grad_x, grad_weight, _ = plain_backward(x, weight, grad, (*wanted, False), s)
        return None if grad_x is None else layouts.as_image(grad_x), grad_weight

    @classmethod
    def _forms(cls, weight: Tensor, s: ConvShape, backward: bool) -> tuple[Tensor, Tensor | None]:
        """The weight as the kernels read it, and its transform if that is kept."""
        taps = weight.float().contiguous()
        if s.y.taps == 3 and s.in_channels * s.out_channels > _MOST_KEPT_FILTERS:
            return taps, None

        def transform(to: Tensor | None) -> int:
            return native_library.call("winograd_filters", taps, to, s, backward, cls._INT16)

        # The two schedules lay the filters out differently, and their sizes tell them apart.
        return taps, _packed(weight, ("Winograd", backward), transform)


class Int16Winograd(Winograd):
    """F(4x4, 3x3) with its products in int16."""

    _INT16 = True

    @staticmethod
    def fits(s: ConvShape) -> bool:
        fewer, more = sorted((s.in_channels, s.out_channels))
        is_wide = fewer >= _NARROWEST_TO_ROUND and more >= 2 * _NARROWEST_TO_ROUND
        return is_wide and s.y.taps == 3 and not s.bf16 and Winograd.fits(s)


class Direct:
    """Any convolution, in float32. It reads the weight in either dense layout."""

    @staticmethod
    def fits(s: ConvShape) -> bool:
        return s.taps <= _MOST_TAPS

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, s: ConvShape) -> Tensor:
        y = layouts.new_image(floats := x.float(), *s.output)
        native_library.call("direct_forward", floats, *_direct_forms(weight, s, False), bias, y, s)
        return y.bfloat16() if s.bf16 else y

    @staticmethod
    def transposed(grad: Tensor, weight: Tensor, bias: Tensor | None, s: ConvShape) -> Tensor:
        x = layouts.new_image(floats := grad.float(), *s.input)
        native_library.call(
            "direct_backward_input", floats, *_direct_forms(weight, s, True), bias, x, s
        )
        return x.bfloat16() if s.bf16 else x

    @staticmethod
    def backward(
        x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], s: ConvShape
    ) -> Gradients:
        grad, grad_weight = grad.float(), None
        if wanted[1]:
            is_nhwc = not weight.is_contiguous()
            shape = weight.shape
            grad_weight = layouts.new_image(grad, *shape) if is_nhwc else layouts.floats(*shape)
            native_library.call("direct_backward_weight", x.float(), grad, grad_weight, is_nhwc, s)
        return Direct.transposed(grad, weight, None, s) if wanted[0] else None, grad_weight


def _direct_forms(weight: Tensor, s: ConvShape, backward: bool) -> tuple[Tensor, bool, Any]:
    """In float32, whether that is channels-last, and packed if it is kept so."""
    floats = weight.float()
    dense = (floats, False) if floats.is_contiguous() else (layouts.as_image(floats), True)

    if s.groups > 1:
        return *dense, None

    def pack(to: Tensor | None) -> int:
        return native_library.call("direct_pack", *dense, to, s, backward)

    return *dense, _packed(weight, ("direct", backward, s, torch.get_num_threads()), pack)


class Im2col:
    """As our own GEMMs, which multiply in bf16 where the CPU can."""

    @staticmethod
    def fits(s: ConvShape) -> bool:
        own = max(s.taps * s.out_channels, s.y.size * s.x.size) * s.in_channels
        threads = torch.get_num_threads()
        # The input's gradient is divided by image.
        is_roomy = own * threads <= _MOST_FLOATS and s.images >= threads
        return s.has_whole_vectors and s.y.dilation == s.x.dilation == 1 and is_roomy

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, s: ConvShape) -> Tensor:
        filters = layouts.as_image(weight), layouts.is_bf16(weight)
        y = layouts.new_image(x, *s.output)
        native_library.call("im2col_forward", x, *filters, bias, y, s)
        return y

    @staticmethod
    def backward(
        x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], s: ConvShape
    ) -> Gradients:
        grad_x = grad_weight = None
        if wanted[0]:
            grad_x = layouts.new_image(x, *s.input)
            filters = layouts.as_image(weight), layouts.is_bf16(weight)
            native_library.call("im2col_backward_input", grad, *filters, grad_x, s)
        if wanted[1]:
            by_tap = s.y.taps, s.x.taps, s.in_channels, s.out_channels
            sums = layouts.floats(torch.get_num_threads(), *by_tap)
            native_library.call("im2col_backward_weight", x, grad, sums, s)
            grad_weight = sums.sum(0).permute(3, 2, 0, 1)
            grad_weight = grad_weight.clone(memory_format=torch.contiguous_format)
        return grad_x, grad_weight


class CoarseGemm:
    """One GEMM over all the windows, in bf16 or int16. A 1x1 filter's need no copy."""

    def __init__(self, multiply: Callable[..., Tensor]) -> None:
        self._multiply = multiply

    @staticmethod
    def fits(s: ConvShape) -> bool:
        if _is_pointwise(s):
            return True
        floats = s.images * s.y.out_size * s.x.out_size * s.taps * s.in_channels
        return min(s.in_channels, s.out_channels) >= _NARROWEST_TO_COPY and floats <= _MOST_FLOATS

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, s: ConvShape) -> Tensor:
        y = self._multiply(_im2col(x, s), _by_pixel(weight, len(weight)).t(), bias, x.dtype)
        # Detached, because autograd forbids in-place changes to a view made in here.
        return _as_images(y, s.output).detach()

    def transposed(self, grad: Tensor, weight: Tensor, bias: Tensor | None, s: ConvShape) -> Tensor:
        rows = _by_pixel(grad, grad.numel() // s.out_channels)
        x = self._multiply(rows, _by_pixel(weight, len(weight)), None, grad.dtype)
        x = _col2im(x, s).detach()
        return x if bias is None else x.add_(bias[:, None, None])

    def backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], s: ConvShape
    ) -> Gradients:
        rows, grad_x, grad_weight = _by_pixel(grad, grad.numel() // s.out_channels), None, None
        if wanted[0]:
            grad_x = self.transposed(grad, weight, None, s)
        if wanted[1]:
            sums = self._multiply(rows.t(), _im2col(x, s), None, torch.float32)
            grad_weight = sums.view(weight.shape) if s.taps == 1 else _as_images(sums, weight.shape)
            grad_weight = grad_weight.contiguous() if weight.is_contiguous() else grad_weight
        return grad_x, grad_weight


def _is_pointwise(s: ConvShape) -> bool:
    return s.y.is_pointwise and s.x.is_pointwise


def _by_pixel(images: Tensor, rows: int) -> Tensor:
    """A matrix with the memory of NHWC images."""
    return images.permute(0, 2, 3, 1).contiguous().view(rows, -1)


def _as_images(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    images, channels, height, width = shape
    return matrix.view(images, height, width, channels).permute(0, 3, 1, 2)


def _margins(s: ConvShape) -> tuple[int, ...]:
    return 0, 0, s.x.padding, max(s.x.overhang, 0), s.y.padding, max(s.y.overhang, 0)


def _windows(padded: Tensor, s: ConvShape) -> Tensor:
    """A view of (image, row, column, channel) as (image, row, column, tap, tap, channel)."""
    image, row, column, channel = padded.stride()
    steps = row * s.y.stride, column * s.x.stride, row * s.y.dilation, column * s.x.dilation
    shape = s.images, s.y.out_size, s.x.out_size, s.y.taps, s.x.taps, s.in_channels
    return padded.as_strided(shape, (image, *steps, channel))


def _im2col(x: Tensor, s: ConvShape) -> Tensor:
    pixels, margins = x.permute(0, 2, 3, 1), _margins(s)
    windows = _windows(F.pad(pixels, margins) if any(margins) else pixels, s)
    return windows.contiguous().view(-1, s.taps * s.in_channels)


def _col2im(rows: Tensor, s: ConvShape) -> Tensor:
    if _is_pointwise(s):
        return _as_images(rows, s.input)
    *_, left, right, top, bottom = _margins(s)
    if all(
        side.taps == side.stride and side.dilation == 1 and side.padding == side.overhang == 0
        for side in (s.y, s.x)
    ):  # the windows tile the image
        by_window = rows.view(-1, s.x.out_size, s.y.taps, s.x.taps * s.in_channels)
        return _as_images(by_window.transpose(1, 2).contiguous(), s.input)
    sums = rows.new_zeros(s.images, top + s.y.size + bottom, left + s.x.size + right, s.in_channels)
    windows = _windows(sums, s)
    for i, j in itertools.product(range(s.y.taps), range(s.x.taps)):
        windows[:, :, :, i, j].add_(rows.view(windows.shape)[:, :, :, i, j])
    return _as_images(sums.narrow(1, top, s.y.size).narrow(2, left, s.x.size).contiguous(), s.input)


class Depthwise:
    """Each channel has a filter of its own. In float32."""

    @staticmethod
    def fits(s: ConvShape) -> bool:
        return s.taps <= _MOST_TAPS

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, s: ConvShape) -> Tensor:
        y = layouts.new_image(x, *s.output)
        native_library.call("depthwise_forward", x, weight.float().contiguous(), bias, y, s)
        return y

    @staticmethod
    def backward(
        x: Tensor, weight: Tensor, grad: Tensor, wanted: tuple[bool, bool], s: ConvShape
    ) -> Gradients:
        taps = weight.float().contiguous()
        grad_x = layouts.new_image(x, *s.input) if wanted[0] else None
        grad_weight = layouts.floats(*weight.shape) if wanted[1] else None
        native_library.call("depthwise_backward", x, taps, grad, grad_x, grad_weight, s)
        return grad_x, grad_weight
