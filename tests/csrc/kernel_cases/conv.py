import functools

import torch
import torch.nn.functional as F

from kernel_cases.comparison import image, in_int16, with_gradients
from nano_accel.ops import convolution, layouts, pooling, volumes
from nano_accel.ops.convolution_algorithms import (
    ConvShape,
    Depthwise,
    Direct,
    Im2col,
    Int16Winograd,
    Side,
    Winograd,
)


def convolve(method, shapes, dtype, groups=1):
    for inputs, out, size, stride, padding, gap in shapes:
        groups = inputs if method is Depthwise else groups
        sides = (Side.of(side, size, stride, gap, padding, padding) for side in (14, 17))
        shape = ConvShape(5, inputs, out, *sides, dtype is torch.bfloat16, groups)
        weight = torch.randn(out, inputs // groups, size, size)
        yield from with_gradients(
            functools.partial(convolution.Convolution.apply, method, shape),
            functools.partial(
                F.conv2d, stride=stride, padding=padding, dilation=gap, groups=groups
            ),
            *(image(*shape.input, dtype=dtype), weight, torch.randn(out)),
        )


def in_groups(dtype):
    return convolve(
        Direct, [(48, 48, 3, 1, 1, 1), (15, 21, 3, 2, 1, 1), (6, 90, 1, 1, 0, 1)], dtype, 3
    )


def of_volumes(dtype):
    for taps, stride in [(3, 1), (2, 2), (4, 3)]:
        options = {"stride": (stride, 1, 1), "padding": (1, 1, 1), "dilation": (1, 1, 1)}
        x = layouts.as_image(torch.randn(2, 5, 7, 23, 25))
        operands = x, torch.randn(3, 5, taps, 3, 3), torch.randn(3)
        ours = volumes.candidates(*operands, **options).implementations["direct"]
        yield from with_gradients(ours, functools.partial(F.conv3d, **options), *operands)


def int16_winograd(dtype):
    return in_int16(convolve(Int16Winograd, [(32, 48, 3, 1, 1, 1), (80, 112, 3, 1, 0, 1)], dtype))


def winograd_along_a_row(dtype):
    for taps, gap in [(3, 1), (5, 3), (7, 2)]:
        sides = Side.of(2, 1, 1, 1, 0, 0), Side.of(61, taps, 1, gap, gap, gap)
        shape = ConvShape(5, 48, 32, *sides, False)
        yield from with_gradients(
            functools.partial(convolution.Convolution.apply, Winograd, shape),
            functools.partial(F.conv2d, padding=(0, gap), dilation=(1, gap)),
            *(image(*shape.input, dtype=dtype), torch.randn(32, 48, 1, taps), torch.randn(32)),
        )


def pool(candidates, function, dtype):
    for channels, window in [(48, (2, 2, 0)), (35, (3, 2, 1)), (32, (2, 3, 0))]:
        x = image(7, channels, 23, 26, dtype=dtype)
        ours = candidates(x, *window).implementations["ours"]
        yield from with_gradients(ours, lambda x, window=window: function(x, *window), x)


# The channels in and out, and the filter's size, stride, padding and dilation.
_CONVOLUTIONS = {
    "Winograd": (Winograd, [(16, 48, 3, 1, 1, 1), (80, 112, 3, 1, 0, 1)]),
    "im2col": (Im2col, [(16, 48, 3, 2, 1, 1), (48, 16, 1, 1, 0, 1), (48, 16, 5, 3, 3, 1)]),
    "direct": (
        Direct,
        [(3, 32, 7, 2, 3, 1), (70, 83, 3, 2, 1, 1), (24, 3, 3, 1, 2, 2), (40, 56, 1, 2, 0, 1)],
    ),
    "depthwise": (
        Depthwise,
        [(48, 48, 3, 1, 1, 1), (19, 19, 5, 2, 2, 1), (16, 16, 7, 2, 3, 1), (24, 24, 3, 1, 2, 2)],
    ),
}
CASES = {
    **{name: functools.partial(convolve, *given) for name, given in _CONVOLUTIONS.items()},
    "Winograd along a row": winograd_along_a_row,
    "int16 Winograd": int16_winograd,
    "direct in groups": in_groups,
    "slices of volumes": of_volumes,
    "max_pool": functools.partial(pool, pooling.candidates, F.max_pool2d),
    "average_pool": functools.partial(pool, pooling.average_candidates, F.avg_pool2d),
}
FLOAT32_ONLY = ["Winograd along a row", "int16 Winograd", "slices of volumes"]
